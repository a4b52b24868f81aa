"""Best-fit packing, planned from lengths alone. It decides data order, so it may never change."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

from batchwright._engine.core.collate import rounded_up
from batchwright._engine.core.documents import (
    Documents,
    Pieces,
    PlanFolder,
    RowPieces,
    RowShape,
    Selection,
    numbers_at,
    numbers_of,
)
from batchwright._engine.core.errors import ArgumentError
from batchwright._engine.core.hashing import make_key, permute
from batchwright._engine.core.ragged import Array, offsets_of, ranges
from batchwright._engine.io.arrays import SavedArrays
from batchwright._engine.rows.dataset import GROUP_DOCUMENTS, Account, Overflow, PlannedRows

# Planning is quick, but a streamed store would first have to fetch all its lengths.
SAVE_ABOVE_DOCUMENTS = 2**16
_MAX_GROUP_ROWS = 2**31
_ARRAYS = ("long_documents", "long_offsets", "shared_documents", "shared_offsets", "group_rows", "accounts")


class BestFitRows(PlannedRows):
    """A row is *whole*, one piece of a long document, or *shared* by short documents and the tails of long ones.

    Documents are packed group by group. Whole rows are not listed one by one, so a plan's size follows the documents
    and not the tokens.
    """

    kind = "best_fit"

    def __init__(
        self,
        documents: Documents,
        shape: RowShape,
        overflow: Overflow,
        seed: int | None = None,
        block_tokens: int | None = None,
    ) -> None:
        super().__init__(documents, shape, overflow, seed=seed, block_tokens=block_tokens)
        self._whole, shared = self._arrays.whole("group_rows").reshape(-1, 2).T
        self._sizes = self._whole + shared
        self._first_rows = offsets_of(self._sizes)
        self._first_whole, self._first_shared = offsets_of(self._whole), offsets_of(shared)
        sizes, which = np.unique(self._sizes, return_inverse=True)
        self._strides = np.array([_stride(size) for size in sizes.tolist()], np.int64)[which]
        self.account = Account.total(self._arrays.whole("accounts").reshape(-1, len(Account._fields)))
        self.neighbourhood = len(documents) / (len(self._sizes) if block_tokens or seed is None else 1)
        if block_tokens:
            self.blocks = np.unique(self._first_rows)

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    def __getstate__(self) -> dict[str, Any]:
        # Another machine may have another cache, so a saved plan is looked up again there, or made again.
        return {name: value for name, value in vars(self).items() if name != "_arrays" or not self._folders()}

    def locate(self, rows: Array, track: str) -> RowPieces:
        length = self.overflow.length
        counts, numbers, fills_row, rows_before = self._documents_in(rows)
        kept = self.overflow.cut(self.documents, numbers, track)
        if self.overflow.choice != "split":
            return RowPieces(counts, kept, np.zeros(len(kept), bool))
        # A shared row holds what is left of each of its documents after their whole rows.
        lengths = kept.lengths.copy()
        lengths[np.flatnonzero(lengths >= length)] %= length
        skipped = kept.lengths - lengths
        lengths[fills_row], skipped[fills_row] = length, rows_before * length
        return RowPieces(counts, Pieces(numbers, kept.starts + skipped, lengths), skipped + lengths < kept.lengths)

    @cached_property
    def _arrays(self) -> SavedArrays:
        plan = partial(_plan_groups, self.documents, self.overflow, **self.options)
        return SavedArrays(self._folders(), _ARRAYS, plan)

    def _folders(self) -> list[PlanFolder]:
        """Where the plan may be saved. Only a large store on disk has any."""
        parents = self.documents.plan_folders() if len(self.documents) > SAVE_ABOVE_DOCUMENTS else ()
        return [parent / self.fingerprint[:32] for parent in parents]

    def _documents_in(self, rows: Array) -> tuple[Array, Array, Array, Array]:
        """Each row's number of documents, those documents, which of them fill a row, and their earlier whole rows."""
        group = self._first_rows.searchsorted(rows, side="right") - 1
        # Planned rows come sorted by length. A stride scrambles them, and keeps them in their group.
        local = (rows - self._first_rows[group] + 1) * self._strides[group] % self._sizes[group]
        past_whole = local - self._whole[group]
        is_shared = past_whole >= 0
        whole_numbers = (self._first_whole[group] + local)[~is_shared]
        shared_numbers = (self._first_shared[group] + past_whole)[is_shared]

        borders = self._arrays.take("shared_offsets", np.concatenate([shared_numbers, shared_numbers + 1]))
        firsts, stops = borders.reshape(2, -1)
        counts = np.ones_like(rows)
        counts[is_shared] = stops - firsts
        long = self._arrays.last_at_most("long_offsets", whole_numbers)
        shares_row = is_shared.repeat(counts)
        documents, fills_row = np.empty(len(shares_row), np.int64), np.flatnonzero(~shares_row)
        documents[shares_row] = self._arrays.take("shared_documents", ranges(firsts, counts[is_shared]))
        documents[fills_row] = self._arrays.take("long_documents", long)
        return counts, documents, fills_row, whole_numbers - self._arrays.take("long_offsets", long)

    def rows_holding(self, document: int) -> Array:
        """Search the plan's lists of documents, without locating any row."""
        rows = []
        [shared_count] = self._arrays.take("shared_offsets", self._first_shared[-1:])
        [long_count] = self._arrays.last_at_most("long_offsets", self._first_whole[-1:])
        if (place := self._place_of(document, "shared_documents", shared_count)) is not None:
            shared = self._arrays.last_at_most("shared_offsets", np.array([place]))
            group = int(self._first_shared.searchsorted(shared[0], side="right")) - 1
            rows.append(self._rows_at(group, shared - self._first_shared[group] + self._whole[group]))
        if (place := self._place_of(document, "long_documents", long_count)) is not None:
            first, stop = self._arrays.take("long_offsets", np.array([place, place + 1]))
            group = int(self._first_whole.searchsorted(first, side="right")) - 1
            rows.append(self._rows_at(group, np.arange(first, stop) - self._first_whole[group]))
        return np.concatenate([np.zeros(0, np.int64), *rows])

    def _place_of(self, document: int, name: str, count: int) -> int | None:
        """Where a list of `count` documents has this one."""
        for first in range(0, count, GROUP_DOCUMENTS):
            places = np.arange(first, min(first + GROUP_DOCUMENTS, count))
            if len(found := places[self._arrays.take(name, places) == document]):
                return int(found[0])
        return None

    def _rows_at(self, group: int, local: Array) -> Array:
        """Undo the stride of `_documents_in`."""
        size = int(self._sizes[group])
        rows: Array = self._first_rows[group] + (local * pow(int(self._strides[group]), -1, size) - 1) % size
        return rows


def _plan_groups(
    documents: Documents, overflow: Overflow, seed: int | None = None, block_tokens: int | None = None
) -> Iterator[dict[str, Array]]:
    """Pack one group after another, and yield its stretch of each of the plan's arrays."""
    overflow.refuse_if_asked(documents)
    yield {"long_offsets": np.zeros(1, np.int64), "shared_offsets": np.zeros(1, np.int64)}
    whole_before = shared_before = 0
    accounts: list[Account] = []
    for group, lengths in _groups(documents, overflow, seed, block_tokens, accounts):
        tails = overflow.kept(lengths)
        long = np.flatnonzero(tails >= overflow.length)
        whole_rows, tails[long] = np.divmod(tails[long], overflow.length)
        short = np.flatnonzero(tails)
        items, shared_offsets = best_fit(rounded_up(tails[short], overflow.multiple), overflow.length)
        long_offsets = offsets_of(whole_rows)
        group_rows = np.array([long_offsets[-1], len(shared_offsets) - 1])
        if group_rows.sum() > _MAX_GROUP_ROWS:
            raise ArgumentError(f"length is {overflow.length}, too short for these documents; use method='concat'.")
        yield {
            "long_documents": numbers_at(group, long),
            "long_offsets": long_offsets[1:] + whole_before,
            "shared_documents": numbers_at(group, short[items]),
            "shared_offsets": shared_offsets[1:] + shared_before,
            "group_rows": group_rows,
        }
        whole_before += int(long_offsets[-1])
        shared_before += len(items)
    yield {"accounts": np.array(accounts).ravel()}


def _groups(
    documents: Documents, overflow: Overflow, seed: int | None, block_tokens: int | None, accounts: list[Account]
) -> Iterator[tuple[Selection, Array]]:
    """The documents that are packed together, with their lengths. What they lose is added to `accounts`."""
    key = make_key("pack", seed or 0)
    for first in range(0, len(documents), GROUP_DOCUMENTS):
        group: Selection = range(first, min(first + GROUP_DOCUMENTS, len(documents)))
        if seed is not None and not block_tokens:
            group = permute(numbers_of(group), len(documents), key)
        lengths = overflow.measure(documents, group)
        accounts.append(overflow.account(documents, group, lengths))
        if not block_tokens:
            yield group, lengths
            continue
        # Blocks of equal size, so that none is left over to fill its rows badly.
        starts = offsets_of(lengths)
        count = max(-(-starts.item(-1) // block_tokens), 1)
        shares = [starts.item(-1) * block // count for block in range(count)]
        for start, stop in pairwise(np.unique([*starts.searchsorted(shares), len(lengths)]).tolist()):
            block = np.arange(start, stop)
            if seed is not None:
                block = start + permute(block - start, len(block), key)
            yield first + block, lengths[block]


def best_fit(lengths: Array, row_length: int) -> tuple[Array, Array]:
    """Place items of `0 < length <= row_length` in rows.

    Returns the items' indices row after row, and the offsets of the rows in that array.
    """
    if len(lengths) == 0:
        return np.zeros(0, np.int64), np.zeros(1, np.int64)
    # NumPy sorts 16-bit keys by radix, in linear time.
    spare = (row_length - lengths).astype(np.uint16 if row_length <= 2**16 else np.int64)
    longest_first = np.argsort(spare, kind="stable")
    ordered = spare[longest_first]
    borders = np.concatenate([[0], np.flatnonzero(ordered[1:] != ordered[:-1]) + 1, [len(ordered)]])
    sizes = row_length - ordered[borders[:-1]].astype(np.int64)
    first_rows, row_counts, held, added = _place(sizes.tolist(), np.diff(borders).tolist(), row_length)

    rows, added = ranges(first_rows, row_counts), np.repeat(added, row_counts)
    offsets = offsets_of(np.bincount(rows, added).astype(np.int64))
    items = np.empty(len(lengths), np.int64)
    items[ranges(offsets[rows] + np.repeat(held, row_counts), added)] = longest_first
    return items, offsets


def _place(sizes: list[int], counts: list[int], row_length: int) -> Array:
    """Fill whole runs of identical rows at a time, so that the work grows with the histogram and not the items.

    Each placement is: first row, rows, items that each of them held already, items added to each.
    """
    placements: list[int] = []
    runs_by_space: dict[int, list[tuple[int, int, int]]] = {}  # first row, rows, items held
    spaces: list[int] = []
    opened, smallest = 0, sizes[-1]

    def keep_open(space: int, run: tuple[int, int, int]) -> None:
        if space >= smallest:
            if space not in runs_by_space:
                runs_by_space[space] = []
                insort(spaces, space)
            runs_by_space[space].append(run)

    for size, count in zip(sizes, counts, strict=True):
        while count:
            tightest = bisect_left(spaces, size)
            space = spaces[tightest] if tightest < len(spaces) else row_length
            added = min(space // size, count)
            rows = count // added
            if space == row_length:
                first, held = opened, 0
                opened += rows
            else:
                runs = runs_by_space[space]
                first, available, held = runs.pop()
                if rows < available:
                    runs.append((first + rows, available - rows, held))
                else:
                    rows = available
                    if not runs:
                        del runs_by_space[space], spaces[tightest]
            placements += (first, rows, held, added)
            keep_open(space - added * size, (first, rows, held + added))
            count -= rows * added
    return np.array(placements, np.int64).reshape(-1, 4).T


def _stride(size: int) -> int:
    """The first step from size / golden ratio on that visits every row. Integers only, so all machines agree."""
    stride = (math.isqrt(5 * size * size) - size) // 2
    while math.gcd(stride, size) != 1:
        stride += 1
    return stride
