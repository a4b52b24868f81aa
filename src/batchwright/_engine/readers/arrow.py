"""Arrow and Parquet files, by batches or row groups, and only the columns that are needed."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from batchwright._engine.core.errors import brief
from batchwright._engine.core.ragged import Ragged, Texts
from batchwright._engine.readers.base import (
    BATCH_BYTES,
    Bad,
    Bulk,
    FileError,
    InputFile,
    Item,
    Reading,
    ReadOptions,
    Span,
    TextRecords,
    even_spans,
)
from batchwright._engine.readers.files import (
    FETCH_AGAIN,
    can_seek,
    check_expansion,
    detect_compression,
    explained,
    is_plain_local,
    local_path,
    open_file,
    unpacked_copy,
)
from batchwright._engine.readers.memory import UNREADABLE_VALUE, as_rows, check_column_names

_FILE_MAGIC, _END_OF_STREAM = b"ARROW1", b"\xff\xff\xff\xff\0\0\0\0"
_FIRST_ROWS, _MOST_ROWS = 8, 1024
_LEAST_IN_BULK = 1 << 15  # Bytes. Smaller batches are better joined.


def read(reading: Reading) -> Iterator[Item]:
    with _opened(reading.span.source, reading.options) as table:
        check_column_names(table.names, reading.span.source.path)
        unread = {name for name in table.names if not reading.wants(name)}
        # A table without columns would have no rows.
        chosen = [name for name in table.names if name not in unread] or table.names[:1]
        blank = dict.fromkeys(table.names if unread else ())  # If a column is missing, the message lists the others.
        number = 0
        for batch in table.batches(reading, chosen, unread):
            yield from _numbered_rows(batch, number, blank, reading)
            number += batch.num_rows


def split(source: InputFile, target_bytes: int, options: ReadOptions) -> list[Span]:
    """No spans if each worker would have to copy the whole file."""
    if source.format == "parquet":
        with open_file(source, options) as file:
            if _needs_copy(file, source, options):
                return []
    elif not is_plain_local(source):
        return []
    with _opened(source, options) as table:
        return table.spans(source, target_bytes)


def records_before(span: Span, options: ReadOptions) -> int:
    with _opened(span.source, options) as table:
        return table.rows_before(span.start)


@contextmanager
def _opened(source: InputFile, options: ReadOptions) -> Iterator["_Arrow | _Parquet"]:
    """The open file. pyarrow's complaints about its content become a `FileError`, and the system's errors pass."""
    import pyarrow

    with ExitStack() as stack:
        if source.format == "parquet":
            file = stack.enter_context(open_file(source, options))
            if _needs_copy(file, source, options):
                file = stack.enter_context(Path(stack.enter_context(unpacked_copy(source, options))).open("rb"))
        else:
            path = stack.enter_context(local_path(source, options))
            with explained(source.location):
                file = stack.enter_context(pyarrow.memory_map(path))
        try:
            yield _Parquet(file) if source.format == "parquet" else _Arrow(file)
        except (pyarrow.ArrowException, UnicodeError, OSError) as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            kind, reason = source.format.capitalize(), brief(str(error).strip(), 200)
            raise FileError(f"it is damaged, or is not {kind} ({reason}). {FETCH_AGAIN}") from None


def _needs_copy(parquet: IO[bytes], source: InputFile, options: ReadOptions) -> bool:
    """Whether the file is compressed or its server sends no ranges, so that it cannot be read from its end."""
    return bool(detect_compression(parquet.read(16), source)) or not can_seek(source, options)


class _Arrow:
    """A mapped Arrow file, or a stream as `datasets` saves it. Passing over a batch reads only its header."""

    def __init__(self, file: Any) -> None:
        import pyarrow.ipc

        self._has_index = file.read_at(len(_FILE_MAGIC), 0) == _FILE_MAGIC
        self._reader = pyarrow.ipc.open_file(file) if self._has_index else pyarrow.ipc.open_stream(file)
        self.names: list[str] = self._reader.schema.names
        # Arrow takes a stream that ends between two batches for a whole one.
        if not self._has_index and file.read_at(8, file.size() - 8) != _END_OF_STREAM:
            raise FileError(f"it lacks the mark that ends an Arrow stream, so it may be cut short. {FETCH_AGAIN}")

    def batches(self, reading: Reading, chosen: list[str], unread: set[str]) -> Iterator[Any]:
        """The `chosen` columns, in batches of about `BATCH_BYTES`. The filled cells of the `unread` are counted."""
        for whole in self._stored_batches(reading.span.start, reading.span.stop):
            whole.validate(full=True)  # Arrow trusts a file's offsets, and would read beyond its buffers.
            for name in filter(unread.__contains__, self.names):
                reading.counters.ignore("column", name, self._filled_cells(whole.column(name)))
            batch = whole.select(chosen)
            row_bytes = batch.nbytes // max(batch.num_rows, 1)
            step = max(1, min(_MOST_ROWS, BATCH_BYTES // max(row_bytes, 1)))
            for start in range(0, batch.num_rows, step):
                reading.consumed += row_bytes * min(step, batch.num_rows - start)
                yield batch.slice(start, step)

    def spans(self, source: InputFile, target_bytes: int) -> list[Span]:
        total = self._reader.num_record_batches if self._has_index else sum(1 for _ in self._reader)
        return even_spans(source, total, target_bytes)

    def rows_before(self, start: int) -> int:
        return sum(batch.num_rows for batch in self._stored_batches(0, start))

    def _stored_batches(self, start: int, stop: int | None) -> Iterator[Any]:
        if self._has_index:
            return map(self._reader.get_batch, range(self._reader.num_record_batches)[start:stop])
        return islice(self._reader, start, stop)

    @staticmethod
    def _filled_cells(column: Any) -> int:
        if hasattr(column, "value_lengths"):
            return sum(map(bool, column.value_lengths().to_pylist()))
        return int(len(column) - column.null_count)


class _Parquet:
    """A Parquet file, with the methods of `_Arrow`. Its spans are ranges of row groups."""

    def __init__(self, file: Any) -> None:
        import pyarrow.parquet

        # Without a buffer size, a whole column of a row group is read at once.
        self._file = pyarrow.parquet.ParquetFile(
            file, buffer_size=BATCH_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        self._footer = self._file.metadata
        self.names: list[str] = self._file.schema_arrow.names

    def batches(self, reading: Reading, chosen: list[str], unread: set[str]) -> Iterator[Any]:
        groups = range(self._footer.num_row_groups)[reading.span.start : reading.span.stop]
        rows, total = 0, sum(self._footer.row_group(index).num_rows for index in groups)
        for index in groups:
            group = self._footer.row_group(index)
            for name, filled in self._filled_cells(group, unread).items():
                reading.counters.ignore("column", name, filled)
            stored, expanded = self._sizes(group, chosen)
            check_expansion(expanded, stored)
            most = max(1, min(_MOST_ROWS, BATCH_BYTES * group.num_rows // max(expanded, 1)))
            for batch in self._file.iter_batches(min(_FIRST_ROWS, most), [index], chosen, use_threads=False):
                rows += batch.num_rows
                reading.consumed = reading.span.size * rows // max(total, 1)
                yield batch
                # A dictionary hides how large the rows are, so the batches grow only while they stay small.
                fitting = BATCH_BYTES * batch.num_rows // max(batch.nbytes, 1)
                self._file.reader.set_batch_size(max(1, min(most, fitting, 4 * batch.num_rows)))
        if rows != total:
            raise FileError(f"it holds {rows:,} rows where its footer says {total:,}. {FETCH_AGAIN}")

    def spans(self, source: InputFile, target_bytes: int) -> list[Span]:
        spans, start, size = [], 0, 0
        for index in range(self._footer.num_row_groups):
            stored, _ = self._sizes(self._footer.row_group(index), self.names)
            if size and size + stored > target_bytes:
                spans.append(Span(source, size, start, index))
                start, size = index, 0
            size += stored
        return (
            [*spans, Span(source, size, start, self._footer.num_row_groups)] if spans and self._footer.num_rows else []
        )

    def rows_before(self, start: int) -> int:
        return sum(self._footer.row_group(index).num_rows for index in range(start))

    @staticmethod
    def _sizes(group: Any, names: list[str]) -> tuple[int, int]:
        """The stored and the expanded bytes of these columns of a row group."""
        prefixes = tuple(f"{name}." for name in names)
        parts = [
            part
            for part in map(group.column, range(group.num_columns))
            if f"{part.path_in_schema}.".startswith(prefixes)
        ]
        return sum(part.total_compressed_size for part in parts), sum(part.total_uncompressed_size for part in parts)

    def _filled_cells(self, group: Any, names: set[str]) -> Counter[str]:
        """The filled cells of these columns, going by the footer. A nested one is as filled as its fullest part."""
        filled: Counter[str] = Counter()
        for index, part in enumerate(map(group.column, range(group.num_columns if names else 0))):
            name = part.path_in_schema if part.path_in_schema in names else part.path_in_schema.partition(".")[0]
            if name in names and str(self._footer.schema.column(index).logical_type) != "Null":
                # An empty list counts as a null, and so does a null within a list.
                nulls = (part.statistics and part.statistics.null_count) or 0
                filled[name] = max(filled[name], group.num_rows - nulls, int(part.num_values > nulls))
        return filled


def _numbered_rows(batch: Any, before: int, blank: dict[str, None], reading: Reading) -> Iterator[Item]:
    """The rows that follow row `before`, each with the columns in `blank` too."""
    import pyarrow

    options, counters = reading.options, reading.counters
    size, column = batch.nbytes // max(batch.num_rows, 1), options.text_column
    is_within = batch.nbytes <= options.max_record_bytes
    texts = texts_in_arrow(batch, column) if column and is_within and batch.nbytes >= _LEAST_IN_BULK else None
    rows: list[Any] | None = None
    if is_within:
        rest = (
            batch.set_column(batch.schema.get_field_index(column), column, pyarrow.nulls(len(texts)))
            if texts
            else batch
        )
        with suppress(*UNREADABLE_VALUE):
            rows = as_rows(rest, counters)
    if rows is None:  # Find out which rows are bad.
        rows, texts = [_single_row(batch.slice(index, 1), reading) for index in range(batch.num_rows)], None
    if blank:
        rows = [row if isinstance(row, Bad) else blank | row for row in rows]
    if column and texts:
        yield before + len(rows), Bulk(TextRecords(column, texts, rows)), batch.nbytes
    else:
        yield from ((number, row, size) for number, row in enumerate(rows, before + 1))


def _single_row(row: Any, reading: Reading) -> dict[str, Any] | Bad:
    try:
        # A slice of a dictionary column counts the whole dictionary.
        size = sum((cell.dictionary_decode() if hasattr(cell, "dictionary") else cell).nbytes for cell in row.columns)
        if size > reading.options.max_record_bytes:
            return Bad(reading.options.too_large())
        return as_rows(row, reading.counters)[0]
    except UNREADABLE_VALUE as error:
        return Bad(f"a value cannot be read ({brief(str(error), 120)})")


def texts_in_arrow(batch: Any, column: str) -> Texts | None:
    """A copy of a column of an Arrow batch. None if it holds anything else, a null, or bytes that are not UTF-8."""
    import pyarrow

    if column not in batch.schema.names:
        return None
    cells = batch.column(column)
    if cells.type not in (pyarrow.string(), pyarrow.large_string()) or cells.null_count:
        return None
    try:
        cells.validate(full=True)
    except pyarrow.ArrowInvalid:
        return None
    _, borders, content = cells.buffers()
    offset_type = np.int32 if cells.type == pyarrow.string() else np.int64
    offsets = np.frombuffer(borders, offset_type, cells.offset + len(cells) + 1)[cells.offset :].astype(np.int64)
    return Texts(Ragged(np.frombuffer(content or b"", np.uint8)[offsets[0] : offsets[-1]].copy(), offsets - offsets[0]))
