"""The shapes of a model's inputs, stated or measured: as random samples, and as exporters and compilers take them."""

import functools
import importlib
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, replace
from statistics import median_low
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch

from batchwright._engine.core.errors import ArgumentError, brief, check_integer
from batchwright._engine.core.hashing import derive_keys, make_key
from batchwright._engine.rows.pad import pad
from batchwright._engine.store.store import Store
from batchwright.samples._datasets import DynamicShapeDataset, EngineData, RowSamples, batched_tensors

_BATCH = "batch"
_ADDED_SETTINGS = ("dim_names", "multiple_of")
_MEASURED_BATCHES = 31
_Entry = TypeVar("_Entry")
_TensorMaker = Callable[["InputConfig"], torch.Tensor]
_Filler = Callable[[torch.Tensor], torch.Tensor]
_DRAWS_AT_ONCE = 1024
_CPU = torch.device("cpu")


@dataclass
class InputConfig:
    """One input of a model: its smallest and largest shape, without the batch axis, and its values.

    Values lie in `[min_value, max_value)`; equal bounds give that constant. `dim_names` has a name or `None` for
    each axis, and axes of the same name get the same size, within an input and between inputs. With `multiple_of`,
    a number for all axes that vary or one for each axis, sizes are multiples of it.
    """

    min_input: Sequence[int]
    max_input: Sequence[int] | None = None
    dtype: torch.dtype = torch.float32
    kwarg_name: str | None = None
    min_value: float = 0
    max_value: float = 1
    _: KW_ONLY
    # Attributes but no fields, so that `fields`, `asdict` and `repr` give what aitune's give.
    dim_names: InitVar[Sequence[str | None] | None] = None
    multiple_of: InitVar[int | Sequence[int] | None] = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__post_init__" in vars(cls):
            cls.__post_init__ = _taking_added_settings(cls.__post_init__)  # type: ignore[method-assign]

    def __post_init__(self, dim_names: Any = None, multiple_of: Any = None) -> None:  # noqa: RUF033
        if self.max_input is None:
            self.max_input = self.min_input
        for name, value in zip(_ADDED_SETTINGS, (dim_names, multiple_of), strict=True):
            if value is not None or name not in vars(self):
                vars(self)[name] = value

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if type(other) is type(self) else NotImplemented


def _taking_added_settings(post_init: Callable[..., None]) -> Callable[..., None]:
    """Wrap a subclass's `__post_init__`, which is handed our settings but, if written for aitune, expects none."""
    parameters = list(inspect.signature(post_init).parameters.values())[1:]
    takes_any = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)

    @functools.wraps(post_init)
    def adapted(self: InputConfig, *values: Any, **named: Any) -> None:
        if (surplus := len(values) - len(parameters)) > 0 and not takes_any:
            ours = dict(zip(_ADDED_SETTINGS, values, strict=False))
            vars(self).update(ours)
            values = values[: len(ours) - surplus] + values[len(ours) :]
        post_init(self, *values, **named)

    return adapted


class ShapeProfile(NamedTuple):
    """The smallest, the most usual and the largest shape of one input, with the batch axis."""

    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]


class _Measured(ShapeProfile):
    """A measured profile. Its `config` has the input's dtype and values, and the axes that it shares with others."""

    config: InputConfig


Configs = Sequence[InputConfig] | Mapping[str, ShapeProfile]
"""Input configs, or what `measure_shapes` returned."""


class _Axis(NamedTuple):
    """One axis of an input. Its sizes run from `low` to `high`, both included, in steps of `multiple`."""

    name: str | None
    low: int
    high: int
    multiple: int = 1

    @property
    def middle(self) -> int:
        return ((self.low + self.high) // self.multiple + 1) // 2 * self.multiple


class MinMaxRandomDataset(DynamicShapeDataset):
    """Random inputs, all made at construction: dicts if the configs have a `kwarg_name`, else lists.

    `input_configs` may be what `measure_shapes` returned.
    With `include_min_max_shapes`, sample 0 has the smallest shapes and sample 1 the largest. `seed` fixes shapes and
    values; without it, one draw from torch's global generator does.
    """

    def __init__(
        self,
        num_samples: int,
        input_configs: Configs,
        include_min_max_shapes: bool = True,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        least = 2 if include_min_max_shapes else 1
        if check_integer("num_samples", num_samples, None) < least:
            raise ArgumentError(f"num_samples must be at least {least}, but it is {num_samples}.")
        _checked_axes(input_configs := _configs_of(input_configs))
        self.num_samples = num_samples
        self.input_configs = input_configs
        self.include_min_max_shapes = include_min_max_shapes
        self.is_dict = self._validate_names()
        self.seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else check_integer("seed", seed, None)
        self._shape_key, self._draws = make_key("sample shapes", self.seed), 0
        self._generator = torch.Generator().manual_seed(int(make_key("sample values", self.seed)))
        self._named_sizes: dict[str, int] | None = None  # Set while one sample is being made.
        self._drawn: list[int] = []
        # Configs can be changed, so what is worked out from them is kept only while the samples are made.
        self._inputs = {id(config): self._prepare(config) for config in input_configs}
        self.samples = self._generate_samples()
        self._inputs = {}

    @property
    def samples(self) -> list[Any]:
        """The samples. They are the dataset's items, so the two cannot disagree."""
        return self

    @samples.setter
    def samples(self, samples: Iterable[Any]) -> None:
        self[:] = samples

    def _validate_names(self) -> bool:
        return _kwarg_names(self.input_configs) is not None

    def _generate_samples(self) -> list[Any]:
        makers: list[_TensorMaker] = [self._get_min_tensor, self._get_max_tensor] if self.include_min_max_shapes else []
        makers += [self._get_tensor] * (self.num_samples - len(makers))
        generate = self._generate_sample_dict if self.is_dict else self._generate_sample_list
        return [generate(maker) for maker in makers]

    def _generate_sample_dict(self, gen_tensor_fn: _TensorMaker) -> dict[str | None, torch.Tensor]:
        names = [config.kwarg_name for config in self.input_configs]
        return dict(zip(names, self._generate_sample_list(gen_tensor_fn), strict=True))

    def _generate_sample_list(self, gen_tensor_fn: _TensorMaker) -> list[torch.Tensor]:
        self._named_sizes = {}
        try:
            return [gen_tensor_fn(config) for config in self.input_configs]
        finally:
            self._named_sizes = None

    def _get_tensor(self, cfg: InputConfig) -> torch.Tensor:
        prepared = self._inputs.get(id(cfg)) or self._prepare(cfg)
        named, shape = {} if self._named_sizes is None else self._named_sizes, []
        for name, low, high, multiple in prepared.axes:
            size = low + self._draw() % ((high - low) // multiple + 1) * multiple
            shape.append(size if name is None else named.setdefault(name, size))
        return prepared.tensor(shape)

    def _get_min_tensor(self, cfg: InputConfig) -> torch.Tensor:
        prepared = self._prepare(cfg)
        return prepared.tensor([axis.low for axis in prepared.axes])

    def _get_max_tensor(self, cfg: InputConfig) -> torch.Tensor:
        prepared = self._prepare(cfg)
        return prepared.tensor([axis.high for axis in prepared.axes])

    def _prepare(self, config: InputConfig) -> "_Input":
        return _Input(config, _axes_of(config), _filler(config, self._generator), torch.get_default_device())

    def _draw(self) -> int:
        """The next random number. They are made many at a time, and wait in reverse order."""
        if not self._drawn:
            numbers = np.arange(self._draws + _DRAWS_AT_ONCE, self._draws, -1)
            self._drawn, self._draws = derive_keys(self._shape_key, numbers).tolist(), self._draws + _DRAWS_AT_ONCE
        return self._drawn.pop()


class _Input(NamedTuple):
    """A config, checked and ready to draw from."""

    config: InputConfig
    axes: list[_Axis]
    fill: _Filler
    device: torch.device

    def tensor(self, shape: list[int]) -> torch.Tensor:
        # Values are drawn on the CPU, so that they are the same on every device.
        values = self.fill(torch.empty(size=shape, dtype=self.config.dtype, device=_CPU))
        return values if self.device == _CPU else values.to(self.device)


def _filler(config: InputConfig, generator: torch.Generator) -> _Filler:
    low, high, dtype = config.min_value, config.max_value, config.dtype
    place = f"The input {config.kwarg_name or tuple(config.min_input)!r}"
    if low > high:
        raise RuntimeError(f"{place} has min_value {low} above max_value {high}; raise max_value.")
    if dtype == torch.bool:
        # The default bounds, 0 and 1, should give both values.
        return lambda values: values.random_(int(low > 0), int(high > 0) + 1, generator=generator)
    if dtype.is_floating_point or dtype.is_complex:
        return lambda values: values.fill_(low) if low == high else _uniform(values, low, high, generator)
    first, last = (math.ceil(low), math.floor(high)) if low == high else (math.ceil(low), math.ceil(high) - 1)
    limits = torch.iinfo(dtype)
    if not limits.min <= first <= last <= limits.max:
        raise ArgumentError(
            f"{place} has values from {low} up to {high}; give a range of whole numbers that fits {dtype}, "
            f"which runs from {limits.min} to {limits.max}."
        )
    return lambda values: values.fill_(first) if first == last else values.random_(first, last + 1, generator=generator)


def _uniform(values: torch.Tensor, low: float, high: float, generator: torch.Generator | None) -> torch.Tensor:
    values.uniform_(low, high, generator=generator)
    # Older releases of torch can round a 16-bit value up to `high`.
    return values.masked_fill_(values >= high, low) if values.dtype.itemsize == 2 else values


def measure_shapes(
    data: Store | EngineData | RowSamples, batch_sizes: Iterable[int], *, opt_batch_size: int | None = None
) -> dict[str, ShapeProfile]:
    """The smallest, the usual and the largest shape of each input, from the real lengths of the data.

    `min` and `max` cover every row. `opt` is the median over 31 batches from all over the data. The result, or some
    of its entries, can stand for input configs in every function of this module.

    Args:
        data: A store, which is taken as `pad(store)`, or anything that `RowSamples` takes.
        batch_sizes: The batch sizes that the model must serve.
        opt_batch_size: The usual batch size. The default is the middle of their range.

    Examples:
        >>> measure_shapes(pad(store, 512, overflow="truncate"), [1, 32])["input_ids"].opt
    """
    rows = pad(data) if isinstance(data, Store) else data
    samples = RowSamples(rows, model="unchecked") if isinstance(rows, EngineData) else rows  # No model runs on them.
    if not isinstance(samples, RowSamples):
        raise ArgumentError(f"data is {brief(data)}; give a store, a Loader, or what pack or pad returned.")
    if (media := samples._recipe.objective.media) and media.is_chat:
        raise ArgumentError("The pictures of chats have no batch axis to measure; use samples_generator on the rows.")
    axis = _batch_axis(batch_sizes)
    size = axis.middle if opt_batch_size is None else opt_batch_size
    size = check_integer("opt_batch_size", size, axis.low, axis.high)
    whole_batches = max(len(samples) // size, 1)
    firsts = {number * whole_batches // _MEASURED_BATCHES * size for number in range(_MEASURED_BATCHES)}
    longest, shortest = samples._extremes()
    batches = [[row % len(samples) for row in range(first, first + size)] for first in firsts]
    inputs: dict[str, _Seen] = {}
    for indices in [*batches, *([index] for index in {0, *longest, *shortest})]:
        for key, tensor in batched_tensors(samples.batch(indices)).items():
            found = inputs.setdefault(key, _Seen(tensor.dtype, [], []))
            found.shapes.append(tensor.shape)
            found.extremes.extend(map(float, tensor.cpu().double().aminmax()))  # torch cannot order uint16.
    multiple, names, profiles = samples._recipe.objective.shape.multiple_of, dict[object, str](), {}
    for key, found in inputs.items():
        axes = list(zip(*(shape[1:] for shape in found.shapes), strict=True))  # Each axis's size in every batch.
        usual = (median_low(sizes[: len(batches)]) for sizes in axes)
        profiles[key] = made = _Measured((axis.low, *map(min, axes)), (size, *usual), (axis.high, *map(max, axes)))
        high = max(found.extremes)
        low = high if key.endswith("attention_mask") else min(found.extremes)  # Random masks would hide whole rows.
        if not (found.dtype.is_floating_point or found.dtype == torch.bool):
            low, high = max(low, 0), max(high, 0) + 1  # No label below 0 but -100 is valid.
        stem = key if key.isidentifier() else f"input{len(profiles)}"
        # Axes that agree in every batch are one.
        dim_names = [names.setdefault(sizes, f"{stem}_axis{number}") for number, sizes in enumerate(axes, 1)]
        multiples = [math.gcd(multiple, *sizes) for sizes in axes]
        made.config = InputConfig(
            made.min[1:], made.max[1:], found.dtype, key, low, high, dim_names=dim_names, multiple_of=multiples
        )
    return dict(profiles)


class _Seen(NamedTuple):
    """One input's dtype, its shape in each batch, and each batch's least and greatest value."""

    dtype: torch.dtype
    shapes: list[torch.Size]
    extremes: list[float]


def to_dynamic_shapes(
    input_configs: Configs, batch_sizes: Iterable[int] | None = None
) -> dict[str, dict[int, Any]] | tuple[dict[int, Any], ...]:
    """The `dynamic_shapes` of `torch.export.export`: a dict by `kwarg_name`, or a tuple for positional inputs.

    Axes of one name share a `Dim`. An axis with equal bounds is static. Measured shapes need no `batch_sizes`.
    """
    inputs, dims = _with_batch_axis(input_configs, batch_sizes), {}
    for axis in {axis for axes in inputs for axis in axes if axis.low < axis.high}:
        dim = torch.export.Dim(str(axis.name), min=axis.low // axis.multiple, max=axis.high // axis.multiple)
        dims[axis] = dim if axis.multiple == 1 else axis.multiple * dim
    return _by_input(input_configs, [{n: dims[axis] for n, axis in enumerate(axes) if axis in dims} for axes in inputs])


def to_shape_profiles(
    input_configs: Configs, batch_sizes: Iterable[int] | None = None, *, opt: Mapping[str, int] | None = None
) -> dict[str, ShapeProfile] | tuple[ShapeProfile, ...]:
    """A `ShapeProfile` for each input: a dict by `kwarg_name`, or a tuple for positional inputs.

    `opt` gives the usual size of named axes and of `"batch"`. The others get the measured one, or else the middle of
    their range.
    """
    inputs = _with_batch_axis(input_configs, batch_sizes)
    usual = _usual_sizes(input_configs, inputs, opt)
    profiles = [
        ShapeProfile(tuple(a.low for a in axes), tuple(usual[a] for a in axes), tuple(a.high for a in axes))
        for axes in inputs
    ]
    return _by_input(input_configs, profiles)


def to_aitune_shapes(
    input_configs: Configs, batch_sizes: Iterable[int] | None = None, *, opt: Mapping[str, int] | None = None
) -> dict[str, tuple[Any, ...]]:
    """aitune's `dynamic_shapes`: each input's axes as `BatchDim`, `DynamicDim` or a static size, by `kwarg_name`.

    It needs aitune 0.6, whose dimensions know no multiples. The arguments are those of `to_shape_profiles`.
    """
    inputs = _with_batch_axis(input_configs, batch_sizes)
    usual = _usual_sizes(input_configs, inputs, opt)
    if (names := _kwarg_names(_configs_of(input_configs))) is None:
        raise ArgumentError("aitune knows inputs by their names in forward; give each config a kwarg_name.")
    aitune = importlib.import_module("aitune.torch.dynamic_shapes")

    def dimension(axis: _Axis) -> Any:
        kind = aitune.BatchDim if axis.name == _BATCH else aitune.DynamicDim
        return kind(axis.name, min=axis.low, max=axis.high, opt=usual[axis]) if axis.low < axis.high else axis.low

    return {name: tuple(map(dimension, axes)) for name, axes in zip(names, inputs, strict=True)}


def _configs_of(given: Configs) -> Sequence[InputConfig]:
    if isinstance(given, Mapping) and all(isinstance(profile, _Measured) for profile in given.values()):
        return [replace(cast(_Measured, profile).config, kwarg_name=key) for key, profile in given.items()]
    if not isinstance(given, Sequence) or not all(isinstance(config, InputConfig) for config in given):
        raise ArgumentError(f"input_configs is {brief(given)}; give a list of InputConfig, or measure_shapes' result.")
    return given


def _usual_sizes(configs: Configs, inputs: list[list[_Axis]], opt: Mapping[str, int] | None) -> dict[_Axis, int]:
    by_name = {axis.name: axis for axes in inputs for axis in axes}
    usual = {axis: axis.middle for axis in by_name.values()}
    for axes, profile in zip(inputs, configs.values(), strict=True) if isinstance(configs, Mapping) else ():
        usual |= {axis: min(max(size, axis.low), axis.high) for axis, size in zip(axes, profile.opt, strict=True)}
    for name, size in (opt or {}).items():
        if (axis := by_name.get(name)) is None:
            raise ArgumentError(f"opt names the axis {brief(name)}; use one of {', '.join(map(repr, by_name))}.")
        usual[axis] = check_integer(f"opt[{name!r}]", size, axis.low, axis.high)
        if size % axis.multiple:
            raise ArgumentError(f"opt[{name!r}] is {size}; use a multiple of {axis.multiple}.")
    return usual


def _with_batch_axis(given: Configs, batch_sizes: Iterable[int] | None) -> list[list[_Axis]]:
    """The axes of every input, each with a name."""
    configs = _configs_of(given)
    if batch_sizes is None and isinstance(given, Mapping):
        batch_sizes = [shape[0] for profile in given.values() for shape in profile]
    batch = _batch_axis(batch_sizes)
    return [
        [batch, *(axis._replace(name=axis.name or f"input{index}_axis{n}") for n, axis in enumerate(axes, 1))]
        for index, axes in enumerate(_checked_axes(configs))
    ]


def _by_input(configs: Configs, entries: list[_Entry]) -> dict[str, _Entry] | tuple[_Entry, ...]:
    names = _kwarg_names(_configs_of(configs))
    return tuple(entries) if names is None else dict(zip(names, entries, strict=True))


def _batch_axis(batch_sizes: Iterable[int] | None) -> _Axis:
    given = batch_sizes if isinstance(batch_sizes, Iterable) else ()
    if not (sizes := [check_integer("A batch size", size) for size in given]):
        raise ArgumentError(f"batch_sizes is {brief(batch_sizes)}; give a list of one or more, such as [1, 8].")
    return _Axis(_BATCH, min(sizes), max(sizes))


def _checked_axes(configs: Sequence[InputConfig]) -> list[list[_Axis]]:
    """The axes of every input, once the axes that share a name are seen to share their bounds."""
    inputs = [_axes_of(config, f"input_configs[{index}]") for index, config in enumerate(configs)]
    seen: dict[str, _Axis] = {}
    for index, axes in enumerate(inputs):
        for axis in axes:
            if axis.name is not None and (first := seen.setdefault(axis.name, axis)) != axis:
                raise ArgumentError(
                    f"The axis {axis.name!r} runs from {axis.low} to {axis.high} in input_configs[{index}], but from "
                    f"{first.low} to {first.high} before; give it the same bounds and multiple everywhere."
                )
    return inputs


def _axes_of(config: InputConfig, place: str = "The input config") -> list[_Axis]:
    lows, highs = config.min_input, config.min_input if config.max_input is None else config.max_input
    if not isinstance(lows, Sequence) or not isinstance(highs, Sequence) or len(lows) != len(highs):
        raise ArgumentError(f"{place} has the shapes {brief(lows)} and {brief(highs)}; give two tuples of one rank.")
    names = vars(config).get("dim_names") or [None] * len(lows)
    if isinstance(names, str) or len(names) != len(lows):
        raise ArgumentError(f"{place} has dim_names {brief(names)}; give a tuple of {len(lows)}: a name or None each.")
    multiples = 1 if (given := vars(config).get("multiple_of")) is None else given
    if not isinstance(multiples, Sequence):
        multiples = [1 if low == high else multiples for low, high in zip(lows, highs, strict=True)]
    if len(multiples) != len(lows):
        raise ArgumentError(f"{place} has multiple_of {brief(multiples)}; give one number, or a tuple of {len(lows)}.")
    axes = []
    for number, (name, low, high, multiple) in enumerate(zip(names, lows, highs, multiples, strict=True)):
        if name is not None and not (isinstance(name, str) and name.isidentifier() and name != _BATCH):
            raise ArgumentError(f"{place} names an axis {brief(name)}; use a Python identifier other than {_BATCH!r}.")
        low = check_integer(f"{place}.min_input[{number}]", low, 0)
        high = check_integer(f"{place}.max_input[{number}]", high, low)
        multiple = check_integer(f"{place}.multiple_of", multiple)
        if low % multiple or high % multiple:
            raise ArgumentError(f"{place} runs from {low} to {high} on axis {number}; use multiples of {multiple}.")
        axes.append(_Axis(name, low, high, multiple))
    return axes


def _kwarg_names(configs: Sequence[InputConfig]) -> list[str] | None:
    """The inputs' names, or None if they are positional."""
    names = [config.kwarg_name for config in configs if config.kwarg_name is not None]
    if names and len(names) != len(configs):
        raise ArgumentError(f"All input configs must have either a kwarg_name or none, but only {names} have one.")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ArgumentError(f"Several input configs have the kwarg_name {repeated[0]!r}; give each its own.")
    return names or None
