"""Descriptions of the state that a gradient creator reads beside its argument, for the keys of the cache.

`WeightTracker` describes a torch module, `Captured` whatever a function can reach, and `describe` one value.
"""

import functools
import inspect
import os
import sysconfig
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from operator import itemgetter
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.core.hashing import hash_json, new_checksum

# The names that lead from a creator to a value.
Route = tuple[object, ...]
# The state is read for every row, so it must be small.
_MOST_VALUES = 5000
_MOST_DEPTH = 30
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")} | {"<frozen"})
_SAMPLED_VALUES = 256
# Where a model came from is no part of it. A classifier sets `problem_type` itself, on its first labels.
_UNKEYED_SETTINGS = ("_name_or_path", "transformers_version", "problem_type")
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_SCALARS = frozenset([str, int, float, bool, type(None)])
_NO_SETTINGS = frozenset([*vars(nn.Module()), "name_or_path"])
_NUMPY_TYPES = {torch.float64, torch.float32, torch.float16, torch.int64, torch.int32, torch.uint8, torch.bool}
_TRACKERS: "weakref.WeakSet[WeightTracker]" = weakref.WeakSet()


class WeightTracker:
    """Describes one module or one tensor. It keeps each tensor's checksum until there is a sign of change.

    `changed` names the tensors that differed when the model was last seen to change.
    """

    def __init__(self) -> None:
        self._seen: dict[int, _Seen] = {}
        self._tensors: list[list[object]] = []
        self._settings: dict[str, str] = {}
        self.changed: list[object] = []
        self._layers = _Layers({}, ())
        _TRACKERS.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightTracker, ()

    def describe(
        self, model: nn.Module, route: Route, patterns: Sequence[str] | None = None
    ) -> tuple[object, dict[Route, object]]:
        """Describe the parts of a model that `patterns` match, or all of it.

        Returns a JSON tree of weights, buffers, structure, modes and configuration, and the layers' variables.
        """
        # A tied part answers to each of its names.
        modules = dict(model.named_modules(remove_duplicate=patterns is None))
        named = list(_named_tensors(modules))
        configured = [model]
        if patterns is not None:
            counting = _matching((*modules, *(name for name, _ in named)), tuple(patterns))
            named = [(name, tensor) for name, tensor in named if name in counting]
            modules = {name: part for name, part in modules.items() if name in counting}
            configured += [part for name, part in modules.items() if name.rpartition(".")[0] not in counting]
        seen, tensors = {}, []
        for name, tensor in named:
            if id(tensor) not in seen:
                seen[id(tensor)] = known = self._look_at(tensor)
                tensors.append([name, *known.description])
        if tensors != self._tensors:
            self.changed = [now[0] for now, before in zip(tensors, self._tensors, strict=False) if now != before]
            self._tensors = tensors
        self._seen = seen
        if not self._layers.are_current(modules):
            self._layers = _Layers(modules, route)
        return [self._tensors, self._layers.describe(), *map(self._settings_of, configured)], self._layers.variables()

    def describe_tensor(self, tensor: Tensor) -> object:
        self._seen = {id(tensor): self._look_at(tensor)}
        return self._seen[id(tensor)].description

    def _look_at(self, tensor: Tensor) -> "_Seen":
        known = self._seen.get(id(tensor))
        if known is not None and known.is_current():
            return known
        _watch_optimisers()
        return _Seen.of(tensor)

    def _settings_of(self, model: nn.Module) -> str | None:
        config = getattr(model, "config", None)
        if config is None or not hasattr(config, "to_dict"):
            return None
        # `to_dict` makes a deep copy, so its result is kept for as long as the attributes print the same.
        printed = repr([type(config), getattr(config, "__dict__", None) or object()])
        if printed not in self._settings:
            settings = repr(sorted(item for item in config.to_dict().items() if item[0] not in _UNKEYED_SETTINGS))
            if " at 0x" in printed:  # Some attribute does not show its value.
                return settings
            self._settings[printed] = settings
        return self._settings[printed]


@dataclass(frozen=True, slots=True)
class _Seen:
    """A tensor as it was last seen. `sample` shows writes through `.data`, which the version in `stamp` misses."""

    tensor: Tensor
    stamp: tuple[object, ...]
    read_sample: Callable[[], object]
    sample: object
    description: list[object]

    @classmethod
    def of(cls, tensor: Tensor) -> "_Seen":
        read_sample: Callable[[], object] = functools.partial(_sample_checksum, tensor)
        if _is_plain_array(tensor):
            read_sample = _sample(tensor).numpy().tobytes  # A view, so it reads the values of the moment.
        description = [str(tensor.dtype), list(tensor.shape), tensor.requires_grad, checksum_tensor(tensor)]
        return cls(tensor, _stamp(tensor), read_sample, read_sample(), description)

    def is_current(self) -> bool:
        # The sample may be read only while the stamp says that the values lie where they did.
        return _stamp(self.tensor) == self.stamp and self.read_sample() == self.sample


class _Layers:
    """The structure, attributes and hooks of a model's layers. What only an assignment can change is read once."""

    def __init__(self, layers: dict[str, nn.Module], route: Route) -> None:
        self._layers, self._route = layers, route
        self._assigned = [dict(vars(layer)) for layer in layers.values()]
        self._kinds: list[Any] = [layer.__class__ for layer in layers.values()]
        modes = {name: layer.training for name, layer in layers.items()}
        self._structure = [list(modes.items()), list(map(_describe_class, self._kinds))]
        # torch's own layers print nothing but their attributes and parameters.
        self._printing = [
            layer
            for layer in layers.values()
            if not getattr(layer.extra_repr, "__module__", "").startswith("torch.nn.modules.")
        ]
        self._scalars: dict[Route, object] = {}
        self._mutable: list[tuple[Route, dict[str, Any], str]] = []
        self._hooks = {(name, kind): vars(layer)[kind] for name, layer in layers.items() for kind in HOOKS}
        for name, layer in layers.items():
            for key in vars(layer).keys() - _NO_SETTINGS:
                if type(value := vars(layer)[key]) in _SCALARS:
                    self._scalars[*route, name, key] = value if value == value else "nan"
                elif isinstance(value, list | tuple | dict | Tensor | str | int | float):
                    self._mutable.append(((*route, name, key), vars(layer), key))
        for kind in dict.fromkeys(self._kinds):
            self._mutable += [((*route, kind.__qualname__, key), scope, key) for scope, key in _globals_named_by(kind)]

    def are_current(self, layers: dict[str, nn.Module]) -> bool:
        with suppress(Exception):  # Arrays that were replaced cannot be compared.
            is_same = layers == self._layers and [layer.__class__ for layer in layers.values()] == self._kinds
            return is_same and list(map(vars, layers.values())) == self._assigned
        return False

    def describe(self) -> object:
        return [self._structure, [layer.extra_repr() for layer in self._printing]]

    def variables(self) -> dict[Route, object]:
        """The hooks, and the plain attributes and globals, such as a loss's `reduction`."""
        found = dict(self._scalars)
        for route, scope, key in self._mutable:
            if isinstance(value := scope.get(key), Tensor):
                found[route] = _sample_checksum(value)
            elif key in scope and _is_plain(value):
                found[route] = repr(value)
        for place, hooks in self._hooks.items() if any(self._hooks.values()) else ():
            found |= {(*self._route, *place, qualified_name(hook)): describe_callable(hook) for hook in hooks.values()}
        return found


def _stamp(tensor: Tensor) -> tuple[object, ...]:
    """The signs of change that are cheap to read."""
    version = None if tensor.is_inference() else tensor._version
    place = (tensor.data_ptr(), tensor.stride()) if tensor.layout == torch.strided else None
    return version, place, tensor.shape, tensor.dtype, tensor.requires_grad


def _sample(tensor: Tensor) -> Tensor:
    # An odd step does not keep to the same few columns.
    return tensor.detach().to_dense().reshape(-1)[:: tensor.numel() // _SAMPLED_VALUES | 1]


def _sample_checksum(tensor: Tensor) -> str:
    return checksum_tensor(_sample(tensor))


@functools.cache
def _watch_optimisers() -> None:
    """Make every optimiser step count as a change. A fused one leaves version counters alone."""

    def after_step(optimiser: torch.optim.Optimizer, *_: object) -> None:
        for tracker in list(_TRACKERS):
            for group in optimiser.param_groups:
                for parameter in group["params"]:
                    tracker._seen.pop(id(parameter), None)

    register_optimizer_step_post_hook(after_step)


def _named_tensors(modules: dict[str, nn.Module]) -> Iterator[tuple[str, Tensor]]:
    """Parameters and then buffers, as `named_parameters` and `named_buffers` give them, without two more walks."""
    for kind in ("_parameters", "_buffers"):
        for prefix, module in modules.items():
            for name, tensor in vars(module)[kind].items():
                if tensor is not None and not (kind == "_buffers" and _only_writes_buffers(module)):
                    yield f"{prefix}.{name}" if prefix else name, tensor


def _only_writes_buffers(module: nn.Module) -> bool:
    """In training mode, batch norm updates its running statistics on every call and never reads them."""
    return isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training


@functools.lru_cache(maxsize=16)
def _matching(names: tuple[str, ...], patterns: tuple[str, ...]) -> frozenset[str]:
    return frozenset(name for pattern in patterns for name in matching(names, pattern))


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """The names that a shell pattern matches, and those of all that lies within them."""
    found = [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
    if not found:
        raise ArgumentError(
            f"No parameter matches {brief(pattern)}. Use shell patterns over names such as {brief(list(names), 200)}."
        )
    return found


@functools.lru_cache(maxsize=1024)
def _describe_class(kind: type[nn.Module]) -> str:
    return f"{qualified_name(kind)} {hash_json(describe_callable(inspect.unwrap(kind.forward)))}"


def _is_plain(value: object) -> bool:
    if isinstance(value, (list, tuple, dict)):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, (str, int, float))


class Captured:
    """All that can be reached from `roots`, by the route to it. Routes in `ignored` are not followed.

    `modules` and `tensors` are left to a `WeightTracker`. If `with_values`, `values` describes the rest, and `unseen`
    is the first route to something that may change unnoticed, such as a file. Installed libraries are not looked into.
    """

    def __init__(self, roots: Mapping[str, Any], ignored: Container[Route], *, with_values: bool = False) -> None:
        self.values: dict[Route, object] = {}
        self.modules: dict[Route, nn.Module] = {}
        self.tensors: dict[Route, Tensor] = {}
        self.unseen: Route | None = None
        self._ignored, self._with_values = ignored, with_values
        self._visited: dict[int, tuple[Route, Any]] = {}
        for name, root in roots.items():
            self._visit((name,), root, ())

    def _visit(self, route: Route, value: Any, names: Sequence[str]) -> None:
        """Note one value. `names` are those in the code that led here: all that it can read from a Python module."""
        if route in self._ignored:
            return
        if isinstance(value, nn.Module):
            self.modules[route] = value
        elif isinstance(value, Tensor):
            self.tensors[route] = value
        elif len(self.values) > _MOST_VALUES or len(route) > _MOST_DEPTH or isinstance(value, os.PathLike):
            self.unseen = self.unseen or route
        elif value is None or isinstance(value, (str, int, float)):
            self.values[route] = repr(value)  # NaN must equal itself.
        elif id(value) in self._visited and not isinstance(value, ModuleType):
            self.values[route] = ["the same as", repr(self._visited[id(value)][0])]
        else:
            self._visited[id(value)] = route, value
            self._open(route, value, names)

    def _open(self, route: Route, value: Any, names: Sequence[str]) -> None:
        """Visit the parts of a function, module, class, container or object."""
        parts: Any = ()
        self.values[route] = self._with_values and describe_callable(value)
        if isinstance(value, FunctionType):
            if not value.__code__.co_filename.startswith(_LIBRARIES):
                names = _names_in(value.__code__)
                parts = _variables(value, names)
                self.unseen = self.unseen or ((*route, "open") if "open" in names else None)
            elif value.__closure__:  # A decorator may hold the user's function.
                parts = _variables(value, ())
        elif isinstance(value, MethodType):
            parts = {"self": value.__self__, "function": value.__func__}.items()
        elif isinstance(value, functools.partial):
            parts = [("function", value.func), *enumerate(value.args), *value.keywords.items()]
        elif isinstance(value, ModuleType):
            may_matter = self._with_values or not str(vars(value).get("__file__")).startswith(_LIBRARIES)
            if may_matter and value.__name__.rpartition(".")[2] not in route[:-1]:
                parts = [(name, vars(value)[name]) for name in names if name in vars(value)]
        elif isinstance(value, type):
            parts = _members(value)
        elif isinstance(value, Mapping):
            parts = value.items()
        elif isinstance(value, (list, tuple)):
            self.values[route], parts = len(value), enumerate(value)
        elif hasattr(value, "__dict__") and not inspect.isroutine(value):
            parts = [("class", type(value)), *vars(value).items()]
        elif self._with_values and not inspect.isroutine(value):
            try:
                self.values[route] = describe(value)
            except Exception:
                self.unseen = self.unseen or route
        for name, part in parts:
            self._visit((*route, name), part, names)
            if len(self.values) > _MOST_VALUES:
                self.unseen = self.unseen or route
                break


@functools.lru_cache(maxsize=256)
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant))
    return tuple(dict.fromkeys([*code.co_names, *inner]))


def _variables(function: FunctionType, names: Sequence[str]) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            yield name, cell.cell_contents
    yield from ((name, function.__globals__[name]) for name in names if name in function.__globals__)
    if function.__defaults__ or function.__kwdefaults__:
        yield "defaults", (function.__defaults__, function.__kwdefaults__)


@functools.lru_cache(maxsize=1024)
def _globals_named_by(kind: type) -> list[tuple[dict[str, Any], str]]:
    """The names in the methods of a class of the user's, each with the globals in which it is looked up."""
    methods = [member for _, member in _members(kind) if isinstance(member, FunctionType)]
    return [(method.__globals__, name) for method in methods for name in _names_in(method.__code__)]


def _members(kind: type) -> Iterator[tuple[str, Any]]:
    """The methods and attributes of the user's classes."""
    for base in kind.__mro__:
        file = getattr(inspect.getmodule(base), "__file__", None) or ""
        is_library = file.startswith(_LIBRARIES) or base.__module__.partition(".")[0] in ("builtins", "batchwright")
        for name, member in () if is_library else vars(base).items():
            if name == "__call__" or not name.startswith(("__", "_abc_")):
                inner = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
                yield f"{base.__name__}.{name}", inner


def describe(value: Any) -> object:
    """A JSON tree that is equal for equal values, in any process. Raises `TypeError` if a value hides its state."""
    if value is None or isinstance(value, (str, int, float)):
        return value
    if type(value) is list:  # The usual kinds come first, since every row's inputs are described.
        return ["list", list(map(describe, value))]
    if isinstance(value, Tensor):
        return ["tensor", str(value.dtype), list(value.shape), checksum_tensor(value)]
    if isinstance(value, Mapping):
        pairs = [(repr(describe(key)), describe(part)) for key, part in value.items()]
        return ["mapping", sorted(pairs, key=itemgetter(0))]
    if isinstance(value, CodeType):
        return _describe_code(value)
    if isinstance(value, np.ndarray | np.generic):
        content = describe(value.tolist()) if value.dtype.hasobject else checksum(value.tobytes())
        return ["array", str(value.dtype), list(value.shape), content]
    if isinstance(value, bytes | bytearray):
        return ["bytes", checksum(value)]
    if isinstance(value, Set):
        return ["set", sorted(repr(describe(part)) for part in value)]
    if isinstance(value, list | tuple):
        return [type(value).__name__, [describe(part) for part in value]]
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        return ["callable", describe_callable(value)]
    # Images, dataclasses, paths and the like say what they are made of when asked for a copy.
    # A pickle of that would not do: its bytes depend on which equal objects are also identical.
    recipe = value.__reduce_ex__(4)
    if not isinstance(recipe, str):
        recipe = [list(part) if isinstance(part, Iterator) else part for part in recipe]
    return ["object", describe(recipe)]


def describe_callable(function: Any) -> object:
    """A callable's name and bytecode, since all lambdas of one scope share a name. What it captures is left out."""
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function, "__code__", None)
    return [qualified_name(function), _describe_code(code) if isinstance(code, CodeType) else None]


@functools.lru_cache(maxsize=256)
def _describe_code(code: CodeType) -> object:
    return ["code", describe((code.co_code, code.co_consts, code.co_names))]


def qualified_name(thing: Any) -> str:
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    return f"{getattr(named, '__module__', '')}.{named.__qualname__}"


def checksum_tensor(tensor: Tensor) -> str:
    if _is_plain_array(tensor):
        return checksum(tensor.detach().numpy().data if tensor.requires_grad else tensor.numpy().data)
    flat = tensor.detach().to_dense().resolve_conj().resolve_neg().reshape(-1).cpu()
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    # NumPy is only lent the raw bytes, so every dtype works.
    return checksum(flat.view(torch.uint8).numpy().data)


def _is_plain_array(tensor: Tensor) -> bool:
    """Whether NumPy can read the tensor's memory as it lies."""
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return (
        is_dense and tensor.is_cpu and tensor.dtype in _NUMPY_TYPES and tensor.is_contiguous() and not tensor.is_neg()
    )


def checksum(*contents: bytes | bytearray | memoryview) -> str:
    running = new_checksum()
    for content in contents:
        running.update(content)
    return running.hexdigest()
