"""Batches as a pure function of their rows' positions in the stream."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from batchwright._engine.core.ragged import Array
from batchwright._engine.loading.block import BatchSpec, Block
from batchwright._engine.loading.formats import NUM_TARGETS
from batchwright._engine.loading.stream import FILLER, RowStream

# Blocks start at one step, so that the first batch comes at once, and grow to these limits.
_BLOCK_GROWTH = 8
_BLOCK_ROWS = 2**15
_BLOCK_PIECES = 2**17


@dataclass(frozen=True, slots=True)
class Steps:
    """`count` global batches from stream position `start` on. Positions from `end` on are filler."""

    start: int
    count: int
    end: int


@dataclass(frozen=True)
class BatchBuilder:
    stream: RowStream
    spec: BatchSpec
    global_rows: int
    rows: range  # This rank's slice.
    with_num_targets: bool

    def batches(self, steps: Steps) -> Iterator[dict[str, Array]]:
        shape = self.spec.shape
        # The width and the count of targets belong to the global batch. Otherwise other ranks' rows are not located,
        # except where this rank's might all be filler.
        local = (shape.packed or shape.fixed) and not self.with_num_targets and not self._has_filler(steps)
        if not local and steps.count > 1 and self._has_filler(steps):
            last = steps.start + (steps.count - 1) * self.global_rows
            yield from self.batches(Steps(steps.start, steps.count - 1, steps.end))
            yield from self.batches(Steps(last, 1, steps.end))
            return
        located = self.rows if local else range(self.global_rows)
        for blocks, start, stop in self._spans(steps, located):
            own = start + self.rows.start - located.start
            batch: dict[str, Array] = {}
            for prefix, block in blocks.items():
                arrays = block.build(own, own + len(self.rows), block.width(start, stop))
                if self.with_num_targets:
                    arrays[NUM_TARGETS] = np.array(max(block.count_targets(start, stop), 1), self.spec.dtype)
                batch |= {prefix + key: array for key, array in arrays.items()} if prefix else arrays
            yield batch

    def count_targets(self, steps: Steps) -> int:
        spans = self._spans(steps, range(self.global_rows))
        return sum(block.count_targets(start, stop) for blocks, start, stop in spans for block in blocks.values())

    def positions(self, steps: Steps, rows: range) -> Array:
        firsts = steps.start + np.arange(steps.count) * self.global_rows
        positions: Array = (firsts[:, None] + np.arange(rows.start, rows.stop)).ravel()
        positions[positions >= steps.end] = FILLER
        return positions

    def _has_filler(self, steps: Steps) -> bool:
        return steps.start + steps.count * self.global_rows > steps.end

    def _spans(self, steps: Steps, rows: range) -> Iterator[tuple[dict[str, Block], int, int]]:
        """For each step, the blocks that hold its `rows`, and where."""
        stores = [dataset.store for dataset in self.stream.datasets]
        done, count = 0, 1
        while done < steps.count:
            count = min(count, steps.count - done)
            positions = self.positions(Steps(steps.start + done * self.global_rows, count, steps.end), rows)
            blocks = {p: Block(self.stream.locate(positions, p), stores, p, self.spec) for p in stores[0].prefixes}
            for start in range(0, len(positions), len(rows)):
                yield blocks, start, start + len(rows)
            done += count
            pieces = max(block.piece_count for block in blocks.values())
            count = max(1, min(count * _BLOCK_GROWTH, _BLOCK_ROWS // len(rows), count * _BLOCK_PIECES // pieces))
