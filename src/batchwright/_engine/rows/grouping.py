"""Rows of similar lengths next to each other. It decides data order, so it may never change."""

from collections.abc import Callable

import numpy as np

from batchwright._engine.core.ragged import Array, offsets_of, ranges
from batchwright._engine.core.rows import Rows


def by_length(rows: Rows, taken: Array, plain: Callable[[Array], Array], *, inverse: bool = False) -> Array:
    """For places in a source's grouped order, the places in its plain order that hold the same rows.

    `plain` gives the rows at places of the plain order. Each stretch of `group_rows` places of a pass is sorted by
    length, falling and rising in turn, so that a batch across two stretches holds similar lengths too. No batch size
    enters, and so a run can change it. The longest rows come first, where a lack of memory shows at once.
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
    for track in rows.documents.contents.tracks:
        lengths += rows.locate(numbers, track.name).row_lengths
    return lengths
