import gzip
import os
import re
import zipfile

import fsspec
import pytest
from support import texts

import batchwright as bw
from batchwright._engine.readers import files
from batchwright._engine.readers.base import ReadOptions
from batchwright._engine.readers.discover import find_sources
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


@pytest.mark.filterwarnings("error")
def test_what_is_no_data_is_left_out(tmp_path, prepare):
    others = (".git/b.json", ".c.jsonl", "figure.png", "load.py", "LICENSE.txt", "dataset_info.json", "README.md")
    folder = write(tmp_path / "in", "a.jsonl", "_temporary/0/b.jsonl", "_committed_1", *others)
    prepare(folder / "a.jsonl", folder / "other")
    for given in (folder, folder, folder / "**"):
        assert texts(prepare(given, folder / "own", overwrite=True)) == ["a.jsonl"]
    assert texts(prepare(folder / ".git")) == [".git/b.json"]
    assert "README.md" in texts(prepare(folder / "*.md"))[0]


def chosen(*paths, **options):
    return {source.path for source in find_sources(list(map(str, paths)), ReadOptions(**options))}


def advised_glob(error):
    return re.findall(r"(?:as with|give) '([^']+)'", str(error.value))[-1]


@pytest.mark.parametrize(
    ("kept", "held_out"),
    [
        ("train-00000-of-00001.jsonl", "test-00000-of-00001.jsonl"),
        ("train/a.jsonl", "validation/b.jsonl"),
        ("en/wiki.Train.txt", "en/wiki.dev.txt"),
        ("data.jsonl", "test.jsonl"),
        ("data/a.txt", "test/a.txt"),
        ("train.jsonl", "more/test.jsonl"),
        ("2024.csv", "held_out.csv"),
        ("reviews.jsonl.gz", "reviews_test.jsonl.gz"),
        ("drugsTrain_raw.tsv", "drugsTest_raw.tsv"),
        ("gsm_trainset.jsonl", "eval_math.jsonl"),
        ("split=train/a.jsonl", "split=test/a.jsonl"),
        ("corpus.jsonl", "test_questions.jsonl"),
        ("corpus.txt", "eval_prompts_v2.txt"),
        ("wiki/a.parquet", "more/ValidationPairs.parquet"),
        ("web/corpus.csv", "web/dev_matched.csv"),
        ("web_train.jsonl", "web_dev.jsonl"),
        ("web/corpus.jsonl", "web/dev_tokenized.jsonl"),
    ],
)
def test_held_out_splits_beside_other_data_are_refused(tmp_path, kept, held_out):
    folder = write(tmp_path / "dev" / "train", kept, held_out)
    for given in (folder, folder / "**"):
        with pytest.raises(bw.BatchwrightError, match=f"the held-out '{folder / held_out}'") as error:
            chosen(given)
        assert chosen(advised_glob(error)) == {str(folder / kept)}
    assert len(chosen(folder / kept, folder / held_out)) == 2


@pytest.mark.parametrize(
    "names",
    [
        ["contest.jsonl", "train.jsonl"],
        ["dev.jsonl", "test.jsonl"],
        ["de/test.jsonl", "en/test.jsonl"],
        ["train/a.jsonl", "train/test_cases.jsonl"],
        ["train_robbery.txt", "test_pilot.txt"],
        ["art.jsonl", "cooking.jsonl", "game_dev.jsonl", "law.jsonl", "music.jsonl"],
        ["cooking.jsonl", "game_dev.jsonl"],
        ["DevOps.csv", "code_review.csv", "unit_testing.csv"],
        ["auth.jsonl", "input_validation.jsonl"],
        ["eval/gsm8k_test.jsonl", "eval/mmlu.jsonl"],
        ["Test.txt", "Tea.txt", "Tin.txt", "Toad.txt", "Tuba.txt"],
        ["a.xlsx", "day=1/b.xlsx"],
        ["_intro.txt", "notes.txt"],
        ["books/emma.txt", "web/a.jsonl"],
    ],
)
def test_names_that_tell_of_no_mistake(tmp_path, names):
    assert len(chosen(write(tmp_path, *names))) == len(names)


@pytest.mark.parametrize(
    ("container", "other"),
    [("data.arrow", "notes.txt"), ("data.xlsx", "a.txt"), ("data.tar", "more.jsonl"), ("data.parquet", "notes.txt")],
)
def test_files_that_may_be_copies_or_notes_are_refused(tmp_path, container, other):
    write(tmp_path, container, other, "README.txt")
    for given in (tmp_path, tmp_path / "*"):
        with pytest.raises(bw.BatchwrightError, match=rf"{container}' beside .*{other}") as error:
            chosen(given)
        assert chosen(advised_glob(error)) == {str(tmp_path / container)}
    assert len(chosen(tmp_path / "data.*", tmp_path / other)) == 2


@pytest.mark.parametrize("names", [["notes.txt", "corpus.xml"], ["a.txt", "longer.md"], ["p1.jsonl", "p2.lz4"]])
def test_files_of_unknown_format_that_may_be_the_data_are_refused(tmp_path, names):
    with pytest.raises(bw.BatchwrightError, match=f"{names[1]}' of unknown format") as error:
        chosen(write(tmp_path, *names))
    assert chosen(advised_glob(error)) == {str(tmp_path / names[0])}


def test_what_may_be_data_but_probably_is_not_is_named(tmp_path):
    write(tmp_path, "records.jsonl", "a.dat", "_staging/b.jsonl")
    with pytest.warns(bw.BatchwrightWarning) as caught:
        assert chosen(tmp_path) == {str(tmp_path / "records.jsonl")}
    assert ["a.dat" in str(caught[0].message), "_staging" in str(caught[1].message)] == [True, True]
    with pytest.warns(bw.BatchwrightWarning, match="_staging"):
        assert len(chosen(tmp_path / "**" / "*.jsonl")) == 1
    assert len(chosen(tmp_path / "_staging")) == len(chosen(tmp_path / "_*" / "*.jsonl")) == 1


@pytest.mark.parametrize(
    "names", [("data.csv", "data.jsonl"), ("en/a.json", "en/a.parquet"), ("a.b.jsonl", "a.b.jsonl.gz")]
)
def test_one_name_in_two_forms_is_refused(tmp_path, names):
    first, second = (str(write(tmp_path, name) / name) for name in names)
    for given in (tmp_path, tmp_path / "**"):
        with pytest.raises(bw.BatchwrightError, match=f"{first}' beside '{second}'.*read twice") as error:
            chosen(given)
        assert chosen(advised_glob(error)) == {first}
    assert chosen(first, second) == {first, second}


def test_the_classes_of_pictures_do_not_reach_a_table_that_is_listed_with_them(tmp_path):
    write(tmp_path, "a.jsonl", "photos/cat/1.png", "photos/dog/2.png")
    table, first, _ = find_sources([f"{tmp_path}/a.jsonl", f"{tmp_path}/photos"], ReadOptions(takes_media=True))
    assert (table.wrapper, table.classes, first.classes) == ((), (), ("cat", "dog"))


def test_texts_may_share_a_name(tmp_path):
    assert len(chosen(write(tmp_path, "main.c", "main.h", "old.c.gz"), input_format="text")) == 3


@pytest.mark.parametrize("place", ["", "data/*/*.parquet", "data/day=1"])
@pytest.mark.parametrize(
    ("log", "message"),
    [
        ("_delta_log/00000000000000000000.json", "a Delta table.*to_pyarrow_dataset"),
        (".hoodie/hoodie.properties", "a Hudi table.*Export its current rows"),
        ("metadata/00000-1f0c.metadata.json", "an Iceberg table.*to_arrow"),
    ],
)
def test_a_table_with_a_log_of_commits_is_refused(tmp_path, place, log, message):
    # Iceberg alone keeps its files in a folder apart.
    data = "data/" if "metadata" in log else ""
    place = place.replace("data/", data)
    write(tmp_path, f"{data}day=1/part-0.parquet", log)
    remote = fsspec.filesystem("memory")
    remote.put(str(tmp_path), f"/{tmp_path.name}", recursive=True)
    for given in (tmp_path / place, f"memory://{tmp_path.name}/{place}"):
        with pytest.raises(bw.BatchwrightError, match=message):
            chosen(given)


@pytest.mark.parametrize(("shard", "tool"), [("chunk-0-0.bin", "LitData"), ("shard.00000.mds.zstd", "MDS")])
def test_other_tools_shards_are_refused_by_name(tmp_path, prepare, shard, tool):
    folder = write(tmp_path / "in", "index.json", shard)
    with pytest.raises(bw.BatchwrightError, match=tool):
        prepare(folder)
    for path, settings in ((folder, {}), (folder / shard, {"dtype": "uint16", "separator": 0})):
        with pytest.raises(bw.BatchwrightError, match=tool):
            bw.open(path, **settings)


def write_zip(path, *names):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, f'{{"text": "{name}"}}\n')
    return path


@pytest.mark.filterwarnings("error")
def test_a_zip_archive_is_read_as_a_folder(tmp_path, prepare):
    (tmp_path / "in").mkdir()
    path = write_zip(tmp_path / "in/a.ZIP", "d/b [1].jsonl", "d/a.json", "d/README.txt", "__MACOSX/d/._a.json")
    for given in (path, path.parent, path.parent / "*"):
        store = prepare(given)
        assert texts(store) == ["d/a.json", "d/b [1].jsonl"]
        assert store.origin(0).file == f"zip://d/a.json::{path}"
    with pytest.raises(bw.BatchwrightError, match="held-out") as error:
        prepare(write_zip(path, "train.jsonl", "test.jsonl"))
    assert texts(prepare(advised_glob(error))) == ["train.jsonl"]


def test_a_zip_archive_at_a_url(tmp_path, prepare, monkeypatch):
    url = f"memory://{tmp_path.name}/a.zip"
    fsspec.filesystem("memory").pipe(url, write_zip(tmp_path / "a.zip", "a.jsonl", "d/b.jsonl").read_bytes())
    assert texts(prepare(url)) == ["a.jsonl", "d/b.jsonl"]
    monkeypatch.setattr(files, "FREE_EXPANSION", 0)
    monkeypatch.setattr(files, "MAX_RATIO", 0)
    with pytest.raises(bw.BatchwrightError, match="expands past the limit"):
        prepare(url)


def test_zip_archives_that_cannot_be_read(tmp_path, prepare, monkeypatch):
    path = write_zip(tmp_path / "a.zip", "a.jsonl")
    content = path.read_bytes()
    for number, damaged in enumerate((content[:-30], content[:42] + b"x" + content[43:])):
        (tmp_path / f"{number}.zip").write_bytes(damaged)
        with pytest.raises(bw.BatchwrightError, match="cannot be read as a zip archive"):
            prepare(tmp_path / f"{number}.zip")
    with pytest.raises(bw.BatchwrightError, match="no file of a known format"):
        prepare(write_zip(tmp_path / "b.zip", "a.png"))
    monkeypatch.setattr(files, "FREE_EXPANSION", 0)
    monkeypatch.setattr(files, "MAX_RATIO", 0)
    with pytest.raises(bw.BatchwrightError, match="expands past the limit"):
        prepare(path)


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
