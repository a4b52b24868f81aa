"""Samples from the engine's rows, and the shapes that their batches have."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from statistics import median_low
from typing import Any, Self

import numpy as np
import torch

from batchwright._engine.batch.whole import LABEL_MASK
from batchwright._engine.core.checks import check_integer
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.loading.batches import ROW_MASK
from batchwright._engine.loading.loader import Loader, cursor_of, recipe_of
from batchwright._engine.loading.picking import batch_at
from batchwright._engine.order.mixture import Mixture
from batchwright._engine.rows.dataset import Dataset
from batchwright._engine.rows.padded import pad
from batchwright._engine.store.store import Store
from batchwright.samples._profiles import ShapeProfile, batch_axis

EngineData = Dataset | Mixture | Loader

_ROWS_AT_ONCE = 2**16
_MEASURED_BATCHES = 31


class RowSamples(Sequence[dict[str, Any]]):
    """The rows of `pack`, `pad`, `mix` or a `Loader`, as samples that can be batched at any size.

    Every function of this module takes such data as it is. Wrap it yourself only to give `count` or `keys`.

    Args:
        data: A dataset gives its rows in order, as inputs for a transformers model. A `Loader` gives the rows of its
            whole pass, over all ranks, with its own order, objective and keys. The loader does not move.
        count: The number of samples. The default is all rows; a mixture needs it.
        keys: The only keys to keep.

    Examples:
        >>> samples_generator(RowSamples(pad(store), 64, keys=["input_ids", "attention_mask"]), [1, 8])
    """

    def __init__(self, data: EngineData, count: int | None = None, *, keys: Iterable[str] | None = None) -> None:
        if isinstance(data, Mixture) and count is None:
            raise ArgumentError("A mixture has no end; give RowSamples(mixture, count), or a Loader with steps.")
        count = None if count is None else check_integer("count", count)
        if isinstance(data, Loader):
            loader = data
        else:
            steps = count if isinstance(data, Mixture) else None
            loader = Loader(data, 1, shuffle=False, steps=steps, world_size=1, format="transformers")
        cursor, recipe = cursor_of(loader), recipe_of(loader)
        self._stream, current = cursor.stream, cursor.current
        first = current.base.epoch * current.epoch_rows
        self._positions = range(first, current.start_of(len(current)))
        self._count = count or len(self._positions)
        self._left_out = set()
        if recipe.format == "transformers":
            # Otherwise rows without a score would be missing from their batches.
            self._recipe, self._left_out = replace(recipe, keeps_filler=True), {ROW_MASK, LABEL_MASK}
        else:
            self._recipe = replace(recipe, format="torch", device=recipe.device if recipe.format == "torch" else None)
        if loader is not data and recipe.task != "seq2seq":  # A decoder's inputs are made from the labels.
            self._left_out.add("labels")
        if keys is not None:
            wanted, self._left_out = [keys] if isinstance(keys, str) else list(keys), set()
            known = list(self.batch([0]))
            if not wanted or not set(wanted) <= set(known):
                raise ArgumentError(f"keys is {brief(wanted)}; choose among {known}.")
            self._left_out = set(known) - set(wanted)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        """One row, without the batch axis, and without the keys that describe a whole batch."""
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[number] for number in chosen]
        return {key: value[0] for key, value in _batched_tensors(self.batch([chosen])).items()}

    def batch(self, indices: Sequence[int]) -> dict[str, Any]:
        """These samples, laid out together as a `Loader` does it."""
        positions = self._positions.start + np.asarray(indices) % len(self._positions)
        batch = batch_at(self._stream, self._recipe, positions)
        return {key: value for key, value in batch.items() if key not in self._left_out}

    def _resized(self, count: int) -> Self:
        resized = copy(self)
        resized._positions, resized._count = self._positions[: self._count], count
        return resized

    def _extremes(self) -> Iterator[int]:
        """Samples among which are the shortest and the longest of each input. Only lengths are read."""
        stream, objective = self._stream, self._recipe.objective
        yield 0
        if all(shape.constant_width for shape in objective.shapes.values()):
            return
        distinct = self._positions[: self._count]
        if isinstance(stream.data, Dataset):
            distinct = distinct[: len(stream.data)]
        for first in range(0, len(distinct), _ROWS_AT_ONCE):
            some = distinct[first : first + _ROWS_AT_ONCE]
            draws = stream.draw(np.arange(some.start, some.stop))
            located = {track.name: stream.locate(draws, len(some), track.name)[0] for track in stream.tracks}
            for lengths in objective.row_lengths(located).values():
                yield from (first + int(lengths.argmin()), first + int(lengths.argmax()))


def as_samples(dataset: Any) -> Any:
    """The engine's data as `RowSamples`, and anything else as it is."""
    return RowSamples(dataset) if isinstance(dataset, EngineData) else dataset


def measure_shapes(
    data: Store | EngineData | RowSamples, batch_sizes: Iterable[int], *, opt_batch_size: int | None = None
) -> dict[str, ShapeProfile]:
    """The smallest, the usual and the largest shape of each input, from the real lengths of the data.

    `min` and `max` cover every row. `opt` is the median over 31 batches from all over the data.

    Args:
        data: A store, which is taken as `pad(store)`, or anything that `RowSamples` takes.
        batch_sizes: The batch sizes that the model must serve.
        opt_batch_size: The usual one. The default is the middle of their range.

    Examples:
        >>> measure_shapes(pad(store, 512, overflow="truncate"), [1, 32])["input_ids"].opt
    """
    samples = as_samples(pad(data) if isinstance(data, Store) else data)
    if not isinstance(samples, RowSamples):
        raise ArgumentError(f"data is {brief(data)}; give a store, a Loader, or what pack or pad returned.")
    axis = batch_axis(batch_sizes)
    size = axis.middle if opt_batch_size is None else opt_batch_size
    size = check_integer("opt_batch_size", size, axis.low, axis.high)
    whole_batches = max(len(samples) // size, 1)
    firsts = {number * whole_batches // _MEASURED_BATCHES * size for number in range(_MEASURED_BATCHES)}
    usual = _sizes(samples, (np.arange(first, first + size) % len(samples) for first in firsts))
    extreme = _sizes(samples, ([index] for index in set(samples._extremes())))
    return {
        key: ShapeProfile(
            (axis.low, *map(min, sizes)), (size, *map(median_low, usual[key])), (axis.high, *map(max, sizes))
        )
        for key, sizes in extreme.items()
    }


def _sizes(samples: RowSamples, batches: Iterable[Any]) -> dict[str, list[tuple[int, ...]]]:
    """For each key and each axis after the first, its size in every batch."""
    shapes: dict[str, list[torch.Size]] = {}
    for indices in batches:
        for key, tensor in _batched_tensors(samples.batch(indices)).items():
            shapes.setdefault(key, []).append(tensor.shape[1:])
    return {key: list(zip(*found, strict=True)) for key, found in shapes.items()}


def _batched_tensors(batch: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    tensors = {key: value for key, value in batch.items() if isinstance(value, torch.Tensor)}
    return {key: tensor for key, tensor in tensors.items() if not key.startswith("cu_seq_lens")}
