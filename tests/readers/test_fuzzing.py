"""Damaged tables and JSON give only our own errors, and the same result however the file is shared out.

FUZZ_SEEDS=20000 makes a long run of it.
"""

import csv
import gzip
import io
import json
import os
import random

import pytest

from batchwright._engine.core.errors import InputError
from batchwright._engine.readers import dialect

SEEDS = range(int(os.environ.get("FUZZ_SEEDS", 100)))
WORDS = ["a", "word", "é", "日本", " ", ",", ";", "\t", "\n", "\r\n", '"', "\\", "[", "]", "{", "}", ":", "12"]
DAMAGE = [*(word.encode() for word in WORDS), b"\0", b"\xff", b"\xe9", b"\r", b"\xef\xbb\xbf", b"[" * 2000, b'""', b""]


def some_text(choose):
    return "".join(choose.choices(WORDS[: choose.choice([5, 9, len(WORDS)])], k=choose.randint(0, 8)))


def some_records(choose):
    return [{"text": some_text(choose), "id": choose.choice([n, [n, {}]])} for n in range(choose.randint(1, 25))]


def table(choose):
    delimiter, text = choose.choice(",,;\t\t"), io.StringIO()
    rows = [["text", "id"], *(record.values() for record in some_records(choose))]
    quoting = choose.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=choose.choice(["\n", "\r\n"])).writerows(rows)
    settings = choose.choice([{}, {}, {}, {"header_line": 0}, {"header_line": 2}, {"quoting": "none"}])
    return "a.tsv" if delimiter == "\t" else "a.csv", choose.choice(["", "Export\n\n"]) + text.getvalue(), settings


def array(choose):
    values = [some_records(choose) for _ in range(choose.randint(1, 2))]
    values = values if choose.random() < 0.7 else values[0]
    return choose.choice(["a.json", "a.jsonl"]), "\n".join(dumps(value, choose) for value in values), {}


def wrapper(choose):
    members = [("data", some_records(choose)), ("version", some_text(choose)), ("info", {"data": [1, 2]})]
    choose.shuffle(members)
    if choose.random() < 0.3:
        return "a.json", dumps({"result": dict(members)}, choose), choose.choice([{}, {"field": "result.data"}])
    return "a.json", dumps(dict(members), choose), choose.choice([{}, {"field": "data"}])


def lines(choose):
    content = "".join(json.dumps(record) + choose.choice(["\n", "\n\n", "\r\n\r\n"]) for record in some_records(choose))
    name, settings = choose.choice([("a.jsonl", {}), ("a.txt", {"split": "line"}), ("a.txt", {"split": "blank_line"})])
    return name + ".gz", content, settings


def dumps(value, choose):
    return json.dumps(value, indent=choose.choice([None, 1]), ensure_ascii=choose.random() < 0.5)


def damaged(content, choose):
    for _ in range(choose.choice([0, 1, 1, 2, 6])):
        at = choose.randint(0, len(content))
        content = content[:at] + choose.choice(DAMAGE) + content[at + choose.choice([0, 0, 1, 5, 200]) :]
    return content


def outcome(read, name, content, **settings):
    try:
        reading = read(name, content, **settings)
    except InputError as error:
        return str(error), 0
    return (repr(reading.values), reading.numbers, reading.bad, +reading.counts, reading.ignored), reading.spans


@pytest.mark.parametrize("make", [table, array, wrapper, lines])
def test_blocks_give_what_the_whole_file_gives(read, monkeypatch, make):
    monkeypatch.setattr(dialect, "_WINDOW_LINES", 6)
    shared_out = 0
    for seed in SEEDS:
        choose = random.Random(seed)
        monkeypatch.setattr("batchwright._engine.readers.spans._LARGEST_SEARCH", choose.choice([150, 1 << 26]))
        name, text, settings = make(choose)
        content = damaged(text.encode(choose.choice(["utf-8"] * 10 + ["utf-16", "cp1252"]), "replace"), choose)
        content = gzip.compress(content) if name.endswith(".gz") else content
        settings["max_record_bytes"] = choose.choice([30, 10_000, 10_000])
        whole, _ = outcome(read, name, content, **settings)
        dealt, spans = outcome(read, name, content, **settings, part_bytes=choose.randint(10, 120), deal=True)
        assert dealt == whole, (seed, content)
        shared_out += spans > 2
    assert shared_out > len(SEEDS) / 5


def test_a_wrapper_is_taken_off_wherever_the_chunks_end(read, small_chunks):
    for seed in SEEDS:
        choose = random.Random(seed)
        key, records = some_text(choose) or "data", some_records(choose)[:4]
        content = dumps({"before": some_records(choose)[:2], key: records, "after": some_text(choose)}, choose)
        with small_chunks(choose.randint(1, 40), head_bytes=1):
            reading = read("a.json", content, field=key)
        assert (reading.values, reading.bad, set(reading.ignored)) == (records, {}, {"before", "after"}), seed
