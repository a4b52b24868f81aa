"""Cutting sequences to a length, and the account of what that costs."""

from dataclasses import dataclass
from typing import Any

from batchwright._engine.core.errors import counted, warn
from batchwright._engine.core.rows import Side


def cut(sequence: Any, length: int, side: Side = "right") -> Any:
    """At most `length` items. `side` is the end that goes."""
    return sequence[:length] if side == "right" else sequence[max(len(sequence) - length, 0) :]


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
