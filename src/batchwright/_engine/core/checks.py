"""Checks of arguments and optional dependencies."""

import importlib.util
import numbers
from collections.abc import Collection

from batchwright._engine.core.errors import ArgumentError, MissingExtraError, brief


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ArgumentError(f"{name} is {brief(value)}; use one of {', '.join(map(repr, choices))}.")


def check_integer(name: str, value: object, minimum: int | None = 1, maximum: int | None = None) -> int:
    """Return `value` as a Python int, so that NumPy's integers never reach JSON."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentError(f"{name} is {brief(value)}; use a whole number.")
    number = int(value)
    if minimum is not None and number < minimum:
        raise ArgumentError(f"{name} is {number}; use {minimum} or more.")
    if maximum is not None and number > maximum:
        raise ArgumentError(f"{name} is {number}; use {maximum} or less.")
    return number


def require(feature: str, extra: str, *modules: str) -> None:
    """Raise, with the install command, unless the top-level `modules` are installed."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise MissingExtraError(f"{feature} needs {module}. Install it with: pip install 'batchwright[{extra}]'")
