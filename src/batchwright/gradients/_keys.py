"""Cache keys: everything that can be seen to decide a gradient."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from batchwright._engine.core.errors import ArgumentError, brief, warn
from batchwright._engine.core.hashing import hash_json
from batchwright.gradients._model import ModelGradients, autocast_dtypes
from batchwright.gradients._values import describe, describe_callable
from batchwright.gradients._weights import WeightTracker

_FORMAT = 1
_MISSES_BEFORE_WARNING = 3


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


def module_of(creator: Any) -> nn.Module | None:
    """The module whose weights decide a creator's gradients."""
    owner = owner_of(creator)
    return owner.model if isinstance(owner, ModelGradients) else owner if isinstance(owner, nn.Module) else None


class CreatorKeys:
    """Hashes a creator's state, and notices when rows keep missing the cache although they were read before."""

    def __init__(self) -> None:
        self._weights = WeightTracker()
        self._last: tuple[object, str] = None, ""
        self._rows_read: set[int] = set()
        self._misses_running = 0
        self._has_warned = False

    def __call__(self, creator: Any, patterns: Sequence[str] | None) -> str:
        owner = owner_of(creator)
        tree = [_FORMAT, describe_callable(creator), list(map(str, autocast_dtypes()))]
        if isinstance(owner, ModelGradients):
            losses = map(_describe_loss, (owner.loss, owner.criterion))
            tree += [self._weights.describe(owner.model, patterns), owner.names, *losses]
        elif isinstance(owner, nn.Module):
            tree += [self._weights.describe(owner, patterns), describe_callable(owner.forward)]
        last = self._last
        if tree != last[0]:
            self._last = last = tree, hash_json(tree)
        return last[1]

    def note_read(self, indices: Sequence[int], is_hit: bool) -> None:
        row = hash(tuple(indices))
        self._misses_running = 0 if is_hit else self._misses_running + (row in self._rows_read)
        self._rows_read.add(row)
        if self._misses_running == _MISSES_BEFORE_WARNING and not self._has_warned:
            self._has_warned = True
            cause = (
                f"These weights keep changing: {brief(self._weights.changed, 200)}. If the gradients do not depend on "
                "them, name the parts that they do depend on in cache_weights."
                if self._weights.changed
                else "The inputs or the model's modes differ from read to read, or the entries are not kept."
            )
            warn(f"The gradient cache keeps missing rows that were read before. {cause}")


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
