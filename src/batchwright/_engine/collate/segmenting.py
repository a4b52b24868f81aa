"""Segment numbers and positions: which document a token belongs to, and where in it."""

from functools import lru_cache
from typing import Any

import numpy as np

from batchwright._engine.core.ragged import Array, ranges


def number_segments(counts: Array) -> Array:
    """1, 2, ... within each row, for rows of `counts` segments."""
    return ranges(1, counts)


def segment_tokens(offsets: Array, lengths: Array, numbers: Array) -> tuple[Array, Array]:
    """Segment ids and positions, in the dtype of `numbers`, for segments that lie back to back from 0."""
    counting = _counting(int(offsets[-1]).bit_length(), numbers.dtype)
    # One copy of ready-made runs takes a third of the time of repeating the starts and subtracting them.
    positions = bytearray().join(map(counting.__getitem__, lengths.tolist()))
    return numbers.repeat(lengths), np.frombuffer(positions, numbers.dtype)


class _Counting(dict[int, memoryview]):
    """0, 1, ... up to each length, as views of one array."""

    def __init__(self, bits: int, dtype: np.dtype[Any]) -> None:
        self._numbers = np.arange(1 << bits, dtype=dtype).data

    def __missing__(self, length: int) -> memoryview:
        return self.setdefault(length, self._numbers[:length])


_counting = lru_cache(maxsize=4)(_Counting)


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
