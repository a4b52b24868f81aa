"""The order of each source's rows, epoch after epoch."""

from dataclasses import dataclass

import numpy as np

from batchwright._engine.core.checks import check_integer
from batchwright._engine.core.ragged import Array
from batchwright._engine.order.permutation import derive_keys, permute

_LIMIT = 2**31


@dataclass(frozen=True)
class WindowedShuffle:
    """A shuffle for data far larger than memory: permute blocks of rows, then the rows in each window of blocks."""

    block_rows: int = 2**18
    window_blocks: int = 16

    def __post_init__(self) -> None:
        for name in ("block_rows", "window_blocks"):
            object.__setattr__(self, name, check_integer(name, getattr(self, name), maximum=_LIMIT))


def rows_at(positions: Array, sizes: Array, keys: Array, shuffle: bool | WindowedShuffle) -> Array:
    """The row at each position of a source's endless stream. `sizes` and `keys` are those of its source."""
    epochs, indices = np.divmod(positions, sizes)
    if shuffle is False:
        return indices
    epoch_keys = derive_keys(keys, epochs)
    if shuffle is True:
        return permute(indices, sizes, epoch_keys)
    return _windowed(indices, sizes, epoch_keys, shuffle)


def _windowed(indices: Array, sizes: Array, keys: Array, shuffle: WindowedShuffle) -> Array:
    window_rows = shuffle.block_rows * shuffle.window_blocks
    windows, within = np.divmod(indices, window_rows)
    window_starts = windows * window_rows
    window_sizes = np.minimum(window_rows, sizes - window_starts)
    slots, offsets = np.divmod(
        window_starts + permute(within, window_sizes, derive_keys(keys, windows)), shuffle.block_rows
    )
    # A short last block keeps its slot, so that all other slots are equally long.
    whole_blocks = sizes // shuffle.block_rows
    moved = slots < whole_blocks
    slots[moved] = permute(slots[moved], whole_blocks[moved], keys[moved])
    rows: Array = slots * shuffle.block_rows + offsets
    return rows
