"""Step 3, layout: from flat arrays to rectangles, with the positions and numbers of their segments."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwright._engine.batch.borders import Borders
from batchwright._engine.batch.objective import Filled, Lane
from batchwright._engine.collate.padding import pad_flat, padded_width, real_mask, rounded_up
from batchwright._engine.collate.segmenting import segment_tokens
from batchwright._engine.core.errors import ArgumentError
from batchwright._engine.core.ragged import Array, offsets_of, ranges
from batchwright._engine.core.rows import RowShape

DOCUMENT_IDS, SOURCE_IDS = "document_ids", "source_ids"
NO_ID = -1


@dataclass(frozen=True)
class Layout:
    """Of one lane. `with_ids` adds each token's document."""

    shape: RowShape
    first_position: int
    dtype: type[np.signedinteger[Any]]
    with_ids: bool

    def width(self, longest_row: int) -> int:
        """At least 1, for the token that a filler row attends to."""
        return padded_width(max(longest_row, 1), self.shape.multiple_of)

    def __call__(self, lane: Lane, width: int) -> tuple[dict[str, Array], Borders]:
        """Fresh `(rows, width)` arrays, by their keys in the batch, and the borders that they have."""
        flat, borders, side, prefix = lane.arrays, lane.borders, self.shape.side, lane.prefix
        if self.with_ids:
            flat = flat | {prefix + DOCUMENT_IDS: (lane.documents.astype(self.dtype).repeat(borders.lengths), NO_ID)}
        is_real = None
        if self.shape.segment_multiple > 1:
            flat, borders, is_real = _with_padded_segments(flat, borders, self.shape.segment_multiple)
        numbers = borders.numbers.astype(self.dtype, copy=False)
        segment_ids, positions = segment_tokens(borders.offsets, borders.lengths, numbers)
        if is_real is not None:
            segment_ids *= is_real
        if self.first_position:
            positions += self.first_position
        flat = flat | {prefix + "position_ids": (positions, 0), prefix + "segment_ids": (segment_ids, 0)}
        rectangle = len(borders.counts), width
        if len(positions) == rectangle[0] * width:
            # Most batches of a large packed store need no padding, and so no second copy.
            arrays = {name: values.reshape(rectangle) for name, (values, _) in flat.items()}
        else:
            row_lengths = borders.row_lengths.tolist()
            arrays = {name: pad_flat(values, row_lengths, width, fill, side) for name, (values, fill) in flat.items()}
        if not self.shape.packed:
            # A filler row attends to one token, which keeps its softmax finite.
            attended = real_mask(np.maximum(borders.row_lengths, 1), width, side)
            arrays[prefix + "attention_mask"] = attended.astype(self.dtype)
        return arrays, borders


def _with_padded_segments(flat: Filled, borders: Borders, multiple: int) -> tuple[Filled, Borders, Array]:
    """The arrays with each segment padded to a multiple, their new borders, and which of their tokens are real."""
    padded = Borders.of(borders.counts, rounded_up(borders.lengths, multiple))
    is_real = np.zeros(padded.offsets[-1], bool)
    is_real[ranges(padded.offsets[:-1], borders.lengths)] = True
    spread = {key: (np.full(len(is_real), fill, values.dtype), fill) for key, (values, fill) in flat.items()}
    for key, (values, _) in flat.items():
        spread[key][0][is_real] = values
    return spread, padded, is_real


def flattened_borders(borders: Borders, width: int) -> Array:
    """Where each segment begins once packed rows are joined, then the end. A row's padding counts as a segment."""
    row_starts = np.arange(len(borders.counts) + 1) * width
    padding_before = row_starts - offsets_of(borders.row_lengths)
    segment_starts = borders.offsets[:-1] + padding_before[:-1].repeat(borders.counts)
    padding_starts = (row_starts[:-1] + borders.row_lengths)[borders.row_lengths < width]
    return np.sort(np.concatenate([segment_starts, padding_starts, row_starts[-1:]]))


def cumulative_lengths(borders: Borders, width: int, max_segments: int | None) -> Array:
    """FlashAttention's `cu_seq_lens`. With `max_segments`, empty segments at the end make all of one size."""
    found = flattened_borders(borders, width).astype(np.int32)
    if max_segments is None:
        return found
    if (most := int(borders.counts.max())) > max_segments:
        raise ArgumentError(f"A row holds {most} segments, but max_segments is {max_segments}; raise max_segments.")
    # Each row may end in a stretch of padding.
    return np.pad(found, (0, len(borders.counts) * (max_segments + 1) + 1 - len(found)), mode="edge")
