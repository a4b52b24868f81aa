"""Following a model's weights without reading them all for every row."""

import functools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from batchwright.gradients._values import checksum_tensor, qualified_name

_SAMPLED_VALUES = 256
# Where a model came from is no part of it. A classifier sets `problem_type` itself, on its first labels.
_UNKEYED_SETTINGS = ("_name_or_path", "transformers_version", "problem_type")
_TRACKERS: "weakref.WeakSet[WeightTracker]" = weakref.WeakSet()


@dataclass(frozen=True, slots=True)
class _Seen:
    tensor: torch.Tensor
    stamp: tuple[object, ...]
    checksum: str


class WeightTracker:
    """Keeps a checksum of each tensor, and takes it again only on a sign of change."""

    def __init__(self) -> None:
        self._seen: dict[int, _Seen] = {}
        _TRACKERS.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightTracker, ()

    def describe(self, model: nn.Module) -> object:
        """Weights, buffers, structure, modes and configuration, as a JSON tree."""
        _watch_optimisers()
        modules = dict(model.named_modules())
        seen, tensors = {}, []
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if _is_only_written(modules[name.rpartition(".")[0]], tensor):
                continue
            stamp, known = _stamp(tensor), self._seen.get(id(tensor))
            if known is None or known.stamp != stamp:
                known = _Seen(tensor, stamp, checksum_tensor(tensor))
            seen[id(tensor)] = known
            tensors.append([name, str(tensor.dtype), list(tensor.shape), tensor.requires_grad, known.checksum])
        self._seen = seen
        layers = [[name, qualified_name(part), part.extra_repr(), part.training] for name, part in modules.items()]
        return [tensors, layers, _settings(model)]

    def forget(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            self._seen.pop(id(tensor), None)


def _stamp(tensor: torch.Tensor) -> tuple[object, ...]:
    """What is cheap to read. The sample is for writes through `.data`, which the version counter misses."""
    version = None if tensor.is_inference() else tensor._version
    dense = tensor.detach().to_dense()
    # An odd step does not keep to the same few columns.
    sample = dense.reshape(-1)[:: tensor.numel() // _SAMPLED_VALUES | 1]
    return version, dense.data_ptr(), dense.stride(), tensor.dtype, checksum_tensor(sample)


def _is_only_written(owner: nn.Module, tensor: torch.Tensor) -> bool:
    """In training mode, batch norm updates its running statistics on every call and never reads them."""
    is_statistic = isinstance(owner, nn.modules.batchnorm._BatchNorm) and not isinstance(tensor, nn.Parameter)
    return is_statistic and owner.training


def _settings(model: nn.Module) -> str | None:
    config = getattr(model, "config", None)
    if config is None or not hasattr(config, "to_dict"):
        return None
    return repr(sorted((key, value) for key, value in config.to_dict().items() if key not in _UNKEYED_SETTINGS))


@functools.cache
def _watch_optimisers() -> None:
    """Fused optimisers leave version counters alone, and a step may change too few values for the sample to see."""

    def after_step(optimiser: torch.optim.Optimizer, *_: object) -> None:
        for tracker in list(_TRACKERS):
            for group in optimiser.param_groups:
                tracker.forget(group["params"])

    register_optimizer_step_post_hook(after_step)
