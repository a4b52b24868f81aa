"""Segment numbers and positions: which document a token belongs to, and where in it."""

import numpy as np

from batchwright._engine.core.ragged import Array, ranges


def number_segments(counts: Array) -> Array:
    """1, 2, ... within each row, for rows of `counts` segments."""
    return ranges(1, counts)


def segment_tokens(lengths: Array, numbers: Array) -> tuple[Array, Array]:
    """Segment ids and positions for the tokens of segments that lie back to back."""
    return np.repeat(numbers, lengths), ranges(0, lengths)
