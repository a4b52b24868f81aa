"""Datasets that decide which samples share a batch."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch.utils.data import Dataset

from batchwright._engine.core.errors import ArgumentError

DatasetLike = Sequence | Dataset  # type: ignore[type-arg]
"""A sequence of samples, a torch dataset or a Hugging Face dataset."""


class DynamicShapeDataset(list[Any], Dataset[Any]):  # type: ignore[misc]
    """A list of samples that must not share a batch: each is repeated to fill a batch of its own."""

    def __init__(self, iterable: Iterable[Any] = ()) -> None:
        super().__init__(iterable)


class SingleBatchDatasetWrapper(Dataset[Any]):
    """Exactly `batch_size` samples, made by cycling through `dataset`."""

    def __init__(self, dataset: Any, batch_size: int) -> None:
        self.dataset = dataset
        self.batch_size = batch_size

    def __len__(self) -> int:
        return self.batch_size

    def __getitem__(self, index: int) -> Any:
        position = range(len(self))[index]
        if len(self.dataset) == 0:
            raise ArgumentError("The dataset is empty; give at least one sample.")
        return self.dataset[position % len(self.dataset)]


class _DynamicShapeDatasetWrapper(Dataset[Any]):
    """Every sample of `dataset`, `batch_size` times in a row."""

    def __init__(self, dataset: Any, batch_size: int) -> None:
        self.dataset = dataset
        self.batch_size = batch_size

    def __len__(self) -> int:
        return len(self.dataset) * self.batch_size

    def __getitem__(self, index: int) -> Any:
        return self.dataset[range(len(self))[index] // self.batch_size]
