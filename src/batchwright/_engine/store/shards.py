"""Where a store's arrays live: in memory, or in mapped files."""

import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import msgspec
import numpy as np

from batchwright._engine.core.dataset import Origin
from batchwright._engine.core.errors import StoreError
from batchwright._engine.core.ragged import Array, Ragged
from batchwright._engine.io.files import map_file
from batchwright._engine.store.manifest import RECORDS, SKIPPED, ShardEntry, damaged

# Linux allows a process 65,530 maps by default. The oldest are dropped, and mapped again on demand.
# A deque needs no lock, which a forked loader worker could inherit in its locked state.
MAX_MAPS = 40_000
_mapped: deque[tuple[weakref.ref["FileShard"], str]] = deque()


@dataclass(frozen=True, slots=True)
class SkippedRecord:
    file: str
    record: int
    reason: str


class Shard(Protocol):
    def __len__(self) -> int: ...
    def values(self, column: str) -> Array: ...
    def offsets(self, prefix: str) -> Array: ...
    def origin(self, index: int) -> Origin: ...
    def skipped(self) -> Iterator[SkippedRecord]: ...


@dataclass(frozen=True)
class ArrayShard:
    columns: Mapping[str, Ragged]
    source: str

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def values(self, column: str) -> Array:
        return self.columns[column].values

    def offsets(self, prefix: str) -> Array:
        return self.columns[f"{prefix}input_ids"].offsets

    def origin(self, index: int) -> Origin:
        return Origin(self.source, index + 1)

    def skipped(self) -> Iterator[SkippedRecord]:
        return iter(())


class FileShard:
    def __init__(self, folder: Path, entry: ShardEntry, dtypes: Mapping[str, np.dtype[Any]]) -> None:
        self._folder, self._entry, self._dtypes = folder, entry, dtypes
        self._maps: dict[str, Array] = {}

    def __len__(self) -> int:
        return self._entry.documents

    def values(self, column: str) -> Array:
        return self._map(f"{column}.bin", self._dtypes[column])

    def offsets(self, prefix: str) -> Array:
        return self._map(f"{prefix}offsets", "<i8")

    def origin(self, index: int) -> Origin:
        remaining = index
        for run in self._entry.runs:
            if remaining < run.documents:
                return Origin(run.file, run.base + int(self._map(RECORDS, "<i8")[index]))
            remaining -= run.documents
        raise IndexError(index)

    def skipped(self) -> Iterator[SkippedRecord]:
        if SKIPPED not in self._entry.files:
            return
        path = self._folder / f"{self._entry.name}.{SKIPPED}"
        try:
            with path.open("rb") as lines:
                for line in lines:
                    number, record, reason = msgspec.json.decode(line, type=tuple[int, int, str])
                    run = self._entry.runs[number]
                    yield SkippedRecord(run.file, run.base + record, reason)
        except (OSError, ValueError, IndexError, msgspec.MsgspecError):
            raise damaged(self._folder.parent, f"{path.name} cannot be read") from None

    def _map(self, suffix: str, dtype: Any) -> Array:
        if (array := self._maps.get(suffix)) is not None:
            return array
        path = self._folder / f"{self._entry.name}.{suffix}"
        try:
            if path.stat().st_size != self._entry.files[suffix].size:
                raise damaged(self._folder.parent, f"{path.name} changed its size while the store was open")
            array = map_file(path, dtype)
        except OSError as error:
            raise StoreError(
                f"Cannot map {path}: {error.strerror}. If the store was replaced, open it again."
            ) from None
        if suffix.endswith("offsets"):
            column = suffix.removesuffix("offsets") + "input_ids"
            tokens = self._entry.files[f"{column}.bin"].size // self._dtypes[column].itemsize
            if array[0] != 0 or array[-1] != tokens:
                raise damaged(self._folder.parent, f"{path.name} does not span its shard's tokens")
        self._maps[suffix] = array
        _mapped.append((weakref.ref(self), suffix))
        if len(_mapped) > MAX_MAPS:
            owner, oldest = _mapped.popleft()
            if (shard := owner()) is not None:
                shard._maps.pop(oldest, None)
        return array
