"""What a loader needs from its data: rows, each made of pieces of stored documents."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Protocol

import numpy as np

from batchwright._engine.core.hashing import hash_json
from batchwright._engine.core.ragged import Array

IGNORE = -100  # The label of a token that is no target.

Side = Literal["left", "right"]


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a document came from. `record` counts from 1: the line in line-based files, else the row."""

    file: str
    record: int


@dataclass(frozen=True, slots=True)
class Extents:
    """Runs of tokens: each lies in one shard, from `starts` (counted within that shard) on."""

    shards: Array
    starts: Array
    lengths: Array


@dataclass(frozen=True, slots=True)
class Pieces:
    """The content of some rows: row `i` holds the next `counts[i]` pieces, none of them empty."""

    counts: Array
    documents: Array
    extents: Extents
    continued: Array  # Whether the piece's document goes on in another row.


class Documents(Protocol):
    """The part of a store that loading uses."""

    @property
    def pad_id(self) -> int: ...
    @property
    def dtypes(self) -> Mapping[str, np.dtype[Any]]: ...
    @property
    def prefixes(self) -> tuple[str, ...]: ...
    @property
    def vocabulary_hash(self) -> str | None: ...
    def view(self, column: str, shard: int) -> memoryview: ...
    def origin(self, index: int) -> Origin: ...


@dataclass(frozen=True, slots=True)
class RowShape:
    """Packed rows are `length` wide. Padded rows are as wide as their batch needs, and at most `length`."""

    packed: bool
    length: int | None
    multiple_of: int = 1
    side: Side = "right"
    fixed: bool = False


class Dataset(ABC):
    """Rows planned over a store, as made by `pack` and `pad`."""

    store: Documents
    shape: RowShape

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def locate(self, rows: Array, prefix: str = "") -> Pieces:
        """Find the pieces of `rows`. `prefix` picks the side of preference data."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Kind, algorithm version, settings and children, as JSON."""

    @property
    @abstractmethod
    def stats(self) -> dict[str, Any]:
        """Rows, tokens, and all that was split, cut or dropped."""

    @cached_property
    def fingerprint(self) -> str:
        return hash_json(self.describe())

    def __repr__(self) -> str:
        return f"<{self.describe()['kind']} dataset of {len(self):,} rows>"


class Blend(ABC):
    """Named datasets with integer shares, as made by `mix`. Both dicts are sorted by name."""

    datasets: dict[str, Dataset]
    quotas: dict[str, int]

    @property
    @abstractmethod
    def fingerprint(self) -> str: ...
