"""Where the segments and the rows of a flat array begin."""

from dataclasses import dataclass

import numpy as np

from batchwright._engine.collate.segmenting import number_segments
from batchwright._engine.core.ragged import Array, offsets_of


@dataclass(slots=True)
class Borders:
    """For a row with segments of 3 and 2 tokens, a filler row, and a row with a segment of 4:

    offsets         0, 3, 5, 9   where each segment begins among the tokens, then the end
    lengths         3, 2, 4
    numbers         1, 2, 1      each segment's number in its row
    first_segments  0, 2, 2, 3   where each row begins among the segments, then the end
    row_lengths     5, 0, 4
    """

    offsets: Array
    lengths: Array
    numbers: Array
    first_segments: Array
    row_lengths: Array

    @classmethod
    def of(cls, counts: Array, lengths: Array) -> "Borders":
        """For rows of `counts` segments each."""
        offsets, first_segments = offsets_of(lengths), offsets_of(counts)
        return cls(offsets, lengths, number_segments(counts), first_segments, np.diff(offsets[first_segments]))

    def of_rows(self, start: int, stop: int) -> "Borders":
        first, last = self.first_segments.item(start), self.first_segments.item(stop)
        return Borders(
            self.offsets[first : last + 1] - self.offsets.item(first),
            self.lengths[first:last],
            self.numbers[first:last],
            self.first_segments[start : stop + 1] - first,
            self.row_lengths[start:stop],
        )

    def sum_by_row(self, of_segments: Array) -> Array:
        return np.diff(offsets_of(of_segments)[self.first_segments])
