"""Cutting files into spans that can be read on their own, and reading one."""

from collections.abc import Collection, Generator, Iterator
from dataclasses import replace

from batchwright._engine.core.errors import InputError
from batchwright._engine.core.ledger import Ledger, RecordError
from batchwright._engine.core.notices import Notice
from batchwright._engine.core.urls import is_url
from batchwright._engine.readers import json_arrays, json_lines, parquet, tables, text_files
from batchwright._engine.readers.locations import can_seek, open_file
from batchwright._engine.readers.model import BATCH_BYTES, InputFile, ReadOptions, Records, Span
from batchwright._engine.readers.streams import open_text, unpacked_copy


def split_source(source: InputFile, target_bytes: int, options: ReadOptions) -> list[Span]:
    whole = [Span(source, source.size)]
    if source.size <= target_bytes:
        return whole
    if source.format == "parquet":
        return parquet.split(source, target_bytes, options)
    if source.format == "arrayrecord":
        from batchwright._engine.readers import array_records

        return whole if _needs_copy(source) else array_records.split(source, target_bytes, options)
    if not _has_a_record_a_line(source, options) or not can_seek(source, options):
        return whole
    starts = range(0, source.size, target_bytes)
    return [Span(source, min(target_bytes, source.size - start), start, start + target_bytes) for start in starts]


def records_before(span: Span, options: ReadOptions) -> int:
    """The lines or rows of the file that lie before the span. It may read them all, so it is for errors only."""
    if span.start == 0 or span.source.format == "arrayrecord":
        return span.start
    if span.source.format == "parquet":
        return parquet.rows_before(span, options)
    with open_file(span.source, options) as file:
        sizes = (min(BATCH_BYTES, span.start - 1 - done) for done in range(0, span.start - 1, BATCH_BYTES))
        return 1 + sum(file.read(size).count(b"\n") for size in sizes)


def read_span(
    span: Span, options: ReadOptions, wanted: Collection[str] | None, ledger: Ledger
) -> Generator[Records, None, None]:
    """`wanted` holds the `column_key`s that are needed; columnar formats may leave out the others."""
    skipped, is_empty = ledger.counts[Notice.SKIPPED_RECORDS], span.stop is None
    for records in _read(span, options, wanted, ledger):
        is_empty &= not records.values
        yield records
    ledger.count(Notice.EMPTY_FILES, is_empty and skipped == ledger.counts[Notice.SKIPPED_RECORDS])


def _read(span: Span, options: ReadOptions, wanted: Collection[str] | None, ledger: Ledger) -> Iterator[Records]:
    kind = span.source.format
    if kind == "parquet":
        yield from parquet.read(span, options, wanted, ledger)
    elif kind == "arrayrecord":
        yield from _read_array_records(span, options, wanted, ledger)
    else:
        with open_text(span, options, ledger) as stream:
            if kind == "text":
                yield from text_files.read(stream)
            elif kind in ("csv", "tsv"):
                yield from tables.read(stream)
            elif kind == "jsonl" and (span.stop is not None or json_lines.holds_lines(stream.head, in_doubt=True)):
                yield from json_lines.read(stream)
            else:
                yield from json_arrays.read(stream)


def _read_array_records(
    span: Span, options: ReadOptions, wanted: Collection[str] | None, ledger: Ledger
) -> Iterator[Records]:
    from batchwright._engine.readers import array_records

    if not _needs_copy(span.source):
        yield from array_records.read(span, options, wanted, ledger)
        return
    with unpacked_copy(span.source, options) as copy:
        local = replace(span.source, path=str(copy), compression=None, private=None)
        try:
            yield from array_records.read(replace(span, source=local), options, wanted, ledger)
        except RecordError:
            raise
        except InputError as error:
            raise InputError(str(error).replace(local.path, span.source.path)) from None


def _needs_copy(source: InputFile) -> bool:
    """The ArrayRecord library reads local paths alone."""
    return bool(source.compression or source.private or is_url(source.path))


def _has_a_record_a_line(source: InputFile, options: ReadOptions) -> bool:
    """And whether each LF in the stored bytes ends a line."""
    if source.format != "jsonl" and (source.format, options.split) != ("text", "line"):
        return False
    with open_text(Span(source, source.size), options, Ledger()) as stream:
        is_lines = source.format == "text" or json_lines.holds_lines(stream.head, in_doubt=True)
        # Only a whole file can be counted as empty.
        return stream.is_verbatim and is_lines and bool(stream.head.decode(errors="replace").strip())
