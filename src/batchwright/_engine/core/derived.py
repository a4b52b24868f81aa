"""Where arrays that are derived from a store, such as packing plans, are kept."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Protocol

from batchwright._engine.core.ragged import Array


class FarArray(Protocol):
    """An int64 array at a URL. It is read in parts, and raises if they are damaged."""

    def take(self, indices: Array) -> Array: ...
    def whole(self) -> Array: ...
    def last_at_most(self, bounds: Array) -> Array: ...


class FarFolder(Protocol):
    """A folder at a URL, which is only read."""

    def __truediv__(self, name: str) -> "FarFolder": ...

    def arrays(self, names: Collection[str]) -> Mapping[str, FarArray] | None:
        """None unless they were saved here."""


PlanFolder = Path | FarFolder
