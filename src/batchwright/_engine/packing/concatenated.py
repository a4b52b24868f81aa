"""Rows cut from the documents joined in order. Without dropping or truncating, this needs no plan."""

import numpy as np

from batchwright._engine.core.dataset import Extents, Pieces, RowShape
from batchwright._engine.core.ragged import Array, offsets_of, ranges
from batchwright._engine.packing.overflow import Overflow, groups, total_counts
from batchwright._engine.packing.planned import PlannedDataset
from batchwright._engine.store.store import Store


class ConcatenatedDataset(PlannedDataset):
    """The *stream* is the store's tokens less those that `overflow` removes."""

    kind = "concat"

    def __init__(self, store: Store, shape: RowShape, overflow: Overflow) -> None:
        super().__init__(store, shape, overflow)
        overflow.refuse_if_asked(store)
        self._shortened = np.zeros(0, np.int64)
        if overflow.choice in ("drop", "truncate"):
            long = [first + np.flatnonzero(lengths > overflow.length) for first, lengths in groups(store)]
            self._shortened = np.concatenate(long)
        whole = store.extents(self._shortened)
        self._removed_before = offsets_of(whole.lengths - overflow.kept(whole.lengths))
        self._shortened_ends = self._stream_starts(self._shortened, whole) + overflow.kept(whole.lengths)
        self._tokens = int(store.first_tokens[-1] - self._removed_before[-1])

    def __len__(self) -> int:
        return -(-self._tokens // self._overflow.length)

    def locate(self, rows: Array, prefix: str = "") -> Pieces:
        row_starts = rows * self._overflow.length
        row_stops = np.minimum(row_starts + self._overflow.length, self._tokens)
        firsts = self._documents_at(row_starts)
        spanned = self._documents_at(row_stops - 1) - firsts + 1
        documents, owners = ranges(firsts, spanned), np.arange(len(rows)).repeat(spanned)

        whole = self.store.extents(documents)
        kept, starts = self._overflow.cut(whole), self._stream_starts(documents, whole)
        skipped = np.maximum(row_starts[owners] - starts, 0)
        reached = np.minimum(row_stops[owners] - starts, kept.lengths)
        real = reached > skipped
        extents = Extents(kept.shards[real], (kept.starts + skipped)[real], (reached - skipped)[real])
        counts = np.bincount(owners[real], minlength=len(rows))
        return Pieces(counts, documents[real], extents, (reached < kept.lengths)[real])

    def _stream_starts(self, documents: Array, whole: Extents) -> Array:
        removed = self._removed_before[self._shortened.searchsorted(documents)]
        starts: Array = self.store.first_tokens[whole.shards] + whole.starts - removed
        return starts

    def _documents_at(self, positions: Array) -> Array:
        removed = self._removed_before[self._shortened_ends.searchsorted(positions, side="right")]
        return self.store.documents_at(positions + removed)

    def _counts(self) -> dict[str, int]:
        accounts, split, before = [], 0, 0
        for first, lengths in groups(self.store):
            accounts.append(self._overflow.account(self.store, first, lengths))
            borders = before + offsets_of(self._overflow.kept(lengths))
            first_rows, last_rows = borders[:-1] // self._overflow.length, (borders[1:] - 1) // self._overflow.length
            split += int(np.count_nonzero(last_rows > first_rows))
            before = int(borders[-1])
        return total_counts(np.concatenate(accounts)) | {"split_documents": split}
