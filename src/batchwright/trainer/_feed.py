"""A loader as `Trainer` drives one."""

from collections.abc import Iterator
from typing import Any

from batchwright._engine.loading.loader import Loader, without_counts
from batchwright._engine.rows.dataset import Dataset


class Feed:
    """It is no `DataLoader`, so accelerate cannot shard it a second time. The user's loader is never moved."""

    def __init__(self, loader: Loader, first_step: int = 0) -> None:
        # Trainer counts targets itself, over all the batches that it accumulates.
        self.loader, self.first_step, self.epoch = without_counts(loader), first_step, 0
        self.real_rows = 0  # Of the global batch that was delivered last.

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self.loader.set_epoch(self.epoch)
        self.loader.seek(self.first_step)
        size, rows = self.loader.global_batch_size, self.rows
        for step, batch in enumerate(self.loader, self.first_step):
            self.real_rows = min(size, rows - step * size)
            yield batch

    @property
    def rows(self) -> int:
        whole_batches, data = len(self) * self.loader.global_batch_size, self.loader.data
        return min(whole_batches, len(data)) if isinstance(data, Dataset) and not self.loader.steps else whole_batches

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
