"""Step 1, gather: from located pieces to flat arrays.

NumPy's overhead on eight rows would cost more than their batch. So rows are located and fetched many steps at a time,
as a block, and only their tokens are copied batch by batch.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from batchwright._engine.batch.borders import Borders
from batchwright._engine.collate.gathering import PieceReader
from batchwright._engine.core.contents import LOSS_MASK, Track
from batchwright._engine.core.documents import Documents, Fetched, Pieces
from batchwright._engine.core.ragged import Array, group_indices, offsets_of
from batchwright._engine.core.rows import RowPieces


class Block:
    """One track of many rows. Piece `i` lies in `stores[sources[i]]`, and only `columns` are read.

    A store that lacks the track's loss mask is all targets.
    """

    def __init__(
        self,
        located: RowPieces,
        sources: Array,
        stores: Sequence[Documents],
        track: Track,
        columns: Collection[str],
        *,
        scattered: bool,
    ) -> None:
        self.located, self.sources, self.track = located, sources, track
        pieces = located.pieces
        self._borders = Borders.of(located.counts, pieces.lengths)
        self._first_pieces = offsets_of(located.counts).data
        # With the token after a piece that is continued, which is the target of its last one.
        wanted = Pieces(pieces.documents, pieces.starts, pieces.lengths + located.continued)
        names = [column for column in track.columns if column in columns]
        fetched = _fetch(wanted, sources, stores, track.name, names, scattered) if names else {}
        self.readers = {name: PieceReader(fetched[name], name, pieces.lengths, track.columns[name]) for name in names}

    def gather(self, start: int, stop: int) -> "Segments":
        """The rows `start` to `stop`."""
        pieces = slice(self._first_pieces[start], self._first_pieces[stop])
        columns = {name: reader.read(pieces) for name, reader in self.readers.items()}
        return Segments(self.track, columns, self._borders.part(slice(start, stop), pieces), self, pieces)


@dataclass(slots=True)
class Segments:
    """One track of a batch's rows. Each column holds its segments back to back, and may be read-only."""

    track: Track
    columns: dict[str, Array]
    borders: Borders
    _block: Block
    _in_block: slice

    @property
    def pieces(self) -> Pieces:
        """The place of each segment in its document."""
        return self._block.located.pieces[self._in_block]

    @property
    def sources(self) -> Array:
        return self._block.sources[self._in_block]

    @property
    def continued(self) -> Array:
        """The indices of the segments whose documents go on in another row."""
        return np.flatnonzero(self._block.located.continued[self._in_block])

    def following(self, column: str) -> Array:
        """The value that comes after each `continued` segment in its document."""
        return self._block.readers[column].following(self._in_block.start + self.continued)


def _fetch(
    pieces: Pieces, sources: Array, stores: Sequence[Documents], track: str, columns: list[str], scattered: bool
) -> dict[str, Fetched]:
    """For each column, all stores' pieces as if they were one's."""
    if len(stores) == 1:
        return dict.fromkeys(columns, stores[0].fetch(pieces, track, columns, scattered=scattered))
    joined = {column: _Joined([], np.zeros_like(sources), np.zeros_like(sources)) for column in columns}
    if LOSS_MASK in columns:
        # Pieces are read from the start of buffer 0 unless their store says otherwise.
        joined[LOSS_MASK].buffers.append(np.ones(pieces.lengths.max(initial=0), bool))
    for source, indices in group_indices(sources):
        stored = [column for column in columns if column in stores[source].contents.track(track).columns]
        fetched = stores[source].fetch(pieces[indices], track, stored, scattered=scattered)
        for column in stored:
            buffers, numbers, starts = joined[column]
            numbers[indices], starts[indices] = fetched.numbers + len(buffers), fetched.starts
            buffers += fetched.buffers[column]
    return {column: Fetched({column: own.buffers}, own.numbers, own.starts) for column, own in joined.items()}


class _Joined(NamedTuple):
    buffers: list[Array]
    numbers: Array
    starts: Array
