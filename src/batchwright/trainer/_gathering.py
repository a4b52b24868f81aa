"""Gathering from ranks that hold different numbers of rows."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import recursively_apply

from batchwright.trainer._batch import FedBatch


def gather_real_rows(gather: Callable[[Any], Any], batch: FedBatch, outputs: Any) -> Any:
    """All ranks' outputs for one global batch, in its order. `gather` is accelerate's, which needs equal shapes."""

    def gather_one(tensor: torch.Tensor) -> Any:
        if tensor.ndim == 0:
            return gather(tensor)
        own = batch.without_filler(tensor)
        counts = gather(torch.tensor([len(own)], device=own.device)).tolist()
        if len(counts) == 1:
            return own
        padded = torch.cat([own, own.new_zeros(max(counts) - len(own), *own.shape[1:])])
        by_rank = gather(padded).tensor_split(len(counts))
        return torch.cat([rows[:count] for rows, count in zip(by_rank, counts, strict=True)])

    return recursively_apply(gather_one, outputs)
