"""The endless sequence of rows that data, seed and shuffle define. Batch size and ranks only slice it."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from batchwright._engine.core.contents import Track
from batchwright._engine.core.documents import Pieces
from batchwright._engine.core.permutation import make_key
from batchwright._engine.core.ragged import Array, group_indices, offsets_of, ranges
from batchwright._engine.core.rows import RowPieces
from batchwright._engine.order.mixture import Mixture
from batchwright._engine.order.schedule import Schedule
from batchwright._engine.order.shuffle import Shuffle, rows_at
from batchwright._engine.rows.dataset import Dataset, rows_of
from batchwright._engine.rows.grouping import by_length

FILLER = -1  # In place of a position: a row without pieces.


@dataclass(frozen=True, slots=True)
class Draw:
    """What one source gives to some positions of the stream: its `rows`, for the positions at `slots`.

    `epochs` counts, for each row, the passes through the source that came before it.
    """

    source: int
    slots: Array
    rows: Array
    epochs: Array


class RowStream:
    """A single dataset is a source with the name ""."""

    def __init__(self, data: Dataset | Mixture, seed: int, shuffle: Shuffle) -> None:
        named = data.datasets if isinstance(data, Mixture) else {"": data}
        self.names, self.sources = list(named), [rows_of(dataset) for dataset in named.values()]
        self.shuffle = shuffle
        self.schedule = Schedule(list(data.quotas.values()) if isinstance(data, Mixture) else [1])
        self._sizes = np.array([len(rows) for rows in self.sources], np.int64)
        self.keys = np.array([make_key(seed, name) for name in self.names], np.uint64)
        self.shape = self.sources[0].shape
        # A store that knows its tokenizer knows the pad id best.
        self.pad_id = min((rows.documents for rows in self.sources), key=lambda own: own.tokenizer is None).pad_id
        self.tracks = self._joined_tracks()

    def draw(self, positions: Array) -> list[Draw]:
        real = np.flatnonzero(positions != FILLER)
        sources, taken = self.schedule.locate(positions[real])
        rows, epochs = self.rows_at(sources, taken), taken // self._sizes[sources]
        return [Draw(source, real[own], rows[own], epochs[own]) for source, own in group_indices(sources)]

    def counts(self, positions: int) -> list[int]:
        """How many of the first `positions` each source fills."""
        return self.schedule.counts(positions)

    def rows_at(self, sources: Array, taken: Array) -> Array:
        """The row that each of `sources` gives once `taken` of its rows have been."""
        if self.shape.group_rows:
            taken = taken.copy()
            for source, own in group_indices(sources):
                taken[own] = by_length(self.sources[source], taken[own], partial(self._shuffled, source))
        return rows_at(taken, self._sizes[sources], self.keys[sources], self.shuffle)

    def _shuffled(self, source: int, taken: Array) -> Array:
        sources = np.full_like(taken, source)
        return rows_at(taken, self._sizes[sources], self.keys[sources], self.shuffle)

    def locate(self, draws: list[Draw], count: int, track: str) -> tuple[RowPieces, Array]:
        """The pieces of the `count` positions that gave `draws`, and the source of each piece."""
        found = [self.sources[draw.source].locate(draw.rows, track) for draw in draws]
        counts, sources, firsts = np.zeros((3, count), np.int64)
        pieces_before = 0
        for draw, own in zip(draws, found, strict=True):
            counts[draw.slots], sources[draw.slots] = own.counts, draw.source
            firsts[draw.slots] = pieces_before + offsets_of(own.counts)[:-1]
            pieces_before += len(own.pieces)
        if len(found) == 1:
            return RowPieces(counts, found[0].pieces, found[0].continued), sources.repeat(counts)

        # The pieces lie source after source; bring them into the order of the positions.
        order = ranges(firsts, counts)

        def joined(arrays: list[Array], kind: type = np.int64) -> Array:
            return np.concatenate([np.zeros(0, kind), *arrays])[order]

        pieces = Pieces(
            joined([own.pieces.documents for own in found]),
            joined([own.pieces.starts for own in found]),
            joined([own.pieces.lengths for own in found]),
        )
        return RowPieces(counts, pieces, joined([own.continued for own in found], bool)), sources.repeat(counts)

    def _joined_tracks(self) -> list[Track]:
        """With every column that some source has."""
        columns: dict[str, dict[str, str]] = {}
        for rows in self.sources:
            for track in rows.documents.contents.tracks:
                columns.setdefault(track.name, {}).update(track.columns)
        return [Track(name, own) for name, own in columns.items()]
