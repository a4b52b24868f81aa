"""Stacking: values of one shape into a batch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from batchwright._engine.collate.padding import is_tensor

if TYPE_CHECKING:
    import torch

_WIDENED = {"b": "bool", "i": "int64", "u": "int64", "f": "float32", "c": "complex64"}


def stack_tensors(values: Sequence[Any]) -> "torch.Tensor":
    """Stack tensors or NumPy arrays on a new first axis. Tensors never pass through NumPy."""
    import torch

    return torch.stack(list(values)) if is_tensor(values[0]) else torch.from_numpy(np.stack(values))


def stack_numbers(values: Sequence[Any]) -> "torch.Tensor":
    """Stack numbers, or nested lists of them, into a bool, int64 or float32 tensor. Listed tensors keep their dtype."""
    import torch

    leaf: Any = values
    while isinstance(leaf, list | tuple) and leaf:
        leaf = leaf[0]
    if is_tensor(leaf):
        return stack_tensors([value if is_tensor(value) else stack_numbers(value) for value in values])
    array = np.asarray(values)
    if array.dtype.kind == "U":
        raise ValueError("text cannot become a tensor")
    if array.dtype.kind not in _WIDENED:
        raise TypeError("only numbers that fit 64 bits can become a tensor")
    return torch.from_numpy(array.astype(_WIDENED[array.dtype.kind], copy=False))
