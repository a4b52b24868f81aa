"""Arrow's own files, in both its forms: the stream that `datasets` saves, and the file that is also called Feather."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice, pairwise
from typing import Any

from batchwright._engine.core.account import note_unread_column
from batchwright._engine.core.errors import brief
from batchwright._engine.core.ledger import Ledger
from batchwright._engine.readers.arrow_values import checked_rows
from batchwright._engine.readers.batching import Item, batched
from batchwright._engine.readers.locations import explained
from batchwright._engine.readers.model import BATCH_BYTES, FileError, InputFile, ReadOptions, Records, Span, column_key
from batchwright._engine.readers.streams import named, needs_copy, unpacked_copy

_FILE_MAGIC = b"ARROW1"
_MOST_ROWS = 1024
_FIX = "Fetch or write it again"


def split(source: InputFile, target_bytes: int, options: ReadOptions) -> list[Span]:
    """Ranges of record batches, of about `target_bytes` each if the batches are alike."""
    if needs_copy(source):
        return [Span(source, source.size)]
    with _opened(source, options) as reader:
        total = reader.num_record_batches if _has_index(reader) else sum(1 for _ in reader)
    count = min(total, -(-source.size // target_bytes))
    if count < 2:
        return [Span(source, source.size)]
    return [
        Span(source, source.size * stop // total - source.size * start // total, start, stop)
        for start, stop in pairwise(total * part // count for part in range(count + 1))
    ]


def rows_before(span: Span, options: ReadOptions) -> int:
    with _opened(span.source, options) as reader:
        return sum(batch.num_rows for batch in _batches(reader, 0, span.start))


def read(span: Span, options: ReadOptions, wanted: Collection[str] | None, ledger: Ledger) -> Iterator[Records]:
    with _opened(span.source, options) as reader:
        present = reader.schema.names
        chosen = [index for index, name in enumerate(present) if wanted is None or column_key(name) in wanted]
        blank = dict.fromkeys(present)  # If a column is missing, the message lists the others.
        number = passed = 0

        def records() -> Iterator[Item]:
            nonlocal number, passed
            for whole in _batches(reader, span.start, span.stop):
                whole.validate(full=True)  # Arrow trusts a file's offsets, and would read beyond its buffers.
                batch = whole.select(chosen or [0])
                for index in sorted(set(range(len(present))) - set(chosen)):
                    note_unread_column(ledger, present[index], _filled_cells(whole.column(index)))
                size = batch.nbytes // max(batch.num_rows, 1)
                step = max(1, min(_MOST_ROWS, BATCH_BYTES // max(size, 1)))
                for start in range(0, batch.num_rows, step):
                    for row in checked_rows(batch.slice(start, step), options, ledger):
                        number, passed = number + 1, passed + size
                        yield number, blank | row if isinstance(row, dict) else row, size

        yield from batched(records(), ledger, lambda: min(passed, span.size))


def _filled_cells(column: Any) -> int:
    if hasattr(column, "value_lengths"):
        return sum(map(bool, column.value_lengths().to_pylist()))
    return int(len(column) - column.null_count)


@contextmanager
def _opened(source: InputFile, options: ReadOptions) -> Iterator[Any]:
    """The file is mapped, so passing over a batch reads only its header."""
    import pyarrow
    import pyarrow.ipc

    with named(source), ExitStack() as stack:
        path = stack.enter_context(unpacked_copy(source, options)) if needs_copy(source) else source.location
        with explained(source.location):
            file = stack.enter_context(pyarrow.memory_map(str(path)))
        try:
            if file.read_at(len(_FILE_MAGIC), 0) == _FILE_MAGIC:
                yield pyarrow.ipc.open_file(file)
                return
            reader = pyarrow.ipc.open_stream(file)
            # Arrow takes a stream that ends between two batches for a whole one.
            if file.read_at(8, file.size() - 8) != b"\xff\xff\xff\xff\0\0\0\0":
                raise FileError(f"it lacks the mark that ends an Arrow stream, so it may be cut short. {_FIX}")
            yield reader
        except (pyarrow.ArrowException, UnicodeError, OSError) as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            raise FileError(f"it is damaged, or is not Arrow ({brief(str(error).strip(), 200)}). {_FIX}") from None


def _has_index(reader: Any) -> bool:
    return hasattr(reader, "get_batch")


def _batches(reader: Any, start: int, stop: int | None) -> Iterator[Any]:
    if _has_index(reader):
        return map(reader.get_batch, range(reader.num_record_batches)[start:stop])
    return islice(reader, start, stop)
