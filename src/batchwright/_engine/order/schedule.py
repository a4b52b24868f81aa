"""Exact shares with random access: which source fills each position of a mixture."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from batchwright._engine.core.ragged import Array

# A product of two quotas must fit int64.
_MAX_TOTAL = 2**31


def quotas_of(weights: Sequence[float]) -> list[int]:
    """The smallest integers in the ratio of `weights`: 0.9 and 0.1 give 9 and 1."""
    ratios = [Fraction(weight) / Fraction(max(weights)) for weight in weights]
    simple = [ratio.limit_denominator(10**6) for ratio in ratios]
    scale = math.lcm(*(ratio.denominator for ratio in simple))
    exact = all(abs(near - ratio) <= ratio / 10**12 for near, ratio in zip(simple, ratios, strict=True))
    if exact and scale * sum(simple) <= _MAX_TOTAL:
        return [int(ratio * scale) for ratio in simple]
    unit = (_MAX_TOTAL // 2) / sum(ratios)
    return [max(1, round(ratio * unit)) for ratio in ratios]


class Schedule:
    """A balanced tree over the sources.

    At a node with quotas a and b, the left side has had `floor(p * a / (a + b))` of the first p positions.
    """

    def __init__(self, quotas: Sequence[int]) -> None:
        self._count = len(quotas)
        self._sums = np.cumsum([0, *quotas], dtype=np.int64)

    def locate(self, positions: Array) -> tuple[Array, Array]:
        """For each position, its source and the number of rows which that source gave before it."""
        low, high = np.zeros_like(positions), np.full_like(positions, self._count)
        for _ in range((self._count - 1).bit_length()):
            # At a leaf the left side is empty, which leaves the position as it is.
            middle = (low + high) >> 1
            left, total = self._sums[middle] - self._sums[low], self._sums[high] - self._sums[low]
            cycles, rest = np.divmod(positions, total)
            had, remainder = np.divmod(rest * left, total)
            had += cycles * left
            goes_left = remainder + left >= total
            positions = np.where(goes_left, had, positions - had)
            low, high = np.where(goes_left, low, middle), np.where(goes_left, middle, high)
        return low, positions

    def counts(self, positions: int) -> list[int]:
        """How many of the first `positions` each source fills."""
        sums: list[int] = self._sums.tolist()

        def split(low: int, high: int, share: int) -> list[int]:
            if high - low == 1:
                return [share]
            middle = (low + high) >> 1
            had = share * (sums[middle] - sums[low]) // (sums[high] - sums[low])
            return split(low, middle, had) + split(middle, high, share - had)

        return split(0, self._count, positions)
