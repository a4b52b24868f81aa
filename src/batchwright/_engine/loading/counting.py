"""Counting the targets of whole global batches, which every rank needs and none may ask the others for."""

from collections.abc import Iterator
from functools import partial
from weakref import WeakKeyDictionary, proxy

import numpy as np

from batchwright._engine.batch.gather import Block
from batchwright._engine.batch.objective import Objective
from batchwright._engine.core.contents import Track
from batchwright._engine.core.documents import numbers_of
from batchwright._engine.core.permutation import derive_keys, make_key
from batchwright._engine.core.ragged import Array
from batchwright._engine.core.rows import Rows
from batchwright._engine.io.saved_arrays import SavedArrays
from batchwright._engine.order.stream import Draw, RowStream

_TOKENS_AT_ONCE = 1 << 22
_USUAL_ROW_LENGTH = 1 << 11
# Up to this many ranks, each can afford to count all others' rows as it goes, and so need not wait for a table.
_RANKS_WITHOUT_TABLES = 8
# A smaller table is made in a moment.
_SAVE_ABOVE_TOKENS = 1 << 26
_NOISE = make_key("noise")

_tables: WeakKeyDictionary[Rows, dict[str, SavedArrays]] = WeakKeyDictionary()


def pass_keys(stream: RowStream, draw: Draw) -> Array:
    """For each row, the key of all noise in its pass through its source. It may never change."""
    return derive_keys(stream.keys[draw.source] ^ _NOISE, draw.epochs)


class TargetCounter:
    """Counts from a table of all a source's rows where that pays, and else from the rows that are asked for.

    `planned_rows` is the number of rows in the pass.
    """

    def __init__(self, stream: RowStream, objective: Objective, world_size: int, planned_rows: int) -> None:
        self._stream, self._objective = stream, objective
        may_use_tables = world_size > _RANKS_WITHOUT_TABLES and objective.counting_rule is not None
        taken = stream.counts(planned_rows) if may_use_tables else [0] * len(stream.sources)
        self._uses_table = [2 * count >= len(rows) for count, rows in zip(taken, stream.sources, strict=True)]

    def __call__(self, positions: Array) -> dict[str, Array]:
        """The targets in the row at each position, by the keys of the objective's counts."""
        objective, keys = self._objective, self._objective.count_keys
        counts = {key: np.zeros_like(positions) for key in keys.values()}
        for draw in self._stream.draw(positions):
            rows = self._stream.sources[draw.source]
            noise = pass_keys(self._stream, draw) if objective.is_noisy else None
            for track in map(rows.documents.contents.track, keys):
                if self._uses_table[draw.source]:
                    found = self._table(rows).take(track.key("targets"), draw.rows)
                else:
                    found = np.concatenate(list(_count(rows, draw.rows, track, objective, noise, scattered=True)))
                counts[keys[track.name]][draw.slots] = found
        return counts

    def _table(self, rows: Rows) -> SavedArrays:
        rule, tables = str(self._objective.counting_rule), _tables.setdefault(rows, {})
        if rule not in tables:
            parents = rows.documents.plan_folders() if rows.stats["tokens"] > _SAVE_ABOVE_TOKENS else []
            names = [track.key("targets") for track in rows.documents.contents.tracks]
            folders = [parent / f"{rows.fingerprint[:32]}-{rule}" for parent in parents]
            # A proxy, or the table would keep its own key alive.
            tables[rule] = SavedArrays(folders, names, partial(_count_all, proxy(rows), self._objective))
        return tables[rule]


def _count_all(rows: Rows, objective: Objective) -> Iterator[dict[str, Array]]:
    for track in rows.documents.contents.tracks:
        for counts in _count(rows, range(len(rows)), track, objective, None, scattered=False):
            yield {track.key("targets"): counts}


def _count(
    rows: Rows, numbers: Array | range, track: Track, objective: Objective, noise: Array | None, *, scattered: bool
) -> Iterator[Array]:
    """The targets of the rows `numbers`, a few million tokens at a time."""
    at_once = max(_TOKENS_AT_ONCE // (rows.shape.length or _USUAL_ROW_LENGTH), 1)
    for first in range(0, len(numbers), at_once):
        located = rows.locate(numbers_of(numbers[first : first + at_once]), track.name)
        sources = np.zeros(len(located.pieces), np.int64)
        keys = None if noise is None else noise[first : first + at_once]
        block = Block(located, sources, [rows], track, objective.counted_columns, scattered=scattered, pass_keys=keys)
        yield objective.count_targets(block.gather(0, len(located.counts)))
