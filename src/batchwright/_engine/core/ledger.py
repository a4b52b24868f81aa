"""The account of everything that is skipped or repaired on the way from a file to a store."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from batchwright._engine.core.errors import InputError
from batchwright._engine.core.notices import Notice


class RecordError(InputError):
    """One bad record. `number` counts from the start of the span being read; the job adds the file and the base."""

    def __init__(self, number: int, reason: str) -> None:
        super().__init__(number, reason)
        self.number = number
        self.reason = reason

    def __str__(self) -> str:
        return f"record {self.number}: {self.reason}"


@dataclass
class Ledger:
    """Without `on_skip`, a rejected record raises."""

    on_skip: Callable[[int, str], None] | None = None
    counts: Counter[Notice] = field(default_factory=Counter)

    def count(self, notice: Notice, amount: int = 1) -> None:
        if amount:
            self.counts[notice] += int(amount)

    def reject(self, number: int, reason: str) -> None:
        if self.on_skip is None:
            raise RecordError(number, reason)
        self.count(Notice.SKIPPED_RECORDS)
        self.on_skip(number, reason)
