"""`Dataset`, and what all ways of making rows share."""

import inspect
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import cached_property, partial, wraps
from typing import Any, ClassVar, ParamSpec

import numpy as np

from batchwright._engine.core.documents import Documents, Parts, Pieces, RowPieces, Rows, RowShape
from batchwright._engine.core.features import Frame
from batchwright._engine.core.hashing import hash_json
from batchwright._engine.core.ragged import Array, offsets_of, ranges
from batchwright._engine.objectives.media import has_image_tokens
from batchwright._engine.rows.overflow import Account, Overflow, check_frames_fit, frame_of, framed_parts
from batchwright._engine.rows.whole_images import check_images_are_whole
from batchwright._engine.store.store import Store

P = ParamSpec("P")

_PLAIN = RowShape(packed=False, length=None)


class Dataset:
    """Rows planned over a `store`, as made by `pack` and `pad`."""

    def __init__(self, store: Store, rows: Rows) -> None:
        self.store, self._rows = store, rows
        self._replan: Callable[[Store], Dataset] | None = None

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"<{self.describe()['kind']} dataset of {len(self):,} rows>"

    @property
    def stats(self) -> dict[str, Any]:
        """Rows, tokens, and all that was split, cut or dropped."""
        return self._rows.stats

    @property
    def fingerprint(self) -> str:
        """A hash of `describe()`, by which a loader's state knows its data."""
        return self._rows.fingerprint

    def describe(self) -> dict[str, Any]:
        """Kind, algorithm version, settings and children, as JSON."""
        return self._rows.describe()


def rows_of(dataset: Dataset) -> Rows:
    """What the engine works with."""
    return dataset._rows


def planner(function: Callable[P, Dataset]) -> Callable[P, Dataset]:
    """Lets `replanned` repeat a call of `pack`, `pad` or `windows`."""

    @wraps(function)
    def planning(*args: P.args, **kwargs: P.kwargs) -> Dataset:
        dataset, arguments = function(*args, **kwargs), inspect.signature(function).bind(*args, **kwargs).arguments
        if has_image_tokens(dataset._rows.documents.features):
            check_images_are_whole(dataset._rows)
        del arguments["store"]
        dataset._replan = partial(planning, **arguments)
        return dataset

    return planning


def replanned(dataset: Dataset, store: Store) -> Dataset:
    """What the call that made `dataset` gives for another store."""
    assert dataset._replan is not None
    return dataset._replan(store)


class PlannedRows(ABC):
    """What packed and padded rows have in common."""

    kind: ClassVar[str]
    blocks: Array | None = None  # With `block_tokens`: the first row of each block, and then their end.
    neighbourhood: float = 1  # Neighbouring rows draw on about so many consecutive documents.

    def __init__(self, documents: Documents, shape: RowShape, overflow: Overflow) -> None:
        self.documents, self.shape, self.overflow = documents, shape, overflow

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def locate(self, rows: Array, track: str) -> RowPieces: ...

    def rows_holding(self, document: int) -> Array:
        """For rows that keep the documents in order."""

        def documents_in(row: int) -> list[int]:
            located = (self.locate(np.array([row]), track.name) for track in self.documents.features.tracks)
            return [number for found in located for number in found.pieces.documents.tolist()]

        first = bisect_left(range(len(self)), document, key=lambda row: max(documents_in(row)))
        stop = bisect_right(range(len(self)), document, first, key=lambda row: min(documents_in(row)))
        # An empty or dropped document may lie between two others of one row.
        return np.arange(first, stop if first < stop and document in documents_in(first) else first)

    @cached_property
    def frames(self) -> dict[str, Frame]:
        if self.overflow.choice != "truncate" or not self.account.truncated_documents:
            return {}
        found = {track.name: frame_of(self.documents, track.name) for track in self.documents.features.tracks}
        frames = {track: frame for track, frame in found.items() if frame}
        check_frames_fit(frames.values(), self.overflow.length)
        return frames

    def parts(self, pieces: Pieces, track: str) -> Parts | None:
        if track not in self.frames:
            return None
        return framed_parts(self.documents, pieces, track, self.frames[track], self.overflow.length, self.overflow.keep)

    @property
    @abstractmethod
    def account(self) -> Account: ...

    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"length": self.shape.length, **self.overflow.describe()}
        if not self.shape.packed:
            settings |= {"multiple_of": self.shape.multiple_of, "side": self.shape.side, "fixed": self.shape.fixed}
        # Only where they are set, so that all other rows keep their fingerprints.
        later = {name: getattr(self.shape, name) for name in ("group_rows", "context", "segment_multiple")}
        return settings | {name: value for name, value in later.items() if value != getattr(_PLAIN, name)}

    def describe(self) -> dict[str, Any]:
        child = {"kind": "store", "fingerprint": self.documents.fingerprint}
        return {"kind": self.kind, "version": 1, "settings": self.settings(), "children": [child]}

    @cached_property
    def fingerprint(self) -> str:
        return hash_json(self.describe())

    @cached_property
    def stats(self) -> dict[str, Any]:
        stats: dict[str, Any] = {"rows": len(self), "documents": len(self.documents), **self.account._asdict()}
        if self.shape.packed:
            slots = len(self) * self.overflow.length
            stats |= {"padding_tokens": slots - stats["tokens"], "fill": stats["tokens"] / max(slots, 1)}
        return stats


def by_length(rows: Rows, taken: Array, plain: Callable[[Array], Array], *, inverse: bool = False) -> Array:
    """For places in a source's grouped order, the places in its plain order that hold the same rows.

    `plain` gives the rows at places of the plain order. Each stretch of `group_rows` places of a pass is sorted by
    length, falling and rising in turn, so that a batch across two stretches holds similar lengths too. No batch size
    enters, and so a run can change it. The longest rows come first, where a lack of memory shows at once.
    This decides data order, so it may never change.
    """
    size = rows.shape.group_rows
    in_pass = taken % len(rows)
    firsts, stretches = np.unique(taken - in_pass % size, return_inverse=True)
    sizes = np.minimum(size, len(rows) - firsts % len(rows))
    places = ranges(firsts, sizes)
    lengths = _row_lengths(rows, plain(places))
    falls = (firsts % len(rows) // size % 2 == 0).repeat(sizes)
    order = np.lexsort((np.where(falls, -lengths, lengths), firsts.repeat(sizes)))
    if inverse:
        order = np.argsort(order)
    found: Array = places[order[offsets_of(sizes)[stretches] + in_pass % size]]
    return found


def _row_lengths(rows: Rows, numbers: Array) -> Array:
    """Of padded rows, over all their tracks."""
    lengths = np.zeros_like(numbers)
    for track in rows.documents.features.tracks:
        lengths += rows.locate(numbers, track.name).row_lengths
    return lengths
