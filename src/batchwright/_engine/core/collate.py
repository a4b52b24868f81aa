"""Cutting, padding, stacking, shifting and segmenting arrays of tokens."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from batchwright._engine.core.documents import Side
from batchwright._engine.core.errors import counted, warn
from batchwright._engine.core.features import Frame
from batchwright._engine.core.kernels import pad_rows
from batchwright._engine.core.ragged import Array

if TYPE_CHECKING:
    import torch

_WIDENED = {"b": "bool", "i": "int64", "u": "int64", "f": "float32", "c": "complex64"}


def cut(sequence: Any, length: int, side: Side = "right") -> Any:
    """Keep at most `length` items. `side` is the end that goes."""
    return sequence[:length] if side == "right" else sequence[max(len(sequence) - length, 0) :]


def longest_first(first: Array, second: Array, room: Array | int, *, odd_to_first: bool = False) -> tuple[Array, Array]:
    """The lengths of two texts that share `room`. An odd token goes to the longer one, or to the second of equals.

    That is the rule of tokenizers written in Rust. Those written in Python have `odd_to_first`.
    """
    if odd_to_first:
        second_kept = np.minimum(second, np.maximum(room // 2, room - first))
        return np.minimum(first, room - second_kept), second_kept
    shorter = np.minimum(np.minimum(first, second), room // 2)
    longer = np.minimum(np.maximum(first, second), room - shorter)
    return np.where(first > second, longer, shorter), np.where(first > second, shorter, longer)


def kept_stretches(
    frame: Frame, totals: Array, first: Array | None, length: int, side: Side, *, odd_to_first: bool = False
) -> tuple[Array, Array]:
    """The starts and lengths of the three stretches that stay of each document: around the ends that its texts lose.

    `totals` are the documents' lengths. `first` are those of their first texts, or None if they are no pairs.
    """
    middle = 0 if first is None else frame.middle
    added = frame.opening + middle + frame.closing
    first = totals - added if first is None else first
    second = totals - added - first
    first_kept, second_kept = longest_first(first, second, length - added, odd_to_first=odd_to_first)
    first_lost, second_lost = first - first_kept, second - second_kept
    first_gap, second_gap = np.full_like(first, frame.opening), frame.opening + first + middle
    if side == "right":
        first_gap, second_gap = first_gap + first_kept, second_gap + second_kept
    starts = np.stack([np.zeros_like(totals), first_gap + first_lost, second_gap + second_lost], axis=1)
    stops = np.stack([first_gap, second_gap, totals], axis=1)
    return starts, stops - starts


@dataclass
class Truncated:
    """How many sequences were cut in this process, and how many tokens they lost."""

    sequences: int = 0
    tokens: int = 0

    def add(self, owner: object, sequences: int, tokens: int, limit: int) -> None:
        """Count a cut. The first one warns, since the counts of a worker process reach nobody."""
        first = self.sequences == 0
        self.sequences += sequences
        self.tokens += tokens
        if first:
            warn(
                f"{type(owner).__name__} cut {counted(tokens, 'token')} from {counted(sequences, 'sequence')} to fit "
                f"a length of {limit:,}. Raise max_length to keep them; its `truncated` counts these and later cuts."
            )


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
    lengths: Array | Sequence[int],
    width: int,
    fill: float,
    side: Side = "right",
    dtype: DTypeLike | None = None,
) -> Any:
    """Spread `values`, the rows back to back, over a new `(rows, width, ...)` array.

    A torch tensor stays one, with its dtype, device and autograd graph; `dtype` is for NumPy only.
    """
    if is_tensor(values):
        padded = values.new_full((len(lengths), width, *values.shape[1:]), fill)
        return _scatter(values, padded, real_mask(lengths, width, side))
    typed = values if dtype is None else values.astype(dtype, copy=False)
    return pad_rows(typed, np.asarray(lengths, np.int64), width, fill, left=side == "left")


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


def segment_starts(segments: Any) -> Any:
    """True in the first column and wherever the number differs from its left neighbour. NumPy or JAX, traced too."""
    library = np if isinstance(segments, np.ndarray) else segments.__array_namespace__()
    first = library.ones_like(segments[..., :1], dtype=bool)
    return library.concatenate([first, segments[..., 1:] != segments[..., :-1]], axis=-1)


def infer_segments(opens: Array, real: Array) -> tuple[Array, Array]:
    """Segment numbers (int64) and positions (int32) along the last axis, where `opens` marks first tokens.

    A row's first real token is in segment 1, marked or not. Padding opens nothing and takes no position. It is
    left with the values that a token in its place would have, for the caller to blank.
    """
    before = np.cumsum(real, axis=-1, dtype=np.int32)
    before -= real
    opens = opens & real & (before > 0)
    numbers = np.cumsum(opens, axis=-1, dtype=np.int64)
    numbers += 1
    return numbers, before - np.maximum.accumulate(before * opens, axis=-1)


def shift(values: Array, towards: Side, fill: Any, axis: int = -1) -> Array:
    """Move everything one step along `axis`, into a new array. `fill` takes the place that is left empty."""
    if hasattr(values, "at"):
        return _shift_immutable(values, towards, fill, axis)
    shifted = np.empty_like(values)
    source, target = values.swapaxes(axis, 0), shifted.swapaxes(axis, 0)
    if towards == "left":
        target[:-1], target[-1:] = source[1:], fill
    else:
        target[1:], target[:1] = source[:-1], fill
    return shifted


def _shift_immutable(values: Any, towards: Side, fill: Any, axis: int) -> Array:
    """Shift a JAX array, which stays one, on its devices or under tracing."""
    step, empty = (-1, slice(-1, None)) if towards == "left" else (1, slice(1))
    rolled = values.__array_namespace__().roll(values, step, axis)
    shifted: Array = rolled.at[(slice(None),) * (axis % values.ndim) + (empty,)].set(fill)
    return shifted


def stack_tensors(values: Sequence[Any]) -> "torch.Tensor":
    """Stack tensors or NumPy arrays on a new first axis. Tensors never pass through NumPy."""
    import torch

    return torch.stack(list(values)) if is_tensor(values[0]) else torch.from_numpy(np.stack(values))


def stack_numbers(values: Sequence[Any]) -> "torch.Tensor":
    """Stack numbers, or nested lists of them, into a bool, int64 or float32 tensor. Listed tensors keep their dtype."""
    import torch

    leaf: Any = values
    while isinstance(leaf, list | tuple) and leaf:
        leaf = leaf[0]
    if is_tensor(leaf):
        return stack_tensors([value if is_tensor(value) else stack_numbers(value) for value in values])
    array = np.asarray(values)
    if array.dtype.kind == "U":
        raise ValueError("text cannot become a tensor")
    if array.dtype.kind not in _WIDENED:
        raise TypeError("only numbers that fit 64 bits can become a tensor")
    return torch.from_numpy(array.astype(_WIDENED[array.dtype.kind], copy=False))
