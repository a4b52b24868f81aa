"""`InputConfig`, and the checks that a list of them must pass before it is used."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass
from typing import Any, NamedTuple

import torch

from batchwright._engine.core.checks import check_integer
from batchwright._engine.core.errors import ArgumentError, brief

BATCH = "batch"


@dataclass
class InputConfig:
    """One input of a model: its smallest and largest shape, without the batch axis, and its values.

    Values lie in `[min_value, max_value)`; equal bounds give that constant. `dim_names` has a name or `None` for
    each axis, and axes of the same name get the same size, within an input and between inputs.
    """

    min_input: Sequence[int]
    max_input: Sequence[int] | None = None
    dtype: torch.dtype = torch.float32
    kwarg_name: str | None = None
    min_value: float = 0
    max_value: float = 1
    _: KW_ONLY
    # An attribute but no field, so that `fields`, `asdict` and `repr` give what aitune's give.
    dim_names: InitVar[Sequence[str | None] | None] = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__post_init__" in vars(cls):
            cls.__post_init__ = _taking_dim_names(cls.__post_init__)  # type: ignore[method-assign]

    def __post_init__(self, dim_names: Sequence[str | None] | None = None) -> None:  # noqa: RUF033
        if self.max_input is None:
            self.max_input = self.min_input
        if dim_names is not None or "dim_names" not in vars(self):
            vars(self)["dim_names"] = dim_names

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if type(other) is type(self) else NotImplemented


def _taking_dim_names(post_init: Callable[..., None]) -> Callable[..., None]:
    """A dataclass hands `dim_names` to `__post_init__`, which a subclass written for aitune does not expect."""
    parameters = list(inspect.signature(post_init).parameters.values())[1:]
    takes_any = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)

    @functools.wraps(post_init)
    def adapted(self: InputConfig, *values: Any, **named: Any) -> None:
        if len(values) > len(parameters) and not takes_any:
            vars(self)["dim_names"], values = values[0], values[1:]
        post_init(self, *values, **named)

    return adapted


class Axis(NamedTuple):
    """Both bounds are included."""

    name: str | None
    low: int
    high: int

    @property
    def middle(self) -> int:
        return (self.low + self.high + 1) // 2


def axes_of(config: InputConfig, place: str = "The input config") -> list[Axis]:
    lows, highs = config.min_input, config.min_input if config.max_input is None else config.max_input
    if not isinstance(lows, Sequence) or not isinstance(highs, Sequence) or len(lows) != len(highs):
        raise ArgumentError(f"{place} has the shapes {brief(lows)} and {brief(highs)}; give two tuples of one rank.")
    names = vars(config).get("dim_names") or [None] * len(lows)
    if isinstance(names, str) or len(names) != len(lows):
        raise ArgumentError(f"{place} has dim_names {brief(names)}; give a tuple of {len(lows)}: a name or None each.")
    axes = []
    for number, (name, low, high) in enumerate(zip(names, lows, highs, strict=True)):
        if name is not None and not (isinstance(name, str) and name.isidentifier() and name != BATCH):
            raise ArgumentError(f"{place} names an axis {brief(name)}; use a Python identifier other than {BATCH!r}.")
        low = check_integer(f"{place}.min_input[{number}]", low, 0)
        axes.append(Axis(name, low, check_integer(f"{place}.max_input[{number}]", high, low)))
    return axes


def checked_axes(configs: Sequence[InputConfig]) -> list[list[Axis]]:
    """The axes of every input, once the axes that share a name are seen to share their bounds."""
    if not isinstance(configs, Sequence) or not all(isinstance(config, InputConfig) for config in configs):
        raise ArgumentError(f"input_configs is {brief(configs)}; give a list of InputConfig.")
    inputs = [axes_of(config, f"input_configs[{index}]") for index, config in enumerate(configs)]
    seen: dict[str, Axis] = {}
    for index, axes in enumerate(inputs):
        for axis in axes:
            if axis.name is not None and (first := seen.setdefault(axis.name, axis)) != axis:
                raise ArgumentError(
                    f"The axis {axis.name!r} runs from {axis.low} to {axis.high} in input_configs[{index}], but from "
                    f"{first.low} to {first.high} before; give it the same bounds everywhere."
                )
    return inputs


def kwarg_names(configs: Sequence[InputConfig]) -> list[str] | None:
    """The inputs' names, or None if they are positional."""
    names = [config.kwarg_name for config in configs if config.kwarg_name is not None]
    if names and len(names) != len(configs):
        raise ArgumentError(f"All input configs must have either a kwarg_name or none, but only {names} have one.")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ArgumentError(f"Several input configs have the kwarg_name {repeated[0]!r}; give each its own.")
    return names or None
