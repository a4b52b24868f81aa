"""`pack`: several documents in each row."""

from functools import cached_property
from typing import Literal

import numpy as np

from batchwright._engine.core.documents import Documents, Pieces, RowPieces, RowShape
from batchwright._engine.core.errors import ArgumentError, check_choice, check_integer, counted, warn
from batchwright._engine.core.features import MAIN, Features, Frame
from batchwright._engine.core.ragged import Array, offsets_of, ranges
from batchwright._engine.objectives import objective_of
from batchwright._engine.rows.best_fit import BestFitRows
from batchwright._engine.rows.dataset import (
    Account,
    Dataset,
    Keep,
    Overflow,
    OverflowChoice,
    PlannedRows,
    groups,
    warn_of_losses,
)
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
    block_tokens: int | None = None,
) -> Dataset:
    """Fill rows of `length` tokens with several documents each. No token is read or copied.

    Both sides of a preference pair go into one row, the chosen one first.

    Args:
        store: The documents.
        length: Tokens in a row.
        method: `"best_fit"` keeps every document whole that fits a row. `"concat"` joins the documents in order and
            cuts wherever a row ends.
        overflow: What happens to a document longer than a row: `"split"`, `"truncate"`, `"drop"` or `"error"`. The
            default is `"split"` for plain or tagged text, else `"error"`.
        keep: The end that `"truncate"` keeps.
        seed: Best fit takes documents in stored order, so those in a row are often neighbours. With a seed it draws
            them from all over the store, which data that is sorted by topic or source needs.
        segment_multiple: Pad each document in a row to a multiple of this, as context parallelism needs.
        block_tokens: Fill rows within blocks of neighbouring documents that have about so many tokens, such as
            `2**21`. `BlockShuffle` then takes these as its blocks, so a run reads only a window of them at a time.
            That is for a store that is larger than memory or, if it is streamed, than its cache.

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
    if block_tokens is not None:
        block_tokens = check_integer("block_tokens", block_tokens, length, 2**50)
    has_pairs = not documents.features.is_single
    if has_pairs:
        _check_pairs(documents.features, method, overflow)
    has_loss_mask = documents.features.has_loss_mask
    shape = RowShape(packed=True, length=length, segment_multiple=multiple)
    may_split = not has_loss_mask and objective_of(documents.features).name in ("causal", "token_classification")
    default: OverflowChoice = "split" if may_split else "error"
    policy = Overflow(length, default if overflow is None else overflow, keep, has_pairs, multiple)
    rows: PlannedRows
    if method == "concat":
        rows = ConcatenatedRows(documents, shape, policy, block_tokens=block_tokens)
    else:
        seed = None if seed is None else check_integer("seed", seed, None)
        rows = BestFitRows(documents, shape, policy, seed, block_tokens)
    if overflow in ("drop", "truncate"):
        warn_of_losses(rows.account, length)
    if method == "concat" and has_loss_mask and overflow != "split" and (split := rows.account.split_documents):
        warn(
            f"method='concat' cuts {counted(split, 'document')} with a loss mask at the end of a row, which may part "
            "an answer from its prompt. Use method='best_fit', or overflow='split' to accept that."
        )
    return Dataset(store, rows)


def _check_pairs(features: Features, method: str, overflow: OverflowChoice | None) -> None:
    if (task := objective_of(features).name) != "preference":
        raise ArgumentError(f"A {task} store cannot be packed; use pad(store, group_by_length=True) to save padding.")
    if method == "concat" or overflow == "split":
        raise ArgumentError(
            "Preference pairs cannot be split, because their two sides must stay together. Use method='best_fit', "
            "with overflow='error', 'drop' or 'truncate'."
        )


class ConcatenatedRows(PlannedRows):
    """Row `i` is the `i`-th stretch of the *tape*: the store's tokens, less those that `overflow` removes."""

    kind = "concat"

    def __init__(
        self,
        documents: Documents,
        shape: RowShape,
        overflow: Overflow,
        track: str = MAIN,
        block_tokens: int | None = None,
    ) -> None:
        super().__init__(documents, shape, overflow, block_tokens=block_tokens)
        self._track = track
        overflow.refuse_if_asked(documents)
        self._shortened = np.zeros(0, np.int64)
        if overflow.choice in ("drop", "truncate"):
            long = [group.start + np.flatnonzero(lengths > overflow.length) for group, lengths in groups(documents)]
            self._shortened = np.concatenate(long)
        lengths = documents.lengths(self._shortened, track)
        self._removed_before = offsets_of(lengths - overflow.kept(lengths))
        self._shortened_ends = self._tape_starts(self._shortened) + overflow.kept(lengths)
        self._tokens = int(self._tape_starts(np.array([len(documents)]))[0])
        if block_tokens:
            self.blocks = np.append(np.arange(0, len(self), block_tokens // overflow.length), len(self))

    @cached_property
    def frames(self) -> dict[str, Frame]:
        return {}  # Rows end anywhere in a document, so no piece is sure to have both its ends.

    def __len__(self) -> int:
        return -(-self._tokens // self.overflow.length)

    def locate(self, rows: Array, track: str) -> RowPieces:
        row_starts = rows * self.overflow.length
        row_stops = np.minimum(row_starts + self.overflow.length, self._tokens)
        firsts = self._documents_at(row_starts)
        spanned = self._documents_at(row_stops - 1) - firsts + 1
        numbers, owners = ranges(firsts, spanned), np.arange(len(rows)).repeat(spanned)

        kept, starts = self.overflow.cut(self.documents, numbers, track), self._tape_starts(numbers)
        skipped = np.maximum(row_starts[owners] - starts, 0)
        reached = np.minimum(row_stops[owners] - starts, kept.lengths)
        real = reached > skipped
        pieces = Pieces(numbers, kept.starts + skipped, reached - skipped)[real]
        return RowPieces(np.bincount(owners[real], minlength=len(rows)), pieces, (reached < kept.lengths)[real])

    @cached_property
    def account(self) -> Account:  # type: ignore[override]
        accounts, before = [], 0
        for group, lengths in groups(self.documents):
            borders = before + offsets_of(self.overflow.kept(lengths))
            first_rows, last_rows = borders[:-1] // self.overflow.length, (borders[1:] - 1) // self.overflow.length
            split = int(np.count_nonzero(last_rows > first_rows))
            accounts.append(self.overflow.account(self.documents, group, lengths)._replace(split_documents=split))
            before = int(borders[-1])
        return Account.total(accounts)

    def _tape_starts(self, numbers: Array) -> Array:
        removed = self._removed_before[self._shortened.searchsorted(numbers)]
        starts: Array = self.documents.tokens_before(numbers, self._track) - removed
        return starts

    def _documents_at(self, places: Array) -> Array:
        removed = self._removed_before[self._shortened_ends.searchsorted(places, side="right")]
        return self.documents.documents_at(places + removed, self._track)
