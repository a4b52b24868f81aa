"""One rank's batches, as a pure function of their positions in the stream."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from typing import Literal
from weakref import WeakKeyDictionary, proxy

import numpy as np

from batchwright._engine.core.documents import RowPieces, Rows, RowShape, numbers_of
from batchwright._engine.core.features import Track
from batchwright._engine.core.hashing import derive_keys, make_key
from batchwright._engine.core.ragged import Array
from batchwright._engine.io.arrays import SavedArrays
from batchwright._engine.loader.prefetch import each_step
from batchwright._engine.loader.steps import Steps
from batchwright._engine.objectives.base import Objective
from batchwright._engine.objectives.layout import NO_ID, SOURCE_IDS, Layout
from batchwright._engine.objectives.segments import Block, Borders, Segments
from batchwright._engine.order.stream import Draw, RowStream

Counts = dict[str, int]
Counting = Literal["none", "own", "global"]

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
    """`arrays` have an entry for each token, and `row_values` for each row. `borders` are by lane.

    `targets` holds counts by their keys, and is empty unless they were counted. `segment_values` are the extra values
    of the documents in packed rows, in order. `media` has the tensors of each picture or clip, by its number.
    """

    arrays: dict[str, Array]
    row_values: dict[str, Array]
    borders: dict[str, Borders]
    targets: Counts
    segment_values: dict[str, Array] = field(default_factory=dict)
    media: Sequence[Mapping[str, Array]] = ()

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
    counter: "TargetCounter"
    slots: range
    slot_key: np.uint64 | None
    with_ids: bool

    def batches(self, steps: Steps, counting: Counting) -> Iterator[Batch]:
        # A padded batch's width and its count of targets belong to the global batch. Nothing else looks at other ranks.
        objective, is_alone = self.objective, len(self.slots) == steps.size
        widths = {lane: layout.shape.constant_width for lane, layout in self.layouts.items()}
        needs_others = not is_alone and None in widths.values()
        longest_rows = each_step(self.stream, steps, steps.size, self._longest_rows) if needs_others else repeat(None)
        counts_others = counting == "global" and not is_alone
        global_counts = (
            each_step(self.stream, steps, steps.size, self._global_counts) if counts_others else repeat(None)
        )
        gathered, count_keys = each_step(self.stream, steps, len(self.slots), self._gather), objective.count_keys
        for tracks, longest, targets in zip(gathered, longest_rows, global_counts, strict=False):
            if counting != "none" and targets is None:
                targets = self._local_counts(tracks, count_keys)
            batch = Batch({}, objective.row_values(tracks), {}, targets or {})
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

    def count_targets(self, steps: Steps) -> Iterator[Counts]:
        """Those of each global batch, and no count of documents."""
        return each_step(self.stream, steps, steps.size, partial(self._global_counts, with_documents=False))

    def _gather(self, steps: Steps) -> tuple[Iterator[list[Segments]], int]:
        positions, size = steps.positions(self.slots, self.slot_key), len(self.slots)
        blocks = _blocks_at(self.stream, positions, self.objective.tracks)
        for reader in self.objective.readers:
            blocks[0].values(reader)
        batches = ([block.gather(start, start + size) for block in blocks] for start in range(0, len(positions), size))
        return batches, max(len(block.sources) for block in blocks)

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
        positions = steps.positions(range(steps.size))
        by_row = self.counter(positions)
        if with_documents and (key := self.objective.document_count_key):
            by_row[key] = self._locate(positions)[self.stream.tracks[0].name].counts
        counts = {key: of_rows.reshape(steps.count, -1).sum(axis=1) for key, of_rows in by_row.items()}
        return _step_by_step(counts), len(positions) * _PIECES_IN_A_COUNTED_ROW


def _blocks_at(stream: RowStream, positions: Array, tracks: Sequence[Track]) -> list[Block]:
    """The rows at these positions, with all columns."""
    draws, keys, scattered = stream.draw(positions), np.zeros(len(positions), np.uint64), stream.shuffle is True
    for draw in draws:
        keys[draw.slots] = pass_keys(stream, draw)
    located = (stream.locate(draws, len(positions), track.name) for track in tracks)
    return [
        Block(pieces, sources, stream.sources, track, track.columns, scattered=scattered, pass_keys=keys)
        for track, (pieces, sources) in zip(tracks, located, strict=True)
    ]


def pass_keys(stream: RowStream, draw: Draw) -> Array:
    """For each row, the key of all noise in its pass through its source. It may never change."""
    return derive_keys(stream.keys[draw.source] ^ _NOISE, draw.epochs)


def _step_by_step(by_key: dict[str, Array]) -> Iterator[Counts]:
    steps = zip(*(values.tolist() for values in by_key.values()), strict=True)
    return (dict(zip(by_key, values, strict=True)) for values in steps)


class TargetCounter:
    """Counts the targets of whole global batches, which every rank needs and none may ask the others for.

    It uses a table of all a source's rows where that pays. `planned_rows` is the number of rows in the pass.
    """

    def __init__(self, stream: RowStream, objective: Objective, world_size: int, planned_rows: int) -> None:
        self._stream, self._objective = stream, objective
        may_use_tables = world_size > _RANKS_WITHOUT_TABLES and objective.counting_rule is not None
        taken = stream.counts(planned_rows) if may_use_tables else [0] * len(stream.sources)
        self._uses_table = [2 * count >= len(rows) for count, rows in zip(taken, stream.sources, strict=True)]

    def __call__(self, positions: Array) -> dict[str, Array]:
        """The targets in the row at each position, by the keys of the objective's counts."""
        objective, keys = self._objective, self._objective.count_keys
        if objective.counted_columns is None:
            return self._from_whole_rows(positions)
        counts = {key: np.zeros_like(positions) for key in keys.values()}
        for draw in self._stream.draw(positions):
            rows = self._stream.sources[draw.source]
            noise = pass_keys(self._stream, draw)
            for track in map(rows.documents.features.track, keys):
                if self._uses_table[draw.source]:
                    found = self._table(rows).take(track.key("targets"), draw.rows)
                else:
                    found = np.concatenate(list(_count(rows, draw.rows, track, objective, noise, scattered=True)))
                counts[keys[track.name]][draw.slots] = found
        return counts

    def _from_whole_rows(self, positions: Array) -> dict[str, Array]:
        """For an objective that may read any column, even one that only another source has."""
        objective, keys = self._objective, self._objective.count_keys
        tracks, at_once = [track for track in objective.tracks if track.name in keys], _rows_at_once(objective.shape)
        counts: dict[str, list[Array]] = {key: [] for key in keys.values()}
        for some in np.split(positions, range(at_once, len(positions), at_once)):
            for block in _blocks_at(self._stream, some, tracks):
                counts[keys[block.track.name]].append(objective.count_targets(block.gather(0, len(some))))
        return {key: np.concatenate(parts) for key, parts in counts.items()}

    def _table(self, rows: Rows) -> SavedArrays:
        rule, tables = str(self._objective.counting_rule), _tables.setdefault(rows, {})
        if rule not in tables:
            parents = rows.documents.plan_folders() if rows.stats["tokens"] > _SAVE_ABOVE_TOKENS else []
            names = [track.key("targets") for track in rows.documents.features.tracks]
            folders = [parent / f"{rows.fingerprint[:32]}-{rule}" for parent in parents]
            # A proxy, or the table would keep its own key alive.
            tables[rule] = SavedArrays(folders, names, partial(_count_all, proxy(rows), self._objective))
        return tables[rule]


def _count_all(rows: Rows, objective: Objective) -> Iterator[dict[str, Array]]:
    for track in rows.documents.features.tracks:
        for counts in _count(rows, range(len(rows)), track, objective, None, scattered=False):
            yield {track.key("targets"): counts}


def _count(
    rows: Rows, numbers: Array | range, track: Track, objective: Objective, noise: Array | None, *, scattered: bool
) -> Iterator[Array]:
    """The targets of the rows `numbers`, a few million tokens at a time."""
    at_once = _rows_at_once(rows.shape)
    for first in range(0, len(numbers), at_once):
        located = rows.locate(numbers_of(numbers[first : first + at_once]), track.name)
        sources = np.zeros(len(located.pieces), np.int64)
        keys = None if noise is None else noise[first : first + at_once]
        block = Block(
            located, sources, [rows], track, objective.counted_columns or (), scattered=scattered, pass_keys=keys
        )
        yield objective.count_targets(block.gather(0, len(located.counts)))


def _rows_at_once(shape: RowShape) -> int:
    return max(_TOKENS_AT_ONCE // (shape.length or _USUAL_ROW_LENGTH), 1)
