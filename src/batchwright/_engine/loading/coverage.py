"""Which documents a run has delivered, and when. No token is read."""

from collections.abc import Iterator

import numpy as np

from batchwright._engine.core.errors import ArgumentError, BatchIndexError, brief, warn
from batchwright._engine.core.notices import Notice
from batchwright._engine.core.ragged import Array
from batchwright._engine.core.rows import Rows
from batchwright._engine.loading.cursor import Cursor
from batchwright._engine.order.mixture import datasets_of
from batchwright._engine.order.stream import RowStream
from batchwright._engine.store.store import Store, documents_of
from batchwright._engine.store.view import view_of

_ROWS_AT_ONCE = 2**16


def unseen_documents(cursor: Cursor, name: str | None) -> Store:
    stream, position = cursor.stream, cursor.position
    source = _source_number(stream, name)
    rows = stream.sources[source]
    taken = stream.counts(position.row)[source]
    is_delivered = np.zeros(len(rows), bool)
    pass_start = taken - taken % len(rows) + position.epoch * len(rows)
    for places in _in_groups(taken % len(rows)):
        is_delivered[stream.rows_at(np.full_like(places, source), pass_start + places)] = True

    is_begun, is_unfinished = np.zeros((2, len(rows.documents)), bool)
    for owners, documents in _pieces(rows):
        is_begun[documents[is_delivered[owners]]] = True
        is_unfinished[documents[~is_delivered[owners]]] = True
    counts = [(Notice.PARTLY_DELIVERED_DOCUMENTS, int(np.count_nonzero(is_begun & is_unfinished)))]
    whole = documents_of(datasets_of(stream.data)[stream.names[source]].store)
    return Store(view_of(whole, np.flatnonzero(~is_begun), reason=Notice.DELIVERED_DOCUMENTS, counts=counts))


def steps_holding(cursor: Cursor, document: int, name: str | None) -> list[int]:
    stream, current = cursor.stream, cursor.current
    source = _source_number(stream, name)
    rows = stream.sources[source]
    if not -len(rows.documents) <= document < len(rows.documents):
        raise BatchIndexError(
            f"There is no document {document}: the store has {len(rows.documents):,}, numbered from 0."
        )
    first = current.sizes.stretches[0].step
    if first:
        warn(f"The state that was loaded does not tell the batch sizes before step {first:,}, so those are left out.")
    start, end = current.start_of(first), current.start_of(len(current))
    positions = stream.positions_of(source, rows.rows_holding(document % len(rows.documents)), start, end)
    steps: list[int] = np.unique(current.steps_at(positions)).tolist()
    return steps


def _source_number(stream: RowStream, name: str | None) -> int:
    if name is None and len(stream.names) == 1:
        return 0
    if name not in stream.names:
        fix = (
            "leave it out, since the data is no mixture"
            if stream.names == [""]
            else f"use one of {brief(stream.names, 200)}"
        )
        raise ArgumentError(f"source is {brief(name)}; {fix}.")
    return stream.names.index(name)


def _pieces(rows: Rows) -> Iterator[tuple[Array, Array]]:
    """The row and the document of every piece."""
    for numbers in _in_groups(len(rows)):
        for track in rows.documents.contents.tracks:
            located = rows.locate(numbers, track.name)
            yield numbers.repeat(located.counts), located.pieces.documents


def _in_groups(count: int) -> Iterator[Array]:
    return (np.arange(first, min(first + _ROWS_AT_ONCE, count)) for first in range(0, count, _ROWS_AT_ONCE))
