"""A batch of any rows of a stream, for consumers that choose their rows themselves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwright._engine.core.ragged import Array
from batchwright._engine.loading.passes import Steps
from batchwright._engine.loading.recipe import Recipe
from batchwright._engine.order.stream import RowStream


@dataclass(frozen=True, slots=True)
class _Picked(Steps):
    """One step, whose rows lie at the positions `picked`."""

    picked: Array

    def positions(self, slots: range, key: np.uint64 | None = None) -> Array:
        return self.picked[slots.start : slots.stop]


def batch_at(stream: RowStream, recipe: Recipe, positions: Array | Sequence[int]) -> dict[str, Any]:
    """What a loader on one rank would make of the rows at these positions, without filler or counts."""
    size = len(positions)
    step = _Picked(start=0, count=1, size=size, end=size, picked=np.asarray(positions, np.int64))
    [batch] = recipe.builder(stream, range(size), None, 1, size).batches(step, "none")
    form = recipe.format_for(range(size), size)
    return form.deliver(form.convert(batch))
