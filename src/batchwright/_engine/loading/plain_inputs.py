"""The keys of a batch in the formats `"numpy"`, `"torch"` and `"jax"`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwright._engine.batch.layout import cumulative_lengths
from batchwright._engine.batch.tasks import Task
from batchwright._engine.core.contents import IDS, IGNORE, LOSS_MASK, MAIN
from batchwright._engine.loading.batches import ROW_MASK, Batch

# A filler row of the other tasks is known by its labels.
_TASKS_WITH_ROW_MASK = ("classification", "seq2seq", "prompt", "texts")


@dataclass(frozen=True)
class PlainInputs:
    task: Task
    dtype: type[np.signedinteger[Any]]
    max_segments: int | None
    with_loss_mask: bool

    def __call__(self, batch: Batch) -> dict[str, Any]:
        arrays = batch.arrays
        arrays |= batch.row_values
        if self.task in _TASKS_WITH_ROW_MASK:
            arrays[ROW_MASK] = batch.row_mask
        for lane in batch.borders if self.with_loss_mask else ():
            prefix = lane and f"{lane}_"
            scored = arrays[f"{prefix}targets" if f"{prefix}targets" in arrays else f"{prefix}labels"]
            arrays[prefix + LOSS_MASK] = scored != IGNORE
        if self.max_segments is not None:
            arrays["cu_seq_lens"] = cumulative_lengths(batch.borders[MAIN], arrays[IDS].shape[1], self.max_segments)
        for key, count in batch.targets.items():
            # At least 1, since losses are divided by it.
            arrays[key] = np.array(max(count, 1), self.dtype)
        return arrays
