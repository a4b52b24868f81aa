"""A loader as `Trainer` drives one."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from batchwright._engine.loading.loader import Loader, recipe_of, row_sources, without_counts
from batchwright._engine.rows.dataset import Dataset
from batchwright.trainer._batch import FedBatch
from batchwright.trainer._source_losses import ROW_SOURCES


class Feed:
    """It is no `DataLoader`, so accelerate cannot shard it a second time. The user's loader is never moved."""

    def __init__(self, loader: Loader, *, with_sources: bool = False) -> None:
        # Trainer counts targets itself, over all the batches that it accumulates.
        self.loader, self.first_step, self.epoch = without_counts(loader, keeps_filler=True), 0, 0
        self._with_sources = with_sources

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[FedBatch]:
        self.loader.set_epoch(self.epoch)
        self.loader.seek(self.first_step)
        recipe = recipe_of(self.loader)
        for step, given in enumerate(self.loader, self.first_step):
            batch = FedBatch.of(given, recipe.task, packed=recipe.objective.shape.packed)
            if self._with_sources:
                batch[ROW_SOURCES] = row_sources(self.loader, step)
            yield batch

    @property
    def rows(self) -> int:
        whole_batches, data = len(self) * self.loader.global_batch_size, self.loader.data
        return min(whole_batches, len(data)) if isinstance(data, Dataset) and not self.loader.steps else whole_batches

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def resumed_at(self, step: int) -> "Feed":
        """It shares this one's loader, so new weights reach both."""
        resumed = copy.copy(self)
        resumed.first_step = step
        return resumed

    def set_weights(self, weights: Mapping[str, float], steps_done: int) -> None:
        if self.loader.steps and self.loader.step < steps_done:
            self.loader.seek(steps_done)  # A resumed run has not asked for its first batch yet.
        self.loader.set_weights(weights)

    def state_after(self, steps_done: int) -> dict[str, Any] | None:
        """Only a run with `steps` can change its data, and so has a history to keep."""
        if not self.loader.steps:
            return None
        loader = copy.copy(self.loader)
        loader.seek(steps_done)
        return loader.state_dict()
