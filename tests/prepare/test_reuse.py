"""What a later run reuses, redoes or refuses."""

import json
import os
import pickle
import shutil

import pytest
from compatibility import released
from support import documents, texts
from support.faults import finished_shards, litter, manifest, prepare, shards, write_corpus
from tokenizers import Tokenizer, models, pre_tokenizers

import batchwright as bw
from batchwright._engine.prepare import inputs as file_states
from batchwright._engine.readers import spans as series


@pytest.fixture
def stopped(tmp_path):
    """A job of three files that a bad record in the last one has stopped."""
    (tmp_path / "in").mkdir()
    expected = {name: write_corpus(tmp_path / "in" / f"{name}.jsonl", 30, name) for name in "abc"}
    good = (tmp_path / "in" / "c.jsonl").read_text()
    (tmp_path / "in" / "c.jsonl").write_text(good + "{broken\n")
    with pytest.raises(bw.BatchwrightError, match=r"c\.jsonl, line 31"):
        prepare(tmp_path / "in", tmp_path / "out")
    (tmp_path / "in" / "c.jsonl").write_text(good)
    return tmp_path / "in", tmp_path / "out", expected


def test_only_the_parts_of_changed_files_are_redone(stopped):
    source, out, expected = stopped
    finished = finished_shards(out)
    expected["b"] = write_corpus(source / "b.jsonl", 30, "B")
    store = prepare(source, out)
    assert texts(store) == expected["a"] + expected["b"] + expected["c"]
    for shard in manifest(store)["shards"]:
        assert (shard["name"] in finished) == all(run["file"].endswith("a.jsonl") for run in shard["runs"])
    assert not litter(store)


@pytest.mark.parametrize("pattern", ["*.receipt", "*.input_ids.bin", "*.offsets", "job.json"])
@pytest.mark.parametrize("content", [None, b"", b"\xff{"])
def test_damaged_remains_are_redone(stopped, pattern, content):
    source, out, expected = stopped
    for path in out.glob(f"build-*/{pattern}"):
        path.unlink() if content is None else path.write_bytes(content)
    store = prepare(source, out)
    store.verify()
    assert texts(store) == expected["a"] + expected["b"] + expected["c"]
    assert not litter(store)


def test_resuming_first_frees_the_space_of_killed_tasks(stopped):
    source, out, _ = stopped
    abandoned = next(out.glob("build-*")) / "0123-abc.input_ids.bin"
    abandoned.write_bytes(bytes(1000))
    (source / "d.jsonl").write_text('{"text": "fine"}\n{broken\n')
    with pytest.raises(bw.BatchwrightError, match=r"d\.jsonl"):
        prepare(source, out)
    assert not abandoned.exists()


def test_other_settings_do_not_discard_an_unfinished_job(stopped):
    source, out, _ = stopped
    finished = finished_shards(out)
    with pytest.raises(bw.BatchwrightError, match=r"unfinished job.*special_tokens.*overwrite"):
        prepare(source, out, special_tokens="parse")
    assert finished_shards(out) == finished
    assert not finished & shards(prepare(source, out, special_tokens="parse", overwrite=True))


def test_a_job_that_gave_no_document_does_not_block_the_corrected_one(tmp_path):
    (tmp_path / "in.jsonl").write_text('{"text": "", "body": "words"}\n')
    with pytest.raises(bw.BatchwrightError, match="empty"):
        prepare(tmp_path / "in.jsonl", tmp_path / "out")
    assert texts(prepare(tmp_path / "in.jsonl", tmp_path / "out", columns={"text": "body"})) == ["words"]


def test_a_file_that_changes_while_it_is_read(tmp_path, monkeypatch):
    source, read_span = tmp_path / "in.jsonl", series.read_span
    write_corpus(source, 30)

    def read_while_another_program_writes(*arguments):
        yield from read_span(*arguments)
        write_corpus(source, 31)

    with monkeypatch.context() as patch, pytest.raises(bw.BatchwrightError, match="changed while"):
        patch.setattr(series, "read_span", read_while_another_program_writes)
        prepare(source, tmp_path / "out")
    assert len(prepare(source, tmp_path / "out")) == 31


def test_finished_output_is_reused_whatever_the_workers_and_parts(tmp_path):
    write_corpus(tmp_path / "in.jsonl", 30)
    first = prepare(tmp_path / "in.jsonl", tmp_path / "out")
    for options in ({}, {"workers": 3}, {"part_bytes": 999}, {"overwrite": True}):
        assert shards(prepare(tmp_path / "in.jsonl", tmp_path / "out", **options)) == shards(first)


def test_changed_inputs_never_give_the_old_store(tmp_path):
    source, out = tmp_path / "in.jsonl", tmp_path / "out"
    old = write_corpus(source, 5, "old")
    prepare(source, out)
    new = write_corpus(source, 5, "new")
    os.utime(source, (1e9, 1e9))
    with pytest.raises(bw.BatchwrightError, match=r"inputs have changed.*overwrite"):
        prepare(source, out)
    assert texts(bw.open(out)) == old
    assert texts(prepare(source, out, overwrite=True)) == new


def rewrite_in_secret(path, word):
    """With the same size and modification time, as when an archive with fixed dates is unpacked."""
    status, expected = path.stat(), write_corpus(path, 30, word)
    while path.stat().st_ctime_ns == status.st_ctime_ns or path.stat().st_mtime_ns != status.st_mtime_ns:
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    return expected


def test_a_change_that_kept_size_and_time_is_noticed(tmp_path):
    first, second, out = tmp_path / "a.jsonl", tmp_path / "b.jsonl", tmp_path / "out"
    kept, _ = write_corpus(first, 30), write_corpus(second, 30, "old")
    before = shards(prepare([first, second], out))
    new = rewrite_in_secret(second, "new")
    with pytest.raises(bw.StoreError, match=r"inputs have changed.*update"):
        prepare([first, second], out)
    store = prepare([first, second], out, update=True)
    assert texts(store) == kept + new and shards(store) & before


def test_a_resumed_job_notices_it_too(stopped):
    source, out, expected = stopped
    new = rewrite_in_secret(source / "a.jsonl", "A")
    assert texts(prepare(source, out)) == new + expected["b"] + expected["c"]


def test_a_resumed_job_notices_it_in_a_file_that_an_earlier_resume_added(stopped):
    source, out, expected = stopped
    write_corpus(source / "d.jsonl", 30, "old")
    (source / "e.jsonl").write_text('{"text": "fine"}\n{broken\n')
    with pytest.raises(bw.BatchwrightError, match=r"e\.jsonl"):
        prepare(source, out)
    (source / "e.jsonl").unlink()
    new = rewrite_in_secret(source / "d.jsonl", "new")
    assert texts(prepare(source, out)) == expected["a"] + expected["b"] + expected["c"] + new


def test_an_input_that_was_only_copied_or_touched_is_the_same(tmp_path, monkeypatch):
    source, out = tmp_path / "in.jsonl", tmp_path / "out"
    write_corpus(source, 30, "old")
    before = shards(prepare(source, out))
    rewrite_in_secret(source, "old")
    assert shards(prepare(source, out)) == before
    os.utime(source, (1e9, 1e9))
    assert shards(prepare(source, out)) == before
    with monkeypatch.context() as patch:
        patch.delattr(file_states, "checksum_file")  # It is not read for that a second time.
        assert shards(prepare(source, out)) == before


def test_a_store_without_checksums_of_its_inputs_is_compared_by_running_the_job(tmp_path):
    source, out = tmp_path / "in.jsonl", tmp_path / "out"
    old = write_corpus(source, 30, "old")
    prepare(source, out)
    released.edit_manifest(out, lambda tree: tree["files"].pop("inputs.json"))
    rewrite_in_secret(source, "new")
    with pytest.raises(bw.StoreError, match=r"gave other documents.*no checksums"):
        prepare(source, out)
    rewrite_in_secret(source, "old")
    assert texts(prepare(source, out)) == old


def test_overwrite_sees_a_change_that_kept_size_and_time(tmp_path):
    source, out = tmp_path / "in.jsonl", tmp_path / "out"
    for word in ("old", "new"):
        expected = write_corpus(source, 60, word)
        os.utime(source, (1e9, 1e9))
        assert texts(prepare(source, out, overwrite=True)) == expected


@pytest.mark.filterwarnings("ignore::batchwright.BatchwrightWarning")
def test_a_tokenizer_edited_in_place_never_gives_the_old_store(tmp_path):
    (tmp_path / "in.jsonl").write_text('{"text": "a b"}\n')

    def run(vocabulary, **options):
        tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer.save(path := str(tmp_path / "tokenizer.json"))
        return documents(prepare(tmp_path / "in.jsonl", tmp_path / "out", tokenizer=path, **options))

    assert run({"?": 0, "a": 1, "b": 2}) == [[1, 2]]
    with pytest.raises(bw.BatchwrightError, match="another tokenizer"):
        run({"?": 0, "a": 2, "b": 1})
    assert run({"?": 0, "a": 2, "b": 1}, overwrite=True) == [[2, 1]]


def test_a_generator_is_never_taken_for_the_same(tmp_path):
    def records(factor):
        return ({"text": str(number * factor)} for number in (1, 2))

    prepare(records(10), tmp_path)
    with pytest.raises(bw.BatchwrightError, match="generator"):
        prepare(records(2000), tmp_path)
    assert texts(prepare(records(2000), tmp_path, overwrite=True)) == ["2000", "4000"]


def test_a_failed_overwrite_leaves_the_old_store(tmp_path):
    def records():
        yield from ({"text": "new"} for _ in range(200))
        raise RuntimeError("the user's own error")

    old = prepare([{"text": "old"}], tmp_path)
    with pytest.raises(RuntimeError, match="own error"):
        prepare(records(), tmp_path, overwrite=True)
    assert texts(bw.open(tmp_path)) == ["old"]
    assert not litter(old)


def test_readers_of_a_replaced_store_get_old_data_or_an_error(tmp_path):
    reading = prepare([{"text": "old"}], tmp_path)
    idle, pickled = bw.open(tmp_path), pickle.dumps(reading)
    assert texts(reading) == ["old"]
    prepare([{"text": "new"}], tmp_path, overwrite=True)
    assert texts(reading) == ["old"]
    with pytest.raises(bw.BatchwrightError, match="open it again"):
        idle[0]
    with pytest.raises(bw.BatchwrightError, match="replaced"):
        pickle.loads(pickled)


@pytest.mark.parametrize("victim", ["manifest.json", "build-*/*.input_ids.bin"])
def test_overwrite_repairs_a_damaged_store(tmp_path, victim):
    prepare([{"text": "words"}], tmp_path)
    path = next(tmp_path.glob(victim))
    path.write_bytes(bytes(path.stat().st_size))
    store = prepare([{"text": "words"}], tmp_path, overwrite=True)
    assert texts(store) == ["words"]
    assert not litter(store)


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_even_overwrite_leaves_a_foreign_folder_alone(tmp_path, name):
    (tmp_path / name).write_text(json.dumps({"mine": True}))
    with pytest.raises(bw.BatchwrightError, match="something else"):
        prepare([{"text": "a"}], tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_overwrite_keeps_the_users_files_and_follows_no_link(tmp_path):
    out, elsewhere = tmp_path / "out", tmp_path / "elsewhere"
    build = out / manifest(prepare([{"text": "old"}], out))["folder"]
    (out / "notes.md").write_text("mine")
    shutil.move(build, elsewhere)
    (elsewhere / "job.json").write_text("mine")
    build.symlink_to(elsewhere)
    before = sorted(elsewhere.iterdir())
    assert texts(prepare([{"text": "new"}], out, overwrite=True)) == ["new"]
    assert sorted(elsewhere.iterdir()) == before
    assert (out / "notes.md").read_text() == "mine"


def test_a_file_name_that_is_not_utf8(tmp_path):
    source = tmp_path / os.fsdecode(b"caf\xe9.jsonl")
    expected = write_corpus(source, 20)
    store = prepare(source, tmp_path / "out")
    assert texts(store) == expected
    assert store.origin(19).record == 20
