"""`pack`: several documents in each row."""

from typing import Any, Literal

import numpy as np

from batchwright._engine.core.checks import check_choice, check_integer
from batchwright._engine.core.documents import Documents, Pieces
from batchwright._engine.core.errors import ArgumentError, counted, warn
from batchwright._engine.core.ragged import Array
from batchwright._engine.core.rows import RowPieces, RowShape
from batchwright._engine.rows.concatenated import ConcatenatedRows
from batchwright._engine.rows.dataset import Dataset
from batchwright._engine.rows.overflow import Account, Keep, Overflow, OverflowChoice, warn_of_losses
from batchwright._engine.rows.plan import Plan
from batchwright._engine.rows.planned import PlannedRows
from batchwright._engine.store.store import Store, documents_of


def pack(
    store: Store,
    length: int,
    *,
    method: Literal["best_fit", "concat"] = "best_fit",
    overflow: OverflowChoice | None = None,
    keep: Keep = "start",
    seed: int | None = None,
) -> Dataset:
    """Fill rows of `length` tokens with several documents each. No token is read or copied.

    `"best_fit"` keeps every document whole that fits a row. `"concat"` joins the documents in order and cuts
    wherever a row ends. `overflow` is for a document longer than a row: the default is `"split"` for data without
    a loss mask, else `"error"`. `keep` is the end that `"truncate"` keeps.

    Best fit takes documents in stored order, so those in a row are often neighbours. With a `seed` it draws them from
    all over the store, which data that is sorted by topic or source needs.
    """
    documents = documents_of(store)
    length = check_integer("length", length, maximum=2**31 - 1)
    check_choice("method", method, ("best_fit", "concat"))
    if seed is not None and method == "concat":
        raise ArgumentError(f"seed is {seed!r}, but method='concat' keeps the documents in order; leave it out.")
    if not documents.contents.is_single:
        raise ArgumentError("Preference pairs cannot be packed, because their two sides must stay together; use pad.")
    has_loss_mask = documents.contents.has_loss_mask
    shape = RowShape(packed=True, length=length)
    policy = Overflow(length, ("error" if has_loss_mask else "split") if overflow is None else overflow, keep)
    rows: PlannedRows
    if method == "concat":
        rows = ConcatenatedRows(documents, shape, policy)
    else:
        rows = BestFitRows(documents, shape, policy, None if seed is None else check_integer("seed", seed, None))
    if overflow in ("drop", "truncate"):
        warn_of_losses(rows.account, length)
    if method == "concat" and has_loss_mask and overflow != "split" and (split := rows.account.split_documents):
        warn(
            f"method='concat' cuts {counted(split, 'document')} with a loss mask at the end of a row, which may part "
            "an answer from its prompt. Use method='best_fit', or overflow='split' to accept that."
        )
    return Dataset(store, rows)


class BestFitRows(PlannedRows):
    kind = "best_fit"

    def __init__(self, documents: Documents, shape: RowShape, overflow: Overflow, seed: int | None) -> None:
        super().__init__(documents, shape, overflow)
        self._seed = seed
        # Only a store on disk saves its plan, and hashing one in memory would cost more than planning.
        self._plan = Plan(documents, overflow, seed, self.fingerprint if documents.plan_folders() else None)

    def __len__(self) -> int:
        return len(self._plan)

    def settings(self) -> dict[str, Any]:
        return super().settings() | ({} if self._seed is None else {"seed": self._seed})

    def locate(self, rows: Array, track: str) -> RowPieces:
        length = self.overflow.length
        counts, numbers, fills_row, rows_before = self._plan.find(rows)
        kept = self.overflow.cut(self.documents, numbers, track)
        # A shared row holds what is left of each of its documents after their whole rows.
        lengths = kept.lengths.copy()
        long = np.flatnonzero(lengths >= length)
        lengths[long] %= length
        skipped = kept.lengths - lengths
        lengths[fills_row], skipped[fills_row] = length, rows_before * length
        return RowPieces(counts, Pieces(numbers, kept.starts + skipped, lengths), skipped + lengths < kept.lengths)

    @property
    def account(self) -> Account:
        return self._plan.account
