"""Attention masks for users' own models."""

import sys
from typing import Any

import numpy as np

from batchwright._engine.collate.padding import is_tensor


def block_diagonal_mask(segment_ids: Any, *, causal: bool = True) -> Any:
    """A boolean `(rows, 1, width, width)` mask: true where a query may attend to a key.

    Takes and gives NumPy, torch or JAX arrays, under `jit` too. Padding attends to padding, so no softmax is empty.
    """
    mask = segment_ids[..., None, :, None] == segment_ids[..., None, None, :]
    if not causal:
        return mask
    width = segment_ids.shape[-1]
    if is_tensor(segment_ids):
        columns = sys.modules["torch"].arange(width, device=segment_ids.device)
    else:
        columns = (np if isinstance(segment_ids, np.ndarray) else segment_ids.__array_namespace__()).arange(width)
    return mask & (columns[:, None] >= columns)
