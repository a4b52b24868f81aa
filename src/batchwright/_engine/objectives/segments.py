"""Gathering: the tokens of a batch's rows as flat arrays, with the borders of their segments.

NumPy's overhead on eight rows would cost more than their batch. So rows are located and fetched many steps at a time,
as a `Block`, and only their tokens are copied batch by batch.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np

from batchwright._engine.core.columns import LOSS_WEIGHTS
from batchwright._engine.core.documents import Documents, Fetched, PieceReader, Pieces, RowPieces, Rows
from batchwright._engine.core.features import IDS, LOSS_MASK, Track
from batchwright._engine.core.hashing import derive_keys
from batchwright._engine.core.ragged import Array, group_indices, offsets_of, ranges

# From some documents of a store to an array with an entry for each.
ValueReader = Callable[[Documents, Array], Array]


@dataclass(slots=True)
class Borders:
    """Where segments and rows lie among a batch's tokens.

    For a row with segments of 3 and 2 tokens, a filler row, and a row with a segment of 4:

    offsets      0, 3, 5, 9   where each segment begins among the tokens, then the end
    lengths      3, 2, 4
    counts       2, 0, 1      each row's segments
    row_lengths  5, 0, 4
    """

    offsets: Array
    lengths: Array
    counts: Array
    row_lengths: Array

    @classmethod
    def of(cls, counts: Array, lengths: Array) -> "Borders":
        offsets = offsets_of(lengths)
        return cls(offsets, lengths, counts, np.diff(offsets[offsets_of(counts)]))

    def part(self, rows: slice, segments: slice) -> "Borders":
        """The borders of some rows, which hold those segments."""
        offsets = self.offsets[segments.start : segments.stop + 1]
        return Borders(offsets - offsets[0], self.lengths[segments], self.counts[rows], self.row_lengths[rows])

    def of_rows(self, of_segments: Array, fill: float | None) -> Array:
        """Take the entry of each row's first segment, and `fill` for a filler row."""
        filled = self.counts > 0
        values = np.full((len(filled), *of_segments.shape[1:]), fill, of_segments.dtype)
        values[filled] = of_segments[offsets_of(self.counts)[:-1][filled]]
        return values

    def sum_by_row(self, of_segments: Array) -> Array:
        return np.diff(offsets_of(of_segments)[offsets_of(self.counts)])


@dataclass(slots=True)
class Segments:
    """The tokens of a batch's rows, without padding. A segment is a document, or the part of it that lies in one row.

    Each of the `columns` holds all segments back to back. `borders` tells where they begin.
    """

    track: Track
    columns: dict[str, Array]
    borders: Borders
    _block: "Block"
    _in_block: slice
    _parts: slice

    @property
    def ids(self) -> Array:
        """The token ids, as a new array."""
        return self.columns[IDS].astype(np.int64)

    @property
    def places(self) -> Array:
        """Each token's index in its document."""
        return self._block.places(self._parts)

    def random(self, salt: int = 0) -> Array:
        """A number from 0 up to 1 for each token, which follows from the seed, the epoch, its document and its place.

        So it is the same on any world size, and after a resume. Another `salt` gives other numbers.
        """
        keys = derive_keys(self.noise_keys, np.full(len(self.borders.lengths), salt))
        uniform: Array = (derive_keys(keys.repeat(self.borders.lengths), self.places) >> np.uint64(11)) / 2**53
        return uniform

    @property
    def pieces(self) -> Pieces:
        """The place of each segment in its document."""
        return self._block.located.pieces[self._in_block]

    @property
    def documents(self) -> Array:
        return self._block.located.pieces.documents[self._in_block]

    @property
    def noise_keys(self) -> Array:
        """For each segment, a key of the seed, its source, the pass and its document."""
        return self._block.noise_keys[self._in_block]

    def values(self, read: ValueReader) -> Array:
        """For each segment, what `read` gives for its document."""
        return self._block.values(read)[self._in_block]

    @property
    def sources(self) -> Array:
        return self._block.sources[self._in_block]

    @property
    def continued(self) -> Array:
        """The indices of the segments whose documents go on in another row."""
        return np.flatnonzero(self._block.located.continued[self._in_block])

    def following(self, column: str) -> Array:
        """The value that comes after each `continued` segment in its document."""
        return self._block.following(self._in_block.start + self.continued, column)


class Block:
    """One track of many rows. Piece `i` lies in `rows[sources[i]]`, and only `columns` are read.

    Where a store lacks a column, all its tokens are targets of weight 1, or have the pad value. `pass_keys` holds a
    key for each row, made from the seed, its source and its pass through that source, for noise.
    """

    def __init__(
        self,
        located: RowPieces,
        sources: Array,
        rows: Sequence[Rows],
        track: Track,
        columns: Collection[str],
        *,
        scattered: bool,
        pass_keys: Array | None = None,
    ) -> None:
        self.located, self.sources, self.track = located, sources, track
        self._stores, self._pass_keys = [source.documents for source in rows], pass_keys
        self._values: dict[ValueReader, Array] = {}
        pieces = located.pieces
        self._borders = Borders.of(located.counts, pieces.lengths)
        self._first_pieces = offsets_of(located.counts).data
        names = [column for column in track.columns if column in columns]
        # With the token after a piece that is continued, which is the target of its last one.
        wanted = Pieces(pieces.documents, pieces.starts, pieces.lengths + located.continued)
        lengths, self._first_parts = pieces.lengths, self._first_pieces
        self._part_offsets: Array | None = None
        if names and any(track.name in source.frames for source in rows):
            part_counts, wanted = _in_parts(wanted, sources, rows, track.name)
            lengths, sources = wanted.lengths - located.continued.repeat(part_counts), sources.repeat(part_counts)
            self._part_offsets = offsets_of(part_counts)
            self._first_parts = self._part_offsets[offsets_of(located.counts)].data
        self._starts, self._lengths = wanted.starts, lengths
        fetched = _fetch(wanted, sources, self._stores, track.name, names, scattered) if names else {}
        self._readers = {name: PieceReader(fetched[name], name, lengths, track.columns[name]) for name in names}

    def gather(self, start: int, stop: int) -> Segments:
        """Copy the tokens of the rows `start` to `stop`."""
        pieces = slice(self._first_pieces[start], self._first_pieces[stop])
        parts = slice(self._first_parts[start], self._first_parts[stop])
        columns = {name: reader.read(parts) for name, reader in self._readers.items()}
        return Segments(self.track, columns, self._borders.part(slice(start, stop), pieces), self, pieces, parts)

    def places(self, parts: slice) -> Array:
        return ranges(self._starts[parts], self._lengths[parts])

    def following(self, pieces: Array, column: str) -> Array:
        return self._readers[column].following(pieces if self._part_offsets is None else self._part_offsets[pieces])

    @cached_property
    def noise_keys(self) -> Array:
        assert self._pass_keys is not None
        return derive_keys(self._pass_keys.repeat(self.located.counts), self.located.pieces.documents)

    def values(self, read: ValueReader) -> Array:
        """For each piece, what `read` gives for its document."""
        if read not in self._values:
            documents = self.located.pieces.documents
            groups = group_indices(self.sources) or [(0, self.sources)]
            joined = np.concatenate([read(self._stores[source], documents[at]) for source, at in groups])
            self._values[read] = np.empty_like(joined)
            self._values[read][np.concatenate([at for _, at in groups])] = joined
        return self._values[read]


def _in_parts(pieces: Pieces, sources: Array, rows: Sequence[Rows], track: str) -> tuple[Array, Pieces]:
    """Divide truncated pieces into the stretches that they keep. Returns how many each has, and the stretches."""
    counts, found = np.ones_like(sources), []
    for source, at in group_indices(sources):
        if (parts := rows[source].parts(pieces[at], track)) is not None:
            counts[at[parts.pieces]] = parts.starts.shape[1]
            found.append((at[parts.pieces], parts))
    stretches, firsts = pieces[np.arange(len(pieces)).repeat(counts)], offsets_of(counts)
    for indices, parts in found:
        places = firsts[indices, None] + np.arange(parts.starts.shape[1])
        stretches.starts[places], stretches.lengths[places] = parts.starts, parts.lengths
    return counts, stretches


def _fetch(
    pieces: Pieces, sources: Array, stores: Sequence[Documents], track: str, columns: list[str], scattered: bool
) -> dict[str, Fetched]:
    """Fetch the pieces of all stores as if they were one's, for each column."""
    if len(stores) == 1:
        return dict.fromkeys(columns, stores[0].fetch(pieces, track, columns, scattered=scattered))
    joined = {column: Fetched({column: []}, np.zeros_like(sources), np.zeros_like(sources)) for column in columns}
    tracks = [store.features.track(track) for store in stores]
    for source, indices in group_indices(sources):
        stored = [column for column in columns if column in tracks[source].columns]
        fetched = stores[source].fetch(pieces[indices], track, stored, scattered=scattered)
        for column, into in joined.items():
            buffers = cast(list[Array], into.buffers[column])
            if column in stored:
                into.numbers[indices], into.starts[indices] = fetched.numbers + len(buffers), fetched.starts
                buffers += fetched.buffers[column]
            else:
                into.numbers[indices] = len(buffers)
                buffers.append(_stand_in(tracks, column, int(pieces.lengths[indices].max())))
    return joined


def _stand_in(tracks: Sequence[Track], name: str, length: int) -> Array:
    """Make the values of a source that lacks a column."""
    column = next(track.column(name) for track in tracks if name in track.columns)
    fill = 1 if name in (LOSS_MASK, LOSS_WEIGHTS) else column.pad_value
    return np.full((length, *(column.shape or ())), fill, column.dtype)
