"""What `SavedArrays` wrote, read by range from a URL."""

from collections.abc import Collection
from dataclasses import dataclass

import msgspec
import numpy as np

from batchwright._engine.core.errors import warn
from batchwright._engine.core.ragged import Array
from batchwright._engine.io.block_sums import SUM_TYPE, count_blocks
from batchwright._engine.io.ranged.arrays import FarArrays
from batchwright._engine.io.ranged.reader import BlockReader, FarFile
from batchwright._engine.io.saved_arrays import INDEX, SUMS_SUFFIX, decode_index


@dataclass(frozen=True)
class PlanAtUrl:
    """A `FarFolder`. `path` is its place in the store."""

    reader: BlockReader
    path: str

    def __truediv__(self, name: str) -> "PlanAtUrl":
        return PlanAtUrl(self.reader, f"{self.path}/{name}")

    def arrays(self, names: Collection[str]) -> dict[str, "_PlanArray"] | None:
        """The index is copied last, so a plan that has one is whole."""
        content = self.reader.client.whole(f"{self.path}/{INDEX}", may_be_hidden=True)
        if content is None:
            return None
        try:
            index = decode_index(content)
            entries = {name: index[name] for name in names}
        except (KeyError, msgspec.MsgspecError):
            warn(f"The plan {self.path} at {self.reader.client} is damaged, and is made again on this machine.")
            return None
        arrays = {}
        for name, entry in entries.items():
            path, identity = f"{self.path}/{name}", entry.checksum.encode()
            sums_size = count_blocks(entry.size) * SUM_TYPE.itemsize
            sums = FarFile(path + SUMS_SUFFIX, sums_size, identity + SUMS_SUFFIX.encode())
            arrays[name] = _PlanArray(FarArrays(self.reader, [FarFile(path, entry.size, identity, sums)], "<i8"))
        return arrays


@dataclass(frozen=True)
class _PlanArray:
    array: FarArrays

    def take(self, indices: Array) -> Array:
        return self.array.take(np.zeros_like(indices), indices)

    def whole(self) -> Array:
        zero = np.zeros(1, np.int64)
        return self.array.stretches(zero, zero, self.array.counts)[0]

    def last_at_most(self, bounds: Array) -> Array:
        return self.array.last_at_most(np.zeros_like(bounds), bounds)
