"""Seeded choices of windows and documents. The choice is made from lengths, and only the chosen tokens are read."""

from typing import Literal

import numpy as np

from batchwright._engine.collate.gathering import read_pieces
from batchwright._engine.core.checks import check_choice, check_integer
from batchwright._engine.core.contents import ANSWERS, Track
from batchwright._engine.core.documents import Pieces
from batchwright._engine.core.errors import ArgumentError, brief, counted, warn
from batchwright._engine.core.permutation import make_key, permute
from batchwright._engine.core.ragged import Array, Ragged, offsets_of, ranges
from batchwright._engine.store.store import Store, documents_of
from batchwright.calibration._sets import LABEL, CalibrationSet

Answer = Literal["chosen", "rejected"]


def sample_windows(
    store: Store, count: int, length: int, *, seed: int = 0, within_documents: bool = False, answer: Answer = "chosen"
) -> CalibrationSet:
    """Choose exactly `count` windows of exactly `length` tokens. They never overlap and hold no padding.

    Windows are cut from the documents joined in order, or with `within_documents` from each on its own. `answer`
    picks the side of preference data. A smaller `count` gives the first windows of a larger one.
    """
    track = _track(store, answer)
    count, length = check_integer("count", count), check_integer("length", length)
    lengths = store.lengths(prefix=track.key(""))
    offsets = offsets_of(lengths)
    first_windows = offsets_of(lengths // length) if within_documents else None
    available = int(offsets[-1] // length if first_windows is None else first_windows[-1])
    if available < count:
        where = " within documents" if within_documents else ""
        raise ArgumentError(
            f"count is {count:,}, but the store's {counted(int(offsets[-1]), 'token')} hold only "
            f"{counted(available, 'full window')} of {length:,}{where}. Lower count or length, or give more data."
        )
    chosen = _choose("windows", count, available, seed)
    starts = chosen * length
    if first_windows is not None:
        owners = first_windows.searchsorted(chosen, side="right") - 1
        starts = offsets[owners] + (chosen - first_windows[owners]) * length

    # A window is a run of pieces, one from each document that it touches.
    firsts, lasts = offsets.searchsorted([starts, starts + length - 1], side="right") - 1
    documents, window_starts = ranges(firsts, lasts - firsts + 1), starts.repeat(lasts - firsts + 1)
    skipped = np.maximum(window_starts - offsets[documents], 0)
    reached = np.minimum(window_starts + length - offsets[documents], lengths[documents])
    values = _read(store, track, documents, skipped, reached - skipped)
    values.pop(LABEL, None)  # It belongs to a whole document.
    columns = {name: Ragged(column, np.arange(count + 1) * length) for name, column in values.items()}
    stats = {"rows": count, "tokens": count * length, "available_rows": available}
    return CalibrationSet(columns, store.pad_id, firsts, starts - offsets[firsts], stats)


def sample_documents(
    store: Store, count: int | None, *, max_length: int | None = None, seed: int = 0, answer: Answer = "chosen"
) -> CalibrationSet:
    """Choose exactly `count` different documents, whole; `None` takes all.

    Empty documents and those longer than `max_length` are never chosen, and are counted. `answer` picks the side of
    preference data. A smaller `count` gives the first documents of a larger one.
    """
    track = _track(store, answer)
    lengths = store.lengths(prefix=track.key(""))
    limit = np.inf if max_length is None else check_integer("max_length", max_length)
    fitting = np.flatnonzero((lengths > 0) & (lengths <= limit))
    empty, too_long = int((lengths == 0).sum()), int((lengths > limit).sum())
    reasons = {f"longer than max_length={max_length}": too_long, "empty": empty}
    left_out = " and ".join(f"{counted(number, 'document')} {why}" for why, number in reasons.items() if number)
    count = max(len(fitting), 1) if count is None else check_integer("count", count)
    if len(fitting) < count:
        raise ArgumentError(
            f"count is {count:,}, but the store has only {counted(len(fitting), 'usable document')}"
            + (f", besides {left_out}" if left_out else "")
            + (
                ". Lower count, raise max_length, or give more data."
                if too_long
                else ". Lower count, or give more data."
            )
        )
    if left_out:
        warn(f"The calibration set was chosen from {len(fitting):,} of {len(store):,} documents, leaving {left_out}.")
    documents, starts = fitting[_choose("documents", count, len(fitting), seed)], np.zeros(count, np.int64)
    offsets = offsets_of(lengths[documents])
    values = _read(store, track, documents, starts, lengths[documents])
    stats = {"rows": count, "tokens": int(offsets[-1]), "available_rows": len(fitting)}
    stats |= {"too_long_documents": too_long, "empty_documents": empty}
    columns = {name: Ragged(column, offsets) for name, column in values.items()}
    return CalibrationSet(columns, store.pad_id, documents, starts, stats)


def _track(store: Store, answer: Answer) -> Track:
    if not isinstance(store, Store):
        raise ArgumentError(
            f"store is {brief(store)}; give what prepare, open, from_tokens or load_glue_store returns."
        )
    check_choice("answer", answer, ANSWERS)
    contents = documents_of(store).contents
    return contents.tracks[0] if contents.is_single else contents.track(answer)


def _choose(kind: str, count: int, available: int, seed: int) -> Array:
    return permute(np.arange(count), available, make_key("calibration", kind, check_integer("seed", seed, None)))


def _read(store: Store, track: Track, documents: Array, skipped: Array, lengths: Array) -> dict[str, Array]:
    """Every column's values, back to back, for `lengths` tokens of each document from token `skipped` on."""
    columns = read_pieces(documents_of(store), Pieces(documents, skipped, lengths), track.name, track.columns)
    return {
        name: column.values.astype(np.int32 if column.values.dtype.kind == "u" else column.values.dtype)
        for name, column in columns.items()
    }
