"""Exact shares with random access: which source fills each position of a run."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from batchwright._engine.core.ragged import Array, group_indices
from batchwright._engine.order.legs import Leg, Owed, Shares, locate_in


class Schedule:
    """Legs that follow each other, over `sources` numbered sources. The last leg never ends.

    It never changes: a change of shares makes a new schedule, which has the same earlier legs.
    """

    def __init__(self, sources: int, legs: Sequence[Leg] = ()) -> None:
        self.sources, self.legs = sources, legs
        self._starts = [leg.start for leg in legs]

    def then(self, changes: Iterable[tuple[int, Shares]], sources: int | None = None) -> "Schedule":
        """With these shares from these rows on, in place of any that began there or later."""
        legs, sources = list(self.legs), sources or self.sources
        for start, shares in changes:
            while legs and legs[-1].start >= start:
                legs.pop()
            if not legs or legs[-1].shares != shares:
                legs.append(_next_leg(legs, start, shares, sources))
        return Schedule(sources, legs)

    def changes_from(self, row: int, numbers: Sequence[int]) -> list[tuple[int, Shares]]:
        """What `then` needs to follow this schedule from `row` on, where its sources have these `numbers`."""
        return [
            (max(leg.start, row), replace(leg.shares, sources=tuple(numbers[own] for own in leg.shares.sources)))
            for leg in self.legs[self._leg_at(row) :]
        ]

    def legs_before(self, row: int) -> Sequence[Leg]:
        return self.legs[: bisect_left(self._starts, row)]

    def locate(self, positions: Array) -> tuple[Array, Array]:
        """For each position, its source and the number of rows which that source gave before it."""
        if len(positions) == 0:
            return positions, positions
        first, stop = self._leg_at(int(positions.min())), self._leg_at(int(positions.max())) + 1
        numbers = np.searchsorted(self._starts[first:stop], positions, side="right") - 1
        return locate_in(self.legs[first:stop], numbers, positions)

    def counts(self, positions: int) -> list[int]:
        """How many of the first `positions` each source fills."""
        leg = self.legs[self._leg_at(positions)]
        return _padded(leg.after(positions - leg.start)[0], self.sources)

    def shares_at(self, position: int) -> list[float]:
        """Each source's planned share of the rows there, for people to read."""
        own, shares = self.legs[self._leg_at(position)].shares, np.zeros(self.sources)
        planned = np.divide(own.quotas, sum(own.quotas))
        if (ramp := own.ramp) and (done := (position - ramp.start) / ramp.rows) < 1:
            planned = done * planned + (1 - done) * np.divide(ramp.quotas, sum(ramp.quotas))
        shares[list(own.sources)] = planned
        listed: list[float] = shares.tolist()
        return listed

    def positions_of(self, source: int, taken: Array, end: int) -> Array:
        """The inverse of `locate`, for rows that `source` gives before position `end`."""
        legs = [leg for leg in self.legs_before(end) if source in leg.shares.sources]
        numbers = np.searchsorted([leg.before[source] for leg in legs], taken, side="right") - 1
        positions = np.zeros_like(taken)
        for number, own in group_indices(numbers):
            leg = legs[number]
            # The last number of the leg's rows after which the source has given no more than `taken`.
            rows, most = np.zeros_like(own), end - leg.start
            for bit in reversed(range(most.bit_length())):
                further = np.minimum(rows + (1 << bit), most)
                rows = np.where(leg.given_by(source, further) <= taken[own], further, rows)
            positions[own] = leg.start + rows
        return positions

    def _leg_at(self, position: int) -> int:
        return bisect_right(self._starts, position) - 1


def _next_leg(legs: Sequence[Leg], start: int, shares: Shares, sources: int) -> Leg:
    """It takes over what is owed from the last leg that had the same sources, and so the same tree."""
    before: list[int] = []
    owed: Owed = [[0] * len(shares.sources)] * 2
    end = start
    for leg in reversed(legs):
        has_same_tree = leg.shares.sources == shares.sources
        if has_same_tree or end == start:
            counts, left_over = leg.after(end - leg.start)
            before = before or counts
            if has_same_tree:
                owed = left_over
                break
        end = leg.start
    return Leg(start, shares, _padded(before, sources), owed)


def _padded(counts: list[int], sources: int) -> list[int]:
    return counts + [0] * (sources - len(counts))
