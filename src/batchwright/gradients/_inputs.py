"""Getting one side of a batch ready for a model."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from batchwright._engine.core.errors import ArgumentError, brief

# How many axes these inputs have in a batch.
_BATCHED_RANKS = {"input_ids": 2, "pixel_values": 4}


def moved(value: Any, device: torch.device) -> Any:
    """`value` in new containers, with its tensors on `device`."""
    if isinstance(value, torch.Tensor):
        # Autograd refuses tensors that were made in inference mode, but takes their copies.
        return value.to(device, copy=value.is_inference())
    if isinstance(value, Mapping):
        return {key: moved(part, device) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(moved(part, device) for part in value)
    return value


def as_model_inputs(side: Any) -> dict[str, Any]:
    """Give `side` exactly one batch axis: a lone item has none, and stacked tokenizer outputs have two."""
    if not isinstance(side, dict):
        raise ArgumentError(
            f"A side is {brief(side)}; give a mapping of the model's keyword arguments, "
            "or give ModelGradients a loss(model, side)."
        )
    tensors = {key: value for key, value in side.items() if isinstance(value, torch.Tensor)}
    main = next((key for key in _BATCHED_RANKS if key in tensors), None)
    if main is None:
        return side
    surplus = tensors[main].ndim - _BATCHED_RANKS[main]
    if surplus == -1:
        return side | {key: tensor[None] for key, tensor in tensors.items()}
    if surplus == 1 and tensors[main].shape[1] == 1:
        return side | {key: tensor.squeeze(1) for key, tensor in tensors.items() if tensor.ndim > 1}
    return side


def without_labels(side: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in side.items() if key != "labels"}


def differ_only_in_labels(sides: Sequence[Mapping[str, Any]]) -> bool:
    first, *others = map(without_labels, sides)
    return all(first.keys() == other.keys() and all(_same(first[key], other[key]) for key in first) for other in others)


def _same(one: object, other: object) -> bool:
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return one.dtype == other.dtype and torch.equal(one, other)
    return one is other
