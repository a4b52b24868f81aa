"""Gathering: pieces that lie anywhere in memory, copied back to back. This is the loader's innermost loop."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from batchwright._engine.core.documents import Documents, Fetched, Pieces
from batchwright._engine.core.ragged import Array, Ragged, offsets_of


class PieceReader:
    """One column of many fetched pieces, from which a few at a time are read. `kind` is the type of no pieces."""

    def __init__(self, fetched: Fetched, column: str, lengths: Array, kind: DTypeLike) -> None:
        buffers = fetched.buffers[column]
        # Slicing a memoryview is several times cheaper than slicing an array, and so is walking one.
        views = [_view_of(buffer) for buffer in buffers]
        self._views = np.fromiter(views, object, len(views))[fetched.numbers]
        self._starts, self._stops = fetched.starts.data, (fetched.starts + lengths).data
        types = {buffer.dtype for buffer in buffers} or {np.dtype(kind)}
        # The sources of a mixture may store their ids in different widths.
        self._dtype, self._is_uniform = np.result_type(*types), len(types) == 1

    def read(self, chosen: slice = slice(None)) -> Array:
        """Some of the pieces, joined. The result may be read-only."""
        places = zip(self._views[chosen].tolist(), self._starts[chosen], self._stops[chosen], strict=True)
        pieces = [view[start:end] for view, start, end in places]
        if self._is_uniform or not pieces:
            return np.frombuffer(b"".join(pieces), self._dtype)
        return np.concatenate(pieces, dtype=self._dtype)

    def following(self, pieces: Array) -> Array:
        """The value just after each of `pieces`. It must have been fetched too."""
        return np.array([self._views[piece][self._stops[piece]] for piece in pieces.tolist()], self._dtype)


def _view_of(buffer: Any) -> memoryview:
    """By way of bytes, since a memoryview cannot index a type whose byte order is spelled out."""
    view: memoryview = buffer.view(np.uint8).data.cast(buffer.dtype.char)
    return view


def read_pieces(documents: Documents, pieces: Pieces, track: str, columns: Mapping[str, str]) -> dict[str, Ragged]:
    """Fetch and gather in one go. `columns` maps names to types, as a track's does."""
    fetched, offsets = documents.fetch(pieces, track, columns, scattered=False), offsets_of(pieces.lengths)
    readers = {column: PieceReader(fetched, column, pieces.lengths, kind) for column, kind in columns.items()}
    return {column: Ragged(reader.read(), offsets) for column, reader in readers.items()}
