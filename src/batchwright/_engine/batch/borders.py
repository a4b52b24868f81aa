"""Where the segments and the rows of a flat array begin."""

from dataclasses import dataclass

import numpy as np

from batchwright._engine.collate.segmenting import number_segments
from batchwright._engine.core.ragged import Array, offsets_of


@dataclass(slots=True)
class Borders:
    """For a row with segments of 3 and 2 tokens, a filler row, and a row with a segment of 4:

    offsets      0, 3, 5, 9   where each segment begins among the tokens, then the end
    lengths      3, 2, 4
    numbers      1, 2, 1      each segment's number in its row
    counts       2, 0, 1      each row's segments
    row_lengths  5, 0, 4
    """

    offsets: Array
    lengths: Array
    numbers: Array
    counts: Array
    row_lengths: Array

    @classmethod
    def of(cls, counts: Array, lengths: Array) -> "Borders":
        offsets = offsets_of(lengths)
        return cls(offsets, lengths, number_segments(counts), counts, np.diff(offsets[offsets_of(counts)]))

    def part(self, rows: slice, segments: slice) -> "Borders":
        """Of some rows, which hold those segments."""
        offsets = self.offsets[segments.start : segments.stop + 1]
        return Borders(
            offsets - offsets[0],
            self.lengths[segments],
            self.numbers[segments],
            self.counts[rows],
            self.row_lengths[rows],
        )

    def of_rows(self, of_segments: Array, fill: float) -> Array:
        """Each row's first entry, and `fill` for a filler row."""
        filled = self.counts > 0
        values = np.full((len(filled), *of_segments.shape[1:]), fill, of_segments.dtype)
        values[filled] = of_segments[offsets_of(self.counts)[:-1][filled]]
        return values

    def sum_by_row(self, of_segments: Array) -> Array:
        return np.diff(offsets_of(of_segments)[offsets_of(self.counts)])
