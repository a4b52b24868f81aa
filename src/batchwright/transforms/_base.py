"""What the transforms share: their base class and their checks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from grain.python import MapTransform

from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.core.ragged import Array

Data = dict[str, Any]
SIDES = ("inputs", "targets")


class Transform(MapTransform):  # type: ignore[misc]
    """Subclasses are dataclasses, which compare, hash and print by their arguments."""


def get(data: Mapping[str, Any], key: str) -> Any:
    try:
        return data[key]
    except KeyError:
        raise KeyError(f"There is no {key!r} in the data; its keys are {brief(list(data), 300)}.") from None


def check_fits(name: str, value: Any, dtype: np.dtype[Any]) -> None:
    """NumPy refuses a Python int that does not fit, but wraps one of its own around in silence."""
    if dtype.kind not in "iu":
        return
    if value != int(value):
        raise ArgumentError(f"{name} is {value}, which {dtype} cannot hold; use a whole number.")
    limits = np.iinfo(dtype)
    if not limits.min <= int(value) <= limits.max:
        raise OverflowError(f"{name} is {value}, outside {dtype} ({limits.min} to {limits.max}); check the ids.")


def as_int32(name: str, values: Any) -> Array:
    """Convert token ids, refusing any that would change."""
    array = np.asarray(values)
    if array.size and not np.can_cast(array.dtype, np.int32):
        # Python ints beyond 64 bits make an array of objects.
        huge = array.dtype.kind == "O" and all(isinstance(value, int) for value in array.flat)
        whole = array.dtype.kind == "f" and np.isfinite(array).all() and (array == np.trunc(array)).all()
        if not (array.dtype.kind in "iu" or huge or whole):
            raise ArgumentError(f"{name} is {brief(values)}; token ids are whole numbers.")
        for extreme in (array.min(), array.max()):
            check_fits(f"A value of {name}", extreme, np.dtype(np.int32))
    return array.astype(np.int32, copy=False)
