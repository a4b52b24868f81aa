"""Cutting sequences to a length, and the account of what that costs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwright._engine.core.contents import Frame
from batchwright._engine.core.errors import counted, warn
from batchwright._engine.core.ragged import Array
from batchwright._engine.core.rows import Side


def cut(sequence: Any, length: int, side: Side = "right") -> Any:
    """At most `length` items. `side` is the end that goes."""
    return sequence[:length] if side == "right" else sequence[max(len(sequence) - length, 0) :]


def longest_first(first: Array, second: Array, room: Array | int, *, odd_to_first: bool = False) -> tuple[Array, Array]:
    """The lengths of two texts that share `room`. An odd token goes to the longer one, or to the second of equals.

    That is the rule of tokenizers written in Rust. Those written in Python have `odd_to_first`.
    """
    if odd_to_first:
        second_kept = np.minimum(second, np.maximum(room // 2, room - first))
        return np.minimum(first, room - second_kept), second_kept
    shorter = np.minimum(np.minimum(first, second), room // 2)
    longer = np.minimum(np.maximum(first, second), room - shorter)
    return np.where(first > second, longer, shorter), np.where(first > second, shorter, longer)


def kept_stretches(
    frame: Frame, totals: Array, first: Array | None, length: int, side: Side, *, odd_to_first: bool = False
) -> tuple[Array, Array]:
    """The starts and lengths of the three stretches that stay of each document: around the ends that its texts lose.

    `totals` are the documents' lengths. `first` are those of their first texts, or None if they are no pairs.
    """
    middle = 0 if first is None else frame.middle
    added = frame.opening + middle + frame.closing
    first = totals - added if first is None else first
    second = totals - added - first
    first_kept, second_kept = longest_first(first, second, length - added, odd_to_first=odd_to_first)
    first_lost, second_lost = first - first_kept, second - second_kept
    first_gap, second_gap = np.full_like(first, frame.opening), frame.opening + first + middle
    if side == "right":
        first_gap, second_gap = first_gap + first_kept, second_gap + second_kept
    starts = np.stack([np.zeros_like(totals), first_gap + first_lost, second_gap + second_lost], axis=1)
    stops = np.stack([first_gap, second_gap, totals], axis=1)
    return starts, stops - starts


@dataclass
class Truncated:
    """How many sequences were cut in this process, and how many tokens they lost."""

    sequences: int = 0
    tokens: int = 0

    def add(self, owner: object, sequences: int, tokens: int, limit: int) -> None:
        """The first cut warns, since the counts of a worker process reach nobody."""
        first = self.sequences == 0
        self.sequences += sequences
        self.tokens += tokens
        if first:
            warn(
                f"{type(owner).__name__} cut {counted(tokens, 'token')} from {counted(sequences, 'sequence')} to fit "
                f"a length of {limit:,}. Raise max_length to keep them; its `truncated` counts these and later cuts."
            )
