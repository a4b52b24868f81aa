"""Making a batch class known to JAX and, where it is installed, to flax's serialization."""

import dataclasses
import importlib
from contextlib import suppress
from typing import Any, TypeVar

import jax

T = TypeVar("T", bound=type)


def registered(batch_class: T) -> T:
    """Every field of the dataclass is a leaf."""
    # JAX 0.4 does not find the fields itself.
    jax.tree_util.register_dataclass(batch_class, [field.name for field in dataclasses.fields(batch_class)], [])
    # A flax that does not fit the installed JAX fails with an AttributeError, and nobody can be using it.
    with suppress(ImportError, AttributeError):
        _register_with(importlib.import_module("flax.serialization"), batch_class)
    return batch_class


def _register_with(serialization: Any, batch_class: type) -> None:
    def to_state(batch: Any) -> Any:
        return serialization.to_state_dict(batch._fields())

    def from_state(batch: Any, state: Any) -> Any:
        return batch.replace(**serialization.from_state_dict(batch._fields(), state))

    serialization.register_serialization_state(batch_class, to_state, from_state)
