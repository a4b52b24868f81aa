"""What happens to a document that is longer than a row, and the account of it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from batchwright._engine.core.checks import check_choice
from batchwright._engine.core.dataset import Extents
from batchwright._engine.core.errors import ArgumentError, counted, warn
from batchwright._engine.core.ragged import Array
from batchwright._engine.store.store import Store

OverflowChoice = Literal["split", "truncate", "drop", "error"]
Keep = Literal["start", "end"]

# Plans are made for this many consecutive documents at a time. It decides data order, so it may never change.
GROUP_DOCUMENTS = 2**20

COUNTS = (
    "tokens",
    "empty_documents",
    "split_documents",
    "truncated_documents",
    "truncated_tokens",
    "truncated_without_targets",
    "dropped_documents",
    "dropped_tokens",
)


def groups(store: Store) -> Iterator[tuple[int, Array]]:
    """Each group's first document and lengths."""
    for first in range(0, len(store), GROUP_DOCUMENTS):
        yield first, store.lengths(first, first + GROUP_DOCUMENTS)


@dataclass(frozen=True)
class Overflow:
    length: int
    choice: OverflowChoice
    keep: Keep

    def __post_init__(self) -> None:
        check_choice("overflow", self.choice, ("split", "truncate", "drop", "error"))
        check_choice("keep", self.keep, ("start", "end"))

    def describe(self) -> dict[str, Any]:
        return {"overflow": self.choice, **({"keep": self.keep} if self.choice == "truncate" else {})}

    def refuse_if_asked(self, store: Store) -> None:
        if self.choice != "error":
            return
        count, longest, longest_index = 0, 0, 0
        for first, lengths in groups(store):
            count += int(np.count_nonzero(lengths > self.length))
            if lengths.max() > longest:
                longest, longest_index = int(lengths.max()), first + int(lengths.argmax())
        if count:
            origin = store.origin(longest_index)
            raise ArgumentError(
                f"{count:,} of {counted(len(store), 'document')} exceed the row length of {self.length:,}. "
                f"The longest has {longest:,} tokens ({origin.file}, record {origin.record}). Raise the length, or "
                "choose overflow='drop', overflow='truncate' (with keep='start' or 'end') or overflow='split'."
            )

    def kept(self, lengths: Array) -> Array:
        """How many tokens of each document are delivered."""
        if self.choice == "truncate":
            return np.minimum(lengths, self.length)
        return np.where(lengths > self.length, 0, lengths) if self.choice == "drop" else lengths

    def cut(self, whole: Extents) -> Extents:
        """The delivered part of each document."""
        kept = self.kept(whole.lengths)
        starts = whole.starts + whole.lengths - kept if self.keep == "end" else whole.starts
        return Extents(whole.shards, starts, kept)

    def account(self, store: Store, first: int, lengths: Array) -> Array:
        """One group's `COUNTS`."""
        counts = dict.fromkeys(COUNTS, 0)
        long = np.flatnonzero(lengths > self.length)
        for prefix in store.prefixes:
            side = lengths if not prefix else store.lengths(first, first + len(lengths), prefix)
            counts["tokens"] += int(side.sum())
            if self.choice == "drop":
                counts["dropped_tokens"] += int(side[long].sum())
            elif self.choice == "truncate":
                counts["truncated_tokens"] += int(np.maximum(side[long] - self.length, 0).sum())
        counts["tokens"] -= counts["dropped_tokens"] + counts["truncated_tokens"]
        counts["empty_documents"] = len(lengths) - int(np.count_nonzero(lengths))
        verb = {"drop": "dropped", "truncate": "truncated"}.get(self.choice, "split")
        counts[f"{verb}_documents"] = len(long)
        if self.choice == "truncate" and store.has_loss_mask:
            counts["truncated_without_targets"] = self._count_without_targets(store, long + first)
        return np.array(list(counts.values()), np.int64)

    def _count_without_targets(self, store: Store, documents: Array) -> int:
        bare = np.zeros(len(documents), bool)
        for prefix in store.prefixes:
            kept = self.cut(store.extents(documents, prefix))
            places = zip(kept.shards.tolist(), kept.starts.tolist(), kept.lengths.tolist(), strict=True)
            for index, (shard, start, length) in enumerate(places):
                # A segment's first token is never a target.
                bare[index] |= 1 not in store.view(f"{prefix}loss_mask", shard)[start + 1 : start + length].tobytes()
        return int(bare.sum())


def total_counts(accounts: Array) -> dict[str, int]:
    return dict(zip(COUNTS, accounts.reshape(-1, len(COUNTS)).sum(axis=0).tolist(), strict=True))


def warn_of_losses(counts: Mapping[str, int], length: int) -> None:
    for verb in ("dropped", "truncated"):
        if documents := counts[f"{verb}_documents"]:
            lost = counted(counts[f"{verb}_tokens"], "token")
            message = f"{verb.capitalize()} {counted(documents, 'document')} longer than {length:,}, losing {lost}."
            if bare := counts["truncated_without_targets"]:
                message += f" That leaves {bare:,} with no target; try the other keep=, or overflow='drop'."
            warn(message)
