"""`pack`: several documents in each row."""

from typing import Any, Literal

import numpy as np

from batchwright._engine.batch.tasks import task_of
from batchwright._engine.core.checks import check_choice, check_integer
from batchwright._engine.core.contents import Contents
from batchwright._engine.core.documents import Documents, Pieces
from batchwright._engine.core.errors import ArgumentError, counted, warn
from batchwright._engine.core.ragged import Array
from batchwright._engine.core.rows import RowPieces, RowShape
from batchwright._engine.rows.concatenated import ConcatenatedRows
from batchwright._engine.rows.cutting import Keep
from batchwright._engine.rows.dataset import Dataset
from batchwright._engine.rows.overflow import Account, Overflow, OverflowChoice, warn_of_losses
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
    segment_multiple: int = 1,
) -> Dataset:
    """Fill rows of `length` tokens with several documents each. No token is read or copied.

    Both sides of a preference pair go into one row, the chosen one first.

    Args:
        store: The documents.
        length: Tokens in a row.
        method: `"best_fit"` keeps every document whole that fits a row. `"concat"` joins the documents in order and
            cuts wherever a row ends.
        overflow: What happens to a document longer than a row: `"split"`, `"truncate"`, `"drop"` or `"error"`. The
            default is `"split"` for data without a loss mask, else `"error"`.
        keep: The end that `"truncate"` keeps.
        seed: Best fit takes documents in stored order, so those in a row are often neighbours. With a seed it draws
            them from all over the store, which data that is sorted by topic or source needs.
        segment_multiple: Pad each document in a row to a multiple of this, as context parallelism needs.

    Examples:
        >>> len(pack(from_tokens([[1, 2, 3], [4, 5], [6, 7, 8, 9]]), 5))
        2
    """
    documents = documents_of(store)
    length = check_integer("length", length, maximum=2**31 - 1)
    check_choice("method", method, ("best_fit", "concat"))
    if seed is not None and method == "concat":
        raise ArgumentError(f"seed is {seed!r}, but method='concat' keeps the documents in order; leave it out.")
    multiple = check_integer("segment_multiple", segment_multiple)
    if length % multiple:
        raise ArgumentError(f"length is {length}; use a multiple of segment_multiple, which is {multiple}.")
    if multiple > 1 and method == "concat":
        raise ArgumentError("segment_multiple needs method='best_fit', since 'concat' leaves no room for padding.")
    has_pairs = not documents.contents.is_single
    if has_pairs:
        _check_pairs(documents.contents, method, overflow)
    has_loss_mask = documents.contents.has_loss_mask
    shape = RowShape(packed=True, length=length, segment_multiple=multiple)
    default: OverflowChoice = "error" if has_loss_mask or has_pairs else "split"
    policy = Overflow(length, default if overflow is None else overflow, keep, has_pairs, multiple)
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


def _check_pairs(contents: Contents, method: str, overflow: OverflowChoice | None) -> None:
    if (task := task_of(contents)) != "preference":
        raise ArgumentError(f"A {task} store cannot be packed; use pad(store, group_by_length=True) to save padding.")
    if method == "concat" or overflow == "split":
        raise ArgumentError(
            "Preference pairs cannot be split, because their two sides must stay together. Use method='best_fit', "
            "with overflow='error', 'drop' or 'truncate'."
        )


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
        if self.overflow.shares_row:
            return RowPieces(counts, kept, np.zeros(len(kept), bool))
        # A shared row holds what is left of each of its documents after their whole rows.
        lengths = kept.lengths.copy()
        long = np.flatnonzero(lengths >= length)
        lengths[long] %= length
        skipped = kept.lengths - lengths
        lengths[fills_row], skipped[fills_row] = length, rows_before * length
        return RowPieces(counts, Pieces(numbers, kept.starts + skipped, lengths), skipped + lengths < kept.lengths)

    def rows_holding(self, document: int) -> Array:
        return self._plan.rows_holding(document)

    @property
    def account(self) -> Account:
        return self._plan.account
