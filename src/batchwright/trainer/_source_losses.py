"""The training loss of each source of a mixture."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from batchwright._engine.core.contents import IGNORE
from batchwright._engine.core.errors import ArgumentError

ROW_SOURCES = "row_sources"  # The key under which a `Feed` gives each row's source.


class SourceLosses:
    """Sums each source's next-token cross-entropy and its targets, from the logits that training computes anyway."""

    def __init__(self, names: Sequence[str], device: torch.device) -> None:
        self._names = names
        self._totals = torch.zeros(2, len(names), device=device)

    @contextmanager
    def watching(self, model: torch.nn.Module, batch: dict[str, Any]) -> Iterator[None]:
        """For one training step. It takes the rows' sources out of `batch`."""
        sources, targets = batch.pop(ROW_SOURCES), _targets_of(batch)
        hook = model.register_forward_hook(lambda _model, _inputs, outputs: self._add(outputs, targets, sources))
        try:
            yield
        finally:
            hook.remove()

    def take(self, accelerator: Any) -> dict[str, float]:
        """The mean on all ranks since the last call, of the sources that had targets. Every rank must call it."""
        losses, counts = accelerator.reduce(self._totals, "sum").tolist()
        self._totals.zero_()
        return {
            f"loss_{name}": loss / count for name, loss, count in zip(self._names, losses, counts, strict=True) if count
        }

    @torch.no_grad()
    def _add(self, outputs: Any, targets: torch.Tensor, sources: Sequence[int]) -> None:
        logits = outputs.get("logits") if isinstance(outputs, Mapping) else None
        if logits is None or logits.shape[:-1] != targets.shape:
            raise ArgumentError(
                "log_source_losses needs the logits of every token, and the model did not return them. "
                "Switch off any fused or chunked loss, or leave log_source_losses out."
            )
        targets = targets.to(logits.device)
        # Row by row, so that only one row's logits are held in float32.
        for own_logits, own_targets, source in zip(logits, targets, sources, strict=True):
            loss = torch.nn.functional.cross_entropy(own_logits.float(), own_targets, reduction="sum")
            self._totals[:, source] += torch.stack([loss, own_targets.ne(IGNORE).sum()]).to(self._totals.device)


def _targets_of(batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    if "shift_labels" in batch:
        return batch["shift_labels"]
    return torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORE)
