"""The order of each source's rows, epoch after epoch."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from batchwright._engine.core.checks import check_integer
from batchwright._engine.core.permutation import derive_keys, permute
from batchwright._engine.core.ragged import Array

_LIMIT = 2**31


@dataclass(frozen=True)
class WindowedShuffle:
    """Permutes blocks of rows, then the rows in each window of blocks. `BlockShuffle` mixes better."""

    block_rows: int = 2**18
    window_blocks: int = 16

    def __post_init__(self) -> None:
        _check_sizes(self)


@dataclass(frozen=True)
class BlockShuffle:
    """A shuffle for data far larger than memory: permute blocks of rows, then the rows in each window of blocks.

    All windows are equally large, and the blocks' borders move from epoch to epoch.
    """

    block_rows: int = 256
    window_blocks: int = 1024

    def __post_init__(self) -> None:
        _check_sizes(self)


Shuffle = bool | WindowedShuffle | BlockShuffle


def describe_shuffle(shuffle: Shuffle) -> bool | dict[str, Any]:
    """As a loader's state holds it."""
    if isinstance(shuffle, bool):
        return shuffle
    return asdict(shuffle) | ({"kind": "block"} if isinstance(shuffle, BlockShuffle) else {})


def rows_at(positions: Array, sizes: Array, keys: Array, shuffle: Shuffle) -> Array:
    """The row at each position of a source's endless stream. `sizes` and `keys` are those of its source."""
    epochs, indices = np.divmod(positions, sizes)
    if shuffle is False:
        return indices
    epoch_keys = derive_keys(keys, epochs)
    if shuffle is True:
        return permute(indices, sizes, epoch_keys)
    if isinstance(shuffle, WindowedShuffle):
        return _windowed(indices, sizes, epoch_keys, shuffle)
    return _in_blocks(indices, sizes, epoch_keys, shuffle)


def _check_sizes(shuffle: WindowedShuffle | BlockShuffle) -> None:
    for name in ("block_rows", "window_blocks"):
        object.__setattr__(shuffle, name, check_integer(name, getattr(shuffle, name), maximum=_LIMIT))


def _windowed(indices: Array, sizes: Array, keys: Array, shuffle: WindowedShuffle) -> Array:
    window_rows = shuffle.block_rows * shuffle.window_blocks
    windows, within = np.divmod(indices, window_rows)
    window_starts = windows * window_rows
    window_sizes = np.minimum(window_rows, sizes - window_starts)
    places = window_starts + permute(within, window_sizes, derive_keys(keys, windows))
    return _move_blocks(places, sizes, keys, shuffle.block_rows)


def _in_blocks(indices: Array, sizes: Array, keys: Array, shuffle: BlockShuffle) -> Array:
    window_counts = -(-sizes // (shuffle.block_rows * shuffle.window_blocks))
    # The first `larger` windows have one row more than the others.
    smaller_size, larger = np.divmod(sizes, window_counts)
    windows = np.maximum(indices // (smaller_size + 1), (indices - larger) // smaller_size)
    window_starts = windows * smaller_size + np.minimum(windows, larger)
    within = permute(indices - window_starts, smaller_size + (windows < larger), derive_keys(keys, windows))
    # The short block always lies in the last window. A turn of all rows gives it other ones in each epoch.
    turns = (derive_keys(keys, window_counts) % sizes.astype(np.uint64)).astype(np.int64)
    rows: Array = (_move_blocks(window_starts + within, sizes, keys, shuffle.block_rows) + turns) % sizes
    return rows


def _move_blocks(places: Array, sizes: Array, keys: Array, block_rows: int) -> Array:
    slots, offsets = np.divmod(places, block_rows)
    # A short last block keeps its slot, so that all other slots are equally long.
    whole_blocks = sizes // block_rows
    moved = slots < whole_blocks
    slots[moved] = permute(slots[moved], whole_blocks[moved], keys[moved])
    rows: Array = slots * block_rows + offsets
    return rows
