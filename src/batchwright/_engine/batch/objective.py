"""Step 2, the objective: from gathered tokens to what a model reads and predicts."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from batchwright._engine.batch.borders import Borders
from batchwright._engine.batch.gather import Block, Segments
from batchwright._engine.core.contents import IDS, LOSS_MASK, Track
from batchwright._engine.core.ragged import Array
from batchwright._engine.core.rows import RowPieces, RowShape

NUM_TARGETS = "num_targets"

# Flat arrays by their keys in the batch, each with the value that pads it.
Filled = dict[str, tuple[Array, int]]


@dataclass(slots=True)
class Lane:
    """Flat arrays that share their borders, and so one width in the batch. `documents` holds each segment's.

    Each array must be fresh, since the batch may get it as it is.
    """

    name: str
    borders: Borders
    documents: Array
    arrays: Filled

    @classmethod
    def of(cls, segments: Segments, name: str, arrays: Filled) -> "Lane":
        """With the segments' further columns, and with `name` before every key."""
        for column, values in segments.columns.items():
            if column not in (IDS, LOSS_MASK):
                arrays[column] = values.copy(), 0
        named = {f"{name}_{key}": own for key, own in arrays.items()} if name else arrays
        return cls(name, segments.borders, segments.documents, named)

    @property
    def prefix(self) -> str:
        return self.name and f"{self.name}_"


@dataclass(frozen=True)
class Objective(ABC):
    """Unless a subclass says otherwise, each track gives one lane of its own name and lengths."""

    tracks: Sequence[Track]
    shape: RowShape
    pad_id: int
    dtype: type[np.signedinteger[Any]]

    counted_columns: ClassVar[Collection[str]] = ()  # What `count_targets` reads.
    is_noisy: ClassVar[bool] = False

    @abstractmethod
    def __call__(self, tracks: Sequence[Segments]) -> list[Lane]: ...

    @abstractmethod
    def count_targets(self, segments: Segments) -> Array:
        """For each row of one of the tracks in `count_keys`."""

    @property
    def count_keys(self) -> dict[str, str]:
        """The tracks that are counted, each with the key of its count in a batch."""
        return {self.tracks[0].name: NUM_TARGETS}

    @property
    def counting_rule(self) -> str | None:
        """A name under which each row's count of targets may be saved, or None to count afresh."""
        return None

    @property
    def shapes(self) -> dict[str, RowShape]:
        """By lane."""
        return {track.name: self.shape for track in self.tracks}

    def row_lengths(self, located: Mapping[str, RowPieces]) -> dict[str, Array]:
        """By lane, from the pieces of each track. No token is read, since every rank asks this of all others' rows."""
        return {name: own.row_lengths for name, own in located.items()}

    def fetch_values(self, blocks: Sequence[Block]) -> None:  # noqa: B027
        """Read what `row_values` needs for a whole block at once, since a remote store's every read is a wait."""

    def row_values(self, tracks: Sequence[Segments]) -> dict[str, Array]:
        """Arrays with one entry for each row."""
        return {}

    def _inputs(self, segments: Segments, name: str) -> Lane:
        """The tokens as they are."""
        return Lane.of(segments, name, {IDS: (segments.columns[IDS].astype(self.dtype), self.pad_id)})
