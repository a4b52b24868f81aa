"""Datasets of samples: those that decide which samples share a batch, and the engine's rows."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import Dataset as TorchDataset

from batchwright._engine.core.documents import RowPieces
from batchwright._engine.core.errors import ArgumentError, brief, check_integer
from batchwright._engine.core.ragged import Array
from batchwright._engine.loader.loader import Loader, cursor_of, recipe_of
from batchwright._engine.loader.recipe import Recipe, batch_at
from batchwright._engine.objectives.base import LABEL_MASK, ROW_MASK
from batchwright._engine.order.mixture import Mixture
from batchwright._engine.rows.dataset import Dataset
from batchwright._engine.tokenizer.vocabulary import Vocabulary

DatasetLike = Sequence | TorchDataset  # type: ignore[type-arg]
"""A sequence of samples, a torch dataset or a Hugging Face dataset."""

EngineData = Dataset | Mixture | Loader
_Found = tuple[int, int]  # A value, and the sample that has it.
_ROWS_AT_ONCE = 2**16
_POSITIONS = "position_ids"


class DynamicShapeDataset(list[Any], TorchDataset[Any]):  # type: ignore[misc]
    """A list of samples that must not share a batch: each is repeated to fill a batch of its own."""

    def __init__(self, iterable: Iterable[Any] = ()) -> None:
        super().__init__(iterable)  # `list` takes no keyword.


class SingleBatchDatasetWrapper(TorchDataset[Any]):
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


class _DynamicShapeDatasetWrapper(TorchDataset[Any]):
    """Every sample of `dataset`, `batch_size` times in a row."""

    def __init__(self, dataset: Any, batch_size: int) -> None:
        self.dataset = dataset
        self.batch_size = batch_size

    def __len__(self) -> int:
        return len(self.dataset) * self.batch_size

    def __getitem__(self, index: int) -> Any:
        return self.dataset[range(len(self))[index] // self.batch_size]


class RowSamples(Sequence[dict[str, Any]]):
    """The rows of `pack`, `pad`, `mix` or a `Loader`, as samples that can be batched at any size.

    Every function of this module takes such data as it is. Wrap it yourself only to give the other arguments.

    Args:
        data: A dataset gives its rows in order, as inputs for a transformers model. A `Loader` gives the rows of its
            whole pass, over all ranks, in its order and with its objective and keys. The loader does not move.
        count: The number of samples. The default is all rows; a mixture needs it.
        keys: The only keys to keep.
        model: As for a `Loader`. Packed rows need it, and so do an encoder's left-padded ones.

    Examples:
        >>> samples_generator(RowSamples(pad(store), 64, keys=["input_ids", "attention_mask"]), [1, 8])
    """

    def __init__(
        self, data: EngineData, count: int | None = None, *, keys: Iterable[str] | None = None, model: Any = None
    ) -> None:
        if not isinstance(data, EngineData):
            raise ArgumentError(f"data is {brief(data)}; give a Loader, or what pad, pack or mix returned.")
        if isinstance(data, Mixture) and count is None:
            raise ArgumentError("A mixture has no end; give RowSamples(mixture, count), or a Loader with steps.")
        count = None if count is None else check_integer("count", count)
        loader = data
        if not isinstance(loader, Loader):
            steps = count if isinstance(data, Mixture) else None
            loader = Loader(loader, 1, shuffle=False, steps=steps, world_size=1, format="transformers")
        self._stream, current = cursor_of(loader).stream, cursor_of(loader).current
        self._positions = range(current.base.epoch * current.epoch_rows, current.start_of(len(current)))
        self._count = count or len(self._positions)
        self._recipe = self._fitted(recipe_of(loader), model, has_loader=loader is data)

        objective = self._recipe.objective
        self._left_out = set[str]()
        if self._recipe.format == "transformers":
            self._left_out |= {ROW_MASK, LABEL_MASK, *objective.extra_keys}  # A model takes no such keys.
        if loader is not data and not objective.model_reads_labels:  # A decoder's inputs are made from them.
            self._left_out |= {"labels", *objective.label_keys}
        if loader is not data and not objective.shape.packed and objective.shape.side == "right":
            self._left_out.add(_POSITIONS)  # Like a tokenizer, leave them to the model: RoBERTa's begin at 2.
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
        media, tensors = self._recipe.objective.media, batched_tensors(self.batch([chosen]))
        return {key: value if media and media.lacks_rows(key) else value[0] for key, value in tensors.items()}

    def batch(self, indices: Sequence[int]) -> dict[str, Any]:
        """Lay these samples out together, as a `Loader` does."""
        positions = self._positions.start + np.asarray(indices) % len(self._positions)
        batch = batch_at(self._stream, self._recipe, positions)
        return {key: value for key, value in batch.items() if key not in self._left_out}

    def _resized(self, count: int) -> Self:
        resized = copy.copy(self)
        resized._positions, resized._count = self._positions[: self._count], count
        return resized

    def _fitted(self, recipe: Recipe, model: Any, *, has_loader: bool) -> Recipe:
        """The recipe for torch batches that suit `model`, keep all their rows, and need one compiled graph."""
        if isinstance(model, str) and model == "unchecked":
            recipe = replace(recipe, is_unchecked=True)
        elif model is not None:
            recipe = recipe.with_model(model, own_loss=True)
        if recipe.format != "transformers":
            return replace(recipe, format="torch", device=recipe.device if recipe.format == "torch" else None)
        shape, stored = recipe.objective.shape, recipe.vocabulary
        needs_model = shape.packed
        if shape.side == "left" and not recipe.has_own_first_position:
            # Only decoders all count from 0.
            needs_model |= Vocabulary.read(stored.entry, stored.file, recipe.objective.pad_id).mask_id is not None
        if needs_model and not (recipe.facts or recipe.is_unchecked):
            raise ArgumentError(
                f"The right inputs for {'packed' if shape.packed else 'left-padded'} rows differ from model to model. "
                f"Give {'the Loader model=model' if has_loader else 'RowSamples(rows, model=model)'}, with the model "
                "or its config."
            )
        if shape.packed and recipe.max_segments is None:
            # Otherwise cu_seq_lens and max_length change with each batch, and a compiler makes a graph for each.
            [(_, (most, _))] = self._scan(lambda located: [np.sum([pieces.counts for pieces in located.values()], 0)])
            recipe = replace(recipe, max_segments=most)
        return replace(recipe, keeps_filler=True)  # Otherwise rows without a score would be missing from their batches.

    def _extremes(self) -> tuple[list[int], list[int]]:
        """Find each input's longest sample and its shortest. Both lists are empty if all batches have one width."""
        objective = self._recipe.objective
        if all(shape.constant_width for shape in objective.shapes.values()):
            return [], []
        lanes = self._scan(lambda located: list(objective.row_lengths(located).values()))
        return [*dict.fromkeys(most[1] for _, most in lanes)], [*dict.fromkeys(least[1] for least, _ in lanes)]

    def _scan(self, measure: Callable[[dict[str, RowPieces]], list[Array]]) -> list[tuple[_Found, _Found]]:
        """Find the least and the greatest entry, over all rows, of each array of `measure`. No token is read."""
        stream, distinct = self._stream, self._positions[: self._count]
        if isinstance(stream.data, Dataset):
            distinct = distinct[: len(stream.data)]
        found: dict[int, list[_Found]] = {}
        for first in range(0, len(distinct), _ROWS_AT_ONCE):
            some = distinct[first : first + _ROWS_AT_ONCE]
            draws = stream.draw(np.arange(some.start, some.stop))
            located = {track.name: stream.locate(draws, len(some), track.name)[0] for track in stream.tracks}
            for number, values in enumerate(measure(located)):
                ends = int(values.argmin()), int(values.argmax())
                found.setdefault(number, []).extend((int(values[row]), first + row) for row in ends)
        return [(min(candidates), max(candidates)) for candidates in found.values()]


def as_samples(dataset: Any) -> Any:
    """The engine's data as `RowSamples`, and anything else as it is."""
    return RowSamples(dataset) if isinstance(dataset, EngineData) else dataset


def batched_tensors(batch: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    tensors = {key: value for key, value in batch.items() if isinstance(value, torch.Tensor)}
    if _POSITIONS in tensors and tensors[_POSITIONS].ndim == 3:  # Qwen-VL's first axis is the kind of position.
        del tensors[_POSITIONS]
    return {key: tensor for key, tensor in tensors.items() if not key.startswith("cu_seq_lens")}
