"""A pass: which positions of the stream make batch n. It is pure arithmetic, and remembers nothing."""

from dataclasses import dataclass, replace

import numpy as np

from batchwright._engine.core.errors import ArgumentError
from batchwright._engine.core.permutation import derive_keys, permute
from batchwright._engine.core.ragged import Array
from batchwright._engine.loading.state import MAX_ROWS, Position
from batchwright._engine.order.stream import FILLER


@dataclass(frozen=True, slots=True)
class Steps:
    """`count` global batches of `size` rows, from stream position `start` on. Positions from `end` on are filler."""

    start: int
    count: int
    size: int
    end: int

    def part(self, first: int, count: int) -> "Steps":
        return replace(self, start=self.start + first * self.size, count=min(count, self.count - first))

    def positions(self, slots: range, key: np.uint64 | None = None) -> Array:
        """Those in the `slots` of each batch, batch after batch. A `key` shuffles each batch's real rows."""
        firsts = (self.start + np.arange(self.count) * self.size).repeat(len(slots))
        within = np.tile(np.arange(slots.start, slots.stop), self.count)
        real_rows = np.minimum(self.end - firsts, self.size)
        is_real = within < real_rows
        if key is not None:
            within[is_real] = permute(within[is_real], real_rows[is_real], derive_keys(key, firsts[is_real]))
        return np.where(is_real, firsts + within, FILLER)


@dataclass(frozen=True)
class Pass:
    """One epoch of `epoch_rows` rows or, with `steps`, the whole run.

    Its batches have `size` rows from `base` on. Those before may have had another size.
    """

    size: int
    epoch_rows: int
    steps: int | None
    drop_last: bool
    base: Position = Position()  # noqa: RUF009

    def __len__(self) -> int:
        if self.steps is not None:
            return self.steps
        whole, rest = divmod(self.epoch_rows - self.base.row, self.size)
        return self.base.step + whole + (rest > 0 and not self.drop_last)

    @property
    def dropped_rows(self) -> int:
        return (self.epoch_rows - self.base.row) % self.size if self.drop_last and self.steps is None else 0

    def starting_at(self, base: Position) -> "Pass":
        return replace(self, base=base)

    def position(self, step: int) -> Position:
        """Where batch `step` begins. The end of an epoch is the start of the next."""
        if self.steps is None and step == len(self):
            return Position(self.base.epoch + 1)
        return Position(self.base.epoch, step, self._rows_before(step))

    def batches(self, first: int, stop: int) -> Steps:
        epoch_start = self.base.epoch * self.epoch_rows
        end = 2 * MAX_ROWS - 1 if self.steps else epoch_start + self.epoch_rows
        return Steps(epoch_start + self._rows_before(first), stop - first, self.size, end)

    def _rows_before(self, step: int) -> int:
        base = self.base
        if step < base.step and base.row != base.step * self.size:
            raise ArgumentError(
                f"Batch {step} came before the run changed its global batch size, by step {base.step}; "
                "ask a loader with the earlier size for it."
            )
        return base.row + (step - base.step) * self.size
