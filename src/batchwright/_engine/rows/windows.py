"""`windows`: overlapping rows, for perplexity."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from batchwright._engine.core.checks import check_choice, check_integer
from batchwright._engine.core.errors import ArgumentError
from batchwright._engine.core.ragged import Array
from batchwright._engine.core.rows import RowPieces, RowShape
from batchwright._engine.rows.dataset import Dataset
from batchwright._engine.rows.overflow import Overflow
from batchwright._engine.rows.padded import NO_LIMIT, PaddedRows
from batchwright._engine.store.store import Store, documents_of


def windows(store: Store, length: int, *, stride: int | None = None, fixed_width: bool = False) -> Dataset:
    """Slide a window over each document, so that every token but its first is a target exactly once.

    A window's first `length - stride` tokens were targets in the window before, and are only context. No window
    holds two documents.

    Args:
        store: The documents.
        length: Tokens in a window. A document's last window may be shorter.
        stride: Tokens from the start of one window to the next, below `length`. The default is half of it.
        fixed_width: Make every batch `length` wide, as compiled models want.

    Examples:
        >>> data = windows(from_tokens([[1, 2, 3, 4, 5, 6]]), 4, stride=2)
        >>> Loader(data, 2, shuffle=False)[0]["labels"].tolist()
        [[-100, 2, 3, 4], [-100, -100, 5, 6]]
    """
    documents = documents_of(store)
    length = check_integer("length", length, 2, NO_LIMIT)
    stride = length // 2 if stride is None else check_integer("stride", stride)
    check_choice("fixed_width", fixed_width, (False, True))
    if stride >= length:
        raise ArgumentError(
            f"stride is {stride}, but a window's first token has no context and so is no target; "
            f"use {length - 1} or less."
        )
    if not documents.contents.is_single or documents.contents.values:
        raise ArgumentError("windows needs a store of plain texts or chats; use pad for this one.")
    shape = RowShape(packed=False, length=length, fixed=fixed_width, context=length - stride)
    return Dataset(store, WindowRows(documents, shape, Overflow(length, "split", "start")))


class WindowRows(PaddedRows):
    kind = "windows"

    def locate(self, rows: Array, track: str) -> RowPieces:
        located = super().locate(rows, track)
        # The token after a window is a target of the next one.
        return replace(located, continued=np.zeros_like(located.continued))

    @cached_property
    def stats(self) -> dict[str, Any]:
        """`tokens` counts a token once for each window that holds it, and `context_tokens` the repeats."""
        first_windows = len(self.documents) - self.account.empty_documents
        repeats = (len(self) - first_windows) * self.shape.context
        return super().stats | {"tokens": self.account.tokens + repeats, "context_tokens": repeats}
