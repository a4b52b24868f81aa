"""The best-fit plan of a store: which documents share a row. Large plans are saved and memory-mapped."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchwright._engine.core.errors import ArgumentError
from batchwright._engine.core.ragged import Array, offsets_of
from batchwright._engine.io.files import cache_folder
from batchwright._engine.packing.best_fit import best_fit
from batchwright._engine.packing.overflow import GROUP_DOCUMENTS, Overflow, groups
from batchwright._engine.store.saved_arrays import saved_or_made
from batchwright._engine.store.store import Store

SAVE_ABOVE_DOCUMENTS = GROUP_DOCUMENTS
_MAX_GROUP_ROWS = 2**31
_ARRAYS = ("long_documents", "long_offsets", "shared_documents", "shared_offsets", "group_rows", "accounts")


class Plan:
    """A row is *whole*, one piece of a long document, or *shared* by short documents and the tails of long ones.

    Whole rows are not listed one by one, so a plan's size follows the documents and not the tokens.
    """

    def __init__(self, arrays: dict[str, Array], recipe: tuple[Store, Overflow, str] | None = None) -> None:
        self._arrays, self._recipe = arrays, recipe
        self.long_documents, self.long_offsets = arrays["long_documents"], arrays["long_offsets"]
        self.shared_documents, self.shared_offsets = arrays["shared_documents"], arrays["shared_offsets"]
        self.accounts = arrays["accounts"]
        self._whole, shared = arrays["group_rows"].reshape(-1, 2).T
        self._sizes = self._whole + shared
        self._first_rows = offsets_of(self._sizes)
        self._first_whole, self._first_shared = offsets_of(self._whole), offsets_of(shared)
        self._strides = np.array([_stride(size) for size in self._sizes.tolist()], np.int64)

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    def __reduce__(self) -> tuple[Any, ...]:
        # Another machine may have another cache, so a saved plan is looked up again, or made again.
        return (Plan, (self._arrays,)) if self._recipe is None else (make_plan, self._recipe)

    def find(self, rows: Array) -> tuple[Array, Array]:
        """Whether each row is whole, and its number among the rows of its kind."""
        group = self._first_rows.searchsorted(rows, side="right") - 1
        # Planned rows come sorted by length. A stride scrambles them, and keeps them in their group.
        local = (rows - self._first_rows[group] + 1) * self._strides[group] % self._sizes[group]
        past_whole = local - self._whole[group]
        whole = past_whole < 0
        return whole, np.where(whole, self._first_whole[group] + local, self._first_shared[group] + past_whole)


def make_plan(store: Store, overflow: Overflow, key: str) -> Plan:
    """`key` names the content and the settings."""
    folders = []
    if len(store) > SAVE_ABOVE_DOCUMENTS and store.path is not None:
        # A read-only store keeps its plans in the user's cache.
        folders = [parent / key[:32] for parent in (store.plans_folder, cache_folder() / "plans") if parent]
    arrays = saved_or_made(folders, _ARRAYS, lambda: _plan_groups(store, overflow))
    return Plan(arrays, (store, overflow, key) if folders else None)


def _plan_groups(store: Store, overflow: Overflow) -> Iterator[dict[str, Array]]:
    overflow.refuse_if_asked(store)
    yield {"long_offsets": np.zeros(1, np.int64), "shared_offsets": np.zeros(1, np.int64)}
    whole_before = shared_before = 0
    for first, lengths in groups(store):
        account = overflow.account(store, first, lengths)
        tails = overflow.kept(lengths)
        long = np.flatnonzero(tails >= overflow.length)
        whole_rows, tails[long] = np.divmod(tails[long], overflow.length)
        short = np.flatnonzero(tails)
        items, shared_offsets = best_fit(tails[short], overflow.length)
        long_offsets = offsets_of(whole_rows)
        group_rows = np.array([long_offsets[-1], len(shared_offsets) - 1])
        if group_rows.sum() > _MAX_GROUP_ROWS:
            raise ArgumentError(f"length is {overflow.length}, too short for these documents; use method='concat'.")
        yield {
            "long_documents": long + first,
            "long_offsets": long_offsets[1:] + whole_before,
            "shared_documents": short[items] + first,
            "shared_offsets": shared_offsets[1:] + shared_before,
            "group_rows": group_rows,
            "accounts": account,
        }
        whole_before += int(long_offsets[-1])
        shared_before += len(items)


def _stride(size: int) -> int:
    """The first step from size / golden ratio on that visits every row. Integers only, so all machines agree."""
    stride = (math.isqrt(5 * size * size) - size) // 2
    while math.gcd(stride, size) != 1:
        stride += 1
    return stride
