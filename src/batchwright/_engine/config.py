"""`from_config`: a whole run from one YAML file, whose keys are the API's own names."""

from __future__ import annotations

import difflib
import glob
import inspect
import os
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import NoneType
from typing import Any, get_args

import yaml

from batchwright._engine.core.errors import ArgumentError, BatchwrightWarning, brief, check_choice, is_url
from batchwright._engine.loader.loader import Loader
from batchwright._engine.objectives.denoising import MaskedLM, SpanCorruption
from batchwright._engine.order.mixture import Mixture, Stage, mix
from batchwright._engine.order.shuffle import BlockShuffle
from batchwright._engine.prepare.prepare import prepare
from batchwright._engine.rows.dataset import Dataset, rows_of
from batchwright._engine.rows.pack import pack
from batchwright._engine.rows.pad import pad, windows
from batchwright._engine.store.open import open_store
from batchwright._engine.store.store import Store, concat, documents_of

Function = Callable[..., Any]

_STORES: dict[str, Function] = {"prepare": prepare, "open": open_store}
_VIEWS: dict[str, Function] = {
    name: getattr(Store, name) for name in ("deduplicate", "decontaminate", "select", "split")
}
_ROWS: dict[str, Function] = {"pack": pack, "pad": pad, "windows": windows}
# For an argument that takes objects, their classes.
_CLASSES: dict[str, dict[str, Function]] = {
    "shuffle": {"BlockShuffle": BlockShuffle},
    "objective": {"MaskedLM": MaskedLM, "SpanCorruption": SpanCorruption},
}
_PATHS = ("inputs", "out", "path", "media_roots")
_PATHS_OR_NAMES = ("tokenizer", "processor", "chat_template")
_ONLY_FOR_TRAINING = ("steps", "tokens", "drop_last", "shuffle_within_batch", "allow_changes")

_UNQUOTED = "unquoted"
_STANDARD_TAG = "tag:yaml.org,2002:"
_NULLS = ("", "~", "null", "Null", "NULL")
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WHOLE = re.compile(r"[-+]?[0-9][0-9_]*")
_OTHER_BASE = re.compile(r"0x[0-9a-fA-F]+|0o[0-7]+|0b[01]+")
_DECIMAL = re.compile(r"[-+]?([0-9][0-9_]*\.?[0-9_]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def from_config(path: str | os.PathLike[str], *, held_out: bool = False, **overrides: Any) -> Loader:
    """The loader that a YAML file describes. Stores that are missing are prepared, and paths count from the file.

    Args:
        path: A file with the keys `tokenizer`, `sources`, `mix` and `loader`.
        held_out: Give one unshuffled epoch of what each source's last `split` holds out.
        overrides: Arguments of `Loader` in place of the file's, such as `model`, `mesh` or `device`.

    Examples:
        >>> loader = bw.from_config("run.yaml", model=model)
    """
    check_choice("held_out", held_out, (False, True))
    config = RunConfig(path)
    options = dict(config.loader.arguments)
    if held_out:
        options = {name: value for name, value in options.items() if name not in _ONLY_FOR_TRAINING}
        sizes = options.get("global_batch_size")
        options |= {"shuffle": False, "global_batch_size": max(sizes.values()) if isinstance(sizes, dict) else sizes}
    if overrides.keys() & {"steps", "tokens"}:
        options |= {"steps": None, "tokens": None}
    data = config.held_out_rows() if held_out else config.data()
    loader: Loader = _Call(Loader, options | overrides, config.loader.place)(data)
    return loader


class RunConfig:
    """A run's file, read into calls. All keys are checked first, so that no mistake waits behind hours of preparing."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser()
        top = _as_section(_read(self._path), "The file", str(path))
        top.check_keys("the file", ("tokenizer", "sources", "mix", "loader"), required=["sources"])
        self._defaults = {"tokenizer": top["tokenizer"]} if "tokenizer" in top else {}
        sources = top.section("sources")
        self._sources = {name: self._source(sources.section(name)) for name in sources}
        if not sources or (len(sources) > 1 and "mix" not in top):
            raise ArgumentError(f"{sources.place}: there are {len(sources)} sources; give one, or several and a mix.")
        self._mix = self._call("mix", mix, top.section("mix")) if "mix" in top else None
        self.loader = self._call("loader", Loader, top.section("loader"), may_lack=["global_batch_size"])

    def data(self) -> Dataset | Mixture:
        datasets = {name: source.rows(source.view()) for name, source in self._sources.items()}
        data: Dataset | Mixture = self._mix(datasets) if self._mix else next(iter(datasets.values()))
        return data

    def held_out_rows(self) -> Dataset:
        sources = [source for source in self._sources.values() if source.last_split]
        if not sources:
            raise ArgumentError(
                f"{self._path} holds nothing out. Add {{split: {{held_out: 0.01}}}} to a source's view."
            )
        datasets: list[Dataset] = [source.rows(source.view(held_out=True)) for source in sources]
        return _joined(datasets, [source.rows for source in sources]) if len(datasets) > 1 else datasets[0]

    def _source(self, section: _Section) -> _Source:
        section.check_keys("a source", (*_STORES, "view", *_ROWS))
        steps = section.get("view") or []
        views = [self._named_call(step, _VIEWS, section.place_of("view")) for step in _as_list(steps)]
        return _Source(self._one_of(section, _STORES), views, self._one_of(section, _ROWS))

    def _one_of(self, section: _Section, functions: Mapping[str, Function]) -> _Call:
        if len(names := [name for name in functions if name in section]) != 1:
            raise ArgumentError(f"{section.place}: give exactly one of {', '.join(functions)}.")
        return self._call(names[0], functions[names[0]], section.section(names[0]))

    def _named_call(self, value: Any, functions: Mapping[str, Function], place: str) -> _Call:
        """Read a call from a bare name, or from `{name: arguments}`."""
        section = _as_section(_Section({value: None}, place) if isinstance(value, str) else value, "A step", place)
        section.check_keys("this place", functions)
        return self._one_of(section, functions)

    def _call(self, name: str, function: Function, section: _Section, may_lack: Collection[str] = ()) -> _Call:
        """Check a section's keys, which are the function's own arguments, less the one that an earlier step gives."""
        parameters = dict(inspect.signature(function).parameters)
        for earlier in ("self", "store", "datasets", "data"):
            parameters.pop(earlier, None)
        takes_defaults = function is prepare and not section.get("processor")  # A processor has its tokenizer.
        given = {**self._defaults, **section} if takes_defaults else dict(section)
        required = [key for key, p in parameters.items() if p.default is p.empty and key not in {*given, *may_lack}]
        section.check_keys(name, parameters, required)
        arguments = {key: self._argument(parameters[key], value, section.place_of(key)) for key, value in given.items()}
        return _Call(function, arguments, section.place)

    def _argument(self, parameter: inspect.Parameter, given: Any, place: str) -> Any:
        """A value of the file as the function takes it. Where only text will do, `2024` and `1.10` stay text."""
        key = parameter.name
        if key == "stages":
            return [self._call("a stage", Stage, _as_section(item, "A stage", place))() for item in _as_list(given)]
        if key == "other":
            return self._named_call(given, _STORES, place)
        if key in _PATHS or key in _PATHS_OR_NAMES:
            return self._from_folder(key, given)
        value = _typed(given, as_text=_takes_only_text(parameter.annotation))
        if key in _CLASSES and isinstance(value, str | dict):
            return self._named_call(given, _CLASSES[key], place)()
        if key == "global_batch_size" and isinstance(value, dict):
            sizes = {_scalar(step): size for step, size in value.items()}
            if len(sizes) < len(value):
                raise ArgumentError(f"{place}: global_batch_size gives a step twice in {list(value)}; remove one.")
            return sizes
        return value

    def _from_folder(self, key: str, value: Any) -> Any:
        """Make paths count from the file's folder."""
        folder = self._path.parent
        if isinstance(value, list):
            return [self._from_folder(key, item) for item in value]
        value = _typed(value, as_text=isinstance(value, str))  # Records in place of files keep their numbers.
        if not isinstance(value, str) or is_url(value):
            return value
        exists = os.path.exists(folder / value)  # noqa: PTH110 (a template's text may be too long for a path)
        if key in _PATHS_OR_NAMES:
            return str(folder / value) if exists else value
        is_glob = key == "inputs" and glob.escape(value) != value and not exists
        return str(Path(glob.escape(str(folder)) if is_glob else folder, Path(value).expanduser()))


@dataclass(frozen=True)
class _Call:
    """A function with its arguments from the file. Those that are calls themselves are made first."""

    function: Function
    arguments: dict[str, Any]
    place: str

    def __call__(self, *first: Any) -> Any:
        arguments = {key: value() if isinstance(value, _Call) else value for key, value in self.arguments.items()}
        try:
            inspect.signature(self.function).bind(*first, **arguments)
        except TypeError as error:
            raise ArgumentError(f"{self.place}: {self.function.__name__} {error}.") from None
        try:
            return self.function(*first, **arguments)
        except ArgumentError as error:
            raise ArgumentError(f"{self.place}: {error}") from None


@dataclass(frozen=True)
class _Source:
    store: _Call
    views: list[_Call]
    rows: _Call

    @property
    def last_split(self) -> _Call | None:
        return next((view for view in reversed(self.views) if view.function is Store.split), None)

    def view(self, *, held_out: bool = False) -> Store:
        store: Store = self.store()
        for view in self.views:
            made = view(store)
            store = made[held_out and view is self.last_split] if view.function is Store.split else made
        return store


def _joined(datasets: list[Dataset], calls: list[_Call]) -> Dataset:
    """One dataset of the documents that these hold. A long one is split if any source splits, and else truncated."""
    cutting = [
        (call, choice)
        for choice, count in (("split", "split_documents"), ("truncate", "truncated_documents"))
        for dataset, call in zip(datasets, calls, strict=True)
        if dataset.stats[count] and rows_of(dataset).overflow.choice == choice and call.function is not windows
    ]
    call, choice = cutting[0] if cutting else (calls[0], None)
    arguments = call.arguments | ({"overflow": choice} if choice else {})
    if any(other.arguments.get("method") != "concat" for other in calls):
        arguments.pop("method", None)
    with warnings.catch_warnings(action="ignore", category=BatchwrightWarning):  # Each has warned of its cuts.
        joined: Dataset = replace(call, arguments=arguments)(concat([_not_dropped(dataset) for dataset in datasets]))
    return joined


def _not_dropped(dataset: Dataset) -> Store:
    if not dataset.stats["dropped_documents"]:
        return dataset.store
    overflow, store = rows_of(dataset).overflow, dataset.store
    return store.select(overflow.measure(documents_of(store), range(len(store))) <= overflow.length)


class _Section(dict[str, Any]):
    """A mapping of the file, which knows where it and each of its keys stand."""

    def __init__(self, items: Mapping[str, Any], place: str, places: Mapping[str, str] | None = None) -> None:
        super().__init__(items)
        self.place, self._places = place, places or {}

    def place_of(self, key: str) -> str:
        return self._places.get(key, self.place)

    def section(self, key: str) -> _Section:
        return _as_section(self.get(key), key, self.place_of(key))

    def check_keys(self, owner: str, known: Collection[str], required: Collection[str] = ()) -> None:
        for key in self:
            if key not in known:
                close = difflib.get_close_matches(key, known, 1)
                fix = f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(known) or 'none'}."
                raise ArgumentError(f"{self.place_of(key)}: {owner} has no key {brief(key)}. {fix}")
        if missing := [key for key in required if key not in self]:
            raise ArgumentError(f"{self.place}: {owner} needs the key {missing[0]!r}.")


class _Unquoted(str):
    """A scalar without quotation marks. Whether it is a number, a boolean or text depends on what it is given for."""


class _Composer(yaml.BaseLoader):
    """Tags each unquoted scalar alike. PyYAML's own types would make `1e9` text, `010` eight and the key `no` false."""


_Composer.add_implicit_resolver(_UNQUOTED, re.compile(""), None)


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            node = yaml.compose(file, _Composer)
        return node and _content_of(node)
    except (OSError, RecursionError) as error:
        raise ArgumentError(f"The config {path} cannot be read: {error}") from None
    except yaml.YAMLError as error:
        step = "Give one YAML document in UTF-8, with quotation marks around a value that begins with a sign such as *."
        raise ArgumentError(f"The config {path} cannot be read: {error}\n{step}") from None


def _content_of(node: yaml.Node) -> Any:
    """A `_Section`, a list, a text, an `_Unquoted` or None."""
    tag = node.tag.removeprefix(_STANDARD_TAG)
    if isinstance(node, yaml.MappingNode) and tag == "map":
        return _section_of(node)
    if isinstance(node, yaml.SequenceNode) and tag == "seq":
        return [_content_of(item) for item in node.value]
    if isinstance(node, yaml.ScalarNode) and tag == "str":
        return node.value
    if isinstance(node, yaml.ScalarNode) and tag in (_UNQUOTED, "int", "float", "bool", "null"):
        return None if node.value in _NULLS else _Unquoted(node.value)
    raise ArgumentError(f"{_place_of(node)}: the tag {brief(tag)} cannot be read; give a plain value.")


def _section_of(node: yaml.MappingNode) -> _Section:
    """Keys are text. Under `<<`, the first section that has a key gives it, unless this one does."""
    items: dict[str, Any] = {}
    places: dict[str, str] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise ArgumentError(f"{_place_of(key)}: a key is no name. Put a text with braces in quotation marks.")
        if key.value in items:
            raise ArgumentError(f"{_place_of(key)}: the key {brief(key.value)} is given twice; remove one.")
        items[key.value], places[key.value] = _content_of(value), _place_of(key)
    for given in _as_list(items.pop("<<", [])):
        merged = _as_section(given, "<<", places["<<"])
        items, places = merged | items, {key: merged.place_of(key) for key in merged} | places
    return _Section(items, _place_of(node), places)


def _place_of(node: yaml.Node) -> str:
    return f"{node.start_mark.name}, line {node.start_mark.line + 1}"


def _as_section(value: Any, what: str, place: str) -> _Section:
    if value is not None and not isinstance(value, _Section):
        raise ArgumentError(f"{place}: {what} is {brief(value)}; give keys with their values, as in {{key: value}}.")
    return _Section({}, place) if value is None else value


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _typed(value: Any, *, as_text: bool) -> Any:
    """The file's content in plain types. Unless `as_text`, what is unquoted becomes a number or a boolean if it can."""
    if isinstance(value, dict):
        return {key: _typed(item, as_text=as_text) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item, as_text=as_text) for item in value]
    if isinstance(value, _Unquoted):
        return str(value) if as_text else _scalar(str(value))
    return value


def _scalar(text: str) -> Any:
    """Numbers are those of YAML 1.2, with underscores. Booleans are PyYAML's, so that `no` is never taken for true."""
    if _WHOLE.fullmatch(text):
        return int(text.replace("_", ""))
    if _OTHER_BASE.fullmatch(text):
        return int(text, 0)
    if _DECIMAL.fullmatch(text):
        return float(text.replace("_", ""))
    if text.lower() in (".inf", "+.inf", "-.inf", ".nan"):
        return float(text.replace(".", ""))
    return _WORDS.get(text.lower(), text)


def _takes_only_text(annotation: Any) -> bool:
    """Whether all that it holds is text, as in `Sequence[str] | None`."""
    inner = [kind for kind in get_args(annotation) if kind is not NoneType]
    return all(map(_takes_only_text, inner)) if inner else annotation is str
