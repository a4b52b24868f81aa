"""Grain transforms that pad, shift and segment rows, and make a batch of them.

The six keys are the tokens, segmentations and positions of `inputs` and of `targets`.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from grain.python import MapTransform

from batchwright._engine.core.collate import infer_segments, pad_flat, segment_starts, shift
from batchwright._engine.core.errors import ArgumentError, brief, check_integer, warn
from batchwright._engine.core.ragged import Array

Data = dict[str, Any]
SIDES = ("inputs", "targets")
_LAZY_NAMES = {
    side + theirs: side + ours
    for theirs, ours in (("_segment_ids", "_segmentation"), ("_positions", "_position"))
    for side in SIDES
}


class Transform(MapTransform):  # type: ignore[misc]
    """The base of all transforms. They are dataclasses, so they compare, hash and print by their arguments."""


@dataclass(unsafe_hash=True)
class ReformatPacking(Transform):
    """Put the tokens, segmentations and positions of Grain's `PackAndBatchOperation` under the six keys."""

    @staticmethod
    def map(data: Sequence[Mapping[str, Array]]) -> Data:
        if isinstance(data, Mapping) or len(data) != 3:
            raise ArgumentError(
                "ReformatPacking takes the three dicts of PackAndBatchOperation; "
                "after a packing IterDataset, use ReformatLazyPacking."
            )
        parts = zip(("", "_segmentation", "_position"), data, strict=True)
        return {side + suffix: get(part, side) for suffix, part in parts for side in SIDES}


@dataclass(unsafe_hash=True)
class ReformatLazyPacking(Transform):
    """Rename, in place, the `_segment_ids` and `_positions` that Grain's packing datasets add."""

    @staticmethod
    def map(data: Data) -> Data:
        data.update({ours: get(data, theirs) for theirs, ours in _LAZY_NAMES.items()})
        for theirs in _LAZY_NAMES:
            del data[theirs]
        return data


@dataclass(unsafe_hash=True)
class PadToMaxLength(Transform):
    """Add the segmentations and positions that are missing, and pad every value with 0, in place. Nothing is cut."""

    max_length: int

    def map(self, data: Data) -> Data:
        check_integer("max_length", self.max_length, 0)
        for key, value in data.items():
            if not getattr(value, "ndim", 0):
                raise AttributeError(
                    f"{key!r} is {brief(value)}, which has no shape to pad; make it an array, or remove it."
                )
        added: dict[str, Array] = {}
        for side in SIDES:
            tokens = get(data, side)
            added[f"{side}_segmentation"] = np.ones(tokens.shape, np.int32)
            added[f"{side}_position"] = np.arange(len(tokens), dtype=np.int32)
        for key, value in {**added, **data}.items():
            data[key] = pad_flat(np.asarray(value), [len(value)], max(len(value), self.max_length), 0)[0]
        return data


@dataclass(unsafe_hash=True)
class ShiftData(Transform):
    """Call `shift_and_refine`, filling shifted targets with `pad_token_id` and shifted inputs with `eod_token_id`."""

    shift_target: bool = True
    eod_token_id: int = 0
    pad_token_id: int = 0
    axis: int = 1
    isolate_documents: bool = field(default=True, kw_only=True)

    def map(self, data: Data) -> Data:
        fill = self.pad_token_id if self.shift_target else self.eod_token_id
        return shift_and_refine(data, self.shift_target, self.axis, fill, isolate_documents=self.isolate_documents)


@dataclass(unsafe_hash=True)
class InferSegmentations(Transform):
    """Number the documents and positions of right-shifted rows, in place. Each EOD in `inputs` opens a document."""

    eod_token_id: int | None

    def map(self, data: Data) -> Data:
        if self.eod_token_id is None:
            warn("InferSegmentations has no eod_token_id, so each row counts as one document.")
        else:
            check_integer("eod_token_id", self.eod_token_id, minimum=None)
        inputs = np.asarray(get(data, "inputs"))
        kept = {side: np.asarray(get(data, f"{side}_segmentation")) != 0 for side in SIDES}
        for side, mask in kept.items():
            if mask.shape != inputs.shape or not inputs.ndim:
                raise ArgumentError(
                    f"{side}_segmentation has the shape {mask.shape} and inputs {inputs.shape}; "
                    "give rows of tokens, with one number for each token."
                )
        real = kept["inputs"]
        if (kept["targets"] > real).any():
            # Once a row has begun, a column that has a target is no padding.
            real = real | (kept["targets"] & np.logical_or.accumulate(real, axis=-1))
        numbers, positions = infer_segments((inputs == self.eod_token_id) & kept["inputs"], real)
        for side, mask in kept.items():
            data[f"{side}_segmentation"], data[f"{side}_position"] = numbers * mask, positions * mask
        return data

    @staticmethod
    def _get_positions(eod_mask: Array) -> Array:
        opens = np.asarray(eod_mask, bool)
        return infer_segments(opens, np.ones_like(opens))[1]


@dataclass(unsafe_hash=True)
class CollateToBatch(Transform):
    """Build a dataclass or `NamedTuple` from the keys that are its fields. `key_map` renames keys to fields first."""

    batch_class: type
    key_map: dict[str, str] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        self.key_map = {} if self.key_map is None else self.key_map
        self._field_names()

    def map(self, data: Mapping[str, Any]) -> Any:
        names, key_map = self._field_names(), self.key_map or {}
        renamed = {key_map.get(key, key): value for key, value in data.items()}
        return self.batch_class(**{name: value for name, value in renamed.items() if name in names})

    def _field_names(self) -> Sequence[str]:
        if isinstance(self.batch_class, type):
            if dataclasses.is_dataclass(self.batch_class):
                return [member.name for member in dataclasses.fields(self.batch_class) if member.init]
            if hasattr(self.batch_class, "_fields"):
                return tuple(self.batch_class._fields)
        raise ArgumentError(f"batch_class is {brief(self.batch_class)}; give a dataclass or a NamedTuple class.")


def shift_and_refine(
    x: Data, shift_target: bool = True, axis: int = 1, padding_value: int = 0, *, isolate_documents: bool = True
) -> Data:
    """Shift `targets` and their segmentation left, or else `inputs` right. Rebinds keys of `x` and returns it.

    No token of one packed document becomes an input or a target in another, unless `isolate_documents` is false.
    """
    # Rows without a segmentation of the same shape are not packed.
    shape = np.shape(get(x, "targets" if shift_target else "inputs"))
    isolate_documents = isolate_documents and np.shape(x.get("inputs_segmentation", ())) == shape
    if shift_target:
        targets = shift_left(get(x, "targets"), axis, padding_value)
        segmentation = shift_left(get(x, "targets_segmentation"), axis)
        if isolate_documents:
            segmentation[shift(_starts(x, axis), "left", True, axis)] = 0
        x["targets"], x["targets_segmentation"] = targets, segmentation
    else:
        inputs = shift_right(get(x, "inputs"), axis, padding_value)
        if isolate_documents:
            inputs[_starts(x, axis) & (np.asarray(x["inputs_segmentation"]) != 0)] = padding_value
        x["inputs"] = inputs
    return x


def shift_right(x: Array, axis: int = 1, padding_value: float = 0, pad_by_first_element: bool = False) -> Array:
    """Move `x` one step up `axis`, into a new array. The first slice is `padding_value`, or stays as it was."""
    x = _with_axis(x, axis)
    if pad_by_first_element:
        return shift(x, "right", x.swapaxes(axis, 0)[:1], axis)
    check_fits("padding_value", padding_value, x.dtype)
    return shift(x, "right", padding_value, axis)


def shift_left(x: Array, axis: int = 1, padding_value: float = 0) -> Array:
    """Move `x` one step down `axis`, into a new array. The last slice is `padding_value`."""
    x = _with_axis(x, axis)
    check_fits("padding_value", padding_value, x.dtype)
    return shift(x, "left", padding_value, axis)


def _with_axis(x: Array, axis: int) -> Array:
    x = np.asarray(x)
    if not -x.ndim <= axis < x.ndim:
        raise AssertionError(f"axis is {axis}, but the array has the shape {x.shape}; use axis=-1 for its last.")
    return x


def _starts(data: Data, axis: int) -> Array:
    starts: Array = segment_starts(np.asarray(data["inputs_segmentation"]).swapaxes(axis, -1)).swapaxes(axis, -1)
    return starts


def get(data: Mapping[str, Any], key: str) -> Any:
    try:
        return data[key]
    except KeyError:
        raise KeyError(f"There is no {key!r} in the data; its keys are {brief(list(data), 300)}.") from None


def check_fits(name: str, value: Any, dtype: np.dtype[Any]) -> None:
    """Refuse a value that `dtype` cannot hold. NumPy does so for a Python int, but wraps a NumPy one around."""
    if dtype.kind not in "iu":
        return
    if value != int(value):
        raise ArgumentError(f"{name} is {value}, which {dtype} cannot hold; use a whole number.")
    limits = np.iinfo(dtype)
    if not limits.min <= int(value) <= limits.max:
        raise OverflowError(f"{name} is {value}, outside {dtype} ({limits.min} to {limits.max}); check the ids.")
