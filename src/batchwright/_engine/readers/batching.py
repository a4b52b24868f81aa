"""From single records, good and bad, to batches."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from batchwright._engine.core.ledger import Ledger
from batchwright._engine.readers.model import BATCH_BYTES, ReadOptions, Records

# A record's number, its value or a `Bad`, and about its size in bytes.
Item = tuple[int, Any, int]

_OVERHEAD = 64  # Tiny records still cost memory.


@dataclass(frozen=True, slots=True)
class Bad:
    reason: str


def too_large(options: ReadOptions, what: str = "the record") -> str:
    return f"{what} is larger than max_record_bytes ({options.max_record_bytes:,})"


def batched(items: Iterable[Item], ledger: Ledger, consumed: Callable[[], int]) -> Iterator[Records]:
    """A bad record ends its batch, so that faults are met in the file's order, whichever step finds them."""
    values: list[Any] = []
    numbers: list[int] = []
    total = number = 0
    for number, value, size in items:
        if type(value) is not Bad:
            values.append(value)
            numbers.append(number)
            total += size + _OVERHEAD
            if total < BATCH_BYTES:
                continue
        if values:
            yield Records(values, numbers, number, consumed())
            values, numbers, total = [], [], 0
        if type(value) is Bad:
            ledger.reject(number, value.reason)
    if number:
        yield Records(values, numbers, number, consumed())
