"""One rank's batches, as a pure function of their positions in the stream."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Literal, TypeVar

import numpy as np

from batchwright._engine.batch.borders import Borders
from batchwright._engine.batch.gather import Block, Segments
from batchwright._engine.batch.layout import NO_ID, SOURCE_IDS, Layout
from batchwright._engine.batch.objective import Objective
from batchwright._engine.core.ragged import Array
from batchwright._engine.core.rows import RowPieces
from batchwright._engine.loading.ahead import Work, read_ahead, traffic_of
from batchwright._engine.loading.counting import TargetCounter, pass_keys
from batchwright._engine.loading.passes import Steps
from batchwright._engine.order.stream import RowStream

T = TypeVar("T")
Counts = dict[str, int]
Counting = Literal["none", "own", "global"]

NUM_PAIRS, ROW_MASK = "num_pairs", "row_mask"

# Blocks start at one step, so that the first batch comes at once, and grow to these limits.
_BLOCK_GROWTH = 8
_BLOCK_ROWS = 2**15
_BLOCK_PIECES = 2**17
_PIECES_IN_A_COUNTED_ROW = 2**5  # Counting may read a row's whole loss mask, so its blocks stay smaller.


@dataclass(slots=True)
class Batch:
    """`arrays` have an entry for each token, and `row_values` for each row. `borders` are by lane.

    `targets` holds counts by their keys, and is empty unless they were counted.
    """

    arrays: dict[str, Array]
    row_values: dict[str, Array]
    borders: dict[str, Borders]
    targets: Counts

    @property
    def row_mask(self) -> Array:
        """False for a filler row."""
        return next(iter(self.borders.values())).counts > 0


@dataclass(frozen=True)
class BatchBuilder:
    """`layouts` are by lane. `slots` is this rank's slice of each global batch, whose rows `slot_key` shuffles."""

    stream: RowStream
    objective: Objective
    layouts: dict[str, Layout]
    counter: TargetCounter
    slots: range
    slot_key: np.uint64 | None
    with_ids: bool
    counts_pairs: bool

    def batches(self, steps: Steps, counting: Counting) -> Iterator[Batch]:
        # A padded batch's width and its count of targets belong to the global batch. Nothing else looks at other ranks.
        objective, is_alone = self.objective, len(self.slots) == steps.size
        widths = {lane: layout.shape.constant_width for lane, layout in self.layouts.items()}
        has_own_widths = is_alone or None not in widths.values()
        longest_rows = repeat(None) if has_own_widths else self._each_step(steps, steps.size, self._longest_rows)
        counts_others = counting == "global" and not is_alone
        global_counts = self._each_step(steps, steps.size, self._global_counts) if counts_others else repeat(None)
        gathered, count_keys = self._each_step(steps, len(self.slots), self._gather), objective.count_keys
        for tracks, longest, targets in zip(gathered, longest_rows, global_counts, strict=False):
            if counting != "none" and targets is None:
                targets = self._own_counts(tracks, count_keys)
            batch = Batch({}, objective.row_values(tracks), {}, targets or {})
            for lane in objective(tracks):
                name, layout = lane.name, self.layouts[lane.name]
                width = widths[name] or layout.width(longest[name] if longest else int(lane.borders.row_lengths.max()))
                arrays, batch.borders[name] = layout(lane, width)
                batch.arrays |= arrays
            if self.with_ids:
                sources = tracks[0].sources.astype(objective.dtype)
                batch.row_values[SOURCE_IDS] = tracks[0].borders.of_rows(sources, NO_ID)
            yield batch

    def count_targets(self, steps: Steps) -> Iterator[Counts]:
        """Those of each global batch, and no count of pairs."""
        return self._each_step(steps, steps.size, replace(self, counts_pairs=False)._global_counts)

    def _each_step(self, steps: Steps, rows: int, work: Work[T]) -> Iterator[T]:
        is_streamed = bool(traffic_of(self.stream))
        return read_ahead(self.stream, steps, rows, work) if is_streamed else _in_blocks(steps, rows, work)

    def _gather(self, steps: Steps) -> tuple[Iterator[list[Segments]], int]:
        stream, positions, size = self.stream, steps.positions(self.slots, self.slot_key), len(self.slots)
        draws, blocks, scattered = stream.draw(positions), [], stream.shuffle is True
        keys = None
        if self.objective.is_noisy:
            keys = np.zeros(len(positions), np.uint64)
            for draw in draws:
                keys[draw.slots] = pass_keys(stream, draw)
        for track in stream.tracks:
            located, sources = stream.locate(draws, len(positions), track.name)
            blocks.append(
                Block(located, sources, stream.sources, track, track.columns, scattered=scattered, pass_keys=keys)
            )
        self.objective.fetch_values(blocks)
        batches = ([block.gather(start, start + size) for block in blocks] for start in range(0, len(positions), size))
        return batches, max(len(block.sources) for block in blocks)

    def _locate(self, positions: Array) -> dict[str, RowPieces]:
        stream, draws = self.stream, self.stream.draw(positions)
        return {track.name: stream.locate(draws, len(positions), track.name)[0] for track in stream.tracks}

    def _longest_rows(self, steps: Steps) -> tuple[Iterator[Counts], int]:
        located = self._locate(steps.positions(range(steps.size)))
        by_lane = self.objective.row_lengths(located)
        longest = {lane: lengths.reshape(steps.count, -1).max(axis=1) for lane, lengths in by_lane.items()}
        return _step_by_step(longest), max(len(own.pieces) for own in located.values())

    def _own_counts(self, tracks: list[Segments], keys: dict[str, str]) -> Counts:
        counted = (segments for segments in tracks if segments.track.name in keys)
        counts = {keys[own.track.name]: int(self.objective.count_targets(own).sum()) for own in counted}
        return counts | {NUM_PAIRS: len(tracks[0].borders.lengths)} if self.counts_pairs else counts

    def _global_counts(self, steps: Steps) -> tuple[Iterator[Counts], int]:
        positions = steps.positions(range(steps.size))
        by_row = self.counter(positions)
        if self.counts_pairs:
            by_row[NUM_PAIRS] = self._locate(positions)[self.stream.tracks[0].name].counts
        counts = {key: own.reshape(steps.count, -1).sum(axis=1) for key, own in by_row.items()}
        return _step_by_step(counts), len(positions) * _PIECES_IN_A_COUNTED_ROW


def _in_blocks(steps: Steps, rows: int, work: Work[T]) -> Iterator[T]:
    """An item for each step. `work` gives those of a block of steps, at `rows` rows each, and its number of pieces."""
    done, count = 0, 1
    while done < steps.count:
        items, pieces = work(steps.part(done, count))
        yield from items
        done += count
        count = max(1, min(count * _BLOCK_GROWTH, _BLOCK_ROWS // rows, count * _BLOCK_PIECES // max(pieces, 1)))


def _step_by_step(by_key: dict[str, Array]) -> Iterator[Counts]:
    steps = zip(*(values.tolist() for values in by_key.values()), strict=True)
    return (dict(zip(by_key, values, strict=True)) for values in steps)
