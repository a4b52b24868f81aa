"""Types and checks for the arguments of `prepare`."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from batchwright._engine.core.errors import ArgumentError, brief


class LoadedTokenizer(Protocol):
    """A tokenizer of transformers, or of tokenizers."""

    def get_vocab(self) -> Any: ...


def as_names(name: str, given: object) -> tuple[str, ...]:
    is_ordered = not isinstance(given, str | bytes | Mapping | set | frozenset)
    names = tuple(given) if is_ordered and isinstance(given, Iterable) else None
    if names is None or not all(isinstance(own, str) for own in names):
        raise ArgumentError(f"{name} is {brief(given)}; give a list of names.")
    if repeated := [own for own, count in Counter(names).items() if count > 1]:
        raise ArgumentError(f"{name} holds {brief(repeated[0])} twice; give each name once.")
    return tuple(map(str, names))


def as_dict(name: str, given: Mapping[str, Any] | None, value_type: Any = object) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(
        isinstance(key, str) and isinstance(value, value_type) for key, value in given.items()
    ):
        # Storage options hold keys and passwords, and messages end up in logs.
        shown = f"a {type(given).__name__}" if name == "storage_options" else brief(given)
        raise ArgumentError(f"{name} is {shown}; give a dict from names to values.")
    return dict(given)
