"""Cutting files into spans that workers can read independently, and reading spans as batches of records."""

from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from batchwright._engine.core.counters import Count, Counters, RecordError
from batchwright._engine.core.errors import InputError
from batchwright._engine.core.ragged import Array
from batchwright._engine.readers.base import (
    BATCH_BYTES,
    Bad,
    Block,
    Bulk,
    FileError,
    InputFile,
    InputFormat,
    Item,
    Reading,
    ReadOptions,
    Records,
    Span,
    Splitter,
)
from batchwright._engine.readers.files import can_seek, current_stamp, named, open_file
from batchwright._engine.readers.formats import FORMATS
from batchwright._engine.readers.memory import weight
from batchwright._engine.readers.paths import with_roots
from batchwright._engine.readers.text import open_text

Numbers = TypeVar("Numbers", int, Array)

_USUAL_RATIO = 4  # Text usually shrinks to about a quarter.
# One process unpacks for about this many workers. A job with more files than that is faster with a worker for each.
_FEW_FILES = 6
_LARGEST_BLOCK = 1 << 25  # Each worker holds one.
_LARGEST_SEARCH = 1 << 26  # How far a cut is sought, behind a huge record or a quotation that never ends.
_RECORD_OVERHEAD = 64  # Tiny records still cost memory.
_SMALL_FILE, _FEW_BATCHES = 1 << 16, 3
_NUMBER_BITS = 40


def split_source(source: InputFile, target_bytes: int, options: ReadOptions, deal: bool = False) -> Iterable[Span]:
    """Spans of about `target_bytes`. With `deal`, text that cannot be read by ranges is read here, lazily."""
    file_format, whole = FORMATS[source.format], [Span(source, source.size)]
    if not file_format.is_text:
        if source.size <= target_bytes or not hasattr(file_format.reader, "split"):
            return whole
        with named(source.path):
            return file_format.reader.split(source, target_bytes, options) or whole
    if source.size > target_bytes and _has_a_record_a_line(source, options) and can_seek(source, options):
        starts = range(0, source.size, target_bytes)
        return [Span(source, min(target_bytes, source.size - at), at, at + target_bytes) for at in starts]
    is_large = source.size * (_USUAL_RATIO if source.compression else 1) > target_bytes
    return _blocks(source, target_bytes, options) if deal and is_large else whole


def is_large_share(source: InputFile, total_bytes: int) -> bool:
    """Whether a job would wait for this file, if one worker had to read all of it."""
    return source.size * _FEW_FILES > total_bytes


def _has_a_record_a_line(source: InputFile, options: ReadOptions) -> bool:
    """Whether each LF in the stored bytes ends a record."""
    if not (has_lines := getattr(FORMATS[source.format].reader, "has_a_record_a_line", None)):
        return False
    with open_text(Span(source, source.size), options, Counters()) as stream:
        # Only a whole file can be counted as empty.
        return stream.is_verbatim and has_lines(stream) and bool(stream.head.decode(errors="replace").strip())


def _blocks(source: InputFile, target_bytes: int, options: ReadOptions) -> Iterator[Span]:
    """Read a file from its start, and cut it between records into spans that carry about `target_bytes` of text.

    That is the cheap part; workers parse and tokenize. The same file always gives the same blocks, so a job resumes.
    Where the file is faulty or offers no cut, the last span leaves all the rest to one worker. So every fault is met
    by the reader, in its order and in its words.
    """
    target = min(target_bytes, _LARGEST_BLOCK)
    of_stream, of_splitter = Counters(), Counters()
    start = lines = stored = 0
    splitter: Splitter | None = None
    last: bytes | None = None
    with open_text(Span(source, source.size), options, of_stream) as stream, suppress(FileError):
        if make_splitter := getattr(FORMATS[source.format].reader, "splitter", None):
            splitter = make_splitter(stream, of_splitter)
        if splitter is not None and stream.head.strip():
            held, due = bytearray(), target
            for chunk in stream.chunks:
                held += chunk
                while len(held) > due <= _LARGEST_SEARCH:
                    data = bytes(memoryview(held)[:due])
                    end, state = splitter.cut(data)
                    if not end:
                        due *= 2
                        continue
                    block = Block(data[:end], lines, state)
                    size = (min(stream.consumed, source.size) - stored) * end // len(held)
                    yield Span(source, size, start, start + end, block)
                    start, lines, stored = start + end, lines + data.count(b"\n", 0, end), stored + size
                    del held[:end]
                    due = target
                if due > _LARGEST_SEARCH:
                    break
            else:
                last = bytes(held)
                of_splitter.add(of_stream.counts, of_stream.ignored)
    if splitter is None or not start:
        yield Span(source, source.size)
    else:
        stop = None if last is None else start + len(last)
        block = Block(last, lines, splitter.state, of_splitter)
        yield Span(source, source.size - stored, start, stop, block)


def read_span(
    span: Span, options: ReadOptions, wanted: Collection[str] | None, counters: Counters
) -> Generator[Records, None, None]:
    """The span's records. `wanted` holds the `column_key`s that are needed; a reader may leave out the others."""
    file_format = FORMATS[span.source.format]
    skipped, is_empty = counters.counts[Count.SKIPPED_RECORDS], span.is_whole
    opened = open_text if file_format.is_text else partial(_open_other, wanted=wanted)
    with opened(span, options, counters) as reading, closing(file_format.reader.read(reading)) as items:
        for values, numbers, reached in _batched(items, counters):
            is_empty &= not values
            reached = 0 if _is_numbered_from_the_top(span) else reached
            yield Records(values, numbers, reached, min(reading.consumed, span.size))
    counters.count(Count.EMPTY_FILES, is_empty and skipped == counters.counts[Count.SKIPPED_RECORDS])


@contextmanager
def _open_other(
    span: Span, options: ReadOptions, counters: Counters, wanted: Collection[str] | None
) -> Iterator[Reading]:
    with named(span.source.path):
        yield Reading(span, options, counters, None if wanted is None else with_roots(wanted))


def _batched(items: Iterable[Item], counters: Counters) -> Iterator[tuple[Sequence[Any], list[int], int]]:
    """Records, their numbers and the last number. A bad record ends its batch, so that faults come in their order."""
    values: list[Any] = []
    numbers: list[int] = []
    total = number = 0
    for number, value, size in items:
        if type(value) not in (Bad, Bulk):
            values.append(value)
            numbers.append(number)
            total += size + _RECORD_OVERHEAD
            if total < BATCH_BYTES:
                continue
        if values:
            yield values, numbers, number
            values, numbers, total = [], [], 0
        if type(value) is Bad:
            counters.reject(number, value.reason)
        elif type(value) is Bulk and value.values:
            yield value.values, list(range(number - len(value.values) + 1, number + 1)), number
    if number:
        yield values, numbers, number


def records_before(span: Span, options: ReadOptions) -> int:
    """What to add to the numbers of a span's records. It may read all before the span, so it is for errors only."""
    if span.start == 0 or _is_numbered_from_the_top(span):
        return 0
    file_format = FORMATS[span.source.format]
    if span.block is not None or not file_format.is_text:
        with named(span.source.path):
            return int(file_format.reader.records_before(span, options))
    with open_file(span.source, options) as file:
        sizes = (min(BATCH_BYTES, span.start - 1 - done) for done in range(0, span.start - 1, BATCH_BYTES))
        return 1 + sum(file.read(size).count(b"\n") for size in sizes)


def _is_numbered_from_the_top(span: Span) -> bool:
    return span.block is not None and span.source.unit == "line"


class SpanSeries:
    """Reads several spans as one series of batches, each with its format.

    Small files share a batch, since a batch costs the tokenizer and the writer far more than reading such a file. So a
    record's number here also tells its span: see `span_and_number`. `reached` gets the last line or row of each span.
    """

    def __init__(
        self, spans: Sequence[Span], options: ReadOptions, wanted: Collection[str] | None, counters: Counters
    ) -> None:
        self._spans, self._options, self._wanted, self._counters = spans, options, wanted, counters
        self.reached = [0] * len(spans)

    def __iter__(self) -> Iterator[tuple[Records, InputFormat]]:
        """Each batch with its format. `consumed` counts the bytes of all spans so far."""
        shared_values: list[Any] = []
        shared_numbers: list[int] = []
        kind, size, done = self._spans[0].source.format, 0, 0
        for index, span in enumerate(self._spans):
            batches = self._read_if_small(span)
            if shared_values and (batches is None or span.source.format != kind or size >= BATCH_BYTES):
                yield Records(shared_values, shared_numbers, 0, done), kind
                shared_values, shared_numbers, size = [], [], 0
            kind, first = span.source.format, index << _NUMBER_BITS
            for records in self._read(span, first) if batches is None else batches:
                self.reached[index] = records.reached
                numbers = [first + number for number in records.numbers] if first else records.numbers
                if batches is None:
                    yield Records(records.values, numbers, 0, done + records.consumed), kind
                else:
                    shared_values += records.values
                    shared_numbers += numbers
                    size += weight(records.values)
            self.check_unchanged(index)
            done += span.size
        if shared_values:
            yield Records(shared_values, shared_numbers, 0, done), kind

    def check_unchanged(self, index: int) -> None:
        source = self._spans[index].source
        if current_stamp(source, self._options) != (source.size, source.stamp):
            raise InputError(f"{source.path} changed while it was being read. Run the same command again.")

    def _read_if_small(self, span: Span) -> list[Records] | None:
        """All batches of a small file. None for a large or faulty one, whose error must wait for earlier files'."""
        if span.size > _SMALL_FILE or not span.is_whole:
            return None
        counters, options = Counters(), replace(self._options, text_column=None)  # Its records join those of others.
        try:
            with closing(read_span(span, options, self._wanted, counters)) as reading:
                batches = list(islice(reading, _FEW_BATCHES))
        except InputError:
            return None
        if len(batches) == _FEW_BATCHES:
            return None
        if counters.counts or counters.names:
            self._counters.add(counters.counts, counters.ignored)
        return batches

    def _read(self, span: Span, first: int) -> Iterator[Records]:
        """The span's batches, with `first` added to the numbers of its bad records."""
        on_skip = self._counters.on_skip
        counters = replace(self._counters, on_skip=on_skip and (lambda number, reason: on_skip(first + number, reason)))
        try:
            yield from read_span(span, self._options, self._wanted, counters)
        except RecordError as error:
            raise RecordError(first + error.number, error.reason) from None


def span_and_number(numbers: Numbers) -> tuple[Numbers, Numbers]:
    """The index of a record's span, and its number within that span."""
    return numbers >> _NUMBER_BITS, numbers & ((1 << _NUMBER_BITS) - 1)
