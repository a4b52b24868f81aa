"""Cutting files into spans that can be read on their own, and reading one."""

from collections.abc import Collection, Generator, Iterable, Iterator
from dataclasses import replace

from batchwright._engine.core.errors import InputError
from batchwright._engine.core.ledger import Ledger, RecordError
from batchwright._engine.core.notices import Notice
from batchwright._engine.readers import (
    arrow_files,
    blocks,
    json_arrays,
    json_lines,
    message_lists,
    parquet,
    spreadsheets,
    tables,
    text_files,
)
from batchwright._engine.readers.locations import can_seek, open_file
from batchwright._engine.readers.model import BATCH_BYTES, InputFile, ReadOptions, Records, Span
from batchwright._engine.readers.nested import with_roots
from batchwright._engine.readers.streams import needs_copy, open_text, unpacked_copy

_TEXT_FORMATS = ("jsonl", "json", "csv", "tsv", "text")
# Text usually shrinks to about a quarter.
_USUAL_RATIO = 4
# One process unpacks for about this many workers. A job with more files than that is faster with a worker for each.
_FEW_FILES = 6


def is_large_share(source: InputFile, total_bytes: int) -> bool:
    """Whether a job would wait for this file, if one worker had to read all of it."""
    return source.size * _FEW_FILES > total_bytes


def split_source(source: InputFile, target_bytes: int, options: ReadOptions, deal: bool = False) -> Iterable[Span]:
    """With `deal`, text that cannot be read by ranges is read here, lazily, and its spans bring it along."""
    whole = [Span(source, source.size)]
    if source.format in _TEXT_FORMATS:
        if source.size > target_bytes and _has_a_record_a_line(source, options) and can_seek(source, options):
            starts = range(0, source.size, target_bytes)
            return [Span(source, min(target_bytes, source.size - at), at, at + target_bytes) for at in starts]
        is_large = source.size * (_USUAL_RATIO if source.compression else 1) > target_bytes
        return blocks.deal(source, target_bytes, options) if deal and is_large else whole
    if source.size <= target_bytes:
        return whole
    if source.format == "parquet":
        return parquet.split(source, target_bytes, options)
    if source.format == "arrow":
        return arrow_files.split(source, target_bytes, options)
    if source.format == "arrayrecord" and not needs_copy(source):
        from batchwright._engine.readers import array_records

        return array_records.split(source, target_bytes, options)
    return whole


def records_before(span: Span, options: ReadOptions) -> int:
    """What to add to the numbers of a span's records. It may read all before the span, so it is for errors only."""
    source = span.source
    if span.start == 0 or source.format == "arrayrecord":
        return span.start
    if source.format == "parquet":
        return parquet.rows_before(span, options)
    if source.format == "arrow":
        return arrow_files.rows_before(span, options)
    if _is_numbered_from_the_top(span):
        return 0
    if span.block is not None:
        with open_text(Span(source, source.size), options, Ledger()) as stream:
            return json_arrays.count_records(stream, span.start)
    with open_file(source, options) as file:
        sizes = (min(BATCH_BYTES, span.start - 1 - done) for done in range(0, span.start - 1, BATCH_BYTES))
        return 1 + sum(file.read(size).count(b"\n") for size in sizes)


def read_span(
    span: Span, options: ReadOptions, wanted: Collection[str] | None, ledger: Ledger
) -> Generator[Records, None, None]:
    """`wanted` holds the `column_key`s that are needed; columnar formats may leave out the others."""
    skipped, is_empty = ledger.counts[Notice.SKIPPED_RECORDS], span.is_whole
    for records in _read(span, options, wanted, ledger):
        is_empty &= not records.values
        yield replace(records, reached=0) if _is_numbered_from_the_top(span) else records
    ledger.count(Notice.EMPTY_FILES, is_empty and skipped == ledger.counts[Notice.SKIPPED_RECORDS])


def _is_numbered_from_the_top(span: Span) -> bool:
    return span.block is not None and span.source.unit == "line"


def _read(span: Span, options: ReadOptions, wanted: Collection[str] | None, ledger: Ledger) -> Iterator[Records]:
    kind = span.source.format
    if kind in _TEXT_FORMATS:
        return _read_text(span, options, ledger)
    if kind == "excel":
        return spreadsheets.read(span, options, ledger)
    if kind == "webdataset":
        from batchwright._engine.readers import tars

        return tars.read(span, options, ledger)
    read = {"parquet": parquet.read, "arrow": arrow_files.read, "arrayrecord": _read_array_records}[kind]
    return read(span, options, None if wanted is None else with_roots(wanted), ledger)


def _read_text(span: Span, options: ReadOptions, ledger: Ledger) -> Iterator[Records]:
    with open_text(span, options, ledger) as stream:
        if span.source.format == "text":
            yield from text_files.read(stream)
        elif span.source.format in ("csv", "tsv"):
            yield from tables.read(stream)
        else:
            for records in (json_lines if json_lines.is_lines(stream) else json_arrays).read(stream):
                yield message_lists.with_columns(records)


def _read_array_records(
    span: Span, options: ReadOptions, wanted: Collection[str] | None, ledger: Ledger
) -> Iterator[Records]:
    from batchwright._engine.readers import array_records

    if not needs_copy(span.source):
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


def _has_a_record_a_line(source: InputFile, options: ReadOptions) -> bool:
    """And whether each LF in the stored bytes ends a line."""
    if source.format != "jsonl" and (source.format, options.split) != ("text", "line"):
        return False
    with open_text(Span(source, source.size), options, Ledger()) as stream:
        is_lines = source.format == "text" or json_lines.holds_lines(stream.head, in_doubt=True)
        # Only a whole file can be counted as empty.
        return stream.is_verbatim and is_lines and bool(stream.head.decode(errors="replace").strip())
