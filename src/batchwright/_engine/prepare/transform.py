"""The user's function from a record to a record, on its way to the workers and at work there."""

import inspect
import pickle
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from batchwright._engine.core.counters import Count, Counters
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.readers.base import Records

RecordFunction = Callable[[Any], Mapping[str, Any] | None]


@dataclass(frozen=True)
class Transform:
    """The pickled function. Every process runs a copy, so a job does the same with any number of workers.

    `folder` is where the function's own imports may lie, as in a notebook.
    """

    pickled: bytes = field(repr=False)
    version: str | None
    folder: str | None

    @classmethod
    def of(cls, function: object, version: object) -> "Transform | None":
        if version is not None and (not isinstance(version, str) or function is None):
            raise ArgumentError(f"transform_version is {brief(version)}; give a string, together with a transform.")
        if function is None:
            return None
        if not callable(function):
            raise ArgumentError(f"transform is {brief(function)}; give a function that takes a record and returns one.")
        here = str(Path.cwd())
        return cls(_pickled(function), version, here if {"", here} & set(sys.path) else None)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.pickled, self.version, self.folder)

    def apply(self, records: Records, counters: Counters, *, shared: bool) -> Records:
        """Transform a batch. `shared` says that the records are the user's objects, which must not change."""
        given = map(_copied, records.values) if shared else records.values
        kept = list(self._results(zip(records.numbers, given, strict=True), counters))
        return replace(records, numbers=[number for number, _ in kept], values=[record for _, record in kept])

    def _results(self, records: Iterable[tuple[int, Any]], counters: Counters) -> Iterator[tuple[int, dict[str, Any]]]:
        """Run the function on numbered records. One that gives no result is counted, or rejected."""
        function = self._function
        for number, record in records:
            try:
                result = function(record)
            except MemoryError:
                raise
            except Exception as error:
                counters.reject(number, f"the transform raised {_describe(error)}")
                continue
            if result is None:
                counters.count(Count.FILTERED_RECORDS)
            elif isinstance(result, Mapping):
                yield number, dict(result)  # The function may fill one dict again and again.
            else:
                reason = f"the transform returned {brief(result)}, where it must return a dict, or None to leave it out"
                counters.reject(number, reason)

    def try_on(self, records: Iterable[tuple[int, Any]], counters: Counters) -> Iterator[dict[str, Any]]:
        """Run the function on copies of sampled records, and refuse one that remembers what it has seen."""
        is_checked = False
        for number, record in records:
            for _, result in self._results([(number, _copied(record))], counters):
                if not is_checked and not any(self._results([(number, _copied(record))], Counters(lambda *_: None))):
                    raise ArgumentError(
                        "The transform kept a record, and then left the same one out. It runs in several processes, "
                        "and more than once on some records, so let its result depend on the record alone. To drop "
                        "duplicates or draw a sample, use the store's deduplicate or split afterwards."
                    )
                is_checked = True
                yield result

    @cached_property
    def _function(self) -> RecordFunction:
        if self.folder and not {"", self.folder} & set(sys.path):
            sys.path.append(self.folder)
        try:
            function: RecordFunction = pickle.loads(self.pickled)
        except Exception as error:
            raise ArgumentError(
                f"The transform cannot be unpickled ({type(error).__name__}: {brief(str(error), 200)}). "
                "Install the modules that it uses wherever workers run."
            ) from error
        return function


def _pickled(function: object) -> bytes:
    """Pickle the function, with the user's module where that can be done, since another machine may lack it."""
    import cloudpickle

    module = _user_module(function)
    if module is not None and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
        cloudpickle.register_pickle_by_value(module)
        try:
            return bytes(cloudpickle.dumps(function))
        except Exception:
            pass  # It uses something that only an import can make, such as a model or a connection.
        finally:
            cloudpickle.unregister_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(function))
    except Exception as error:
        raise ArgumentError(
            f"The transform cannot be pickled, which its way to the workers needs ({type(error).__name__}: {error}). "
            "Let the function open such things itself, or put it in a module of its own."
        ) from error


def _user_module(function: object) -> ModuleType | None:
    """The function's module, unless that is installed, or is the running script, which always goes along."""
    module = inspect.getmodule(function.func if isinstance(function, partial) else function)
    if module is None or module.__name__ == "__main__" or not (file := getattr(module, "__file__", None)):
        return None
    is_installed = file.startswith(sysconfig.get_path("stdlib")) or "-packages/" in file
    return None if is_installed or sys.modules.get(module.__name__) is not module else module


def _copied(record: Any) -> Any:
    """A copy of the dicts and lists in a record. Other cells, such as images, may be impossible to copy."""
    if type(record) is dict:
        return {name: _copied(cell) for name, cell in record.items()}
    if type(record) is list:
        return list(map(_copied, record)) if record and type(record[0]) in (dict, list) else record.copy()
    return record


def _describe(error: Exception) -> str:
    """Describe an error with its line in the user's function, since the traceback stays in the worker."""
    frames = traceback.extract_tb(error.__traceback__)[1:2]
    lines = "".join(f" in line {frame.lineno}, in {frame.name}" for frame in frames)
    return f"{type(error).__name__}({brief(str(error), 200)}){lines}"
