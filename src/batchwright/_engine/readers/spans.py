"""Cutting files into spans that can be read on their own, and reading one."""

import bz2
import csv
import gzip
import io
import json
import lzma
from collections.abc import Collection, Generator, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import msgspec

from batchwright._engine.core.errors import InputError
from batchwright._engine.core.ledger import Ledger
from batchwright._engine.readers import tables
from batchwright._engine.readers.model import BATCH_BYTES, ReadOptions, Records, Source, Span, column_key
from batchwright._engine.readers.streams import open_text

# What each of the readers' counts means, as "<count> <text>".
NOTICES: dict[str, str] = {}


def split_source(source: Source, target_bytes: int, options: ReadOptions) -> list[Span]:
    if source.format != "jsonl" or source.compression or source.size <= target_bytes:
        return [Span(source, source.size)]
    starts = range(0, source.size, target_bytes)
    return [Span(source, min(target_bytes, source.size - start), start, start + target_bytes) for start in starts]


def records_before(span: Span, options: ReadOptions) -> int:
    """The lines or rows of the file that lie before the span. It may read them all, so it is for errors only."""
    if span.start == 0:
        return 0
    with Path(span.source.path).open("rb") as file:
        return file.read(span.start - 1).count(b"\n") + 1


def read_span(
    span: Span, options: ReadOptions, wanted: Collection[str] | None, ledger: Ledger
) -> Generator[Records, None, None]:
    """`wanted` holds the `column_key`s that are needed; columnar formats may leave out the others."""
    source = span.source
    if source.format in ("csv", "tsv"):
        with open_text(span, options, ledger) as stream:
            yield from tables.read(stream)
        return
    try:
        with Path(source.path).open("rb") as raw:
            file = _decompressed(raw, source.compression)
            if source.format == "jsonl":
                yield from _jsonl(file, span, ledger)
            else:
                yield from _batched(_whole(file, source, options, wanted))
    except (OSError, EOFError, ValueError, csv.Error) as error:
        raise InputError(f"{source.path}: {error}") from None


def _decompressed(raw: IO[bytes], compression: str | None) -> Any:
    if compression == "zstd":
        import zstandard

        return io.BufferedReader(zstandard.ZstdDecompressor().stream_reader(raw, read_across_frames=True))
    openers: dict[str, Any] = {"gzip": gzip.open, "bz2": bz2.open, "xz": lzma.open}
    return openers[compression](raw) if compression else raw


def _jsonl(file: IO[bytes], span: Span, ledger: Ledger) -> Iterator[Records]:
    position, number, decode = span.start, 0, msgspec.json.Decoder().decode
    if position:
        file.seek(position - 1)
        position += len(file.readline()) - 1
    while span.stop is None or position < span.stop:
        chunk = file.read(BATCH_BYTES if span.stop is None else min(BATCH_BYTES, span.stop - position))
        if not chunk:
            break
        if not chunk.endswith(b"\n"):
            chunk += file.readline()
        position += len(chunk)
        values, numbers = [], []
        for line in chunk.removesuffix(b"\n").split(b"\n"):
            number += 1
            try:
                values.append(decode(line))
            except (ValueError, msgspec.DecodeError):
                if not line.strip():
                    continue
                try:
                    values.append(json.loads(line))
                except ValueError as error:
                    ledger.reject(number, f"this is not JSON ({error})")
                    continue
            numbers.append(number)
        yield Records(values, numbers, number, min(position - span.start, span.size))


def _whole(file: IO[bytes], source: Source, options: ReadOptions, wanted: Collection[str] | None) -> Iterator[Any]:
    if source.format == "parquet":
        import pyarrow.parquet

        parquet = pyarrow.parquet.ParquetFile(file)
        names = [name for name in parquet.schema_arrow.names if wanted and column_key(name) in wanted] or None
        for batch in parquet.iter_batches(256, columns=names):
            yield from batch.to_pylist()
        return
    text = io.TextIOWrapper(file, options.encoding or "utf-8-sig", newline="")
    if source.format == "json":
        yield from json.load(text)
    elif source.format == "text":
        yield {"text": text.read().replace("\r\n", "\n")}
    else:
        yield from csv.DictReader(text, delimiter=options.delimiter or ("\t" if source.format == "tsv" else ","))


def _batched(records: Iterable[Any]) -> Iterator[Records]:
    values = list(records)
    yield Records(values, list(range(1, len(values) + 1)), len(values))
