"""Where a shard's arrays live: in memory, or in mapped files."""

import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import msgspec

from batchwright._engine.core.documents import Origin
from batchwright._engine.core.errors import StoreError
from batchwright._engine.core.ragged import Array
from batchwright._engine.core.summary import SkippedRecord
from batchwright._engine.io.files import map_file
from batchwright._engine.store.manifest import ShardEntry, damaged, stored_dtype
from batchwright._engine.store.suffixes import RECORDS, SKIPPED

# Linux allows a process 65,530 maps by default. The oldest are dropped, and mapped again on demand.
# A deque needs no lock, which a forked loader worker could inherit in its locked state.
MAX_MAPS = 40_000
_mapped: deque[tuple[weakref.ref["FileShard"], tuple[str, bool]]] = deque()


class Shard(Protocol):
    """Consecutive documents, as the arrays that `suffixes.py` names."""

    def __len__(self) -> int: ...
    def array(self, suffix: str, kind: str, *, scattered: bool = False) -> Array: ...
    def stretch(self, suffix: str, kind: str, start: int, stop: int) -> Array: ...
    def count(self, suffix: str, kind: str) -> int | None:
        """The items in an array, without reading it. None if there is no such array."""

    def origin(self, index: int) -> Origin: ...
    def skipped(self) -> Iterator[SkippedRecord]: ...


@dataclass(frozen=True)
class ArrayShard:
    """`scattered` holds other maps of the same files, for reading at random."""

    file: str
    documents: int
    arrays: Mapping[str, Array]
    scattered: Mapping[str, Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.documents

    def array(self, suffix: str, kind: str, *, scattered: bool = False) -> Array:
        return self.scattered[suffix] if scattered and suffix in self.scattered else self.arrays[suffix]

    def stretch(self, suffix: str, kind: str, start: int, stop: int) -> Array:
        return self.arrays[suffix][start:stop]

    def count(self, suffix: str, kind: str) -> int | None:
        return len(self.arrays[suffix]) if suffix in self.arrays else None

    def origin(self, index: int) -> Origin:
        return Origin(self.file, index + 1)

    def skipped(self) -> Iterator[SkippedRecord]:
        return iter(())


class FileShard:
    def __init__(self, folder: Path, entry: ShardEntry) -> None:
        self._folder, self._entry = folder, entry
        self._maps: dict[tuple[str, bool], Array] = {}

    def __len__(self) -> int:
        return self._entry.documents

    def array(self, suffix: str, kind: str, *, scattered: bool = False) -> Array:
        # The system's advice on reading ahead holds for a whole map, so each way of reading has its own.
        if (array := self._maps.get((suffix, scattered))) is not None:
            return array
        path = self._folder / f"{self._entry.name}.{suffix}"
        try:
            if path.stat().st_size != self._entry.files[suffix].size:
                raise damaged(self._folder.parent, f"{path.name} changed its size while the store was open")
            array = self._maps[suffix, scattered] = map_file(path, stored_dtype(kind), scattered=scattered)
        except OSError as error:
            raise StoreError(
                f"Cannot map {path}: {error.strerror}. If the store was replaced, open it again."
            ) from None
        _mapped.append((weakref.ref(self), (suffix, scattered)))
        if len(_mapped) > MAX_MAPS:
            owner, oldest = _mapped.popleft()
            if (shard := owner()) is not None:
                shard._maps.pop(oldest, None)
        return array

    def stretch(self, suffix: str, kind: str, start: int, stop: int) -> Array:
        return self.array(suffix, kind)[start:stop]

    def count(self, suffix: str, kind: str) -> int | None:
        entry = self._entry.files.get(suffix)
        return None if entry is None else entry.size // stored_dtype(kind).itemsize

    def origin(self, index: int) -> Origin:
        return self._entry.origin(index, self.array(RECORDS, "int64").item(index))

    def skipped(self) -> Iterator[SkippedRecord]:
        if SKIPPED not in self._entry.files:
            return
        path = self._folder / f"{self._entry.name}.{SKIPPED}"
        try:
            with path.open("rb") as lines:
                yield from decode_skipped(lines, self._entry)
        except (OSError, ValueError):
            raise damaged(self._folder.parent, f"{path.name} cannot be read") from None


def decode_skipped(lines: Iterable[bytes], shard: ShardEntry) -> Iterator[SkippedRecord]:
    """A damaged line raises a ValueError."""
    for line in lines:
        try:
            number, record, reason = msgspec.json.decode(line, type=tuple[int, int, str])
            run = shard.runs[number]
        except (IndexError, msgspec.MsgspecError) as error:
            raise ValueError(error) from None
        yield SkippedRecord(run.file, run.base + record, reason)
