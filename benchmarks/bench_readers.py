"""Reading records, beside a bare loop over the usual library that checks and counts nothing."""

import csv
import gzip
import json
import random
from collections import deque
from functools import partial

import msgspec

from batchwright._engine.core.counters import Counters
from batchwright._engine.readers.base import ReadOptions, Span
from batchwright._engine.readers.discover import find_sources
from batchwright._engine.readers.spans import read_span
from benchmarks.harness import SMOKE, WORK, Result, best_seconds


def ours(path):
    options = ReadOptions()
    [source] = find_sources([str(path)], options)
    for batch in read_span(Span(source, source.size), options, None, Counters()):
        yield from batch.values


def json_lines(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        yield from map(msgspec.json.Decoder().decode, file)


def json_array(path):
    return json.loads(path.read_bytes())


def table(path):
    with path.open(newline="", encoding="utf-8") as file:
        yield from csv.DictReader(file)


def drain(reader, path):
    deque(reader(path), maxlen=0)


def run():
    choose = random.Random(0)
    words = [*(f"word{n}" for n in range(2000)), "café", '"so"', "and,", "end.\n"]
    records = [
        {"id": str(n), "text": " ".join(choose.choices(words, k=choose.randint(20, 500)))}
        for n in range(100 if SMOKE else 20_000)
    ]
    folder = WORK / "readers"
    folder.mkdir(parents=True, exist_ok=True)
    lines = msgspec.json.Encoder().encode_lines(records)
    (folder / "a.jsonl").write_bytes(lines)
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(lines, 1))
    (folder / "a.json").write_bytes(msgspec.json.encode(records))
    with (folder / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([records[0].keys(), *(record.values() for record in records)])
    for name, work, peer_name, peer in (
        ("a.jsonl", "JSON Lines", "msgspec, line by line", json_lines),
        ("a.jsonl.gz", "gzipped JSON Lines", "gzip and msgspec", json_lines),
        ("a.json", "a JSON array", "json.loads, all in memory", json_array),
        ("a.csv", "CSV", "csv.DictReader", table),
    ):
        path = folder / name
        assert list(ours(path)) == list(peer(path)) == records
        own, other = best_seconds(partial(drain, ours, path), partial(drain, peer, path))
        speeds = [f"{len(lines) / seconds / 1e6:,.0f} MB/s" for seconds in (own, other)]
        yield Result(f"Read {work}", speeds[0], peer_name, speeds[1], other / own)
