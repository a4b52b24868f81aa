import bz2
import gzip
import json
import lzma
import sys

import pytest
import zstandard
from support import run_python

import batchwright as bw
from batchwright._engine.readers import files

COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": lambda data: bz2.compress(data, 1),
    "xz": lambda data: lzma.compress(data, preset=0),
    "zst": zstandard.ZstdCompressor(write_checksum=True).compress,
}
FIRST, SECOND = b'{"text": "one"}\n{"te', b'xt": "two"}\n'
each_kind = pytest.mark.parametrize(("kind", "compress"), COMPRESSORS.items(), ids=COMPRESSORS)


@each_kind
def test_all_members_are_read_whatever_the_name(read, kind, compress):
    for name in (f"a.jsonl.{kind.upper()}", "a.jsonl", "a.json.gz"):
        reading = read(name, compress(FIRST) + compress(b"") + compress(SECOND), part_bytes=10)
        assert (reading.texts, reading.spans) == (["one", "two"], 1)


@each_kind
@pytest.mark.parametrize("size", [1 << 20, (3 << 20) + 1])
def test_output_larger_than_a_step(read, kind, compress, size):
    assert read(f"a.txt.{kind}", compress(b"a" * size) + compress(b"b")).texts == ["a" * size + "b"]


@each_kind
def test_every_truncation_is_an_error(read, kind, compress):
    first, second = compress(FIRST), compress(SECOND)
    for size in set(range(len(first + second))) - {len(first)}:
        with pytest.raises(bw.BatchwrightError, match=f"a.jsonl.{kind}: .* again"):
            read(f"a.jsonl.{kind}", (first + second)[:size])


@each_kind
def test_damage_is_an_error(read, kind, compress):
    first, second = compress(FIRST), compress(SECOND)
    flipped = second[:-6] + bytes([second[-6] ^ 255]) + second[-5:]
    for tail in (b"X" + second[1:], flipped, second + b"trailing garbage"):
        with pytest.raises(bw.BatchwrightError, match=r"damaged|cut short"):
            read(f"a.jsonl.{kind}", first + tail)


def test_what_the_tools_allow(read):
    skippable = b"\x50\x2a\x4d\x18\x02\0\0\0hi"
    assert read("a.txt.zst", skippable + zstandard.compress(b"a") + skippable).texts == ["a"]
    assert read("a.txt.xz", lzma.compress(b"a") + b"\0" * 8).texts == ["a"]
    assert read("a.jsonl.gz", FIRST + SECOND).texts == ["one", "two"]


def test_expansion_has_a_limit(read, monkeypatch):
    monkeypatch.setattr(files, "FREE_EXPANSION", 1 << 20)
    with pytest.raises(bw.BatchwrightError, match="decompress it first"):
        read("a.txt.zst", zstandard.compress(b"a" * (8 << 20)))


CAPPED = """
import json, resource, sys
import pyarrow.parquet, zstandard
from batchwright import BatchwrightError
from batchwright._engine.core.counters import Counters
from batchwright._engine.readers.base import ReadOptions, Span
from batchwright._engine.readers.discover import find_sources
from batchwright._engine.readers.spans import read_span

pyarrow.set_memory_pool(pyarrow.system_memory_pool())
used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + (160 << 20),) * 2)
for path, settings in json.loads(sys.argv[1]):
    options = ReadOptions(max_record_bytes=16 << 20, **settings)
    try:
        [source] = find_sources([path], options)
        batches = read_span(Span(source, source.size), options, None, Counters())
        print(sum(len(batch.values) for batch in batches))
    except BatchwrightError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="sets a memory cap as Linux does")
def test_under_a_memory_cap(tmp_path):
    """Each file expands to more than the 160 MiB that the process may add."""
    import pyarrow.parquet

    text = b"word " * 20_000
    record = b'{"text": "%s"}' % text
    cases = {
        "lines.jsonl": (b"", record + b"\n", b"", {}, "2000"),
        "array.json": (b"[", record + b",", record + b"]", {}, "2001"),
        "rows.csv": (b"n,text\n", b'1,"%s\n"\n' % text, b"", {}, "2000"),
        "paragraphs.txt": (b"", text + b"\n\n", b"", {"split": "blank_line"}, "2000"),
        "stretches.txt": (b"", text + b"--", b"", {"separator": "--"}, "2000"),
        "line.jsonl": (b'{"text": "', text, b"", {}, "max_record_bytes"),
        "string.json": (b'[{"text": "', text, b"", {}, "max_record_bytes"),
        "brackets.json": (b"", b"[" * 100_000, b"", {}, "max_record_bytes"),
        "cell.csv": (b'n,text\n1,"', text + b"\n", b"", {}, "max_record_bytes"),
        "file.txt": (b"", text, b"", {}, "max_record_bytes"),
    }
    jobs = []
    for name, (start, middle, end, settings, _) in cases.items():
        frames = zstandard.compress(start) + zstandard.compress(middle * 100) * 20 + zstandard.compress(end)
        (tmp_path / f"{name}.zst").write_bytes(frames)
        jobs.append((f"{tmp_path / name}.zst", settings))
    repeated = pyarrow.DictionaryArray.from_arrays([0] * 400, ["a" * 500_000])
    pyarrow.parquet.write_table(pyarrow.table({"text": repeated}), tmp_path / "a.parquet", store_schema=False)
    jobs.append((str(tmp_path / "a.parquet"), {}))
    printed = run_python("-c", CAPPED, json.dumps(jobs)).stdout.splitlines()
    for line, expected in zip(printed, [*(case[-1] for case in cases.values()), "400"], strict=True):
        assert line == expected or f"larger than {expected}" in line
