"""`pad`: one document in each row."""

import numpy as np

from batchwright._engine.core.checks import check_choice, check_integer
from batchwright._engine.core.documents import Documents, Pieces
from batchwright._engine.core.errors import ArgumentError
from batchwright._engine.core.ragged import Array, offsets_of
from batchwright._engine.core.rows import RowPieces, RowShape, Side
from batchwright._engine.rows.dataset import Dataset
from batchwright._engine.rows.overflow import Account, Keep, Overflow, OverflowChoice, groups, warn_of_losses
from batchwright._engine.rows.planned import PlannedRows
from batchwright._engine.store.store import Store, documents_of

_NO_LIMIT = 2**31 - 1


def pad(
    store: Store,
    max_length: int | None = None,
    *,
    multiple_of: int = 1,
    side: Side = "right",
    overflow: OverflowChoice | None = None,
    keep: Keep = "start",
    fixed_width: bool = False,
) -> Dataset:
    """Give each document a row of its own, padded on `side` to the longest in its global batch.

    The width is rounded up to `multiple_of`. `fixed_width` makes it `max_length` always, as compiled models want.
    `overflow` is for a document longer than `max_length`, and defaults to `"error"`. `keep` is the end that
    `"truncate"` keeps.
    """
    documents = documents_of(store)
    multiple_of = check_integer("multiple_of", multiple_of)
    check_choice("side", side, ("right", "left"))
    check_choice("fixed_width", fixed_width, (False, True))
    if max_length is not None:
        max_length = check_integer("max_length", max_length, maximum=_NO_LIMIT)
        if max_length % multiple_of:
            raise ArgumentError(f"max_length is {max_length}; use a multiple of multiple_of, which is {multiple_of}.")
    elif fixed_width:
        raise ArgumentError("fixed_width=True needs a width; give max_length.")
    if overflow == "split" and not documents.contents.is_single:
        raise ArgumentError("Preference pairs cannot be split; use overflow='drop' or 'truncate'.")
    policy = Overflow(max_length or _NO_LIMIT, "error" if overflow is None else overflow, keep)
    rows = PaddedRows(documents, RowShape(False, max_length, multiple_of, side, fixed_width), policy)
    warn_of_losses(rows.account, policy.length)
    return Dataset(store, rows)


class PaddedRows(PlannedRows):
    """Only the *odd* documents are listed: those that give no row, or several.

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
            rows = -(-overflow.kept(lengths) // overflow.length)
            odd = np.flatnonzero(rows != 1)
            numbers.append(group.start + odd)
            row_counts.append(rows[odd])
            accounts.append(overflow.account(documents, group, lengths))
        self._odd_documents, self._odd_rows = np.concatenate(numbers), np.concatenate(row_counts)
        extra_rows = offsets_of(self._odd_rows - 1) + 1
        self._odd_first_rows = self._odd_documents + extra_rows[:-1]
        self._length = len(documents) + int(extra_rows[-1])
        self._account = Account.total(accounts)

    def __len__(self) -> int:
        return self._length

    def locate(self, rows: Array, track: str) -> RowPieces:
        odd = self._odd_first_rows.searchsorted(rows, side="right") - 1
        rows_past = rows - self._odd_first_rows[odd]
        documents_past = np.maximum(rows_past - self._odd_rows[odd] + 1, 0)
        kept = self.overflow.cut(self.documents, self._odd_documents[odd] + documents_past, track)
        skipped = np.where(documents_past, 0, rows_past * self.overflow.length)
        lengths = np.minimum(kept.lengths - skipped, self.overflow.length)
        pieces = Pieces(kept.documents, kept.starts + skipped, lengths)
        return RowPieces(np.ones_like(rows), pieces, skipped + lengths < kept.lengths)

    @property
    def account(self) -> Account:
        return self._account
