"""The label of a pair, seen from its other side."""

from typing import Any

import numpy as np
import torch


def _invert_numeric_label(label: Any) -> Any:
    """Swap -1 and 1, with 0 as neutral. A tensor or array that holds any other value is left whole."""
    if isinstance(label, list | tuple):
        inverted = map(_invert_numeric_label, label)
        return type(label)(*inverted) if hasattr(label, "_fields") else type(label)(inverted)
    if isinstance(label, torch.Tensor):
        return _negated(label if label.dtype.is_signed else label.long(), otherwise=label)
    if isinstance(label, np.ndarray | np.generic) and label.dtype.kind in "biuf":
        return _negated(label.astype(np.int64) if label.dtype.kind in "bu" else label, otherwise=label)
    if isinstance(label, int | float) and label in (-1, 0, 1):
        return -label
    return label


def _negated(values: Any, otherwise: Any) -> Any:
    return -values if ((values == -1) | (values == 0) | (values == 1)).all() else otherwise
