"""Exact shares with random access: which source fills each position of a run. This may never change.

A *phase* is a stretch of the run with one set of shares. Its sources are the leaves of a balanced tree. At a node with
quotas a and b, the left side has had `floor(p * a / (a + b) + remainder)` of the node's first p rows. The remainder is
the fraction of a row that earlier phases left over there; without it, a small source would starve in short phases.

A ramp has two such trees, its *lanes*: lane 0 with the new quotas, and lane 1 with the old. Of the first p of its R
rows, `floor(p * p / (2 * R))` go down lane 0, so that the shares move linearly.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import accumulate, pairwise

import numpy as np

from batchwright._engine.core.errors import brief
from batchwright._engine.core.ragged import Array, group_indices

MAX_ROWS = 2**62
MAX_TOTAL = 2**31  # Of a phase's quotas. A product of two must fit int64.
_ROW = 2**64  # Remainders are counted in so many parts of a row.
_LONGEST_INT64_RAMP = 2**31
# For each lane and node. A node has the number of the first leaf on its right side.
Remainders = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Ramp:
    """A linear move away from `quotas`, over `rows` rows from the run's row `start` on."""

    start: int
    rows: int
    quotas: tuple[int, ...]


@dataclass(frozen=True)
class Shares:
    """The quota of each of `sources`, which are numbers in the order of their names."""

    sources: tuple[int, ...]
    quotas: tuple[int, ...]
    ramp: Ramp | None = None


@dataclass(frozen=True)
class Phase:
    """One set of shares from the run's row `start` on. `before` has the rows that each source had given by then."""

    start: int
    shares: Shares
    before: Sequence[int]
    remainders: Remainders

    def after(self, rows: int) -> tuple[list[int], Remainders]:
        """What all sources have given, and the remainders, after `rows` rows of this phase."""
        counts, remainders = list(self.before), [list(lane) for lane in self.remainders]
        for sums, lane, lane_rows in zip(self._sums, remainders, self._lanes(np.array([rows])), strict=False):
            nodes = [(0, len(sums) - 1, int(lane_rows[0]))]
            while nodes:
                low, high, share = nodes.pop()
                if high - low == 1:
                    counts[self.shares.sources[low]] += share
                elif share:
                    middle = (low + high) >> 1
                    due, inexact = divmod(share * (sums[middle] - sums[low]) * _ROW, sums[high] - sums[low])
                    had, rest = divmod(due + lane[middle], _ROW)
                    # Rounded up, so that three thirds make a whole row.
                    lane[middle] = rest + 1 if inexact and rest + 1 < _ROW else rest
                    nodes += (low, middle, had), (middle, high, share - had)
        return counts, remainders

    def given_by(self, source: int, rows: Array) -> Array:
        """What one of this phase's sources has given in all, after each of these numbers of the phase's rows."""
        leaf, given = self.shares.sources.index(source), np.full_like(rows, self.before[source])
        for sums, remainders, share in zip(self.table[:2], self.table[2:4], self._lanes(rows), strict=False):
            low, high = 0, len(sums) - 1
            while high - low > 1:
                middle = (low + high) >> 1
                total = np.maximum(sums[high] - sums[low], 1)
                had, _ = _split(share, sums[middle] - sums[low], total, remainders[middle])
                low, high, share = (low, middle, had) if leaf < middle else (middle, high, share - had)
            given += share
        return given

    @cached_property
    def table(self) -> Array:
        """A column for each leaf, and one more: each lane's sums of quotas and remainders, source, and before."""
        sources = self.shares.sources
        table = np.zeros((6, len(sources) + 1), np.int64)
        for lane, (sums, remainders) in enumerate(zip(self._sums, self.remainders, strict=False)):
            table[lane] = sums
            if any(remainders):
                # As a share of the node's total, rounded down, which changes no result.
                for low, middle, high in _nodes(len(sources)):
                    table[2 + lane, middle] = remainders[middle] * (sums[high] - sums[low]) // _ROW
        table[4:, :-1] = sources, [self.before[source] for source in sources]
        return table

    @cached_property
    def outline(self) -> tuple[int, int, int, int]:
        """The start, the number of leaves, and the ramp's start and rows. No ramp counts as one of no rows."""
        ramp = self.shares.ramp
        return self.start, len(self.shares.sources), *((ramp.start, ramp.rows) if ramp else (self.start, 0))

    @cached_property
    def line(self) -> str:
        """The phase as text, for a loader's state. It is cached, since a state may be saved at every step."""

        def listed(*numbers: int) -> str:
            return ",".join(map(str, numbers))

        parts = [listed(self.start), listed(*self.shares.sources), listed(*self.shares.quotas)]
        if ramp := self.shares.ramp:
            parts += listed(ramp.start, ramp.rows), listed(*ramp.quotas)
        return " ".join(parts)

    @cached_property
    def _sums(self) -> list[list[int]]:
        ramp = self.shares.ramp
        return [[0, *accumulate(quotas)] for quotas in [self.shares.quotas, *([ramp.quotas] if ramp else [])]]

    def _lanes(self, rows: Array) -> list[Array]:
        """How many of the phase's first `rows` went down each lane."""
        if (ramp := self.shares.ramp) is None:
            return [rows]
        new = _in_new_lane(np.append(rows, 0) + (self.start - ramp.start), np.array(ramp.rows))
        return [new[:-1] - new[-1], rows - (new[:-1] - new[-1])]


class Schedule:
    """Phases that follow each other, over `sources` numbered sources. The last phase never ends.

    It never changes: a change of shares makes a new schedule, which has the same earlier phases.
    """

    def __init__(self, sources: int, phases: Sequence[Phase] = ()) -> None:
        self.sources, self.phases = sources, phases
        self._starts = [phase.start for phase in phases]

    def then(self, changes: Iterable[tuple[int, Shares]], sources: int | None = None) -> "Schedule":
        """A schedule with these shares from these rows on, in place of any that began there or later."""
        phases, sources = list(self.phases), sources or self.sources
        for start, shares in changes:
            while phases and phases[-1].start >= start:
                phases.pop()
            if not phases or phases[-1].shares != shares:
                phases.append(_next_phase(phases, start, shares, sources))
        return Schedule(sources, phases)

    def changes_from(self, row: int, numbers: Sequence[int]) -> list[tuple[int, Shares]]:
        """What `then` needs to follow this schedule from `row` on, where its sources have these `numbers`."""
        changes = []
        for phase in self.phases[self._phase_at(row) :]:
            sources = tuple(numbers[source] for source in phase.shares.sources)
            changes.append((max(phase.start, row), replace(phase.shares, sources=sources)))
        return changes

    def phases_before(self, row: int) -> Sequence[Phase]:
        return self.phases[: bisect_left(self._starts, row)]

    def locate(self, positions: Array) -> tuple[Array, Array]:
        """For each position, its source and the number of rows which that source gave before it."""
        if len(positions) == 0:
            return positions, positions
        first, stop = self._phase_at(int(positions.min())), self._phase_at(int(positions.max())) + 1
        numbers = np.searchsorted(self._starts[first:stop], positions, side="right") - 1
        return _locate_in(self.phases[first:stop], numbers, positions)

    def counts(self, positions: int) -> list[int]:
        """How many of the first `positions` each source fills."""
        phase = self.phases[self._phase_at(positions)]
        return _padded(phase.after(positions - phase.start)[0], self.sources)

    def shares_at(self, position: int) -> list[float]:
        """Each source's planned share of the rows there, for people to read."""
        phase, shares = self.phases[self._phase_at(position)].shares, np.zeros(self.sources)
        planned = np.divide(phase.quotas, sum(phase.quotas))
        if (ramp := phase.ramp) and (done := (position - ramp.start) / ramp.rows) < 1:
            planned = done * planned + (1 - done) * np.divide(ramp.quotas, sum(ramp.quotas))
        shares[list(phase.sources)] = planned
        listed: list[float] = shares.tolist()
        return listed

    def positions_of(self, source: int, taken: Array, end: int) -> Array:
        """The inverse of `locate`, for rows that `source` gives before position `end`."""
        phases = [phase for phase in self.phases_before(end) if source in phase.shares.sources]
        numbers = np.searchsorted([phase.before[source] for phase in phases], taken, side="right") - 1
        positions = np.zeros_like(taken)
        for number, slots in group_indices(numbers):
            phase = phases[number]
            # The last number of the phase's rows after which the source has given no more than `taken`.
            rows, most = np.zeros_like(slots), end - phase.start
            for bit in reversed(range(most.bit_length())):
                further = np.minimum(rows + (1 << bit), most)
                rows = np.where(phase.given_by(source, further) <= taken[slots], further, rows)
            positions[slots] = phase.start + rows
        return positions

    def _phase_at(self, position: int) -> int:
        return bisect_right(self._starts, position) - 1


def read_history(lines: Sequence[str], sources: int) -> Schedule:
    """The inverse of `Phase.line`. Raises ValueError for lines that no run has written."""
    changes = []
    for line in lines:
        try:
            changes.append(_read_line(line, sources))
        except ValueError:
            raise ValueError(f"its history has the line {brief(line)}") from None
    if not changes or changes[0][0] != 0 or any(one >= two for (one, _), (two, _) in pairwise(changes)):
        raise ValueError("its history does not go from row 0 upwards")
    return Schedule(sources).then(changes)


def _locate_in(phases: Sequence[Phase], numbers: Array, positions: Array) -> tuple[Array, Array]:
    """Walk down the trees of all positions at once. `numbers` says in which of `phases` each lies."""
    table = np.concatenate([phase.table for phase in phases], axis=1)
    starts, leaves, ramp_starts, ramp_rows = np.array([phase.outline for phase in phases]).T
    low = (np.cumsum(leaves + 1) - leaves - 1)[numbers]
    high, rows = low + leaves[numbers], [positions - starts[numbers]]
    is_new = None
    if ramp_rows.any():
        reached, lengths = positions - ramp_starts[numbers], ramp_rows[numbers]
        new = _in_new_lane(reached, lengths)
        is_new = _in_new_lane(reached + 1, lengths) > new
        new -= _in_new_lane(starts - ramp_starts, ramp_rows)[numbers]
        rows = [new, rows[0] - new]

    for _ in range(int(leaves.max() - 1).bit_length()):
        # At a leaf the left side is empty, which leaves the rows as they are.
        middle, splits = (low + high) >> 1, []
        for sums, remainders, share in zip(table[:2], table[2:4], rows, strict=False):
            first = sums[low]
            total = np.maximum(sums[high] - first, 1)
            splits.append(_split(share, sums[middle] - first, total, np.minimum(remainders[middle], total - 1)))
        goes_left = splits[0][1] if is_new is None else np.where(is_new, splits[0][1], splits[1][1])
        rows = [np.where(goes_left, had, share - had) for (had, _), share in zip(splits, rows, strict=True)]
        low, high = np.where(goes_left, low, middle), np.where(goes_left, middle, high)
    return table[4][low], sum(rows, table[5][low])


def _split(rows: Array, left: Array, total: Array, remainders: Array) -> tuple[Array, Array]:
    """How many of a node's first `rows` went left, and whether the next one does."""
    cycles, rest = np.divmod(rows, total)
    had, remainder = np.divmod(rest * left + remainders, total)
    return had + cycles * left, remainder + left >= total


def _in_new_lane(rows: Array, ramp_rows: Array) -> Array:
    within = np.minimum(rows, ramp_rows)
    kind = np.int64 if ramp_rows.max() <= _LONGEST_INT64_RAMP else object
    new = within.astype(kind) ** 2 // 2 // np.maximum(ramp_rows, 1)
    counted: Array = new.astype(np.int64) + rows - within
    return counted


@cache
def _nodes(leaves: int) -> list[tuple[int, int, int]]:
    """The first leaf, the first on the right side, and the end, of each node."""
    nodes, spans = [], [(0, leaves)]
    for low, high in spans:
        if high - low > 1:
            middle = (low + high) >> 1
            nodes.append((low, middle, high))
            spans += (low, middle), (middle, high)
    return nodes


def _next_phase(phases: Sequence[Phase], start: int, shares: Shares, sources: int) -> Phase:
    """A new phase, with the remainders of the last one that had the same sources, and so the same tree."""
    before: list[int] = []
    remainders: Remainders = [[0] * len(shares.sources)] * 2
    end = start
    for phase in reversed(phases):
        has_same_tree = phase.shares.sources == shares.sources
        if has_same_tree or end == start:
            counts, left_over = phase.after(end - phase.start)
            before = before or counts
            if has_same_tree:
                remainders = left_over
                break
        end = phase.start
    return Phase(start, shares, _padded(before, sources), remainders)


def _padded(counts: list[int], sources: int) -> list[int]:
    return counts + [0] * (sources - len(counts))


def _read_line(line: str, sources: int) -> tuple[int, Shares]:
    (start,), numbers, quotas, *rest = (tuple(map(int, part.split(","))) for part in line.split(" "))
    ramp, lanes = None, [quotas]
    if rest:
        (ramp_start, rows), before = rest
        ramp, lanes = Ramp(ramp_start, rows, before), [quotas, before]
    if not (
        0 <= start <= MAX_ROWS
        and len({number for number in numbers if 0 <= number < sources}) == len(numbers)
        and all(len(lane) == len(numbers) and min(lane) >= 0 and 0 < sum(lane) <= MAX_TOTAL for lane in lanes)
        and (ramp is None or (0 <= ramp.start <= start and 0 < ramp.rows <= MAX_ROWS))
    ):
        raise ValueError(line)
    return start, Shares(numbers, quotas, ramp)
