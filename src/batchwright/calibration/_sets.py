"""`CalibrationSet`: a store of chosen rows, and their batches."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from batchwright._engine.batch.whole import LABEL_MASK
from batchwright._engine.collate.gathering import read_pieces
from batchwright._engine.core.checks import check_integer
from batchwright._engine.core.contents import IDS, IGNORE, LABEL, LOSS_MASK, MAIN, TOKEN_TYPES
from batchwright._engine.core.documents import Pieces
from batchwright._engine.core.errors import ArgumentError
from batchwright._engine.core.ragged import Array
from batchwright._engine.loading.loader import Loader, cursor_of, recipe_of
from batchwright._engine.loading.picking import batch_at
from batchwright._engine.rows.padded import pad
from batchwright._engine.store.store import Store, documents_of

ATTENTION, TOKEN_MASK = "attention_mask", "token_mask"
Batch = dict[str, torch.Tensor]


class CalibrationSet(Store):
    """The rows that `sample_windows` or `sample_documents` chose, as a store with one document for each.

    Row `i` starts at token `starts[i]` of document `documents[i]` in the store named `sources[i]`. A single store has
    an empty name. `stats` counts what was chosen and what could not be.

    Examples:
        >>> rows = sample_documents(store, 128)
        >>> bw.copy(rows, "data/calibration")
    """

    _keeps_signed_types = True

    def __init__(self, rows: Store, sources: Array, documents: Array, starts: Array, stats: dict[str, int]) -> None:
        super().__init__(documents_of(rows))
        self.sources, self.documents, self.starts, self.stats = sources, documents, starts, stats

    def __repr__(self) -> str:
        return f"<CalibrationSet of {len(self):,} rows, {self.stats['tokens']:,} tokens>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def batches(
        self,
        batch_size: int = 8,
        *,
        sort: bool = True,
        width: int | None = None,
        labels: bool = False,
        supervised_only: bool = False,
    ) -> list[Batch]:
        """Every row once, as keyword arguments for a model, padded on the right to the longest in each batch.

        Args:
            batch_size: Rows in a batch. The last may have fewer.
            sort: Longest rows first, so that little is padded and a batch too large for memory fails at once.
            width: Pad every batch to this width.
            labels: Add `labels`: each document's class or score if the store has them, else the unshifted ids, with
                -100 on padding and unsupervised tokens.
            supervised_only: Add `token_mask`, the store's loss mask, so that the collectors skip prompts and
                template tokens. The model still sees them.

        Examples:
            >>> outputs = [model(**batch) for batch in rows.batches(8)]
        """
        made = self.dataloader(batch_size, sort=sort, width=width, labels=labels, supervised_only=supervised_only)
        return list(made)

    def dataloader(
        self,
        batch_size: int = 1,
        *,
        sort: bool = True,
        width: int | None = None,
        labels: bool = False,
        supervised_only: bool = False,
    ) -> DataLoader[Any]:
        """The same batches from a torch `DataLoader`, which builds each when it is asked for.

        Args:
            batch_size: Rows in a batch. The default needs no padding, which a quantiser might count as data.
            sort, width, labels, supervised_only: As for `batches`.

        Examples:
            >>> llmcompressor.oneshot(model=model, recipe=recipe, dataset=rows.dataloader())
        """
        batch_size, lengths = check_integer("batch_size", batch_size), self.lengths()
        if width is not None:
            width = check_integer("width", width, int(lengths.max()))
        if supervised_only and not self._documents.contents.has_loss_mask:
            raise ArgumentError("supervised_only=True needs a store with a loss mask, such as chats; leave it out.")
        loader = Loader(pad(self, width, fixed_width=bool(width)), 1, shuffle=False, world_size=1, format="torch")
        order = np.argsort(-lengths, kind="stable") if sort else np.arange(len(self))
        collate = partial(self._batch, loader, labels, supervised_only)
        # With a generator of its own, a loop leaves torch's global random state alone.
        return DataLoader(order.tolist(), batch_size, collate_fn=collate, generator=torch.Generator())

    def _batch(self, loader: Loader, labels: bool, supervised_only: bool, rows: Sequence[int]) -> Batch:
        built = batch_at(cursor_of(loader).stream, recipe_of(loader), rows)
        batch = {key: built[key].long() for key in (IDS, ATTENTION, TOKEN_TYPES) if key in built}
        supervised = batch[ATTENTION] != 0
        if LABEL_MASK not in built:
            supervised = built["labels"] != IGNORE
            supervised[:, 0] = self._first_is_supervised[rows]
        if supervised_only:
            batch[TOKEN_MASK] = supervised.long()
        if labels and LABEL_MASK in built:
            batch["labels"] = row_labels(built)
        elif labels and LABEL in built:  # A column that repeats the label at every token.
            firsts = built[LABEL][:, 0]
            batch["labels"] = firsts.clone() if firsts.is_floating_point() else firsts.long()
        elif labels:
            batch["labels"] = batch[IDS].masked_fill(~supervised, IGNORE)
        return batch

    @cached_property
    def _first_is_supervised(self) -> torch.Tensor:
        """A loader's labels leave out each first token, which is no target. Its inputs to a layer count even so."""
        if not self._documents.contents.has_loss_mask:
            return torch.ones(len(self), dtype=torch.bool)
        rows = np.arange(len(self))
        firsts = Pieces(rows, np.zeros_like(rows), np.ones_like(rows))
        return torch.tensor(read_pieces(self._documents, firsts, MAIN, {LOSS_MASK: "bool"})[LOSS_MASK].values)


def row_labels(batch: Batch) -> torch.Tensor:
    """A loader's classes or scores. A missing class is -100, but a missing score would pass for a 0."""
    if batch["labels"].is_floating_point() and not batch[LABEL_MASK].all():
        raise ArgumentError("Some of the rows have no score; select those that have a label first.")
    return batch["labels"]
