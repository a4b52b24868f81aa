"""`CalibrationSet`: chosen rows, and their batches."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from batchwright._engine.collate.padding import pad_flat, real_mask
from batchwright._engine.core.checks import check_integer
from batchwright._engine.core.contents import IGNORE
from batchwright._engine.core.errors import ArgumentError
from batchwright._engine.core.ragged import Array, Ragged

LABEL = "label"
TOKEN_MASK = "token_mask"


@dataclass(frozen=True, eq=False, repr=False)
class CalibrationSet:
    """Rows in memory, from `sample_windows` or `sample_documents`. `rows[i]` is a dict of unpadded arrays.

    Row `i` starts at token `starts[i]` of the store's document `documents[i]`. `stats` counts what was chosen and
    what could not be.
    """

    _columns: dict[str, Ragged]
    _pad_id: int
    documents: Array
    starts: Array
    stats: dict[str, int]

    def __len__(self) -> int:
        return len(self.documents)

    def __getitem__(self, index: int) -> dict[str, Array]:
        row = range(len(self))[index]
        return {name: column[row].copy() for name, column in self._columns.items()}

    def __repr__(self) -> str:
        return f"<CalibrationSet of {len(self):,} rows, {self.stats['tokens']:,} tokens>"

    def batches(
        self,
        batch_size: int = 8,
        *,
        sort: bool = True,
        width: int | None = None,
        labels: bool = False,
        supervised_only: bool = False,
    ) -> list[dict[str, torch.Tensor]]:
        """Every row once, as keyword arguments for a model, padded on the right to the longest in each batch.

        Args:
            sort: Longest rows first, so that little is padded and a batch too large for memory fails at once.
            width: Pad every batch to this width.
            labels: Add `labels`: each document's class or score if the store has a `label` column, else the
                unshifted ids, with -100 on padding and unsupervised tokens.
            supervised_only: Add `token_mask`, the store's loss mask, so that the collectors skip prompts and
                template tokens. The model still sees them.
        """
        batch_size = check_integer("batch_size", batch_size)
        lengths = self._columns["input_ids"].lengths
        if width is not None:
            width = check_integer("width", width, int(lengths.max()))
        if supervised_only and "loss_mask" not in self._columns:
            raise ArgumentError("supervised_only=True needs a store with a loss mask, such as chats; leave it out.")
        order = np.argsort(-lengths, kind="stable") if sort else np.arange(len(self))
        groups = np.split(order, range(batch_size, len(self), batch_size))
        return [self._batch(rows, width or int(lengths[rows].max()), labels, supervised_only) for rows in groups]

    def _batch(self, rows: Array, width: int, labels: bool, supervised_only: bool) -> dict[str, torch.Tensor]:
        columns = {name: column.take(rows) for name, column in self._columns.items()}
        lengths = columns["input_ids"].lengths.tolist()

        def padded(name: str, fill: int) -> Any:
            return pad_flat(columns[name].values, lengths, width, fill, dtype=np.int64)

        batch = {"input_ids": padded("input_ids", self._pad_id)}
        batch["attention_mask"] = real_mask(lengths, width).astype(np.int64)
        if "token_type_ids" in columns:
            batch["token_type_ids"] = padded("token_type_ids", 0)
        supervised = padded("loss_mask", 0) if "loss_mask" in columns else batch["attention_mask"]
        if supervised_only:
            batch[TOKEN_MASK] = supervised
        if labels and LABEL in columns:
            firsts = columns[LABEL].values[columns[LABEL].offsets[:-1]]
            batch["labels"] = firsts if firsts.dtype.kind == "f" else firsts.astype(np.int64)
        elif labels:
            batch["labels"] = np.where(supervised, batch["input_ids"], IGNORE)
        return {name: torch.from_numpy(array) for name, array in batch.items()}
