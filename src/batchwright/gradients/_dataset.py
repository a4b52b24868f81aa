"""`GradientTrainingDataset`: each row is made from the gradients on both sides of one batch."""

import logging
import operator
import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np
import torch

from batchwright._engine.core.collate import pad_sequences, stack_tensors
from batchwright._engine.core.errors import ArgumentError, BatchIndexError, brief, check_integer, counted, warn
from batchwright._engine.core.features import IGNORE
from batchwright.gradients._cache import (
    CreatorKeys,
    GradientCache,
    describe_part,
    module_of,
    opaque_part,
    owner_of,
    side_keys,
)
from batchwright.gradients._model import WIDE_TYPES, ModelGradients, Trimmer
from batchwright.gradients._pairs import ALTERNATIVE_LABEL, SIDES, Pairs, StoredPairs, labels_of, rows_of_one_label
from batchwright.gradients._state import qualified_name

logger = logging.getLogger("batchwright.gradients")
_Lap = Callable[[str], None]  # Ends a phase of a row's work, by name.
_Fills = Callable[[str], float]
_KINDS = (*SIDES, "diff", None)
# By source and target.
_NEEDED_SIDES = {
    (source, target): [side for side in SIDES if {side, "diff"} & {source, target}]
    for source in _KINDS
    for target in _KINDS
}
_NOT_PASSED_ON = (*SIDES, "source", "target")
_NO_LOCK = nullcontext()
_CPU = ("cpu", torch.device("cpu"))


class GradientTrainingDataset:
    """Rows of `source` and `target` gradients, computed when they are read, on the reader's thread.

    Args:
        training_data: A sequence of mappings, each with a `"factual"` and an `"alternative"` side.
            Its `batch_size` attribute, if any, says how many items make a row.
        gradient_creator: A function from one side of a batch to a tensor. A `ModelGradients` takes the fast path.
        source, target: `"factual"`, `"alternative"`, `"diff"` (factual minus alternative) or `None`.
        cache_dir, use_cached_gradients: Gradients are cached on disk when both are set.
        cache_key_fields: Keys of the batch that identify a row; needed for caching.
        dtype, device: What each gradient is converted to, before any subtraction.
        return_metadata: Whether rows keep the batch's `"metadata"`.
        get_padding_value: Gives the fill for a key such as `"input_ids"`. The default is 0, and -100 for labels.
        timing_steps, timing_label: Log the time of the first row and of every `timing_steps`-th, under this label.
        drop_last: Whether items that do not fill a last batch are left out.
        cache_version: Part of the cache key. Change it when the creator changes in a way that no key can see.
        cache_max_bytes: Beyond this size the least recently used entries are removed.
        cache_weights: Shell patterns for the parts of the creator's module that decide the gradients. Other parts may
            then be trained without emptying the cache. The default is the module's `cache_weights`, or all of it.
        trim_padding: Cut off the columns that are padding in every row, where that leaves the gradients equal.

    Examples:
        >>> row = GradientTrainingDataset(pairs, ModelGradients(model), source="factual", target="diff")[0]
    """

    def __init__(
        self,
        training_data: Any,
        gradient_creator: Callable[[Any], torch.Tensor],
        *,
        source: str | None = "factual",
        target: str | None = "diff",
        cache_dir: str | os.PathLike[str] | None = None,
        use_cached_gradients: bool = True,
        cache_key_fields: Sequence[str] | None = None,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
        return_metadata: bool = False,
        get_padding_value: Callable[[str], float] | None = None,
        timing_steps: int | None = 0,
        timing_label: str = "gradient",
        drop_last: bool = True,
        cache_version: str | int | None = None,
        cache_max_bytes: int | None = None,
        cache_weights: str | Iterable[str] | None = None,
        trim_padding: bool = True,
    ) -> None:
        for name, kind in (("source", source), ("target", target)):
            if kind not in _KINDS:
                raise AssertionError(f"Invalid {name} {brief(kind)}; use 'factual', 'alternative', 'diff' or None.")
        if isinstance(cache_key_fields, str):
            raise ArgumentError(f"cache_key_fields is {brief(cache_key_fields)}; give a list, such as ['text'].")
        if cache_dir is not None and use_cached_gradients and not cache_key_fields:
            raise ArgumentError("Caching needs cache_key_fields: the keys that identify a row, such as ['text'].")
        self.training_data = training_data
        self.batch_size: Any = getattr(training_data, "batch_size", None) or 1
        if isinstance(self.batch_size, Number | str):  # A test's stand-in for the data is refused only once it is used.
            self.batch_size = self._items_in_a_row()
        self.gradient_creator = gradient_creator
        self.source, self.target = source, target
        self.cache_dir, self.use_cached_gradients = cache_dir, use_cached_gradients
        self.cache_key_fields = list(cache_key_fields or [])
        self.dtype = dtype
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu") if device is None else device
        self.return_metadata = return_metadata
        self._get_padding_value = get_padding_value if callable(get_padding_value) else _default_padding_value
        self.timing_steps, self.timing_label = int(timing_steps or 0), timing_label
        self.drop_last = drop_last
        self.cache_version = cache_version
        self.cache_max_bytes = None if cache_max_bytes is None else check_integer("cache_max_bytes", cache_max_bytes)
        self.cache_stats: Counter[str] = Counter()
        self.cache_weights = _weight_patterns(cache_weights, module_of(gradient_creator))
        self.trim_padding = trim_padding
        self._creator_keys, self._trimmer = CreatorKeys(), Trimmer()
        self._has_reported_drop = False
        self._grouped_under: object = None
        self._groups: list[list[int]] | None = None
        if cache_dir is not None:
            Path(cache_dir).mkdir(parents=True, exist_ok=True)
        if (cache := self._cache()) is not None:
            cache.remove_abandoned()
            cache.evict()
            if cache_version is None and (opaque := opaque_part(gradient_creator)) is not None:
                warn(
                    f"The cache cannot see all the state behind {qualified_name(opaque)}, so no other dataset or run "
                    "will use these entries. To share them, give cache_version, and change it with that state."
                )

    @property
    def dropped_items(self) -> int:
        """How many items at the end are in no row."""
        return len(self.training_data) % self._items_in_a_row() if self.drop_last else 0

    def __len__(self) -> int:
        if (rows := self._rows_by_label()) is not None:
            return len(rows)
        full, rest = divmod(len(self.training_data), self._items_in_a_row())
        return full + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self.dropped_items and not self._has_reported_drop:
            self._has_reported_drop = True
            warn(
                f"Leaving out the last {counted(self.dropped_items, 'item')}, too few for a batch of "
                f"{self.batch_size}. Give drop_last=False to keep a short last batch."
            )
        self._grouped_under = None  # The pairs may have been shuffled in place.
        for index in range(len(self)):
            yield self[index]

    def __getitem__(self, index: int) -> dict[str, Any]:
        index, length = operator.index(index), len(self)
        if not -length <= index < length:
            raise BatchIndexError(f"There is no row {index}: the dataset has {counted(length, 'row')}.")
        index %= length
        if (rows := self._rows_by_label()) is not None:
            data = self.training_data
            if isinstance(data, Pairs) and len(set(labels_of([data[item] for item in rows[index]]))) > 1:
                self._grouped_under = None  # The pairs were shuffled in place.
                return self[index]
            return self._row_of(rows[index], index)
        start = index * self.batch_size
        stop = start + self.batch_size
        return self._row_of(list(range(start, stop if self.drop_last else min(stop, len(self.training_data)))), index)

    def _rows_by_label(self) -> list[list[int]] | None:
        """The items of each row, for the builders' pairs: opposite labels would cancel. None for other data."""
        data = self.training_data
        if self.batch_size == 1 or not isinstance(data, Pairs | StoredPairs):
            return None
        if self._grouped_under != (settings := (id(data), len(data), self._items_in_a_row(), self.drop_last)):
            self._groups = rows_of_one_label(labels_of(data), self.batch_size, self.drop_last)
            self._grouped_under = settings
        return self._groups

    def _items_in_a_row(self) -> int:
        size = self.batch_size
        return size if type(size) is int and size > 0 else check_integer("training_data.batch_size", size)

    def _row_of(self, indices: list[int], number: int) -> dict[str, Any]:
        """Compute the row of these items. Its `number` decides only whether it is timed."""
        is_timed = self.timing_steps > 0 and (number == 0 or (number + 1) % self.timing_steps == 0)
        watch = _Stopwatch(self._sync_cuda_for_timing) if is_timed else None
        lap, sides = _no_lap if watch is None else watch.lap, {}
        with self._exclusive_gradient_access():
            batch = self._merge_batch(indices)
            for side in _NEEDED_SIDES[self.source, self.target]:
                if side not in batch:
                    raise KeyError(f"Item {indices[0]} has no {side!r}, which source or target needs. Add it.")
                sides[side] = batch[side]
            lap("merge")
            if (cache := self._cache()) is None:
                gradients = self._gradients(self._trimmed(sides), lap)
            else:
                gradients = self._through_cache(cache, batch, sides, indices, lap)
        row = self._row(batch, gradients)
        if watch is not None:
            watch.lap("combine")
            logger.info("%s row %d timing: %s", self.timing_label, number + 1, watch.summary())
        return row

    def _merge_batch(self, indices: list[int]) -> dict[str, Any]:
        items = []
        for index in indices:
            items.append(item := self.training_data[index])
            if type(item) is not dict and not isinstance(item, Mapping):
                raise ArgumentError(f"Item {index} is {brief(item)}; give a mapping with 'factual' and 'alternative'.")
        # A short last batch has the form of the others, even if it holds one item.
        if len(items) == 1 and (self.batch_size == 1 or (self.drop_last and self._groups is None)):
            return items[0]  # type: ignore[no-any-return]
        unused = {*SIDES, *([] if self.return_metadata else ["metadata"])} - {*_NEEDED_SIDES[self.source, self.target]}
        return _merge_items(items, indices, self._get_padding_value, unused)

    def _exclusive_gradient_access(self) -> AbstractContextManager[Any]:
        owner = owner_of(self.gradient_creator)
        if isinstance(owner, ModelGradients) and not hasattr(owner, "exclusive_base_gradient_access"):
            owner = owner.model
        elif owner is self.gradient_creator and not isinstance(owner, ModelGradients):
            return _NO_LOCK
        return getattr(owner, "exclusive_base_gradient_access", nullcontext)()

    @staticmethod
    def _sync_cuda_for_timing() -> None:
        with suppress(Exception):
            if torch.cuda.is_available():
                torch.cuda.synchronize()

    def _cache(self) -> GradientCache | None:
        if self.cache_dir is None or not self.use_cached_gradients:
            return None
        return GradientCache(os.fspath(self.cache_dir), self.cache_max_bytes, self.cache_stats)

    def _fast_creator(self) -> ModelGradients | None:
        creator = self.gradient_creator
        return creator if isinstance(creator, ModelGradients) and creator._allows_shortcuts() else None

    def _trimmed(self, sides: Mapping[str, Any]) -> Mapping[str, Any]:
        return self._trimmer.trim(self.gradient_creator, sides) if self.trim_padding else sides

    def _gradients(self, sides: Mapping[str, Any], lap: _Lap) -> dict[str, torch.Tensor]:
        """The sides' gradients. Where the row needs a side only for the difference, that stands in its place."""
        fast, wanted = self._fast_creator(), (self.source, self.target)
        if fast is None and "diff" in wanted and "alternative" not in wanted:
            factual = self._converted("factual", self.gradient_creator(sides["factual"]), copy=True)
            lap("factual")
            # This one is used up at once, so it needs no copy.
            given = self.gradient_creator(sides["alternative"])
            alternative = self._converted("alternative", given, copy=False)
            lap("alternative")
            spare = factual if "factual" not in wanted else None if alternative is given else alternative
            return {"factual": factual, "diff": _subtract(factual, alternative, spare)}
        # In a narrow dtype, rounding before the subtraction and after it give different results.
        is_only_diff = set(wanted) - {None} == {"diff"}
        if fast is not None and is_only_diff and self.dtype in WIDE_TYPES and fast._is_full_precision():
            difference = fast._difference(sides["factual"], sides["alternative"]).to(self.device, self.dtype)
            lap("factual")
            return {"diff": difference}
        return self._compute(sides, lap)

    def _through_cache(
        self, cache: GradientCache, batch: Mapping[str, Any], sides: Mapping[str, Any], indices: list[int], lap: _Lap
    ) -> dict[str, torch.Tensor]:
        """Load the sides' gradients, and compute and store those that are missing."""
        has_version = self.cache_version is not None
        read_state = partial(self._creator_keys.state, self.gradient_creator, self.cache_weights, has_version)

        def keys_under(creator_key: str) -> dict[str, str]:
            version = describe_part("cache_version", self.cache_version)
            return side_keys(batch, self.cache_key_fields, sides, f"{creator_key} {self.dtype} {version!r}")

        if (state := read_state()) is None:
            self.cache_stats["not_stored"] += len(sides)
            return self._compute(self._trimmed(sides), lap)
        keys = keys_under(before := self._creator_keys.key(state))
        loaded = {}
        for side, key in keys.items():
            if (gradient := cache.load(side, key, self.dtype)) is not None:
                loaded[side] = gradient.to(self.device)
            lap(side)
        self._creator_keys.note_read(indices, is_hit=len(loaded) == len(keys))
        if len(loaded) == len(keys):
            return loaded
        computed = self._compute(self._trimmed({side: sides[side] for side in sides if side not in loaded}), lap)
        if (after := self._creator_keys.key_after_call(state, read_state())) is None:
            self.cache_stats["not_stored"] += len(computed)
        else:
            keys = keys if after == before else keys_under(after)
            for side, gradient in computed.items():
                cache.store(side, keys[side], gradient)
                lap(side)
        return loaded | computed

    def _compute(self, sides: Mapping[str, Any], lap: _Lap) -> dict[str, torch.Tensor]:
        gradients = {}
        fast = self._fast_creator()

        def deliver(side: str, gradient: torch.Tensor) -> None:
            # Another creator may write into the same buffer again.
            gradients[side] = self._converted(side, gradient, copy=fast is None)
            lap(side)

        if fast is not None and sides:
            fast._each(sides, deliver)
        else:
            for side, inputs in sides.items():
                deliver(side, self.gradient_creator(inputs))
        return gradients

    def _converted(self, side: str, gradient: object, *, copy: bool) -> torch.Tensor:
        if not isinstance(gradient, torch.Tensor):
            raise TypeError(f"gradient_creator gave {brief(gradient)} for the {side} side; return a tensor.")
        if gradient.dtype is self.dtype and gradient.is_cpu and self.device in _CPU:
            return gradient.clone() if copy else gradient  # `to` would take longer to read its arguments.
        return gradient.to(self.device, self.dtype, copy=copy)

    def _row(self, batch: Mapping[str, Any], gradients: dict[str, torch.Tensor]) -> dict[str, Any]:
        source, target = wanted = self.source, self.target
        if "diff" in wanted and "diff" not in gradients:
            spare = gradients["alternative" if "factual" in wanted else "factual"]
            gradients["diff"] = _subtract(gradients["factual"], gradients["alternative"], spare)
        row: dict[str, Any] = {"source": source and gradients[source], "target": target and gradients[target]}
        if source == target == "diff":
            row["target"] = gradients["diff"].clone()
        for key in batch:
            if key not in _NOT_PASSED_ON and (key != "metadata" or self.return_metadata):
                row[key] = batch[key]
        if source == "alternative" and "label" in row:
            row["label"] = row[ALTERNATIVE_LABEL] if ALTERNATIVE_LABEL in row else _invert_numeric_label(row["label"])
        return row


def _weight_patterns(given: Any, module: torch.nn.Module | None) -> list[str] | None:
    if given is None and (given := getattr(module, "cache_weights", None)) is None:
        return None
    if module is None:
        raise ArgumentError("cache_weights names parts of a module, but the creator is none; use cache_version.")
    patterns = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise ArgumentError(f"cache_weights is {brief(given)}; give one or more name patterns, such as 'base'.")
    return patterns


def _default_padding_value(subkey: str) -> int:
    return IGNORE if subkey == "labels" else 0


def _merge_items(
    items: Sequence[Mapping[str, Any]], indices: Sequence[int], padding_value: _Fills, unused: Collection[str]
) -> dict[str, Any]:
    """Make one batch of the items. A key that some item lacks is an error, or is left out if it is `unused`."""
    batch = {}
    for key in dict.fromkeys(key for item in items for key in item):
        lacking = [index for index, item in zip(indices, items, strict=True) if key not in item]
        if not lacking:
            batch[key] = _merge_values(key, [item[key] for item in items], indices, padding_value)
        elif key not in unused:
            raise KeyError(f"Item {lacking[0]} has no {brief(key)}, but others in its batch do. Give it to all items.")
    return batch


def _merge_values(key: str, values: list[Any], indices: Sequence[int], padding_value: _Fills) -> Any:
    """Pad and stack mappings of tensors, key by key. Anything else stays a list."""
    first = values[0]
    if not all(isinstance(value, Mapping) for value in values) or not first:
        return values
    if key not in SIDES and not all(isinstance(part, torch.Tensor) for part in first.values()):
        return values
    merged: dict[str, torch.Tensor] = {}
    for subkey in first:
        place = f"{key}[{brief(subkey)}]"
        for index, value in zip(indices, values, strict=True):
            if subkey not in value:
                raise KeyError(f"Item {index} has no {place}, but item {indices[0]} does. Give it to all items.")
            if not isinstance(part := value[subkey], torch.Tensor):
                # The established API tells these two apart by the first value.
                error = TypeError if merged or hasattr(part, "shape") else NotImplementedError
                raise error(f"{place} of item {index} is of type {type(part).__name__}; use a tensor, to batch it.")
        tensors = [value[subkey] for value in values]
        if all(tensor.shape == tensors[0].shape for tensor in tensors):
            merged[subkey] = stack_tensors(tensors)
        else:
            fill = padding_value(subkey)
            if subkey == "labels" and fill >= 0 and any(tensor.is_signed() and IGNORE in tensor for tensor in tensors):
                fill = IGNORE  # These labels say how to ignore a token, and any class would be scored.
            merged[subkey] = _pad(tensors, fill, f"{place} of items {brief(list(indices))}")
    return merged


def _pad(tensors: list[torch.Tensor], fill: float, place: str) -> torch.Tensor:
    """Right-pad every axis on which the tensors differ, and stack them."""
    shapes = [tuple(tensor.shape) for tensor in tensors]
    if len({len(shape) for shape in shapes}) > 1:
        raise ArgumentError(f"{place} has the shapes {brief(shapes)}; give all the same number of axes.")
    if fill < 0 and not tensors[0].dtype.is_signed:
        raise ArgumentError(
            f"{place} is {tensors[0].dtype}, which cannot hold the padding value {fill}. "
            "Use a signed dtype, or give get_padding_value."
        )
    *outer, last = [axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    for axis in outer:
        width = max(shape[axis] for shape in shapes)
        tensors = [pad_sequences([tensor.movedim(axis, 0)], fill, width)[0].movedim(0, axis) for tensor in tensors]
    padded: torch.Tensor = pad_sequences([tensor.movedim(last, 0) for tensor in tensors], fill)
    return padded.movedim(1, last + 1).contiguous()


def _subtract(factual: torch.Tensor, alternative: torch.Tensor, spare: torch.Tensor | None) -> torch.Tensor:
    """Subtract, if possible into the memory of `spare`, a side that the row does not return."""
    if factual.shape != alternative.shape:
        raise ArgumentError(
            f"The factual gradient has the shape {tuple(factual.shape)} and the alternative "
            f"{tuple(alternative.shape)}; gradient_creator must give one shape for a difference."
        )
    if spare is None or factual.requires_grad or alternative.requires_grad or spare.is_sparse:
        return factual.sub(alternative)
    return torch.sub(factual, alternative, out=spare)


def _invert_numeric_label(label: Any) -> Any:
    """Swap -1 and 1, with 0 as neutral. A tensor or array that holds any other value is left whole."""
    if isinstance(label, list | tuple):
        inverted = map(_invert_numeric_label, label)
        return type(label)(*inverted) if hasattr(label, "_fields") else type(label)(inverted)
    if isinstance(label, torch.Tensor):
        return _negated(label if label.dtype.is_signed else label.long(), otherwise=label)
    if isinstance(label, np.ndarray | np.generic) and label.dtype.kind in "biuf":
        return _negated(label.astype(np.int64) if label.dtype.kind in "bu" else label, otherwise=label)
    if isinstance(label, int | float) and label in (-1, 0, 1):
        return -label
    return label


def _negated(values: Any, otherwise: Any) -> Any:
    return -values if ((values == -1) | (values == 0) | (values == 1)).all() else otherwise


class _Stopwatch:
    """Times the phases of one row. `synchronise` waits for queued device work before each reading."""

    def __init__(self, synchronise: Callable[[], None]) -> None:
        self._synchronise = synchronise
        self._seconds = dict.fromkeys(("merge", "factual", "alternative", "combine"), 0.0)
        self._began = self._last = self._now()

    def _now(self) -> float:
        self._synchronise()
        return time.perf_counter()

    def lap(self, phase: str) -> None:
        before, self._last = self._last, self._now()
        self._seconds[phase] += self._last - before

    def summary(self) -> str:
        phases = self._seconds | {"total": self._last - self._began}
        return ", ".join(f"{phase}={seconds:.3f}s" for phase, seconds in phases.items())


def _no_lap(phase: str) -> None:
    """Stand in for `_Stopwatch.lap` in a row that is not timed."""
