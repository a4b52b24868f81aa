"""Other tools' token files, mapped in place. Nothing is written beside them: what is derived goes to the cache."""

import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from batchwright._engine.core.contents import IDS, MAIN, Chunk, Contents, Track
from batchwright._engine.core.documents import Selection
from batchwright._engine.core.errors import StoreError
from batchwright._engine.core.hashing import hash_json
from batchwright._engine.core.notices import Notice
from batchwright._engine.core.ragged import Array
from batchwright._engine.core.summary import Summary
from batchwright._engine.io.files import cache_folder, map_file
from batchwright._engine.io.saved_arrays import SavedArrays
from batchwright._engine.store.columns import check_ids
from batchwright._engine.store.manifest import PLANS
from batchwright._engine.store.sharded import ShardedDocuments
from batchwright._engine.store.shards import ArrayShard
from batchwright._engine.store.suffixes import series_of

# Smaller files are quick to read again, and could be rewritten within one tick of the file system's clock.
_CACHE_ABOVE_BYTES = 1 << 22
_CACHE = "megatron"


@dataclass(frozen=True)
class MappedColumn:
    """Values that fill a file from byte `start` on."""

    path: Path
    dtype: np.dtype[Any]
    start: int = 0

    def map(self, *, scattered: bool = False) -> Array:
        return map_bytes(self.path, scattered=scattered)[self.start :].view(self.dtype)


def map_bytes(path: Path, *, scattered: bool = False) -> Array:
    try:
        return map_file(path, np.uint8, scattered=scattered)
    except OSError as error:
        raise StoreError(f"Cannot map {path}: {error.strerror}.") from None


class MappedDocuments(ShardedDocuments):
    """A format says where its documents begin, and calls `_mount`. `arguments` open the same files again.

    `reading` is whatever else decides the documents, beside the content of `files`.
    """

    path: Path

    def __init__(self, files: Sequence[Path], arguments: tuple[Any, ...], reading: object = None) -> None:
        self._files, self._arguments, self._reading = files, arguments, reading
        self._stamp = self._current_stamp()

    @abstractmethod
    def _find_borders(self) -> Iterable[Array]:
        """The first token of each document and then their end, a stretch at a time."""

    @abstractmethod
    def _broken(self, problem: str) -> StoreError: ...

    def _mount(self, columns: Mapping[str, MappedColumn], borders: Array, counts: Mapping[Notice, int]) -> None:
        contents = Contents((Track(MAIN, {name: column.dtype.name for name, column in columns.items()}),))
        series = series_of(contents)["track", MAIN]
        in_order, scattered = (
            {series.columns[name][0]: column.map(scattered=way) for name, column in columns.items()}
            for way in (False, True)
        )
        shard = ArrayShard(str(columns[IDS].path), len(borders) - 1, {series.offsets: borders, **in_order}, scattered)
        super().__init__([shard], contents)
        self._token_borders, self._size = borders, in_order[series.columns[IDS][0]].nbytes
        self.summary = Summary(
            documents=len(shard), tokens=int(borders[-1]), counts={Notice.SKIPPED_RECORDS: 0, **counts}
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (type(self), self._arguments, self.pad_id, self._stamp, vars(self).get("fingerprint"))

    @cached_property
    def fingerprint(self) -> str:
        """That of any store of the same documents. The first process to ask reads them, and others wait for it."""
        words = self._derived(
            "fingerprint", self._size, lambda: [np.frombuffer(bytes.fromhex(self.compute_fingerprint()), "<i8")]
        )
        return words.tobytes().hex()

    def plan_folders(self) -> list[Path]:
        return [cache_folder() / PLANS]

    def read(self, documents: Selection) -> Chunk:
        chunk = super().read(documents)
        self._check_ids(chunk.tracks[MAIN][IDS].values)
        return chunk

    def document(self, number: int) -> dict[str, Array]:
        columns = super().document(number)
        self._check_ids(columns[IDS])
        return columns

    def verify(self) -> None:
        """These files hold no checksums, so this checks the documents' borders and the range of the ids."""
        self._check_unchanged()
        first, sound = 0, True
        for borders in self._find_borders():
            sound &= np.array_equal(borders, self._token_borders[first : first + len(borders)])
            first += len(borders)
        if not sound or self.fingerprint != self.compute_fingerprint():
            raise self._broken(f"it differs from what is cached of it in {cache_folder() / _CACHE}")

    def _check_ids(self, ids: Array) -> None:
        try:
            check_ids(ids)
        except ValueError as error:
            raise self._broken(f"it {error}") from None

    def _derived(self, name: str, from_bytes: int, make: Callable[[], Iterable[Array]]) -> Array:
        def stretches() -> Iterator[dict[str, Array]]:
            yield from ({name: values} for values in make())
            self._check_unchanged()

        cached = cache_folder() / _CACHE / f"{self._stamp[:32]}-{name}"
        return SavedArrays([cached] if from_bytes > _CACHE_ABOVE_BYTES else [], [name], stretches).whole(name)

    def _check_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise _changed(self.path)

    def _current_stamp(self) -> str:
        """Unlike a modification time, a change time cannot be set back."""
        stamps: list[object] = [] if self._reading is None else [self._reading]
        for path in self._files:
            if not path.is_file():
                raise _changed(path)
            status = path.stat()
            stamps.append([os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
        return hash_json(stamps)


def _changed(path: Path) -> StoreError:
    return StoreError(f"The token files at {path} changed while in use. Open them again.")


def _reopen(
    kind: Callable[..., MappedDocuments], arguments: tuple[Any, ...], pad_id: int, stamp: str, fingerprint: str | None
) -> MappedDocuments:
    store = kind(*arguments, pad_id)
    # Another machine's copy has other times, and only the content can vouch for it.
    if store._stamp != stamp and (fingerprint is None or store.fingerprint != fingerprint):
        raise _changed(store.path)
    return store
