"""From an objective's flat arrays to rectangles, and the borders and masks that keep a row's documents apart."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwright._engine.core.collate import is_tensor, padded_width, real_mask, rounded_up
from batchwright._engine.core.documents import RowShape
from batchwright._engine.core.errors import ArgumentError, require
from batchwright._engine.core.kernels import number_tokens, pad_rows
from batchwright._engine.core.ragged import Array, offsets_of, ranges
from batchwright._engine.objectives.segments import Borders

ATTENTION_MASK, POSITION_IDS, SEGMENT_IDS = "attention_mask", "position_ids", "segment_ids"
DOCUMENT_IDS, SOURCE_IDS = "document_ids", "source_ids"
NO_ID = -1

# Flat arrays by their keys in the batch, each with the value that pads it.
Filled = dict[str, tuple[Array, float]]


def prefix_of(lane: str) -> str:
    """The text before each of a lane's keys."""
    return lane and f"{lane}_"


@dataclass(slots=True)
class Lane:
    """Flat arrays that share their borders, and so one width in the batch. `documents` holds each segment's.

    Each array must be fresh, since the batch may get it as it is.
    """

    name: str
    borders: Borders
    documents: Array
    arrays: Filled


@dataclass(frozen=True)
class Layout:
    """How one lane is padded. `with_ids` adds each token's document.

    With a `depth`, the segments of a row lie not side by side but each on a line of its own, along a second axis.
    """

    shape: RowShape
    first_position: int
    dtype: type[np.signedinteger[Any]]
    with_ids: bool
    depth: int = 0

    def width(self, longest_line: int) -> int:
        """A batch's width. It is at least 1, for the token that a filler row attends to."""
        return padded_width(max(longest_line, 1), self.shape.multiple_of)

    def longest_line(self, borders: Borders) -> int:
        return int((borders.lengths if self.depth else borders.row_lengths).max(initial=0))

    def __call__(self, lane: Lane, width: int) -> tuple[dict[str, Array], Borders]:
        """Pad a lane into fresh `(rows, width, ...)` arrays. Returns them by their keys, and their borders."""
        if not self.depth:
            return self._lines(lane, lane.borders, width)
        is_filled = np.arange(self.depth) < lane.borders.counts[:, None]
        lines, _ = self._lines(lane, Borders.of(is_filled.ravel().astype(np.int64), lane.borders.lengths), width)
        arrays = {key: array.reshape(*is_filled.shape, *array.shape[1:]) for key, array in lines.items()}
        return arrays, lane.borders

    def _lines(self, lane: Lane, borders: Borders, width: int) -> tuple[dict[str, Array], Borders]:
        flat, side, prefix = lane.arrays, self.shape.side, prefix_of(lane.name)
        if self.with_ids:
            flat = flat | {prefix + DOCUMENT_IDS: (lane.documents.astype(self.dtype).repeat(borders.lengths), NO_ID)}
        is_real = None
        if self.shape.segment_multiple > 1:
            flat, borders, is_real = _with_padded_segments(flat, borders, self.shape.segment_multiple)
        rectangle, left = (len(borders.counts), width), side == "left"
        if borders.offsets[-1] == rectangle[0] * width:
            # Most batches of a large packed store need no padding, and so no second copy.
            arrays = {key: values.reshape(rectangle + values.shape[1:]) for key, (values, _) in flat.items()}
        else:
            lengths = borders.row_lengths
            arrays = {key: pad_rows(values, lengths, width, fill, left=left) for key, (values, fill) in flat.items()}
        segment_ids, arrays[prefix + POSITION_IDS] = number_tokens(
            borders.lengths, borders.counts, width, self.dtype, self.first_position, left=left
        )
        if is_real is not None:
            segment_ids *= pad_rows(is_real, borders.row_lengths, width, False, left=left)
        arrays[prefix + SEGMENT_IDS] = segment_ids
        if not self.shape.packed:
            # A filler row attends to one token, which keeps its softmax finite.
            attended = real_mask(np.maximum(borders.row_lengths, 1), width, side)
            arrays[prefix + ATTENTION_MASK] = attended.astype(self.dtype)
        return arrays, borders


def _with_padded_segments(flat: Filled, borders: Borders, multiple: int) -> tuple[Filled, Borders, Array]:
    """Pad each segment to a multiple. Returns the arrays, their new borders, and which of their tokens are real."""
    padded = Borders.of(borders.counts, rounded_up(borders.lengths, multiple))
    is_real = np.zeros(padded.offsets[-1], bool)
    is_real[ranges(padded.offsets[:-1], borders.lengths)] = True
    spread = {
        key: (np.full(is_real.shape + values.shape[1:], fill, values.dtype), fill)
        for key, (values, fill) in flat.items()
    }
    for key, (values, _) in flat.items():
        spread[key][0][is_real] = values
    return spread, padded, is_real


def cumulative_lengths(borders: Borders, width: int, max_segments: int | None) -> Array:
    """FlashAttention's `cu_seq_lens`: where each segment begins once packed rows are joined, then the end.

    A row's padding counts as a segment. With `max_segments`, empty segments at the end make all of one size.
    """
    row_starts = np.arange(len(borders.counts) + 1) * width
    padding_before = row_starts - offsets_of(borders.row_lengths)
    segment_starts = borders.offsets[:-1] + padding_before[:-1].repeat(borders.counts)
    padding_starts = (row_starts[:-1] + borders.row_lengths)[borders.row_lengths < width]
    found = np.sort(np.concatenate([segment_starts, padding_starts, row_starts[-1:]])).astype(np.int32)
    if max_segments is None:
        return found
    if (most := int(borders.counts.max())) > max_segments:
        raise ArgumentError(f"A row holds {most} segments, but max_segments is {max_segments}; raise max_segments.")
    # Each row may end in a stretch of padding.
    return np.pad(found, (0, len(borders.counts) * (max_segments + 1) + 1 - len(found)), mode="edge")


def block_diagonal_mask(segment_ids: Any, *, causal: bool = True, key_segment_ids: Any = None) -> Any:
    """A boolean `(rows, 1, queries, keys)` mask: true where a query may attend to a key.

    Takes and gives NumPy, torch or JAX arrays, under `jit` too. No query is left without a key, so no softmax is empty.

    Args:
        segment_ids: A batch's `segment_ids`.
        causal: False lets a token attend to all of its document, as an encoder does.
        key_segment_ids: For cross-attention, the encoder's `segment_ids`, with the decoder's as the first argument.
            That mask is never causal.

    Examples:
        >>> block_diagonal_mask(np.array([[1, 1, 2]]), causal=False)[0, 0].astype(int).tolist()
        [[1, 1, 0], [1, 1, 0], [0, 0, 1]]
    """
    queries = segment_ids[..., None, :, None]
    if key_segment_ids is not None:
        # The encoder's row may have no padding for the decoder's to attend to.
        return (queries == key_segment_ids[..., None, None, :]) | (queries == 0)
    mask = queries == segment_ids[..., None, None, :]
    if not causal:
        return mask
    width = segment_ids.shape[-1]
    if is_tensor(segment_ids):
        columns = sys.modules["torch"].arange(width, device=segment_ids.device)
    else:
        columns = (np if isinstance(segment_ids, np.ndarray) else segment_ids.__array_namespace__()).arange(width)
    return mask & (columns[:, None] >= columns)


def flex_attention_mask(segment_ids: Any, *, causal: bool = True) -> Any:
    """`block_diagonal_mask` as the `BlockMask` of PyTorch's FlexAttention, which skips the blocks that are all false.

    Args:
        segment_ids: A batch's `segment_ids`, on the device of the model.
        causal: False lets a token attend to all of its document, as an encoder does.

    Examples:
        >>> output = flex_attention(query, key, value, block_mask=flex_attention_mask(batch["segment_ids"]))
    """
    require("flex_attention_mask", "torch", "torch")
    import torch
    from torch.nn.attention.flex_attention import create_block_mask

    segments = torch.as_tensor(segment_ids)
    if segments.ndim != 2:
        raise ArgumentError(f"segment_ids has the shape {tuple(segments.shape)}; give a batch's, of rows and tokens.")

    def may_attend(row: Any, head: Any, query: Any, key: Any) -> Any:
        same_document = segments[row, query] == segments[row, key]
        return same_document & (query >= key) if causal else same_document

    rows, width = segments.shape
    return create_block_mask(may_attend, rows, None, width, width, device=segments.device)
