"""One key of a batch: its rows checked and joined back to back, in one conversion."""

import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.core.ragged import Array

Flat = Array | torch.Tensor


def lengths_of(name: str, rows: Sequence[Any]) -> list[int]:
    lengths = []
    for index, row in enumerate(rows):
        if isinstance(row, list | tuple | range):
            lengths.append(len(row))
            continue
        shape: Sequence[int] = getattr(row, "shape", ())
        if len(shape) == 1:
            lengths.append(shape[0])
        else:
            found = f"has the shape {tuple(shape)}" if shape else f"is {brief(row)}"
            raise ArgumentError(f"{name} of row {index} {found}; give a 1-D tensor, array or list.")
    return lengths


def join(name: str, rows: Sequence[Any]) -> Flat:
    """A tensor if any row is one, else an array. Lists get the dtype that `torch.tensor` would give them."""
    kinds = set(map(type, rows))
    if kinds <= {list, tuple, range}:
        return _join_lists(name, rows)
    # An empty row may have any dtype, which must not decide that of the others.
    if kinds == {np.ndarray} and all(row.dtype.kind in "biuf" for row in rows):
        return np.concatenate([row for row in rows if len(row)] or rows)
    tensors = rows if kinds == {torch.Tensor} else _as_tensors(name, rows)
    try:
        return torch.cat([row for row in tensors if row.numel()] or list(tensors))
    except RuntimeError as error:
        raise ArgumentError(f"The rows of {name} cannot be joined ({error}); give them one device and dtype.") from None


def check_whole(name: str, values: Flat) -> None:
    if len(values) and (values.dtype.kind == "f" if isinstance(values, np.ndarray) else values.is_floating_point()):
        raise ArgumentError(f"{name} holds {values.dtype} values; token ids are integers.")


def check_fill(name: str, fill: float, values: Flat) -> None:
    """torch would round or wrap a fill that its dtype cannot hold."""
    if fill == 0:
        return
    dtype = torch.from_numpy(np.empty(0, values.dtype)).dtype if isinstance(values, np.ndarray) else values.dtype
    if dtype.is_floating_point or dtype.is_complex:
        return
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    if not (low <= fill <= high and fill == int(fill)):
        raise ArgumentError(f"The padding value of {name} is {fill}, which {dtype} cannot hold; give another.")


def _join_lists(name: str, rows: Sequence[Any]) -> Array:
    # `bytes` and `struct` read Python's integers faster than NumPy does, and refuse floats where it would round them.
    kind: type = type(next((row[0] for row in rows if row), None))
    with suppress(struct.error, TypeError, ValueError):
        if kind is bool:
            flags = np.frombuffer(b"".join(map(bytes, rows)), np.uint8)
            return flags.astype(bool if flags.max() <= 1 else np.int64)
        if kind is not np.bool_:  # In older NumPy, these pass for integers.
            return np.frombuffer(b"".join([struct.Struct(f"{len(row)}q").pack(*row) for row in rows]), np.int64)
    values = np.concatenate([_as_array(name, index, row) for index, row in enumerate(rows) if row])
    return values.astype(np.float32) if values.dtype.kind == "f" else values


def _as_array(name: str, index: int, row: Any) -> Array:
    with suppress(ValueError, TypeError, RuntimeError):
        array = np.array(row)
        if array.ndim == 1 and array.dtype.kind in "biuf":
            return array
    raise ArgumentError(f"{name} of row {index} is {brief(row)}; give a 1-D sequence of numbers.")


def _as_tensors(name: str, rows: Sequence[Any]) -> list[torch.Tensor]:
    device = next((row.device for row in rows if isinstance(row, torch.Tensor)), None)
    return [
        row if isinstance(row, torch.Tensor) else torch.from_numpy(_as_array(name, index, row)).to(device)
        for index, row in enumerate(rows)
    ]
