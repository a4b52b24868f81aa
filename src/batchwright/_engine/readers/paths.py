"""Fields inside objects and lists, named by a path such as `meta.text`, `answers[0]` or `instances[].output`.

Records are flattened, so that each path is an ordinary column to all that follows.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import msgspec

from batchwright._engine.core.counters import Count, Counters
from batchwright._engine.core.errors import brief
from batchwright._engine.readers.base import Records, column_key

_STEP = re.compile(r"\[(-?\d{1,18}|\*?)\]|\.([^.\[]+)")
_PATH = re.compile(rf"(?P<root>[^.\[]+)(?:{_STEP.pattern})+")
_INDEX = re.compile(r"-?\d{1,18}")
_ABSENT = object()


@dataclass(frozen=True, slots=True)
class _Step:
    """A step of a path. `key` is a name, an index, or empty for each item of a list. `before` leads up to it."""

    key: str
    before: str


@dataclass(frozen=True, slots=True)
class _Walk:
    """How far the path `name` has been followed. Only a column's path may make several records of one."""

    name: str
    is_column: bool
    steps: tuple[_Step, ...]
    value: Any = None


class NestedFields:
    """Flattens records along those names of `columns` and `metadata` that are paths.

    A column's path through a list gives a record for each item. The fields that lie beside a column's path become
    columns too, so that they are accounted for like any other.
    """

    def __init__(self, columns: Iterable[str] = (), metadata: Iterable[str] = ()) -> None:
        named = dict.fromkeys(metadata, False) | dict.fromkeys(columns, True)
        self._named = set(map(column_key, named))
        self._walks = [_Walk(name, is_column, steps) for name, is_column in named.items() if (steps := _steps(name))]
        self._passed = {_plain(step.before) for walk in self._walks if walk.is_column for step in walk.steps}
        self._taken = self._passed | {_plain(name) for name, is_column in named.items() if is_column}

    def apply(self, records: Records, counters: Counters) -> Records:
        if not self._walks:
            return records
        values: list[Any] = []
        numbers: list[int] = []
        for record, number in zip(records.values, records.numbers, strict=True):
            try:
                flat = self._flatten(record) if isinstance(record, dict) else [record]
            except ValueError as error:
                counters.reject(number, str(error))
                continue
            counters.count(Count.EMPTY_RECORDS, not flat)
            values += flat
            numbers += [number] * len(flat)
        return replace(records, values=values, numbers=numbers)

    def apply_to_sample(self, sample: list[Any]) -> list[Any]:
        """The sample, flattened and without its bad records, which the job will report. Unchanged if all are bad."""
        records = Records(sample, [0] * len(sample), 0)
        return list(self.apply(records, Counters(lambda number, reason: None)).values) or sample

    def _flatten(self, record: dict[Any, Any]) -> list[dict[Any, Any]]:
        walks, flat = [], dict(record)
        for walk in self._walks:
            root = _matching_key(record, walk.steps[0].before)
            # A column may have a dot in its name.
            if root is not _ABSENT and _matching_key(record, walk.name) is _ABSENT:
                walks.append(_Walk(walk.name, walk.is_column, walk.steps, record[root]))
                if walk.is_column and column_key(root) not in self._named:
                    flat.pop(root, None)
        return list(self._follow(walks, flat))

    def _follow(self, walks: list[_Walk], flat: dict[Any, Any]) -> Iterator[dict[Any, Any]]:
        waiting = [at_list for walk in walks if (at_list := self._advance(walk, flat))]
        lists = {walk.name: walk.value for walk in waiting if walk.is_column}
        if not lists:
            yield flat | {walk.name: self._gathered(walk) for walk in waiting}
            return
        lengths = {name: len(items) for name, items in lists.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"lists that are read side by side differ in length: {brief(lengths, 200)}")
        opened = {_plain(walk.steps[0].before) for walk in waiting if walk.is_column}
        for index in range(max(lengths.values())):
            items = [_entered(walk, index) if _plain(walk.steps[0].before) in opened else walk for walk in waiting]
            yield from self._follow(items, dict(flat))

    def _gathered(self, walk: _Walk) -> list[Any]:
        """The values of metadata that lies in a separate list."""
        return [next(self._follow([_entered(walk, at)], {})).get(walk.name) for at in range(len(walk.value))]

    def _advance(self, walk: _Walk, flat: dict[Any, Any]) -> _Walk | None:
        """Put the path's value into `flat`, or stop at a list of which it means each item."""
        value = walk.value
        for place, step in enumerate(walk.steps):
            value = _container(value)
            if isinstance(value, dict):
                if walk.is_column:
                    flat |= self._not_taken({f"{step.before}.{key}": item for key, item in value.items()})
                if (key := _matching_key(value, step.key)) is _ABSENT:
                    return None
                value = value[key]
            elif isinstance(value, list | tuple):
                if not _INDEX.fullmatch(step.key):
                    return _Walk(walk.name, walk.is_column, walk.steps[place:], value)
                if walk.is_column:
                    flat |= self._others(value, step.before)
                value = value[int(step.key)] if -len(value) <= int(step.key) < len(value) else None
            elif value is not None:
                if walk.is_column:
                    flat[step.before] = value
                return None
        flat[walk.name] = value
        return None

    def _not_taken(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if _plain(name) not in self._taken}

    def _others(self, items: Sequence[Any], path: str) -> dict[str, Any]:
        """The first item of a list that no path has chosen, as a column that stands for all such items."""
        for index, item in enumerate(items):
            if self._taken.isdisjoint(_plain(f"{path}[{at}]") for at in (index, index - len(items))):
                return {f"{path}[{index}]": item}
        return {}


def root_of(name: str) -> str:
    """The column in which a path begins."""
    path = _PATH.fullmatch(name)
    return path["root"] if path else name


def with_roots(wanted: Iterable[str]) -> set[str]:
    """These `column_key`s, and those of the columns that their paths begin in."""
    return {name for key in wanted for name in (key, root_of(key))}


def leaves(record: Mapping[Any, Any], depth: int = 4, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The path and value of each field, for advice. A list of objects is judged by its first."""
    for key, value in record.items():
        if depth and isinstance(value, list) and value and isinstance(value[0], dict):
            yield from leaves(value[0], depth - 1, f"{prefix}{key}[].")
        elif depth and isinstance(value, dict):
            yield from leaves(value, depth - 1, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _steps(name: str) -> tuple[_Step, ...]:
    if (path := _PATH.fullmatch(name)) is None:
        return ()
    found = _STEP.finditer(name, path.end("root"))
    return tuple(_Step(step[2] or step[1].strip("*"), name[: step.start()]) for step in found)


def _entered(walk: _Walk, index: int) -> _Walk:
    """The walk at one item of its list. A name that met a list is still to be looked up."""
    return _Walk(walk.name, walk.is_column, walk.steps if walk.steps[0].key else walk.steps[1:], walk.value[index])


@lru_cache(maxsize=1024)
def _plain(path: str) -> str:
    """One spelling for all paths to a field."""
    dotted = re.sub(r"\[(-?\d+)\]", r".\1", path).replace("[]", "").replace("[*]", "")
    return column_key(dotted.replace(".-", ".~"))  # A column's key has no hyphens, and -1 is not 1.


def _matching_key(record: Mapping[Any, Any], name: str) -> Any:
    if name in record:
        return name
    key = column_key(name)
    return next((present for present in record if column_key(present) == key), _ABSENT)


def _container(value: Any) -> Any:
    """The value as a dict or list, if it is JSON text in a table's cell or an array from pandas."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(value)
    return value.tolist() if hasattr(value, "tolist") else value
