"""`pad`: one document in each row."""

import numpy as np

from batchwright._engine.core.checks import check_choice, check_integer
from batchwright._engine.core.dataset import Dataset, Extents, Pieces, RowShape, Side
from batchwright._engine.core.errors import ArgumentError
from batchwright._engine.core.ragged import Array, offsets_of
from batchwright._engine.packing.overflow import Keep, Overflow, OverflowChoice, groups, total_counts, warn_of_losses
from batchwright._engine.packing.planned import PlannedDataset
from batchwright._engine.store.store import Store, check_store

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
    check_store(store)
    multiple_of = check_integer("multiple_of", multiple_of)
    check_choice("side", side, ("right", "left"))
    check_choice("fixed_width", fixed_width, (False, True))
    if max_length is not None:
        max_length = check_integer("max_length", max_length, maximum=_NO_LIMIT)
        if max_length % multiple_of:
            raise ArgumentError(f"max_length is {max_length}; use a multiple of multiple_of, which is {multiple_of}.")
    elif fixed_width:
        raise ArgumentError("fixed_width=True needs a width; give max_length.")
    if overflow == "split" and store.prefixes != ("",):
        raise ArgumentError("Preference pairs cannot be split; use overflow='drop' or 'truncate'.")
    policy = Overflow(max_length or _NO_LIMIT, "error" if overflow is None else overflow, keep)
    dataset = PaddedDataset(store, RowShape(False, max_length, multiple_of, side, fixed_width), policy)
    warn_of_losses(dataset.stats, policy.length)
    return dataset


class PaddedDataset(PlannedDataset):
    """Only the *odd* documents are listed: those that give no row, or several."""

    kind = "padded"

    def __init__(self, store: Store, shape: RowShape, overflow: Overflow) -> None:
        super().__init__(store, shape, overflow)
        overflow.refuse_if_asked(store)
        # A document -1 without rows spares the search a special case.
        documents, row_counts, accounts = [np.array([-1])], [np.array([0])], []
        for first, lengths in groups(store):
            rows = -(-overflow.kept(lengths) // overflow.length)
            odd = np.flatnonzero(rows != 1)
            documents.append(first + odd)
            row_counts.append(rows[odd])
            accounts.append(overflow.account(store, first, lengths))
        self._odd_documents, self._odd_rows = np.concatenate(documents), np.concatenate(row_counts)
        extra_rows = offsets_of(self._odd_rows - 1) + 1
        self._odd_first_rows = self._odd_documents + extra_rows[:-1]
        self._length = len(store) + int(extra_rows[-1])
        self._accounts = np.concatenate(accounts)

    def __len__(self) -> int:
        return self._length

    def locate(self, rows: Array, prefix: str = "") -> Pieces:
        odd = self._odd_first_rows.searchsorted(rows, side="right") - 1
        piece = rows - self._odd_first_rows[odd]
        documents_past = np.maximum(piece - self._odd_rows[odd] + 1, 0)
        documents = self._odd_documents[odd] + documents_past
        kept = self._overflow.cut(self.store.extents(documents, prefix))
        skipped = np.where(documents_past, 0, piece * self._overflow.length)
        lengths = np.minimum(kept.lengths - skipped, self._overflow.length)
        extents = Extents(kept.shards, kept.starts + skipped, lengths)
        return Pieces(np.ones_like(rows), documents, extents, skipped + lengths < kept.lengths)

    def _counts(self) -> dict[str, int]:
        return total_counts(self._accounts)
