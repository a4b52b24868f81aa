"""Describing inputs and functions by value, as JSON trees to hash."""

import functools
import json
from collections.abc import Iterator, Mapping, Set
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

import numpy as np
import torch

from batchwright._engine.core.hashing import new_checksum

_NUMPY_TYPES = {torch.float64, torch.float32, torch.float16, torch.int64, torch.int32, torch.uint8, torch.bool}


def is_plain_array(tensor: torch.Tensor) -> bool:
    """Whether NumPy can read its memory as it lies."""
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return (
        is_dense and tensor.is_cpu and tensor.dtype in _NUMPY_TYPES and tensor.is_contiguous() and not tensor.is_neg()
    )


def checksum_tensor(tensor: torch.Tensor) -> str:
    if is_plain_array(tensor):
        return _checksum(tensor.detach().numpy().data if tensor.requires_grad else tensor.numpy().data)
    flat = tensor.detach().to_dense().resolve_conj().resolve_neg().reshape(-1).cpu()
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    # NumPy is only lent the raw bytes, so every dtype works.
    return _checksum(flat.view(torch.uint8).numpy().data)


def _checksum(content: bytes | bytearray | memoryview) -> str:
    checksum = new_checksum()
    checksum.update(content)
    return checksum.hexdigest()


def qualified_name(thing: Any) -> str:
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    return f"{getattr(named, '__module__', '')}.{named.__qualname__}"


def describe_callable(function: Any) -> object:
    """Its name, and its bytecode, since all lambdas of one scope share a name. Not what it captures."""
    while isinstance(function, functools.partial):
        function = function.func
    return [qualified_name(function), describe(getattr(function, "__code__", None))]


@functools.lru_cache(maxsize=256)
def _describe_code(code: CodeType) -> object:
    return ["code", describe((code.co_code, code.co_consts, code.co_names))]


def describe(value: Any) -> object:
    """Equal values give equal trees, in any process. Raises `TypeError` for a value with no readable state."""
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, torch.Tensor):
        return ["tensor", str(value.dtype), list(value.shape), checksum_tensor(value)]
    if isinstance(value, CodeType):
        return _describe_code(value)
    if isinstance(value, np.ndarray | np.generic):
        content = describe(value.tolist()) if value.dtype.hasobject else _checksum(value.tobytes())
        return ["array", str(value.dtype), list(value.shape), content]
    if isinstance(value, bytes | bytearray):
        return ["bytes", _checksum(value)]
    if isinstance(value, Mapping):
        pairs = [(json.dumps(describe(key)), describe(part)) for key, part in value.items()]
        return ["mapping", sorted(pairs, key=lambda pair: pair[0])]
    if isinstance(value, Set):
        return ["set", sorted(json.dumps(describe(part)) for part in value)]
    if isinstance(value, list | tuple):
        return [type(value).__name__, [describe(part) for part in value]]
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        return ["callable", describe_callable(value)]
    # Images, dataclasses, paths and the like say what they are made of when asked for a copy.
    # A pickle of that would not do: its bytes depend on which equal objects are also identical.
    recipe = value.__reduce_ex__(4)
    if not isinstance(recipe, str):
        recipe = [list(part) if isinstance(part, Iterator) else part for part in recipe]
    return ["object", describe(recipe)]
