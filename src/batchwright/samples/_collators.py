"""Collators that stack and never pad. The first sample decides how the whole batch is treated."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from batchwright._engine.collate.stacking import stack_numbers, stack_tensors
from batchwright._engine.core.errors import ArgumentError, brief

_Stacker = Callable[[list[Any]], torch.Tensor]


def is_args_and_kwargs(value: object) -> bool:
    return isinstance(value, Sequence) and len(value) == 2 and isinstance(value[1], Mapping)


def default_data_collator(batch: Sequence[Any]) -> Any:
    """Collate tensors, strings or lists into a list, mappings into a dict, and `(args, kwargs)` pairs into a pair."""
    first = batch[0]
    if isinstance(first, torch.Tensor):
        return [_stack("position 0", list(batch), torch.stack)]
    if is_args_and_kwargs(first):
        arguments = [args if isinstance(args, list | tuple) else [args] for args, _ in batch]
        return _list_data_collator(arguments), _map_data_collator([kwargs for _, kwargs in batch])
    if isinstance(first, str):
        return _list_data_collator([[sample] for sample in batch])
    if isinstance(first, list | tuple):
        return _list_data_collator(batch)
    if isinstance(first, Mapping):
        return _map_data_collator(batch)
    raise ArgumentError(
        f"Unsupported sample {brief(first)} of type {type(first).__name__}; "
        "give a tensor, a string, a list, a tuple or a mapping, or pass a collate_fn to DataLoaderFactory."
    )


def _list_data_collator(features: Sequence[Sequence[Any]]) -> list[Any]:
    """One entry for each position: a stacked tensor, or a list of strings."""
    width = len(features[0])
    for index, sample in enumerate(features):
        if len(sample) != width:
            raise ArgumentError(f"Sample {index} of the batch has {len(sample)} entries and the first has {width}.")
    columns: list[Any] = []
    for position, first in enumerate(features[0]):
        values = [sample[position] for sample in features]
        if isinstance(first, str):
            columns.append(values)
        elif isinstance(first, torch.Tensor | np.ndarray):
            columns.append(_stack(f"position {position}", values, stack_tensors))
        else:
            raise ArgumentError(
                f"Unsupported value {brief(first)} of type {type(first).__name__} at position {position}; "
                "give a tensor, a NumPy array or a string, or pass a collate_fn to DataLoaderFactory."
            )
    return columns


def _map_data_collator(features: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """One entry for each key that has a value in the first sample. `label` or `label_ids` becomes `labels`."""
    first, batch = features[0], dict[str, Any]()
    for key, stacker in (("label", _stack_label), ("label_ids", _stack_label_ids)):
        if first.get(key) is not None:
            batch["labels"] = _stack(f"key {key!r}", [sample[key] for sample in features], stacker)
            break
    for key, value in first.items():
        if value is None or key in ("label", "label_ids"):
            continue
        values = [sample[key] for sample in features]
        if isinstance(value, str):
            batch[key] = values
        elif isinstance(value, Mapping):
            batch[key] = {inner: [nested[inner] for nested in values] for inner in value}
        else:
            stacker = stack_tensors if isinstance(value, torch.Tensor | np.ndarray) else stack_numbers
            batch[key] = _stack(f"key {key!r}", values, stacker)
    return batch


def _stack(place: str, values: list[Any], stacker: _Stacker) -> torch.Tensor:
    """Say where stacking failed, and keep the kind of error, which callers catch."""
    try:
        return stacker(values)
    except (RuntimeError, ValueError, TypeError) as error:
        kind = next(kind for kind in (RuntimeError, ValueError, TypeError) if isinstance(error, kind))
        raise kind(
            f"Cannot stack {place}, which starts with {brief(values[0])}: {str(error).rstrip('.')}. Give numbers of "
            "one shape, put samples of different shapes in a DynamicShapeDataset, or pass a collate_fn."
        ) from error


def _stack_label(values: list[Any]) -> torch.Tensor:
    if isinstance(values[0], torch.Tensor):
        values = [torch.as_tensor(value).reshape(()) for value in values]
    labels = stack_numbers(values)
    return labels.float() if labels.is_floating_point() else labels.long()


def _stack_label_ids(values: list[Any]) -> torch.Tensor:
    if isinstance(values[0], torch.Tensor):
        return stack_tensors(values)
    labels = stack_numbers(values)
    if not labels.is_floating_point():
        return labels.long()
    starts_whole = isinstance(values[0], list | tuple) and len(values[0]) > 0 and isinstance(values[0][0], int)
    # The first value decides, unless that would cut off a fraction.
    return labels.long() if starts_whole and not labels.frac().any() else labels.float()
