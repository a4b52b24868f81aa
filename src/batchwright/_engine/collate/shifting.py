"""Shifting by one step, as next-token targets need."""

from typing import Any

import numpy as np

from batchwright._engine.core.ragged import Array
from batchwright._engine.core.rows import Side


def shift(values: Array, towards: Side, fill: Any, axis: int = -1) -> Array:
    """Move everything one step along `axis`, into a new array. `fill` takes the place that is left empty."""
    if hasattr(values, "at"):
        return _shift_immutable(values, towards, fill, axis)
    shifted = np.empty_like(values)
    source, target = values.swapaxes(axis, 0), shifted.swapaxes(axis, 0)
    if towards == "left":
        target[:-1], target[-1:] = source[1:], fill
    else:
        target[1:], target[:1] = source[:-1], fill
    return shifted


def _shift_immutable(values: Any, towards: Side, fill: Any, axis: int) -> Array:
    """A JAX array stays one, on its devices or under tracing."""
    step, empty = (-1, slice(-1, None)) if towards == "left" else (1, slice(1))
    rolled = values.__array_namespace__().roll(values, step, axis)
    shifted: Array = rolled.at[(slice(None),) * (axis % values.ndim) + (empty,)].set(fill)
    return shifted
