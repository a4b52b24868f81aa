"""Cache keys: everything that can be seen to decide a gradient."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.core.hashing import hash_json
from batchwright.gradients._model import ModelGradients, autocast_dtypes
from batchwright.gradients._values import describe, describe_callable
from batchwright.gradients._weights import WeightTracker

_FORMAT = 1


def owner_of(creator: Any) -> Any:
    """The object of a bound method; otherwise the callable itself."""
    return creator.__self__ if inspect.ismethod(creator) else creator


def opaque_part(creator: Any) -> Any:
    """The callable whose state no key can cover, if there is one."""
    owner = owner_of(creator)
    if not isinstance(owner, ModelGradients):
        return None if isinstance(owner, nn.Module) else creator
    if type(owner).__call__ is not ModelGradients.__call__:
        return creator
    custom = owner.criterion if owner.loss is None else owner.loss
    is_plain_function = inspect.isfunction(custom) and not custom.__closure__
    return None if is_plain_function or isinstance(custom, nn.Module) else custom


def creator_key(creator: Any, weights: WeightTracker) -> str:
    owner = owner_of(creator)
    tree = [_FORMAT, describe_callable(creator), list(map(str, autocast_dtypes()))]
    if isinstance(owner, ModelGradients):
        tree += [weights.describe(owner.model), owner.names, *map(_describe_loss, (owner.loss, owner.criterion))]
    elif isinstance(owner, nn.Module):
        tree += [weights.describe(owner), describe_callable(owner.forward)]
    return hash_json(tree)


def _describe_loss(loss: Any) -> object:
    if isinstance(loss, nn.Module):
        # Torch's losses keep their settings, such as `reduction`, in plain attributes.
        plain = {name: value for name, value in vars(loss).items() if isinstance(value, str | int | float)}
        return [WeightTracker().describe(loss), plain]
    defaults = [getattr(loss, name, None) for name in ("__defaults__", "__kwdefaults__")]
    return [describe_callable(loss), _describe("A default argument of the loss", defaults)]


def side_keys(batch: Mapping[str, Any], fields: Sequence[str], sides: Sequence[str], shared: object) -> dict[str, str]:
    """For each side, a hash of its inputs, the key fields and `shared`."""
    if missing := [field for field in fields if field not in batch]:
        raise KeyError(f"cache_key_fields names {missing}, which the batch lacks. It has {brief(list(batch), 200)}.")
    common = [_describe("cache_version", shared), [_describe(repr(field), batch[field]) for field in fields]]
    return {side: hash_json([common, _describe(repr(side), batch[side])]) for side in sides}


def _describe(place: str, value: object) -> object:
    try:
        return describe(value)
    except (TypeError, RecursionError) as error:
        raise ArgumentError(
            f"{place} cannot be part of a cache key ({error}). "
            "Use tensors, arrays and plain data, or set use_cached_gradients=False."
        ) from error
