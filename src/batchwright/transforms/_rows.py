"""Giving rows the six keys (tokens, segmentations and positions of both sides), and making a batch of them."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from batchwright._engine.collate.padding import pad_flat
from batchwright._engine.collate.segmenting import infer_segments
from batchwright._engine.core.checks import check_integer
from batchwright._engine.core.errors import ArgumentError, brief, warn
from batchwright._engine.core.ragged import Array
from batchwright.transforms._base import SIDES, Data, Transform, get

_LAZY_NAMES = {
    side + theirs: side + ours
    for theirs, ours in (("_segment_ids", "_segmentation"), ("_positions", "_position"))
    for side in SIDES
}


@dataclass(unsafe_hash=True)
class ReformatPacking(Transform):
    """The tokens, segmentations and positions that Grain's `PackAndBatchOperation` gives, as the six keys."""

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
