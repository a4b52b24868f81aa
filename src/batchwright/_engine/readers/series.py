"""Several spans as one series of batches, in which small files share a batch.

A batch has a cost of its own, in the tokenizer and the writer, that is many times that of reading a small file. So a
record's number here also tells its span: see `span_and_number`.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import TypeVar

from batchwright._engine.core.errors import InputError
from batchwright._engine.core.ledger import Ledger, RecordError
from batchwright._engine.core.ragged import Array
from batchwright._engine.readers.iterables import weight
from batchwright._engine.readers.model import BATCH_BYTES, InputFormat, ReadOptions, Records, Span
from batchwright._engine.readers.sources import current_stamp
from batchwright._engine.readers.spans import read_span

Numbers = TypeVar("Numbers", int, Array)

_NUMBER_BITS = 40
_SMALL_FILE, _FEW_BATCHES = 1 << 16, 3


def span_and_number(numbers: Numbers) -> tuple[Numbers, Numbers]:
    """The index of a record's span, and its number within that span."""
    return numbers >> _NUMBER_BITS, numbers & ((1 << _NUMBER_BITS) - 1)


class SpanSeries:
    """Gives each batch with its format. `reached` gets the last line or row of each span, and `ledger` the rest."""

    def __init__(
        self, spans: Sequence[Span], options: ReadOptions, wanted: Collection[str] | None, ledger: Ledger
    ) -> None:
        self._spans, self._options, self._wanted, self._ledger = spans, options, wanted, ledger
        self.reached = [0] * len(spans)

    def __iter__(self) -> Iterator[tuple[Records, InputFormat]]:
        """`consumed` counts the bytes of all spans so far."""
        shared, kind, size, done = Records([], [], 0), self._spans[0].source.format, 0, 0
        for index, span in enumerate(self._spans):
            batches = self._read_if_small(span)
            if shared.values and (batches is None or span.source.format != kind or size >= BATCH_BYTES):
                yield replace(shared, consumed=done), kind
                shared, size = Records([], [], 0), 0
            kind, first = span.source.format, index << _NUMBER_BITS
            for records in self._read(span, first) if batches is None else batches:
                self.reached[index] = records.reached
                numbers = [first + number for number in records.numbers] if first else records.numbers
                if batches is None:
                    yield Records(records.values, numbers, 0, done + records.consumed), kind
                else:
                    shared.values.extend(records.values)
                    shared.numbers.extend(numbers)
                    size += weight(records.values)
            self.check_unchanged(index)
            done += span.size
        if shared.values:
            yield replace(shared, consumed=done), kind

    def check_unchanged(self, index: int) -> None:
        source = self._spans[index].source
        if current_stamp(source, self._options) != (source.size, source.stamp):
            raise InputError(f"{source.path} changed while it was being read. Run the same command again.")

    def _read_if_small(self, span: Span) -> list[Records] | None:
        """None also for a file with a fault, which must be met in its turn, after those of the files before it."""
        if span.size > _SMALL_FILE or not span.is_whole:
            return None
        own = Ledger()
        try:
            with closing(read_span(span, self._options, self._wanted, own)) as reading:
                batches = list(islice(reading, _FEW_BATCHES))
        except InputError:
            return None
        if len(batches) == _FEW_BATCHES:
            return None
        if own.counts or own.names:
            self._ledger.add(own.counts, own.ignored)
        return batches

    def _read(self, span: Span, first: int) -> Iterator[Records]:
        on_skip = self._ledger.on_skip
        ledger = replace(self._ledger, on_skip=on_skip and (lambda number, reason: on_skip(first + number, reason)))
        try:
            yield from read_span(span, self._options, self._wanted, ledger)
        except RecordError as error:
            raise RecordError(first + error.number, error.reason) from None
