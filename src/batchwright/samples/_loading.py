"""From a dataset to `(batch_size, args, kwargs)`.

The collators stack and never pad. The first sample decides how the whole batch is treated.
"""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import chain, count, cycle, islice, repeat
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from batchwright._engine.core.collate import stack_numbers, stack_tensors
from batchwright._engine.core.errors import ArgumentError, brief, check_integer
from batchwright._engine.order.mixture import Mixture
from batchwright._engine.store.store import Store
from batchwright.samples._datasets import (
    DatasetLike,
    DynamicShapeDataset,
    EngineData,
    RowSamples,
    SingleBatchDatasetWrapper,
    _DynamicShapeDatasetWrapper,
    as_samples,
)

logger = logging.getLogger("batchwright.samples")
_Stacker = Callable[[list[Any]], torch.Tensor]


def samples_generator(
    dataset: "DatasetLike | EngineData | DataLoaderFactory | torch.Tensor",
    batch_sizes: Iterable[int],
    max_num_batches_per_batch_size: int | None = None,
    *,
    drop_last: bool = True,
) -> Iterator[tuple[int, Any, Mapping[str, Any]]]:
    """Yield `(batch_size, args, kwargs)` for `model(*args, **kwargs)`, starting over for each batch size.

    A tensor is one sample. A limit of `None` or 0 means no limit. With `drop_last=False` a short last batch comes
    too, under its real size. What `pack` and `pad` return, and a `Loader`, are taken as `RowSamples`. Where a
    limit or `drop_last` might hide their widest or narrowest batch, those come first.
    """
    factory = _make_dataloader_factory([dataset] if isinstance(dataset, torch.Tensor) else dataset)
    is_ours = type(factory).create_dataloader is DataLoaderFactory.create_dataloader
    if is_ours or not drop_last:
        factory = copy.copy(factory)
        factory.drop_last = factory.drop_last and drop_last
    longest, shortest = list[int](), list[int]()
    if is_ours and isinstance(factory.dataset, EngineData | RowSamples):
        factory.dataset = as_samples(factory.dataset)
        longest, shortest = factory.dataset._extremes()
    limit = max(max_num_batches_per_batch_size, 0) if max_num_batches_per_batch_size else None
    for wanted in batch_sizes:
        size = check_integer("A batch size", wanted)
        loader = factory.create_dataloader(size)
        samples = None if factory.drop_last else getattr(loader, "dataset", None)
        total = len(samples) if isinstance(samples, Sized) else None
        sizes = repeat(size) if total is None else (min(size, total - start) for start in count(0, size))
        batches: Iterator[tuple[int, Any]] = zip(sizes, loader, strict=False)
        if longest and (limit or max(longest) >= len(loader) * size):
            extremes = (_collated(factory, rows) for rows in _extreme_batches(longest, shortest, size))
            batches = chain(zip(repeat(size), extremes), batches)
        for real_size, batch in islice(batches, limit):
            yield real_size, *_as_call(batch)


class DataLoaderFactory:
    """Makes an unshuffled loader over `dataset` for any batch size. `drop_last=False` keeps a short last batch."""

    drop_last = True  # For subclasses that bring their own `__init__`.

    def __init__(
        self,
        dataset: DatasetLike | EngineData,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        *,
        drop_last: bool = True,
    ) -> None:
        self.dataset = dataset
        self.collate_fn = default_data_collator if collate_fn is None else collate_fn
        self.num_workers = num_workers
        self.drop_last = drop_last

    def create_dataloader(self, batch_size: int) -> DataLoader[Any]:
        """A dataset smaller than `batch_size` is cycled to fill one batch."""
        batch_size = check_integer("batch_size", batch_size)
        dataset, collate = as_samples(self.dataset), self.collate_fn
        _check_holds_samples(dataset, collate)
        if isinstance(dataset, RowSamples) and collate is default_data_collator:
            # The engine lays out each batch, from the numbers of its rows.
            collate = dataset.batch
            dataset = range(len(dataset))
        if not isinstance(dataset, Sized):
            raise TypeError(
                f"The dataset, a {type(dataset).__name__}, has no length; pass it through ensure_enough_samples first."
            )
        size = len(dataset)
        if isinstance(dataset, DynamicShapeDataset):
            dataset = _DynamicShapeDatasetWrapper(dataset, batch_size)
        elif size == 0:
            raise ArgumentError("The dataset is empty; give at least one sample.")
        elif size < batch_size:
            indexable = list(dataset) if isinstance(dataset, IterableDataset) else dataset
            dataset = SingleBatchDatasetWrapper(indexable, batch_size)
        elif self.drop_last and size % batch_size:
            logger.info("Batches of %d leave out the last %d of %d samples.", batch_size, size % batch_size, size)
        return DataLoader(
            dataset, batch_size, collate_fn=collate, num_workers=self.num_workers, drop_last=self.drop_last
        )


def _make_dataloader_factory(datasetlike: DatasetLike | EngineData | DataLoaderFactory) -> DataLoaderFactory:
    """A factory as it is, and anything else in a default one."""
    return datasetlike if isinstance(datasetlike, DataLoaderFactory) else DataLoaderFactory(datasetlike)


def ensure_enough_samples(dataset: Any, number_of_samples: int) -> Any:
    """A list of exactly that many samples, cut short or cycled from the start; `[]` for an empty dataset.

    A `DynamicShapeDataset` stays one, and the engine's rows give `RowSamples`. A factory gives a copy of itself over
    such a list.
    """
    wanted = check_integer("number_of_samples", number_of_samples)
    if isinstance(dataset, DataLoaderFactory):
        factory = copy.copy(dataset)
        factory.dataset = _enough(dataset.dataset, wanted, getattr(dataset, "collate_fn", None))
        return factory
    return _enough(dataset, wanted, default_data_collator)


def _enough(dataset: Any, wanted: int, collate: Any) -> Any:
    _check_holds_samples(dataset, collate)
    if isinstance(dataset, torch.Tensor):
        return [dataset] * wanted
    if isinstance(dataset, Mixture):
        return RowSamples(dataset, wanted)
    if isinstance(dataset := as_samples(dataset), RowSamples):
        return dataset._resized(wanted)
    if not isinstance(dataset, Iterable) and not hasattr(dataset, "__getitem__"):
        raise TypeError(f"dataset is {brief(dataset)}; give a tensor, an iterable, a dataset or a DataLoaderFactory.")
    is_iterable = isinstance(dataset, Iterable) and not isinstance(dataset, Mapping)
    samples = islice(cycle(dataset if is_iterable else _by_index(dataset)), wanted)
    return DynamicShapeDataset(samples) if isinstance(dataset, DynamicShapeDataset) else list(samples)


def _by_index(dataset: Any) -> Iterator[Any]:
    for index in range(len(dataset)) if hasattr(dataset, "__len__") else count():
        try:
            sample = dataset[index]
        except IndexError:
            return
        yield sample


def _check_holds_samples(dataset: Any, collate: Any) -> None:
    if isinstance(dataset, DataLoader) and dataset.batch_sampler is not None:
        raise ArgumentError(
            "The dataset is a DataLoader, whose batches have their size already; "
            "give DataLoaderFactory(loader.dataset, loader.collate_fn)."
        )
    if isinstance(dataset, Store) and collate is default_data_collator:
        raise ArgumentError("The dataset is a store, whose documents are not rows yet; give bw.pad(store).")
    if isinstance(dataset, str):
        raise ArgumentError(f"The dataset is one string, {brief(dataset)}; give a list of samples, or bw.pad(store).")
    if isinstance(dataset, Mapping) and dataset and 0 not in dataset:
        raise TypeError(
            f"The dataset is a mapping with the keys {brief(list(dataset))}; "
            "pick one split of it, or put a single sample in a list."
        )


def _extreme_batches(longest: list[int], shortest: list[int], size: int) -> list[list[int]]:
    """The rows of the widest batch and of the narrowest, and then of those that other inputs need for that."""
    wide = [longest[start : start + size] for start in range(0, len(longest), size)]
    narrow = [[index] for index in shortest]
    return [list(islice(cycle(indices), size)) for indices in (wide[0], *narrow[:1], *wide[1:], *narrow[1:])]


def _collated(factory: DataLoaderFactory, indices: list[int]) -> Any:
    rows: Any = factory.dataset
    is_default = factory.collate_fn is default_data_collator
    return rows.batch(indices) if is_default else factory.collate_fn([rows[index] for index in indices])


def _as_call(batch: Any) -> tuple[Any, Mapping[str, Any]]:
    if type(batch) is list and len(batch) != 2:  # The usual case, without the slower checks below.
        return batch, {}
    if isinstance(batch, Mapping):
        return [], batch
    if _is_args_and_kwargs(batch):
        return batch[0], batch[1]
    return (batch if isinstance(batch, Sequence) and not isinstance(batch, str) else [batch]), {}


def _is_args_and_kwargs(value: object) -> bool:
    return isinstance(value, Sequence) and len(value) == 2 and isinstance(value[1], Mapping)


def default_data_collator(batch: Sequence[Any]) -> Any:
    """Collate tensors, strings or lists into a list, mappings into a dict, and `(args, kwargs)` pairs into a pair."""
    first = batch[0]
    if isinstance(first, torch.Tensor):
        return [_stack("position 0", list(batch), torch.stack)]
    if _is_args_and_kwargs(first):
        arguments = [args if isinstance(args, list | tuple) else [args] for args, _ in batch]
        return _list_data_collator(arguments), _map_data_collator([kwargs for _, kwargs in batch])
    if isinstance(first, str):
        return _list_data_collator([[sample] for sample in batch])
    if isinstance(first, list | tuple):
        return _list_data_collator(batch)
    if isinstance(first, Mapping):
        return _map_data_collator(batch)
    raise ArgumentError(
        f"Unsupported sample {brief(first)} of type {type(first).__name__}; "
        "give a tensor, a string, a list, a tuple or a mapping, or pass a collate_fn to DataLoaderFactory."
    )


def _list_data_collator(features: Sequence[Sequence[Any]]) -> list[Any]:
    """Collate each position into a stacked tensor, or a list of strings."""
    width = len(features[0])
    for index, sample in enumerate(features):
        if len(sample) != width:
            raise ArgumentError(f"Sample {index} of the batch has {len(sample)} entries and the first has {width}.")
    columns: list[Any] = []
    for position, first in enumerate(features[0]):
        values = [sample[position] for sample in features]
        if isinstance(first, str):
            columns.append(values)
        elif isinstance(first, torch.Tensor | np.ndarray):
            columns.append(_stack(f"position {position}", values, stack_tensors))
        else:
            raise ArgumentError(
                f"Unsupported value {brief(first)} of type {type(first).__name__} at position {position}; "
                "give a tensor, a NumPy array or a string, or pass a collate_fn to DataLoaderFactory."
            )
    return columns


def _map_data_collator(features: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Collate each key that has a value in the first sample. `label` or `label_ids` becomes `labels`."""
    first, batch = features[0], dict[str, Any]()
    for key, stacker in (("label", _stack_label), ("label_ids", _stack_label_ids)):
        if first.get(key) is not None:
            batch["labels"] = _stack(f"key {key!r}", [sample[key] for sample in features], stacker)
            break
    for key, value in first.items():
        if value is None or key in ("label", "label_ids"):
            continue
        values = [sample[key] for sample in features]
        if isinstance(value, str):
            batch[key] = values
        elif isinstance(value, Mapping):
            batch[key] = {inner: [nested[inner] for nested in values] for inner in value}
        else:
            stacker = stack_tensors if isinstance(value, torch.Tensor | np.ndarray) else stack_numbers
            batch[key] = _stack(f"key {key!r}", values, stacker)
    return batch


def _stack(place: str, values: list[Any], stacker: _Stacker) -> torch.Tensor:
    """Call `stacker`. An error says where it failed, and keeps its kind, which callers catch."""
    try:
        return stacker(values)
    except (RuntimeError, ValueError, TypeError) as error:
        kind = next(kind for kind in (RuntimeError, ValueError, TypeError) if isinstance(error, kind))
        raise kind(
            f"Cannot stack {place}, which starts with {brief(values[0])}: {str(error).rstrip('.')}. Give numbers of "
            "one shape, put samples of different shapes in a DynamicShapeDataset, or pass a collate_fn."
        ) from error


def _stack_label(values: list[Any]) -> torch.Tensor:
    if isinstance(values[0], torch.Tensor):
        values = [torch.as_tensor(value).reshape(()) for value in values]
    labels = stack_numbers(values)
    return labels.float() if labels.is_floating_point() else labels.long()


def _stack_label_ids(values: list[Any]) -> torch.Tensor:
    if isinstance(values[0], torch.Tensor):
        return stack_tensors(values)
    labels = stack_numbers(values)
    if not labels.is_floating_point():
        return labels.long()
    starts_whole = isinstance(values[0], list | tuple) and len(values[0]) > 0 and isinstance(values[0][0], int)
    # The first value decides, unless that would cut off a fraction.
    return labels.long() if starts_whole and not labels.frac().any() else labels.float()
