"""Step 3, layout: from flat arrays to rectangles, with the positions and numbers of their segments."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwright._engine.batch.borders import Borders
from batchwright._engine.batch.objective import Lane
from batchwright._engine.collate.padding import pad_flat, padded_width, real_mask
from batchwright._engine.collate.segmenting import segment_tokens
from batchwright._engine.core.contents import MAIN
from batchwright._engine.core.ragged import Array, offsets_of
from batchwright._engine.core.rows import RowShape


@dataclass(frozen=True)
class Layout:
    shape: RowShape
    first_position: int
    dtype: type[np.signedinteger[Any]]

    def width(self, longest_row: int) -> int:
        return self.shape.constant_width or padded_width(longest_row, self.shape.multiple_of)

    def __call__(self, lane: Lane, width: int) -> dict[str, Array]:
        """Fresh `(rows, width)` arrays, by their keys in the batch."""
        borders, side = lane.borders, self.shape.side
        numbers = borders.numbers.astype(self.dtype, copy=False)
        segment_ids, positions = segment_tokens(borders.offsets, borders.lengths, numbers)
        if self.first_position:
            positions += self.first_position
        flat = lane.arrays | {"position_ids": (positions, 0), "segment_ids": (segment_ids, 0)}
        rectangle = len(borders.counts), width
        if len(positions) == rectangle[0] * width:
            # Most batches of a large packed store need no padding, and so no second copy.
            arrays = {name: values.reshape(rectangle) for name, (values, _) in flat.items()}
        else:
            row_lengths = borders.row_lengths.tolist()
            arrays = {name: pad_flat(values, row_lengths, width, fill, side) for name, (values, fill) in flat.items()}
        if not self.shape.packed:
            # A filler row attends to one token, which keeps its softmax finite.
            arrays["attention_mask"] = real_mask(np.maximum(borders.row_lengths, 1), width, side).astype(self.dtype)
        return arrays if lane.track.name == MAIN else {lane.track.key(name): own for name, own in arrays.items()}


def flattened_borders(borders: Borders, width: int) -> Array:
    """Where each segment begins once packed rows are joined, then the end. A row's padding counts as a segment."""
    row_starts = np.arange(len(borders.counts) + 1) * width
    padding_before = row_starts - offsets_of(borders.row_lengths)
    segment_starts = borders.offsets[:-1] + padding_before[:-1].repeat(borders.counts)
    padding_starts = (row_starts[:-1] + borders.row_lengths)[borders.row_lengths < width]
    return np.sort(np.concatenate([segment_starts, padding_starts, row_starts[-1:]]))
