"""Padding: sequences of different lengths into one rectangle. Padding is found by length, never by token id."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from batchwright._engine.collate.truncation import cut
from batchwright._engine.core.ragged import Array
from batchwright._engine.core.rows import Side

# From this width on, one copy for each row beats a masked scatter.
_WIDE = 192


def is_tensor(value: object) -> bool:
    """Whether `value` is a torch tensor, without importing torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def padded_width(longest: int, multiple_of: int = 1, limit: int | None = None) -> int:
    width = -(-longest // multiple_of) * multiple_of
    return width if limit is None else min(width, limit)


def rounded_up(lengths: Array, multiple: int) -> Array:
    return lengths if multiple == 1 else -(-lengths // multiple) * multiple


def real_mask(lengths: Array | Sequence[int], width: int, side: Side = "right") -> Array:
    """True where a row padded on `side` holds a real token."""
    columns = np.arange(width, dtype=np.int32) if side == "right" else np.arange(width - 1, -1, -1, dtype=np.int32)
    return columns < np.asarray(lengths, np.int32)[:, None]


def pad_flat(
    values: Any,
    lengths: Sequence[int],
    width: int,
    fill: float,
    side: Side = "right",
    dtype: DTypeLike | None = None,
) -> Any:
    """Spread `values`, the rows back to back, over a new `(rows, width, ...)` array.

    A torch tensor stays one, with its dtype, device and autograd graph; `dtype` is for NumPy only.
    """
    shape = (len(lengths), width, *values.shape[1:])
    if is_tensor(values):
        return _scatter(values, values.new_full(shape, fill), real_mask(lengths, width, side))
    padded = np.empty(shape, values.dtype if dtype is None else dtype)
    if width < _WIDE:
        padded[...] = fill
        padded[real_mask(lengths, width, side)] = values
        return padded
    # Values lie back to back between one row's padding and the next's, which in a packed batch are far apart.
    flat, written, read = padded.reshape(len(lengths) * width, *shape[2:]), 0, 0
    for row, length in enumerate(lengths):
        if length < width:
            gap = row * width + (length if side == "right" else 0)
            flat[written:gap] = values[read : read + gap - written]
            read += gap - written
            written = gap + width - length
            flat[gap:written] = fill
    flat[written:] = values[read:]
    return padded


def pad_sequences(
    sequences: Sequence[Any], fill: float, width: int | None = None, side: Side = "right", cut_side: Side = "right"
) -> Any:
    """Pad arrays or tensors along their first axis and stack them. Longer ones are cut on `cut_side`."""
    lengths = [sequence.shape[0] for sequence in sequences]
    if width is None:
        width = max(lengths)
    elif max(lengths) > width:
        sequences = [cut(sequence, width, cut_side) for sequence in sequences]
        lengths = [min(length, width) for length in lengths]
    values = sys.modules["torch"].cat(list(sequences)) if is_tensor(sequences[0]) else np.concatenate(sequences)
    return pad_flat(values, lengths, width, fill, side)


def _scatter(values: Any, padded: Any, real: Array) -> Any:
    torch = sys.modules["torch"]
    mask = torch.from_numpy(real).to(values.device).view(*real.shape, *[1] * (values.ndim - 1))
    # torch scatters no unsigned type but uint8, so the others go as signed numbers with the same bits.
    signed = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}.get(values.dtype)
    if signed is None:
        return padded.masked_scatter_(mask, values)
    return padded.view(signed).masked_scatter_(mask, values.view(signed)).view(values.dtype)
