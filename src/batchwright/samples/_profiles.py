"""Input configs in the forms that exporters and compilers take."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from batchwright._engine.core.checks import check_integer
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright.samples._configs import BATCH, Axis, InputConfig, checked_axes, kwarg_names

_Entry = TypeVar("_Entry")


class ShapeProfile(NamedTuple):
    """The smallest, the most usual and the largest shape of one input, with the batch axis."""

    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]


def to_dynamic_shapes(
    input_configs: Sequence[InputConfig], batch_sizes: Iterable[int]
) -> dict[str, dict[int, Any]] | tuple[dict[int, Any], ...]:
    """The `dynamic_shapes` of `torch.export.export`: a dict by `kwarg_name`, or a tuple for positional inputs.

    Axes of one name share a `Dim`. An axis with equal bounds is static.
    """
    inputs = _with_batch_axis(input_configs, batch_sizes)
    varying = {axis for axes in inputs for axis in axes if axis.low < axis.high}
    dims = {axis: torch.export.Dim(str(axis.name), min=axis.low, max=axis.high) for axis in varying}
    return _by_input(input_configs, [{n: dims[axis] for n, axis in enumerate(axes) if axis in dims} for axes in inputs])


def to_shape_profiles(
    input_configs: Sequence[InputConfig], batch_sizes: Iterable[int], *, opt: Mapping[str, int] | None = None
) -> dict[str, ShapeProfile] | tuple[ShapeProfile, ...]:
    """A `ShapeProfile` for each input: a dict by `kwarg_name`, or a tuple for positional inputs.

    `opt` gives the usual size of named axes and of `"batch"`. The others get the middle of their range.
    """
    inputs = _with_batch_axis(input_configs, batch_sizes)
    by_name = {axis.name: axis for axes in inputs for axis in axes}
    usual = {axis: axis.middle for axis in by_name.values()}
    for name, size in (opt or {}).items():
        if (axis := by_name.get(name)) is None:
            raise ArgumentError(f"opt names the axis {brief(name)}; use one of {', '.join(map(repr, by_name))}.")
        usual[axis] = check_integer(f"opt[{name!r}]", size, axis.low, axis.high)
    profiles = [
        ShapeProfile(tuple(a.low for a in axes), tuple(usual[a] for a in axes), tuple(a.high for a in axes))
        for axes in inputs
    ]
    return _by_input(input_configs, profiles)


def batch_axis(batch_sizes: Iterable[int]) -> Axis:
    given = batch_sizes if isinstance(batch_sizes, Iterable) else ()
    if not (sizes := [check_integer("A batch size", size) for size in given]):
        raise ArgumentError(f"batch_sizes is {brief(batch_sizes)}; give a list of one or more, such as [1, 8].")
    return Axis(BATCH, min(sizes), max(sizes))


def _with_batch_axis(configs: Sequence[InputConfig], batch_sizes: Iterable[int]) -> list[list[Axis]]:
    """Every axis gets a name; an unnamed one gets one of its own."""
    batch = batch_axis(batch_sizes)
    return [
        [batch, *(axis._replace(name=axis.name or f"input{index}_axis{n}") for n, axis in enumerate(axes, 1))]
        for index, axes in enumerate(checked_axes(configs))
    ]


def _by_input(configs: Sequence[InputConfig], entries: list[_Entry]) -> dict[str, _Entry] | tuple[_Entry, ...]:
    names = kwarg_names(configs)
    return tuple(entries) if names is None else dict(zip(names, entries, strict=True))
