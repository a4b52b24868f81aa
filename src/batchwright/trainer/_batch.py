"""A batch that knows which of its rows count."""

from dataclasses import dataclass
from typing import Any

import torch

from batchwright._engine.batch.tasks import Task
from batchwright._engine.batch.whole import LABEL_MASK
from batchwright._engine.core.contents import IDS, IGNORE
from batchwright._engine.loading.batches import ROW_MASK


@dataclass(frozen=True)
class Tally:
    """`is_real` is false for a filler row. `is_scored` comes with labels that are scores or vectors.

    `targets` is what the batch's loss is the mean over: labels, labelled rows, rows or pairs.
    """

    task: Task
    packed: bool
    targets: int
    is_real: torch.Tensor
    is_scored: torch.Tensor | None


class FedBatch(dict[str, Any]):
    """The model's inputs. The tally is no key, since every key reaches the model."""

    tally: Tally

    @classmethod
    def of(cls, given: dict[str, Any], task: Task, *, packed: bool) -> "FedBatch":
        """`given` has all its rows, and their masks. Filler stays only where its labels keep it out of the loss."""
        if task != "causal" and not packed:
            given = _rows(given, given[ROW_MASK], sides=2 if task == "preference" else 1)
        batch = cls(given)
        is_real, is_labelled = batch.pop(ROW_MASK), batch.pop(LABEL_MASK, None)
        if task == "preference":
            targets = (batch["segment_ids"].amax(1) if packed else is_real).sum() // 2
        elif is_labelled is not None:
            targets = is_labelled.sum()
        elif "labels" in batch:
            targets = batch.get("shift_labels", batch["labels"]).ne(IGNORE).sum()
        else:
            targets = is_real.sum()
        has_scores = is_labelled is not None and batch["labels"].is_floating_point()
        batch.tally = Tally(task, packed, int(targets), is_real, is_labelled if has_scores else None)
        return batch

    def for_loss(self) -> dict[str, Any]:
        """Inputs whose loss is the mean over the targets. Without targets it is some finite number."""
        if self.tally.is_scored is not None:
            # The losses for scores and vectors have no value that they ignore.
            return _rows(self, self.tally.is_scored)
        if not self.tally.targets and "labels" in self:
            return {**self, "labels": torch.zeros_like(self["labels"])}
        return dict(self)

    def without_filler(self, outputs: torch.Tensor) -> torch.Tensor:
        """Of what a model or a loss gave for this batch. A padded pair's two rows come one after the other."""
        tally = self.tally
        is_real, has_pairs = tally.is_real.to(outputs.device), tally.task == "preference"
        if has_pairs and tally.packed and outputs.shape[:2] != self[IDS].shape:
            return outputs  # One for each pair, even if there are as many pairs as rows.
        if len(outputs) != len(is_real):
            return outputs if is_real.any() else outputs[:0]
        if has_pairs and not tally.packed:
            return torch.stack(outputs[is_real].tensor_split(2), dim=1).flatten(0, 1)
        return outputs[is_real]


def _rows(batch: dict[str, Any], kept: torch.Tensor, sides: int = 1) -> dict[str, Any]:
    """A model cannot run on no rows, and all ranks must run it. So if none is kept, the first of each side stays."""
    if kept.all():
        return dict(batch)
    rows = kept if kept.any() else slice(None, None, len(kept) // sides)
    return {key: values[rows] for key, values in batch.items()}
