"""Global batch sizes that change from step to step."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple, Self

import numpy as np

from batchwright._engine.core.checks import check_integer
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.core.ragged import Array


class Stretch(NamedTuple):
    """Batches of `size` rows from batch `step` on, which begins at row `row` of the pass."""

    step: int
    row: int
    size: int

    def rows_before(self, step: int) -> int:
        return self.row + (step - self.step) * self.size


@dataclass(frozen=True)
class BatchSizes:
    """The last stretch never ends. The first begins after step 0 if the sizes before it are not known."""

    stretches: Sequence[Stretch]

    @classmethod
    def parse(cls, given: int | Mapping[int, int], steps: int | None) -> Self:
        if not isinstance(given, Mapping):
            return cls([Stretch(0, 0, check_integer("global_batch_size", given))])
        sizes = {
            check_integer("A step in global_batch_size", step, 0): check_integer(f"global_batch_size[{step}]", size)
            for step, size in given.items()
        }
        if 0 not in sizes:
            raise ArgumentError(f"global_batch_size is {brief(given)}; give the size at step 0 too.")
        if steps is None:
            raise ArgumentError(f"global_batch_size is {brief(given)}, whose steps count through a run; give steps.")
        stretches = [Stretch(0, 0, sizes[0])]
        for step, size in sorted(sizes.items()):
            if step < steps and size != stretches[-1].size:
                stretches.append(Stretch(step, stretches[-1].rows_before(step), size))
        return cls(stretches)

    def at(self, step: int) -> Stretch:
        return self.stretches[self._index(step)]

    def up_to(self, step: int) -> Sequence[Stretch]:
        return self.stretches[: self._index(step) + 1]

    def rows_before(self, step: int) -> int:
        return self.at(step).rows_before(step)

    def between(self, first: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """The first step, the number of steps and the size of each stretch from batch `first` up to batch `stop`."""
        index = self._index(first)
        while first < stop:
            end = min(self.stretches[index + 1].step, stop) if index + 1 < len(self.stretches) else stop
            yield first, end - first, self.stretches[index].size
            first, index = end, index + 1

    def steps_at(self, rows: Array) -> Array:
        steps, firsts, sizes = np.array(self.stretches).T
        own = firsts.searchsorted(rows, side="right") - 1
        found: Array = steps[own] + (rows - firsts[own]) // sizes[own]
        return found

    def resumed(self, step: int, row: int, earlier: Sequence[Stretch]) -> "BatchSizes":
        """These sizes from batch `step` on, which begins at `row`, after the `earlier` ones."""
        stretches = [stretch for stretch in earlier if stretch.step < step]
        if not stretches and row == self.rows_before(step):
            return self
        for own in self.stretches[self._index(step) :]:
            if not stretches:
                stretches.append(Stretch(step, row, own.size))
            elif own.size != stretches[-1].size:
                first = max(own.step, step)
                stretches.append(Stretch(first, stretches[-1].rows_before(first), own.size))
        return BatchSizes(stretches)

    def _index(self, step: int) -> int:
        if step < self.stretches[0].step:
            raise ArgumentError(
                f"Batch {step} came before the run changed its global batch size or left its epochs, by step "
                f"{self.stretches[0].step}; ask a loader with the earlier settings for it."
            )
        return bisect_right(self.stretches, step, key=attrgetter("step")) - 1
