"""The order of each source's rows, epoch after epoch. It may never change."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from batchwright._engine.core.documents import Rows
from batchwright._engine.core.errors import check_integer
from batchwright._engine.core.hashing import derive_keys, permute
from batchwright._engine.core.ragged import Array, group_indices, offsets_of, ranges

_LIMIT = 2**31
_CACHED_ORDERS = 64

# By the id of a source's blocks, and an epoch's key.
_orders: dict[tuple[int, int], "_BlockOrder"] = {}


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

    Rows from `pack(block_tokens=...)` bring their blocks along. Other rows are cut into blocks whose borders move
    from epoch to epoch. All windows of an epoch are about equally large.

    Args:
        block_rows: Consecutive rows in a block, unless `pack` made the blocks.
        window_blocks: Blocks whose rows are mixed with each other. Have at least as many as a global batch has rows.
    """

    block_rows: int = 256
    window_blocks: int = 1024

    def __post_init__(self) -> None:
        _check_sizes(self)


Shuffle = bool | WindowedShuffle | BlockShuffle


def describe_shuffle(shuffle: Shuffle) -> bool | dict[str, Any]:
    """The shuffle as JSON, for a loader's state."""
    if isinstance(shuffle, bool):
        return shuffle
    return asdict(shuffle) | ({"kind": "block"} if isinstance(shuffle, BlockShuffle) else {})


def rows_at(positions: Array, sizes: Array, keys: Array, shuffle: Shuffle, blocks: Array | None = None) -> Array:
    """The row at each position of a source's endless stream. `sizes` and `keys` are those of its source.

    With `blocks`, as `Rows` has them, all positions are of that one source.
    """
    epochs, indices = np.divmod(positions, sizes)
    if shuffle is False:
        return indices
    keys = derive_keys(keys, epochs)
    if shuffle is True:
        return permute(indices, sizes, keys)
    if blocks is not None and isinstance(shuffle, BlockShuffle):
        return _in_given_blocks(indices, keys, blocks, shuffle.window_blocks, inverse=False)
    rows = _move_blocks(_within_windows(indices, sizes, keys, shuffle), sizes, keys, shuffle.block_rows)
    return (rows + _turns(sizes, keys, shuffle)) % sizes if isinstance(shuffle, BlockShuffle) else rows


def positions_of(
    rows: Array, epochs: Array, sizes: Array, keys: Array, shuffle: Shuffle, blocks: Array | None = None
) -> Array:
    """The inverse of `rows_at`: where each row comes in its one of `epochs`."""
    keys = derive_keys(keys, epochs)
    if isinstance(shuffle, bool):
        indices = permute(rows, sizes, keys, inverse=True) if shuffle else rows
    elif blocks is not None and isinstance(shuffle, BlockShuffle):
        indices = _in_given_blocks(rows, keys, blocks, shuffle.window_blocks, inverse=True)
    else:
        if isinstance(shuffle, BlockShuffle):
            rows = (rows - _turns(sizes, keys, shuffle)) % sizes
        places = _move_blocks(rows, sizes, keys, shuffle.block_rows, inverse=True)
        indices = _within_windows(places, sizes, keys, shuffle, inverse=True)
    positions: Array = epochs * sizes + indices
    return positions


def by_length(rows: Rows, taken: Array, shuffled: Callable[[Array], Array], *, inverse: bool = False) -> Array:
    """Map places in a source's order with `group_by_length` to the places that hold the same rows without it.

    `shuffled` gives the rows at the latter. Each stretch of `group_rows` places of a pass is sorted by length, falling
    and rising in turn, so that a batch across two stretches holds similar lengths too. No batch size enters, and so a
    run can change it. The longest rows come first, where a lack of memory shows at once.
    """
    size = rows.shape.group_rows
    in_pass = taken % len(rows)
    firsts, stretches = np.unique(taken - in_pass % size, return_inverse=True)
    sizes = np.minimum(size, len(rows) - firsts % len(rows))
    places = ranges(firsts, sizes)
    numbers = shuffled(places)
    lengths = np.sum([rows.locate(numbers, track.name).row_lengths for track in rows.documents.features.tracks], 0)
    falls = (firsts % len(rows) // size % 2 == 0).repeat(sizes)
    order = np.lexsort((np.where(falls, -lengths, lengths), firsts.repeat(sizes)))
    if inverse:
        order = np.argsort(order)
    found: Array = places[order[offsets_of(sizes)[stretches] + in_pass % size]]
    return found


def _check_sizes(shuffle: WindowedShuffle | BlockShuffle) -> None:
    for name in ("block_rows", "window_blocks"):
        object.__setattr__(shuffle, name, check_integer(name, getattr(shuffle, name), maximum=_LIMIT))


def _in_given_blocks(values: Array, keys: Array, blocks: Array, window_blocks: int, *, inverse: bool) -> Array:
    """Map indices in an epoch to rows, or back, for the blocks that `pack` made."""
    found, count = np.empty_like(values), len(blocks) - 1
    windows = -(-count // window_blocks)
    distinct, epochs = np.unique(keys, return_inverse=True)
    for epoch, chosen in group_indices(epochs):
        key, places = distinct[epoch], values[chosen]
        _, block_at, slot_of, starts = _block_order(blocks, key)
        if inverse:
            numbers = blocks.searchsorted(places, side="right") - 1
            places = starts[slot_of[numbers]] + places - blocks[numbers]
        borders = starts[np.arange(windows + 1) * count // windows]
        window = borders.searchsorted(places, side="right") - 1
        firsts, sizes = borders[window], borders[window + 1] - borders[window]
        places = firsts + permute(places - firsts, sizes, derive_keys(key, window), inverse=inverse)
        if not inverse:
            slots = starts.searchsorted(places, side="right") - 1
            places = blocks[block_at[slots]] + places - starts[slots]
        found[chosen] = places
    return found


class _BlockOrder(NamedTuple):
    """One epoch's permutation of `blocks` into slots, its inverse, and the place at which each slot starts."""

    blocks: Array
    block_at: Array
    slot_of: Array
    starts: Array


def _block_order(blocks: Array, key: np.uint64) -> _BlockOrder:
    """A cached table, since blocks differ in size. It holds on to `blocks`, so that their id is not reused."""
    if (order := _orders.get((id(blocks), int(key)))) is None:
        block_at = permute(np.arange(len(blocks) - 1), len(blocks) - 1, key)
        order = _BlockOrder(blocks, block_at, block_at.argsort(), offsets_of(np.diff(blocks)[block_at]))
        if len(_orders) >= _CACHED_ORDERS:
            _orders.clear()
        _orders[id(blocks), int(key)] = order
    return order


def _within_windows(
    indices: Array, sizes: Array, keys: Array, shuffle: WindowedShuffle | BlockShuffle, *, inverse: bool = False
) -> Array:
    if isinstance(shuffle, WindowedShuffle):
        window_rows = shuffle.block_rows * shuffle.window_blocks
        windows = indices // window_rows
        starts = windows * window_rows
        window_sizes = np.minimum(window_rows, sizes - starts)
    else:
        # The first `larger` windows have one row more than the others.
        smaller_size, larger = np.divmod(sizes, _window_counts(sizes, shuffle))
        windows = np.maximum(indices // (smaller_size + 1), (indices - larger) // smaller_size)
        starts = windows * smaller_size + np.minimum(windows, larger)
        window_sizes = smaller_size + (windows < larger)
    places: Array = starts + permute(indices - starts, window_sizes, derive_keys(keys, windows), inverse=inverse)
    return places


def _window_counts(sizes: Array, shuffle: BlockShuffle) -> Array:
    return -(-sizes // (shuffle.block_rows * shuffle.window_blocks))


def _turns(sizes: Array, keys: Array, shuffle: BlockShuffle) -> Array:
    """The short block always lies in the last window. A turn of all rows gives it other ones in each epoch."""
    turns: Array = derive_keys(keys, _window_counts(sizes, shuffle)) % sizes.astype(np.uint64)
    return turns.astype(np.int64)


def _move_blocks(places: Array, sizes: Array, keys: Array, block_rows: int, *, inverse: bool = False) -> Array:
    slots, offsets = np.divmod(places, block_rows)
    # A short last block keeps its slot, so that all other slots are equally long.
    whole_blocks = sizes // block_rows
    moved = slots < whole_blocks
    slots[moved] = permute(slots[moved], whole_blocks[moved], keys[moved], inverse=inverse)
    rows: Array = slots * block_rows + offsets
    return rows
