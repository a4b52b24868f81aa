"""`pad` and `windows`: one document, or one window of it, in each row."""

from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from batchwright._engine.core.documents import Documents, Parts, Pieces, RowPieces, RowShape, Selection, Side
from batchwright._engine.core.errors import ArgumentError, check_choice, check_integer
from batchwright._engine.core.features import FIRST_LENGTH, MAIN, Frame, decode_values
from batchwright._engine.core.ragged import Array, offsets_of
from batchwright._engine.objectives import objective_of
from batchwright._engine.rows.dataset import (
    Account,
    Dataset,
    Keep,
    Overflow,
    OverflowChoice,
    PlannedRows,
    check_frames_fit,
    groups,
    listed_lengths,
    warn_of_losses,
)
from batchwright._engine.store.store import Store, documents_of

NO_LIMIT = 2**31 - 1
_GROUP_ROWS = 2**11  # It decides data order, so it may never change.
_MAX_GROUP_ROWS = 2**22


def pad(
    store: Store,
    max_length: int | None = None,
    *,
    multiple_of: int = 1,
    side: Side | None = None,
    overflow: OverflowChoice | None = None,
    keep: Keep = "start",
    fixed_width: bool = False,
    group_by_length: bool | int = False,
) -> Dataset:
    """Give each document a row of its own, padded to the longest in its global batch.

    Args:
        store: The documents.
        max_length: The most tokens in a row. A document with several texts has a row of this length for each.
        multiple_of: Round the width up to a multiple of this.
        side: Where the padding goes. The default is `"left"` for prompts, as `generate` needs, and else `"right"`.
        overflow: What happens to a longer document: `"error"` (the default), `"truncate"`, `"drop"` or `"split"`.
            Stores for encoders, and prompts, are truncated as their tokenizer does it: its opening and closing
            tokens stay, and the longer text of a pair is cut first.
        keep: The end that `"truncate"` keeps.
        fixed_width: Make every batch `max_length` wide, as compiled models want.
        group_by_length: Sort each 2,048 rows of a loader's order by length, so that batches need little padding.
            A number takes the place of 2,048; make it about 50 global batches.

    Examples:
        >>> Loader(pad(from_tokens([[1, 2, 3], [4]])), 2, shuffle=False)[0]["input_ids"].tolist()
        [[1, 2, 3], [4, 0, 0]]
    """
    documents = documents_of(store)
    objective = objective_of(documents.features)
    multiple_of = check_integer("multiple_of", multiple_of)
    if side is None:
        side = objective.default_side
    check_choice("side", side, ("right", "left"))
    check_choice("fixed_width", fixed_width, (False, True))
    if max_length is not None:
        max_length = check_integer("max_length", max_length, maximum=NO_LIMIT)
        if max_length % multiple_of:
            raise ArgumentError(f"max_length is {max_length}; use a multiple of multiple_of, which is {multiple_of}.")
    elif fixed_width:
        raise ArgumentError("fixed_width=True needs a width; give max_length.")
    if overflow == "split" and not documents.features.is_single:
        what = "Preference pairs" if objective.rows_per_example > 1 else f"The documents of a {objective.name} store"
        raise ArgumentError(f"{what} cannot be split; use overflow='drop' or 'truncate'.")
    policy = Overflow(max_length or NO_LIMIT, "error" if overflow is None else overflow, keep)
    if overflow == "truncate":
        check_frames_fit([track.frame for track in documents.features.tracks if track.frame], policy.length)
    shape = RowShape(False, max_length, multiple_of, side, fixed_width, _group_rows(group_by_length))
    rows = PaddedRows(documents, shape, policy)
    warn_of_losses(rows.account, policy.length)
    return Dataset(store, rows)


def windows(store: Store, length: int, *, stride: int | None = None, fixed_width: bool = False) -> Dataset:
    """Slide a window over each document, so that every token but its first is a target exactly once.

    A window's first `length - stride` tokens were targets in the window before, and are only context. No window
    holds two documents. In a store of questions, each window begins with the question, and shares `length - stride`
    tokens of the passage with the window before.

    Args:
        store: The documents.
        length: Tokens in a window. A document's last window may be shorter.
        stride: Tokens from the start of one window to the next, below `length`. The default is half of it.
        fixed_width: Make every batch `length` wide, as compiled models want.

    Examples:
        >>> data = windows(from_tokens([[1, 2, 3, 4, 5, 6]]), 4, stride=2)
        >>> Loader(data, 2, shuffle=False)[0]["labels"].tolist()
        [[-100, 2, 3, 4], [-100, -100, 5, 6]]
    """
    documents = documents_of(store)
    length = check_integer("length", length, 2, NO_LIMIT)
    stride = length // 2 if stride is None else check_integer("stride", stride)
    check_choice("fixed_width", fixed_width, (False, True))
    if stride >= length:
        raise ArgumentError(
            f"stride is {stride}, but a window's first token has no context and so is no target; "
            f"use {length - 1} or less."
        )
    features = documents.features
    if not features.is_single or not objective_of(features).takes_windows:
        raise ArgumentError(
            "windows needs a store of plain texts or chats, of tagged words or of questions; use pad for this one."
        )
    shape = RowShape(packed=False, length=length, fixed=fixed_width, context=length - stride)
    kind = PairWindowRows if any(field.name == FIRST_LENGTH for field in features.values) else WindowRows
    return Dataset(store, kind(documents, shape, Overflow(length, "split", "start")))


def _group_rows(group_by_length: bool | int) -> int:
    if isinstance(group_by_length, bool):
        return _GROUP_ROWS if group_by_length else 0
    return check_integer("group_by_length", group_by_length, 2, _MAX_GROUP_ROWS)


class PaddedRows(PlannedRows):
    """A row for each document. Only the *odd* documents are listed: those that give no row, or several.

    If document 1 gives no row and document 3 gives two, the rows hold the documents 0, 2, 3, 3, 4 and so on. Row 4 lies
    two rows after the first of document 3, which has two, so it holds the first document after that one.
    """

    kind = "padded"

    def __init__(self, documents: Documents, shape: RowShape, overflow: Overflow) -> None:
        super().__init__(documents, shape, overflow)
        overflow.refuse_if_asked(documents)
        # A document -1 without rows spares the search a special case.
        numbers, row_counts, accounts = [np.array([-1])], [np.array([0])], []
        for group, lengths in groups(documents):
            rows = self._row_counts(group, overflow.kept(lengths))
            odd = np.flatnonzero(rows != 1)
            numbers.append(group.start + odd)
            row_counts.append(rows[odd])
            accounts.append(overflow.account(documents, group, lengths))
        self._odd_documents, self._odd_rows = np.concatenate(numbers), np.concatenate(row_counts)
        extra_rows = offsets_of(self._odd_rows - 1) + 1
        self._odd_first_rows = self._odd_documents + extra_rows[:-1]
        self._length = len(documents) + int(extra_rows[-1])
        self.account = Account.total(accounts)

    def __len__(self) -> int:
        return self._length

    def _row_counts(self, group: range, kept: Array) -> Array:
        context, repeated = self.shape.context, self._repeated(group)
        counts: Array = np.maximum(-((context + repeated - kept) // self._strides(group, repeated)), kept > 0)
        return counts

    def _repeated(self, documents: Selection) -> Array | int:
        """The tokens that stand in each of a document's rows."""
        return 0

    def _strides(self, documents: Selection, repeated: Array | int) -> Array | int:
        return self.overflow.length - self.shape.context

    def locate(self, rows: Array, track: str) -> RowPieces:
        odd = self._odd_first_rows.searchsorted(rows, side="right") - 1
        rows_past = rows - self._odd_first_rows[odd]
        documents_past = np.maximum(rows_past - self._odd_rows[odd] + 1, 0)
        numbers = self._odd_documents[odd] + documents_past
        kept = self.overflow.cut(self.documents, numbers, track)
        if (listed := listed_lengths(self.documents, numbers, track)) is not None:
            return RowPieces(listed.lengths, kept, np.zeros(len(kept), bool))
        skipped = np.where(documents_past, 0, rows_past * self._strides(numbers, self._repeated(numbers)))
        lengths = np.minimum(kept.lengths - skipped, self.overflow.length)
        pieces = Pieces(kept.documents, kept.starts + skipped, lengths)
        return RowPieces(np.ones_like(rows), pieces, skipped + lengths < kept.lengths)

    @cached_property
    def stats(self) -> dict[str, Any]:
        """`most_texts` has the length of the longest list, for each role that holds lists."""
        store, most = self.documents, Counter[str]()
        for track in (track.name for track in store.features.tracks if store.features.lengths_field(track.name)):
            for group, _ in groups(store):
                listed = listed_lengths(store, group, track)
                most[track] = max(most[track], int(listed.lengths.max()) if listed else 0)
        return super().stats | ({"most_texts": dict(most)} if most else {})


class WindowRows(PaddedRows):
    """The rows of a document overlap by the shape's `context`."""

    kind = "windows"

    def locate(self, rows: Array, track: str) -> RowPieces:
        located = super().locate(rows, track)
        # The token after a window is a target of the next one.
        return replace(located, continued=np.zeros_like(located.continued))

    @cached_property
    def stats(self) -> dict[str, Any]:
        """`tokens` counts a token once for each window that holds it, and `context_tokens` the repeats."""
        first_windows = len(self.documents) - self.account.empty_documents
        repeats = (len(self) - first_windows) * self.shape.context
        return super().stats | {"tokens": self.account.tokens + repeats, "context_tokens": repeats}


class PairWindowRows(WindowRows):
    """Each window has the first text of a pair and the special tokens. Only the second text slides.

    A piece's start is the number of tokens of the second text that it skips.
    """

    @cached_property
    def frames(self) -> dict[str, Frame]:
        return {MAIN: self.documents.features.track(MAIN).frame or Frame(0, 0)}

    def _repeated(self, documents: Selection) -> Array:
        frame = self.frames[MAIN]
        firsts = decode_values(self.documents.values(documents, FIRST_LENGTH)) if len(documents) else []
        return np.array([first or 0 for first in firsts], np.int64) + frame.opening + frame.middle + frame.closing

    def _strides(self, documents: Selection, repeated: Array | int) -> Array:
        length, context = self.overflow.length, self.shape.context
        strides = np.asarray(length - context - repeated)
        if len(stuck := np.flatnonzero((strides < 1) & (self.documents.lengths(documents, MAIN) > length))):
            origin, least = self.documents.origin(int(documents[stuck[0]])), length - context - int(strides.min()) + 1
            raise ArgumentError(
                f"The question at {origin.file}, record {origin.record} takes so much of each window that the passage "
                f"would not move on. Use stride={least} or more, and a length above that."
            )
        return np.where(strides < 1, length, strides)  # Such a pair fits one window.

    def parts(self, pieces: Pieces, track: str) -> Parts:
        closing, totals = self.frames[MAIN].closing, self.documents.lengths(pieces.documents, MAIN)
        heads = self._repeated(pieces.documents) - closing
        starts = [np.zeros_like(heads), heads + pieces.starts, totals - closing]
        lengths = [heads, pieces.lengths - heads - closing, np.full_like(heads, closing)]
        return Parts(np.arange(len(pieces)), np.stack(starts, axis=1), np.stack(lengths, axis=1))

    @cached_property
    def stats(self) -> dict[str, Any]:
        split = self._odd_rows > 1
        repeats = int((self._repeated(self._odd_documents[split]) * (self._odd_rows[split] - 1)).sum())
        stats = super().stats
        return stats | {key: stats[key] + repeats for key in ("tokens", "context_tokens")}
