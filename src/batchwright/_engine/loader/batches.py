"""Building one rank's batches, as a pure function of their positions in the stream."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextvars import Context
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import repeat
from typing import Generic, Literal, TypeVar
from weakref import WeakKeyDictionary, proxy

import numpy as np

from batchwright._engine.core.documents import RowPieces, Rows, RowShape, numbers_of
from batchwright._engine.core.features import Track
from batchwright._engine.core.hashing import derive_keys, make_key
from batchwright._engine.core.ragged import Array
from batchwright._engine.io.arrays import SavedArrays
from batchwright._engine.io.cache import Access, access
from batchwright._engine.loader.steps import Steps
from batchwright._engine.loader.streaming import Streaming
from batchwright._engine.objectives.base import Objective
from batchwright._engine.objectives.layout import NO_ID, SOURCE_IDS, Layout
from batchwright._engine.objectives.segments import Block, Borders, Segments
from batchwright._engine.order.stream import Draw, RowStream

T = TypeVar("T")
Counts = dict[str, int]
Counting = Literal["none", "local", "global"]
# For a block of steps: an item for each of them, and the block's number of pieces.
_Work = Callable[[Steps], tuple[Iterator[T], int]]

# Blocks start at one step, so that the first batch comes at once, and grow to these limits.
_GROWTH, _BLOCK_ROWS, _BLOCK_PIECES = 8, 2**15, 2**17
# Those of a streamed store hold their tokens. Each waits for its plan, then its offsets, then its tokens, so several
# are under way at once. Read by range, each piece is a request.
_STREAMED_GROWTH, _STREAMED_BYTES, _RANGED_PIECES = 2, 2**25, 2**12
_BLOCKS_AHEAD = 3
_PIECES_IN_A_COUNTED_ROW = 2**5  # Counting may read a row's whole loss mask, so its blocks stay smaller.

_TOKENS_AT_ONCE = 1 << 22
_USUAL_ROW_LENGTH = 1 << 11
# Up to this many ranks, each can afford to count all others' rows as it goes, and so need not wait for a table.
_RANKS_WITHOUT_TABLES = 8
# A smaller table is made in a moment.
_SAVE_ABOVE_TOKENS = 1 << 26
_NOISE = make_key("noise")

_tables: WeakKeyDictionary[Rows, dict[str, SavedArrays]] = WeakKeyDictionary()


@dataclass(slots=True)
class Batch:
    """A batch in NumPy, before a format chooses its keys."""

    arrays: dict[str, Array]  # An entry for each token.
    row_values: dict[str, Array]  # An entry for each row.
    borders: dict[str, Borders]  # By lane.
    targets: Counts  # By key. It is empty unless they were counted.
    segment_values: dict[str, Array] = field(default_factory=dict)  # An entry for each document in packed rows.
    media: Sequence[Mapping[str, Array]] = ()  # The tensors of each picture or clip.

    @property
    def row_mask(self) -> Array:
        """False for a filler row."""
        return next(iter(self.borders.values())).counts > 0


@dataclass(frozen=True)
class BatchBuilder:
    """Locates rows, gathers their tokens, applies the objective and pads the result.

    `layouts` are by lane. `planned_rows`, the number of rows in the pass, tells whether a table of counts pays.
    """

    stream: RowStream
    objective: Objective
    layouts: dict[str, Layout]
    with_ids: bool
    counting: Counting
    planned_rows: int

    def batches(self, steps: Steps) -> Iterator[Batch]:
        # A padded batch's width and its count of targets belong to the global batch. Nothing else looks at other ranks.
        longest_rows: Iterator[Counts | None] = repeat(None)
        counts: Iterator[Counts | None] = repeat(None)
        if steps.world_size > 1 and any(layout.shape.constant_width is None for layout in self.layouts.values()):
            longest_rows = _each_step(self.stream, steps, steps.size, self._longest_rows)
        if steps.world_size > 1 and self.counting == "global":
            counts = _each_step(self.stream, steps, steps.size, self._global_counts)
        gathered = _each_step(self.stream, steps, len(steps.slots), self._gather_steps)
        return self._lay_out(zip(gathered, longest_rows, counts, strict=False))

    def batch_at(self, positions: Array) -> Batch:
        """One batch of the rows at any positions."""
        gathered, _ = self._gather(positions, len(positions))
        return next(self._lay_out([(next(gathered), None, None)]))

    def count_targets(self, steps: Steps) -> int:
        """The targets of these batches on all ranks."""
        counted = _each_step(self.stream, steps, steps.size, partial(self._global_counts, with_documents=False))
        return sum(sum(counts.values()) for counts in counted)

    def _gather_steps(self, steps: Steps) -> tuple[Iterator[list[Segments]], int]:
        return self._gather(steps.positions(steps.slots), len(steps.slots))

    def _gather(self, positions: Array, size: int) -> tuple[Iterator[list[Segments]], int]:
        """Fetch the rows at `positions` at once. Their tokens are copied `size` rows at a time, for each track."""
        blocks = _blocks_at(self.stream, positions, self.objective.tracks)
        for reader in self.objective.readers:
            blocks[0].values(reader)
        batches = ([block.gather(start, start + size) for block in blocks] for start in range(0, len(positions), size))
        return batches, max(len(block.sources) for block in blocks)

    def _lay_out(self, steps: Iterable[tuple[list[Segments], Counts | None, Counts | None]]) -> Iterator[Batch]:
        """Make a batch of each step's segments, given any longest rows and counts of all ranks."""
        objective, count_keys = self.objective, self.objective.count_keys
        widths = {lane: layout.shape.constant_width for lane, layout in self.layouts.items()}
        for tracks, longest, targets in steps:
            if targets is None:
                targets = {} if self.counting == "none" else self._local_counts(tracks, count_keys)
            batch = Batch({}, objective.row_values(tracks), {}, targets)
            if objective.media:
                batch.media = objective.media.load(tracks, self.stream.sources)
            for lane in objective.lanes(tracks):
                name, layout = lane.name, self.layouts[lane.name]
                width = widths[name] or layout.width(longest[name] if longest else layout.longest_line(lane.borders))
                arrays, batch.borders[name] = layout(lane, width)
                batch.arrays |= arrays
            if self.with_ids or objective.extra_values:
                self._add_values(batch, tracks[0])
            yield batch

    def _add_values(self, batch: Batch, segments: Segments) -> None:
        for name, reader in self.objective.extra_values.items():
            if self.objective.shape.packed:
                batch.segment_values[name] = segments.values(reader).copy()
            else:
                batch.row_values[name] = segments.borders.of_rows(segments.values(reader), reader.fill)
        if self.with_ids:
            sources = segments.sources.astype(self.objective.dtype)
            batch.row_values[SOURCE_IDS] = segments.borders.of_rows(sources, NO_ID)

    def _locate(self, positions: Array) -> dict[str, RowPieces]:
        stream, draws = self.stream, self.stream.draw(positions)
        return {track.name: stream.locate(draws, len(positions), track.name)[0] for track in stream.tracks}

    def _longest_rows(self, steps: Steps) -> tuple[Iterator[Counts], int]:
        located = self._locate(steps.positions(range(steps.size)))
        by_lane = self.objective.row_lengths(located)
        longest = {lane: lengths.reshape(steps.count, -1).max(axis=1) for lane, lengths in by_lane.items()}
        return _step_by_step(longest), max(len(found.pieces) for found in located.values())

    def _local_counts(self, tracks: list[Segments], keys: dict[str, str]) -> Counts:
        counted = (segments for segments in tracks if segments.track.name in keys)
        counts = {keys[segments.track.name]: int(self.objective.count_targets(segments).sum()) for segments in counted}
        if key := self.objective.document_count_key:
            counts[key] = len(tracks[0].borders.lengths)
        return counts

    def _global_counts(self, steps: Steps, *, with_documents: bool = True) -> tuple[Iterator[Counts], int]:
        """Count the targets of all ranks' rows, since no rank may wait for the others' counts."""
        positions = steps.positions(range(steps.size))
        if self.objective.counted_columns is None:
            by_row = self._count_whole_rows(positions)
        else:
            by_row = self._count_by_source(positions, may_use_tables=steps.world_size > _RANKS_WITHOUT_TABLES)
        if with_documents and (key := self.objective.document_count_key):
            by_row[key] = self._locate(positions)[self.stream.tracks[0].name].counts
        counts = {key: of_rows.reshape(steps.count, -1).sum(axis=1) for key, of_rows in by_row.items()}
        return _step_by_step(counts), len(positions) * _PIECES_IN_A_COUNTED_ROW

    def _count_whole_rows(self, positions: Array) -> dict[str, Array]:
        """Count for an objective that may read any column, even one that only another source has."""
        objective, keys = self.objective, self.objective.count_keys
        tracks, at_once = [track for track in objective.tracks if track.name in keys], _rows_at_once(objective.shape)
        counts: dict[str, list[Array]] = {key: [] for key in keys.values()}
        for some in np.split(positions, range(at_once, len(positions), at_once)):
            for block in _blocks_at(self.stream, some, tracks):
                counts[keys[block.track.name]].append(objective.count_targets(block.gather(0, len(some))))
        return {key: np.concatenate(parts) for key, parts in counts.items()}

    def _count_by_source(self, positions: Array, *, may_use_tables: bool) -> dict[str, Array]:
        """Count from the few columns that decide it or, where the pass takes half of a source, from a saved table."""
        objective, keys = self.objective, self.objective.count_keys
        counts = {key: np.zeros_like(positions) for key in keys.values()}
        for draw in self.stream.draw(positions):
            rows, noise = self.stream.sources[draw.source], _pass_keys(self.stream, draw)
            has_table = may_use_tables and objective.counting_rule and 2 * self._taken[draw.source] >= len(rows)
            for track in map(rows.documents.features.track, keys):
                if has_table:
                    found = _table(rows, objective).take(track.key("targets"), draw.rows)
                else:
                    found = np.concatenate(list(_count(rows, draw.rows, track, objective, noise)))
                counts[keys[track.name]][draw.slots] = found
        return counts

    @cached_property
    def _taken(self) -> list[int]:
        return self.stream.counts(self.planned_rows)


def _blocks_at(stream: RowStream, positions: Array, tracks: Sequence[Track]) -> list[Block]:
    """The rows at these positions, with all columns."""
    draws, keys, scattered = stream.draw(positions), np.zeros(len(positions), np.uint64), stream.shuffle is True
    for draw in draws:
        keys[draw.slots] = _pass_keys(stream, draw)
    located = (stream.locate(draws, len(positions), track.name) for track in tracks)
    return [
        Block(pieces, sources, stream.sources, track, track.columns, scattered=scattered, pass_keys=keys)
        for track, (pieces, sources) in zip(tracks, located, strict=True)
    ]


def _pass_keys(stream: RowStream, draw: Draw) -> Array:
    """For each row, the key of all noise in its pass through its source. It may never change."""
    return derive_keys(stream.keys[draw.source] ^ _NOISE, draw.epochs)


def _step_by_step(by_key: dict[str, Array]) -> Iterator[Counts]:
    steps = zip(*(values.tolist() for values in by_key.values()), strict=True)
    return (dict(zip(by_key, values, strict=True)) for values in steps)


def _table(rows: Rows, objective: Objective) -> SavedArrays:
    """The count of targets of every row."""
    rule, tables = str(objective.counting_rule), _tables.setdefault(rows, {})
    if rule not in tables:
        parents = rows.documents.plan_folders() if rows.stats["tokens"] > _SAVE_ABOVE_TOKENS else []
        names = [track.key("targets") for track in rows.documents.features.tracks]
        folders = [parent / f"{rows.fingerprint[:32]}-{rule}" for parent in parents]
        # A proxy, or the table would keep its own key alive.
        tables[rule] = SavedArrays(folders, names, partial(_count_all, proxy(rows), objective))
    return tables[rule]


def _count_all(rows: Rows, objective: Objective) -> Iterator[dict[str, Array]]:
    for track in rows.documents.features.tracks:
        for counts in _count(rows, range(len(rows)), track, objective, None):
            yield {track.key("targets"): counts}


def _count(
    rows: Rows, numbers: Array | range, track: Track, objective: Objective, noise: Array | None
) -> Iterator[Array]:
    """The targets of the rows `numbers`, a few million tokens at a time."""
    at_once, columns = _rows_at_once(rows.shape), objective.counted_columns or ()
    scattered = not isinstance(numbers, range)
    for first in range(0, len(numbers), at_once):
        located = rows.locate(numbers_of(numbers[first : first + at_once]), track.name)
        sources = np.zeros(len(located.pieces), np.int64)
        keys = None if noise is None else noise[first : first + at_once]
        block = Block(located, sources, [rows], track, columns, scattered=scattered, pass_keys=keys)
        yield objective.count_targets(block.gather(0, len(located.counts)))


def _rows_at_once(shape: RowShape) -> int:
    return max(_TOKENS_AT_ONCE // (shape.length or _USUAL_ROW_LENGTH), 1)


def _each_step(stream: RowStream, steps: Steps, rows: int, work: _Work[T]) -> Iterator[T]:
    """Do `work` on blocks of `steps` that have `rows` rows each, and yield its item for each step.

    NumPy's overhead on one step's rows would cost more than the batch. An error replaces a block's first item.
    """
    if steps.count == 0:
        return
    traffic = stream.traffic
    streaming = Streaming(stream, steps, rows) if traffic else None
    growth, most_rows, most_pieces = _GROWTH, _BLOCK_ROWS, _BLOCK_PIECES
    if streaming:
        growth, most_rows = _STREAMED_GROWTH, min(most_rows, _STREAMED_BYTES // streaming.row_bytes)
        most_pieces = _BLOCK_PIECES if streaming.is_chunked else _RANGED_PIECES
    # The first block waits for no whole chunks: it takes what the cache has, and the rest by range.
    pending = deque([(steps.part(0, 1), _Job(partial(work, steps.part(0, 1))))])
    begun, count = 1, 1
    scouts: list[_Job[None]] = []
    try:
        while pending:
            block, job = pending.popleft()
            began = time.perf_counter()
            try:
                items, pieces = job.result()
            finally:
                for counts in traffic:
                    counts.seconds_waited += (time.perf_counter() - began) / len(traffic)
            if streaming and steps.count > 1:
                streaming.reach(block)
                for scout in [scout for scout in scouts if scout.is_over]:
                    scouts.remove(scout)
                    scout.result()  # Raises what went wrong in it.
                scouts += [_Job(call).start(None) for call in streaming.due_scouts()]
            while len(pending) < (_BLOCKS_AHEAD if streaming else 1) and begun < steps.count:
                limits = [growth * count, most_rows // rows, block.count * most_pieces // max(pieces, 1)]
                count = max(1, int(min(*limits, streaming.most_steps() if streaming else steps.count)))
                job = _Job(partial(work, later := steps.part(begun, count)))
                pending.append((later, job.start(streaming.access) if streaming else job))
                begun += count
            yield from items
    finally:
        if streaming:
            streaming.close()


class _Job(Generic[T]):
    """A call that is made when its result is asked for, unless `start` has given it a thread."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._call, self._context, self._process = call, Context(), 0
        self._future: Future[T] = Future()

    def start(self, reading: Access | None) -> "_Job[T]":
        """Run it on a daemon thread. An executor's would keep a finished program waiting for a slow server."""
        self._context.run(access.set, reading)
        self._process = os.getpid()
        threading.Thread(target=self._run, name="batchwright-ahead", daemon=True).start()
        return self

    @property
    def is_over(self) -> bool:
        return self._process != os.getpid() or self._future.done()

    def result(self) -> T:
        # A fork leaves the thread behind.
        return self._future.result() if self._process == os.getpid() else self._context.copy().run(self._call)

    def _run(self) -> None:
        try:
            self._future.set_result(self._context.run(self._call))
        except BaseException as error:
            self._future.set_exception(error)
