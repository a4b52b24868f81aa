import gzip
import os

import pytest
from support import texts

import batchwright as bw
from batchwright._engine.readers.formats import named_format


def write(folder, *names):
    """Each file holds its own name as a record."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f'{{"text": "{name}"}}\n')
    return folder


@pytest.mark.filterwarnings("error")
def test_paths_globs_and_folders_are_taken_once_in_sorted_order(tmp_path, prepare):
    folder = write(tmp_path / "data [v2]", "b.jsonl", "a/z.JSONL", "c.json", ".DS_Store", "_SUCCESS")
    (folder / "a" / "loop").symlink_to(folder)
    expected = ["a/z.JSONL", "b.jsonl", "c.json"]
    assert texts(prepare(folder)) == expected
    assert texts(prepare(f"file://{folder}")) == expected
    assert texts(prepare([folder / "c.json", folder / "*.json*", folder / "a" / "z.JSONL"])) == expected


def test_what_is_left_out_is_reported(tmp_path, prepare):
    folder = write(tmp_path / "in", "a.jsonl", ".git/b.json", ".c.jsonl", "d.png", "LICENSE.txt", "dataset_info.json")
    prepare(folder / "a.jsonl", folder / "other")
    for _ in range(2):
        with pytest.warns(bw.BatchwrightWarning) as caught:
            assert texts(prepare(folder, folder / "own")) == ["a.jsonl"]
        assert [str(warning.message).replace(f"{folder}/", "") for warning in caught] == [
            "Left out 'other' (a store).",
            "Left out '.c.jsonl', '.git' (hidden).",
            "Left out 'LICENSE.txt', 'dataset_info.json' (not data).",
            "Left out 'd.png' (of unknown format; input_format reads them).",
        ]
    with pytest.warns(bw.BatchwrightWarning, match="a store"):
        assert texts(prepare([folder / "a.jsonl", folder / "*" / "**" / "*.json"])) == ["a.jsonl"]
    assert texts(prepare(folder / ".git")) == [".git/b.json"]


def test_a_glob_takes_a_readme_only_among_texts(tmp_path, prepare):
    folder = write(tmp_path / "in", "a.jsonl", "README.md", "_temporary/b.jsonl")
    with pytest.warns(bw.BatchwrightWarning, match=r"README\.md|_temporary"):
        assert texts(prepare(folder / "**")) == ["a.jsonl"]
    assert "README.md" in texts(prepare(folder / "*.md"))[0]


def test_unknown_extensions_need_input_format(tmp_path, prepare):
    folder = write(tmp_path / "in", "a.dat")
    for given in (folder / "a.dat", folder / "*.dat"):
        with pytest.raises(bw.BatchwrightError, match=r"'\.dat' names no known format\. Give input_format"):
            prepare(given)
    assert texts(prepare(folder, input_format="jsonl")) == ["a.dat"]


def test_names():
    for name in ("a.array_record", "a.arrayrecord-00000-of-00010", "a.ARECORD-00001-of-00002.gz"):
        assert named_format(name) == "arrayrecord"
    assert named_format("c4-train.00000-of-01024.json.gz") == "json"
    assert named_format("https://example.invalid/a.csv?name=b.json") == "csv"


def test_array_records(tmp_path, prepare):
    module = pytest.importorskip("array_record.python.array_record_module")
    path, words = tmp_path / "a.array_record-00000-of-00001", [f"word {n}" for n in range(50)]
    writer = module.ArrayRecordWriter(str(path), "group_size:4")
    for word in words:
        writer.write(word.encode())
    writer.close()
    (tmp_path / "b.arecord.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert texts(prepare([path, tmp_path / "b.arecord.gz"], part_bytes=40_000)) == words * 2


def test_a_name_that_is_not_utf8(tmp_path, prepare):
    path = tmp_path / os.fsdecode(b"caf\xe9.txt")
    try:
        path.write_text("a")
    except OSError:
        pytest.skip("the file system refuses such names")
    assert texts(prepare(path)) == ["a"]


def test_what_cannot_be_read(tmp_path, prepare):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "gone.jsonl").symlink_to(tmp_path / "nowhere")
    cases = {"pipe": "is a pipe", "links": "gone.jsonl cannot be read", "no/*.csv": "No file matches"}
    for name, message in cases.items():
        with pytest.raises(bw.BatchwrightError, match=message):
            prepare(tmp_path / name)
    with pytest.raises(bw.BatchwrightError, match="No file matches"):
        prepare("")


@pytest.mark.skipif(os.geteuid() == 0, reason="root reads everything")
@pytest.mark.parametrize("locked", ["sub", "sub/b.jsonl"])
def test_missing_permissions(tmp_path, prepare, locked):
    folder = write(tmp_path / "in", "a.jsonl", "sub/b.jsonl")
    (folder / locked).chmod(0)
    try:
        with pytest.raises(bw.BatchwrightError, match=rf"{locked} cannot be read \(Permission denied\)"):
            prepare(folder)
    finally:
        (folder / locked).chmod(0o700)
