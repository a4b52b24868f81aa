"""One rank's batches, as a pure function of their positions in the stream."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Literal, TypeVar

import numpy as np

from batchwright._engine.batch.borders import Borders
from batchwright._engine.batch.gather import Block, Segments
from batchwright._engine.batch.layout import Layout
from batchwright._engine.batch.objective import Objective
from batchwright._engine.core.ragged import Array, offsets_of
from batchwright._engine.loading.counting import TargetCounter
from batchwright._engine.loading.passes import Steps
from batchwright._engine.order.stream import RowStream

T = TypeVar("T")
ByTrack = dict[str, int]
Counting = Literal["none", "own", "global"]

# Blocks start at one step, so that the first batch comes at once, and grow to these limits.
_BLOCK_GROWTH = 8
_BLOCK_ROWS = 2**15
_BLOCK_PIECES = 2**17
_PIECES_IN_A_COUNTED_ROW = 2**5  # Counting may read a row's whole loss mask, so its blocks stay smaller.


@dataclass(slots=True)
class Batch:
    """`borders` and `targets` are by track. `targets` is empty unless they were counted."""

    arrays: dict[str, Array]
    borders: dict[str, Borders]
    targets: ByTrack


@dataclass(frozen=True)
class BatchBuilder:
    """`slots` is this rank's slice of each global batch, whose rows `slot_key` shuffles."""

    stream: RowStream
    objective: Objective
    layout: Layout
    counter: TargetCounter
    slots: range
    slot_key: np.uint64 | None

    def batches(self, steps: Steps, counting: Counting) -> Iterator[Batch]:
        # A padded batch's width and its count of targets belong to the global batch. Nothing else looks at other ranks.
        is_alone = len(self.slots) == steps.size
        has_own_width = is_alone or self.layout.shape.constant_width is not None
        longest_rows = repeat(None) if has_own_width else _in_blocks(steps, steps.size, self._longest_rows)
        global_counts = self.count_targets(steps) if counting == "global" and not is_alone else repeat(None)
        gathered = _in_blocks(steps, len(self.slots), self._gather)
        objective, layout, constant_width = self.objective, self.layout, self.layout.shape.constant_width
        for tracks, longest, targets in zip(gathered, longest_rows, global_counts, strict=False):
            if counting != "none" and targets is None:
                targets = {own.track.name: int(objective.count_targets(own).sum()) for own in tracks}
            batch = Batch({}, {}, targets or {})
            for lane in objective(tracks):
                name, borders = lane.track.name, lane.borders
                width = constant_width or layout.width(longest[name] if longest else int(borders.row_lengths.max()))
                batch.arrays |= layout(lane, width)
                batch.borders[name] = borders
            yield batch

    def count_targets(self, steps: Steps) -> Iterator[ByTrack]:
        """Those of each global batch."""
        return _in_blocks(steps, steps.size, self._count_targets)

    def _gather(self, steps: Steps) -> tuple[Iterator[list[Segments]], int]:
        positions, size = steps.positions(self.slots, self.slot_key), len(self.slots)
        draws, stores = self.stream.draw(positions), [rows.documents for rows in self.stream.sources]
        blocks = []
        for track in self.stream.tracks:
            located, sources = self.stream.locate(draws, len(positions), track.name)
            blocks.append(Block(located, sources, stores, track, track.columns, scattered=self.stream.shuffle is True))
        batches = ([block.gather(start, start + size) for block in blocks] for start in range(0, len(positions), size))
        return batches, max(len(block.sources) for block in blocks)

    def _longest_rows(self, steps: Steps) -> tuple[Iterator[ByTrack], int]:
        positions = steps.positions(range(steps.size))
        draws, longest = self.stream.draw(positions), {}
        for track in self.stream.tracks:
            located, _ = self.stream.locate(draws, len(positions), track.name)
            row_lengths = np.diff(offsets_of(located.pieces.lengths)[offsets_of(located.counts)])
            longest[track.name] = row_lengths.reshape(steps.count, -1).max(axis=1)
        return _step_by_step(longest), len(positions)

    def _count_targets(self, steps: Steps) -> tuple[Iterator[ByTrack], int]:
        positions = steps.positions(range(steps.size))
        counts = {track: own.reshape(steps.count, -1).sum(axis=1) for track, own in self.counter(positions).items()}
        return _step_by_step(counts), len(positions) * _PIECES_IN_A_COUNTED_ROW


def _in_blocks(steps: Steps, rows: int, work: Callable[[Steps], tuple[Iterator[T], int]]) -> Iterator[T]:
    """An item for each step. `work` gives those of a block of steps, at `rows` rows each, and its number of pieces."""
    done, count = 0, 1
    while done < steps.count:
        items, pieces = work(steps.part(done, count))
        yield from items
        done += count
        count = max(1, min(count * _BLOCK_GROWTH, _BLOCK_ROWS // rows, count * _BLOCK_PIECES // max(pieces, 1)))


def _step_by_step(by_track: dict[str, Array]) -> Iterator[ByTrack]:
    steps = zip(*(values.tolist() for values in by_track.values()), strict=True)
    return (dict(zip(by_track, values, strict=True)) for values in steps)
