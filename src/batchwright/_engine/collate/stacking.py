"""Stacking: values of one shape into a batch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from batchwright._engine.collate.padding import is_tensor

if TYPE_CHECKING:
    import torch


def stack_tensors(values: Sequence[Any]) -> "torch.Tensor":
    """Stack tensors or NumPy arrays on a new first axis. Tensors never pass through NumPy."""
    import torch

    return torch.stack(list(values)) if is_tensor(values[0]) else torch.from_numpy(np.stack(values))
