"""Whole jobs on one large file, which workers share, and on many small ones, which share a batch."""

import csv
import gzip
import io
import json

import pytest
import zstandard
from support import texts

from batchwright._engine.core.errors import BatchwrightWarning, InputError
from batchwright._engine.prepare.shard_task import Task

RECORDS = [{"text": f'Line {n},\n"café" \\ ]' + "x" * (n % 7)} for n in range(300)]


def as_csv(records):
    text = io.StringIO()
    csv.writer(text).writerows([["id", "text"], *([n, *record.values()] for n, record in enumerate(records))])
    return text.getvalue().encode()


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


WRITERS = {
    "a.jsonl.gz": lambda records: gzip.compress(as_lines(records), 0),
    "a.csv.zst": lambda records: zstandard.compress(as_csv(records), -5),
    "a.csv": as_csv,
    "a.json": lambda records: json.dumps(records, indent=1).encode(),
    "wrapped.json": lambda records: json.dumps({"version": 1, "data": records}).encode(),
}


def shards(store):
    return json.loads((store.path / "manifest.json").read_bytes())["shards"]


def origins(store):
    return [(origin.file, origin.record) for origin in map(store.origin, range(len(store)))]


@pytest.mark.parametrize("name", WRITERS)
def test_blocks_change_nothing_but_the_shards(tmp_path, prepare, name):
    path = tmp_path / name
    path.write_bytes(WRITERS[name]([*RECORDS[:250], {"text": 1, "more": 2}, *RECORDS[250:]]))
    stores, errors = [], set()
    for part_bytes in (None, 2500):
        with pytest.warns(BatchwrightWarning, match="Skipped 1 bad record"):
            stores.append(prepare(path, part_bytes=part_bytes, on_error="skip"))
        with pytest.raises(InputError) as error:
            prepare(path, part_bytes=part_bytes)
        errors.add(str(error.value))
    whole, dealt = stores
    assert texts(dealt) == [record["text"] for record in RECORDS]
    assert (len(shards(whole)), len(errors)) == (1, 1)
    assert len(shards(dealt)) > 3
    assert (dealt.fingerprint, dealt.stats, origins(dealt)) == (whole.fingerprint, whole.stats, origins(whole))


@pytest.mark.slow
def test_blocks_reach_other_processes(tmp_path, prepare):
    (path := tmp_path / "a.csv").write_bytes(as_csv(RECORDS))
    assert prepare(path, part_bytes=2500, workers=2).fingerprint == prepare(RECORDS).fingerprint


def test_a_job_resumes_at_the_first_block_that_is_not_done(tmp_path, prepare, monkeypatch):
    (path := tmp_path / "a.jsonl.gz").write_bytes(WRITERS["a.jsonl.gz"](RECORDS))
    run, starts = Task.__call__, []

    def interrupted_once(task, part, *rest):
        starts.append(part.spans[0].start)
        if len(starts) == 3:
            raise KeyboardInterrupt
        return run(task, part, *rest)

    monkeypatch.setattr(Task, "__call__", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        prepare(path, tmp_path / "out", part_bytes=2500)
    assert len(prepare(path, tmp_path / "out", part_bytes=2500)) == len(RECORDS)
    assert starts[3] == starts[2] > 0


def test_a_file_that_is_cut_short_never_becomes_a_store(tmp_path, prepare):
    (path := tmp_path / "a.jsonl.gz").write_bytes(WRITERS["a.jsonl.gz"](RECORDS * 200)[:-9])
    with pytest.raises(InputError, match=r"a\.jsonl\.gz: its gzip data is cut short"):
        prepare(path, part_bytes=500_000, on_error="skip")


def test_small_files_keep_their_origins_and_the_order_of_their_faults(tmp_path, prepare):
    good = '{"text": "a", "n": 1}\n'
    files = {
        "0.jsonl": good,
        "1.jsonl": '\n{"text": 5}\n' + good,
        "2.jsonl": "",
        "3.jsonl": good + "{oops\n",
        "4.csv": "text,n\nb,2\n",
        "5.jsonl": "\n" * 70_000 + good,
        "6.jsonl": good,
    }
    (folder := tmp_path / "in").mkdir()
    for name, content in files.items():
        (folder / name).write_text(content)
    with pytest.raises(InputError, match=r"1\.jsonl, line 2"):
        prepare(folder)
    with pytest.warns(BatchwrightWarning):
        store = prepare(folder, on_error="skip", metadata=["n"])
    places = [(str(file).rpartition("/")[2][0], record) for file, record in origins(store)]
    assert places == [("0", 1), ("1", 3), ("3", 1), ("4", 2), ("5", 70_001), ("6", 1)]
    assert [(bad.file[-7:], bad.record) for bad in store.skipped()] == [("1.jsonl", 2), ("3.jsonl", 2)]
    assert (store.metadata("n").tolist(), store.stats["empty_files"]) == ([1, 1, 1, 2, 1, 1], 1)


def test_paths_wrappers_and_tables_in_a_whole_job(tmp_path, prepare):
    tasks = [{"ask": "Q", "by": {"lang": "en"}, "tries": [{"said": "a"}, {"said": "b"}]}] * 2
    (path := tmp_path / "a.json").write_text(json.dumps({"train": tasks, "test": tasks[:1]}))
    settings = {"columns": {"prompt": "ask", "completion": "tries[].said"}, "metadata": ["by.lang"]}
    store = prepare(path, field="train", **settings)
    assert "'test'" in str(store.stats)
    assert texts(store) == ["Qa", "Qb"] * 2
    assert ([record for _, record in origins(store)], list(store.metadata("by.lang"))) == ([1, 1, 2, 2], ["en"] * 4)
    columns = {name: [task[name] for task in tasks] for name in tasks[0]}
    assert prepare(columns, **settings).fingerprint == store.fingerprint
