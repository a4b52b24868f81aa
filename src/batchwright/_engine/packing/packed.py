"""`pack`: several documents in each row."""

from typing import Literal

import numpy as np

from batchwright._engine.core.checks import check_choice, check_integer
from batchwright._engine.core.dataset import Dataset, Extents, Pieces, RowShape
from batchwright._engine.core.errors import ArgumentError, counted, warn
from batchwright._engine.core.ragged import Array, ranges
from batchwright._engine.packing.concatenated import ConcatenatedDataset
from batchwright._engine.packing.overflow import Keep, Overflow, OverflowChoice, total_counts, warn_of_losses
from batchwright._engine.packing.plan import make_plan
from batchwright._engine.packing.planned import PlannedDataset
from batchwright._engine.store.store import Store, check_store


def pack(
    store: Store,
    length: int,
    *,
    method: Literal["best_fit", "concat"] = "best_fit",
    overflow: OverflowChoice | None = None,
    keep: Keep = "start",
) -> Dataset:
    """Fill rows of `length` tokens with several documents each. No token is read or copied.

    `"best_fit"` keeps every document whole that fits a row. `"concat"` joins the documents in order and cuts
    wherever a row ends. `overflow` is for a document longer than a row: the default is `"split"` for data without
    a loss mask, else `"error"`. `keep` is the end that `"truncate"` keeps.
    """
    check_store(store)
    length = check_integer("length", length, maximum=2**31 - 1)
    check_choice("method", method, ("best_fit", "concat"))
    if store.prefixes != ("",):
        raise ArgumentError("Preference pairs cannot be packed, because their two sides must stay together; use pad.")
    splits_unasked = method == "concat" and store.has_loss_mask and overflow != "split"
    if overflow is None:
        overflow = "error" if store.has_loss_mask else "split"
    kind = BestFitDataset if method == "best_fit" else ConcatenatedDataset
    dataset = kind(store, RowShape(packed=True, length=length), Overflow(length, overflow, keep))
    if overflow in ("drop", "truncate"):
        warn_of_losses(dataset.stats, length)
    if splits_unasked and (split := dataset.stats["split_documents"]):
        warn(
            f"method='concat' cuts {counted(split, 'document')} with a loss mask at the end of a row, which may part "
            "an answer from its prompt. Use method='best_fit', or overflow='split' to accept that."
        )
    return dataset


class BestFitDataset(PlannedDataset):
    kind = "best_fit"

    def __init__(self, store: Store, shape: RowShape, overflow: Overflow) -> None:
        super().__init__(store, shape, overflow)
        # Only a store on disk saves its plan, and hashing one in memory would cost more than planning.
        self._plan = make_plan(store, overflow, self.fingerprint if store.path else "")

    def __len__(self) -> int:
        return len(self._plan)

    def locate(self, rows: Array, prefix: str = "") -> Pieces:
        plan, length = self._plan, self._overflow.length
        whole, numbers = plan.find(rows)
        whole_numbers, shared_numbers = numbers[whole], numbers[~whole]
        firsts = plan.shared_offsets[shared_numbers]
        shared_counts = plan.shared_offsets[shared_numbers + 1] - firsts
        counts = np.ones_like(rows)
        counts[~whole] = shared_counts

        fills_row = whole.repeat(counts)
        long = plan.long_offsets.searchsorted(whole_numbers, side="right") - 1
        documents = np.empty(len(fills_row), np.int64)
        documents[fills_row] = plan.long_documents[long]
        documents[~fills_row] = plan.shared_documents[ranges(firsts, shared_counts)]

        kept = self._overflow.cut(self.store.extents(documents))
        lengths = kept.lengths % length
        skipped = kept.lengths - lengths
        lengths[fills_row] = length
        skipped[fills_row] = (whole_numbers - plan.long_offsets[long]) * length
        extents = Extents(kept.shards, kept.starts + skipped, lengths)
        return Pieces(counts, documents, extents, skipped + lengths < kept.lengths)

    def _counts(self) -> dict[str, int]:
        return total_counts(self._plan.accounts)
