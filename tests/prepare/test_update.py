import errno
import gzip
import os
import random

import pytest
from support import texts, write_jsonl
from support.faults import fail_at_each_write, litter, manifest, prepare, shards, write_corpus

import batchwright as bw
from batchwright._engine.prepare import inputs, pool


@pytest.fixture
def source(tmp_path):
    """Twelve files, of which three make a part."""
    (tmp_path / "in").mkdir()
    for number in range(12):
        write_corpus(tmp_path / "in" / f"{number:02d}0.jsonl", 3, f"f{number:02d}")
    return tmp_path / "in"


def facts(store):
    store.verify()
    return store.fingerprint, store.stats, [store.origin(index) for index in range(len(store))]


def redone(store, before):
    new = [shard for shard in manifest(store)["shards"] if shard["name"] not in before]
    return sorted({run["file"].rpartition("/")[2][:3] for shard in new for run in shard["runs"]})


@pytest.mark.parametrize(
    ("name", "documents", "expected"),
    [
        ("0", 3, ["0.j"]),  # Before all others, which a fresh build would group anew.
        ("025", 3, ["025"]),
        ("035", 3, ["030", "035", "040", "050"]),
        ("070", 2, ["060", "070", "080"]),
        ("000", None, ["010", "020"]),
    ],
)
def test_only_the_parts_that_a_file_touches_are_tokenised(name, documents, expected, source, tmp_path):
    before = shards(prepare(source, tmp_path / "out"))
    path = source / f"{name}.jsonl"
    write_corpus(path, documents, "new") if documents else path.unlink()
    with pytest.raises(bw.StoreError, match=r"inputs have changed.*update"):
        prepare(source, tmp_path / "out")
    store = prepare(source, tmp_path / "out", update=True, overwrite=not documents)
    assert redone(store, before) == expected
    assert facts(store) == facts(prepare(source, tmp_path / "fresh"))
    assert not litter(store)
    updated = shards(store)
    assert shards(prepare(source, tmp_path / "out")) == updated


@pytest.mark.filterwarnings("ignore::batchwright.BatchwrightWarning")
@pytest.mark.slow
def test_any_run_of_updates_gives_what_a_fresh_build_does(tmp_path):
    generator, source = random.Random(0), tmp_path / "in"
    source.mkdir()
    options = {"metadata": ["n"], "on_error": "skip", "transform_version": "1", "schema": "classification"}
    options["label_names"] = list("abcdefg")
    options["transform"] = lambda record: record if 7 // record["n"] != 1 else None
    write_jsonl(source / "0.jsonl", [{"text": "first", "n": 1, "label": "a"}])
    for step in range(5):
        for _ in range(3):
            path, count = source / f"{generator.randrange(1, 9)}.jsonl", generator.choice([0, 1, 2, 30])
            records = [{"text": f"{step} {n}", "n": n, "label": generator.choice("abcdefg")} for n in range(count)]
            write_jsonl(path, records) if count else path.unlink(missing_ok=True)
        updated = prepare(source, tmp_path / "out", update=True, overwrite=True, **options)
        fresh = prepare(source, tmp_path / f"fresh-{step}", **options)
        assert facts(updated) == facts(fresh)
        assert (updated.label_names, updated.metadata("n").tolist()) == (
            fresh.label_names,
            fresh.metadata("n").tolist(),
        )


def test_old_files_keep_their_cut_when_the_input_grows(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "_SMALLEST_PART", 64)
    monkeypatch.setattr(inputs, "_PARTS", 4)
    (source := tmp_path / "in").mkdir()
    expected = write_corpus(source / "a.jsonl", 20)
    (source / "b.jsonl.gz").write_bytes(gzip.compress((source / "a.jsonl").read_bytes()))
    before = shards(prepare(source, tmp_path / "out", part_bytes=None))
    more = write_corpus(source / "c.jsonl", 300)
    store = prepare(source, tmp_path / "out", part_bytes=None, update=True)
    assert before < shards(store)
    assert texts(store) == expected * 2 + more


@pytest.mark.slow
def test_a_killed_update_leaves_the_old_store_whole_and_resumes(tmp_path):
    (source := tmp_path / "in").mkdir()
    old = write_corpus(source / "a.jsonl", 6)
    kept = shards(prepare(source, tmp_path / "out"))
    new = old + write_corpus(source / "b.jsonl", 3)
    replaced = []
    for out in fail_at_each_write(f"prepare({str(source)!r}, out, update=True)", tmp_path / "out", "kill", step=2):
        (left := bw.open(out)).verify()
        assert texts(left) in (old, new)
        replaced.append(texts(left) == new)
        (store := prepare(source, out, update=True)).verify()
        assert texts(store) == new and kept < shards(store) and not litter(store)
    assert replaced == sorted(replaced) and not replaced[0] and replaced[-1]


def test_a_file_system_without_links_gets_copies(source, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EPERM, "no links here")

    before = shards(prepare(source, tmp_path / "out"))
    write_corpus(source / "zzz.jsonl", 1)
    monkeypatch.setattr(os, "link", refuse)
    (store := prepare(source, tmp_path / "out", update=True)).verify()
    assert redone(store, before) == ["zzz"]


def test_what_cannot_be_taken_over_is_made_again_with_the_reason(source, tmp_path):
    prepare(source, tmp_path / "code", transform=lambda record: record)
    with pytest.warns(bw.BatchwrightWarning, match="every file again.*without transform_version"):
        assert set(texts(prepare(source, tmp_path / "code", transform=lambda r: {"text": "x"}, update=True))) == {"x"}
    parts = next(prepare(source, tmp_path / "out").path.glob("build-*/parts.json"))
    parts.write_bytes(parts.read_bytes().replace(b'"reached":[3', b'"reached":[4'))
    write_corpus(source / "zzz.jsonl", 1)
    with pytest.warns(bw.BatchwrightWarning, match="every file again.*no record of its parts"):
        store = prepare(source, tmp_path / "out", update=True)
    assert facts(store) == facts(prepare(source, tmp_path / "fresh"))


def test_an_update_of_unchanged_files_starts_no_worker(source, tmp_path, monkeypatch):
    before = shards(prepare(source, tmp_path / "out"))
    monkeypatch.setattr(pool, "_WORTH_WORKERS", 0)
    monkeypatch.setattr(pool, "_Worker", lambda threads: pytest.fail("a worker was started"))
    assert shards(prepare(source, tmp_path / "out", update=True, workers=3)) == before


def test_an_update_never_mixes_settings(source, tmp_path):
    before = shards(prepare(source, tmp_path / "out"))
    write_corpus(source / "zzz.jsonl", 1)
    with pytest.raises(bw.StoreError, match="another special_tokens"):
        prepare(source, tmp_path / "out", update=True, special_tokens="parse")
    assert not before & shards(prepare(source, tmp_path / "out", update=True, special_tokens="parse", overwrite=True))


def test_an_update_removes_documents_only_when_asked(source, tmp_path):
    out = tmp_path / "out"
    prepare(source, out)
    (source / "010.jsonl").rename(source / "011.jsonl")
    assert len(prepare(source, out, update=True)) == 36
    before = shards(bw.open(out))
    (source / "000.jsonl").unlink()
    with pytest.raises(bw.StoreError, match=r"would remove 3 documents of 1 file .*000\.jsonl.*overwrite=True"):
        prepare(source, out, update=True)
    write_corpus(tmp_path / "other.jsonl", 1)
    for other in (tmp_path / "other.jsonl", [{"text": "a"}]):
        with pytest.raises(bw.StoreError, match="would remove 36 documents"):
            prepare(other, out, update=True)
    assert len(bw.open(out)) == 36
    store = prepare(source, out, update=True, overwrite=True)
    assert len(store) == 33 and redone(store, before) == ["011", "020"]


def test_an_update_from_records_must_hold_the_old_ones(tmp_path):
    records = [{"text": word} for word in "abcd"]
    prepare(records[:1], tmp_path)
    prepare(records[:2], tmp_path, update=True)
    with pytest.raises(bw.StoreError, match=r"would remove 2 documents.*overwrite=True"):
        prepare(records[2:], tmp_path, update=True)
    assert texts(bw.open(tmp_path)) == ["a", "b"]
    assert texts(prepare(records[2:], tmp_path, update=True, overwrite=True)) == ["c", "d"]


@pytest.mark.filterwarnings("error::batchwright.BatchwrightWarning")
def test_classes_keep_their_numbers_through_an_update(tmp_path):
    files = [write_jsonl(tmp_path / f"{name}.jsonl", [{"text": "a", "label": name}]) for name in "czb"]
    prepare(files[:2], tmp_path / "out", schema="classification")
    store = prepare(files, tmp_path / "out", schema="classification", update=True)
    store.verify()
    assert list(store.label_names) == ["c", "z", "b"]
    assert bw.Loader(bw.pad(store), 3, shuffle=False)[0]["labels"].tolist() == [2, 0, 1]


@pytest.mark.filterwarnings("ignore::batchwright.BatchwrightWarning")
def test_an_update_without_a_version_follows_a_renamed_file(source, tmp_path):
    prepare(source, tmp_path / "out", transform=dict)
    (source / "000.jsonl").rename(source / "001.jsonl")
    assert prepare(source, tmp_path / "out", transform=dict, update=True).origin(0).file.endswith("001.jsonl")
