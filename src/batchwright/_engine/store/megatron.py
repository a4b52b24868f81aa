"""A Megatron `.bin`/`.idx` pair, mapped in place as a store."""

import os
from collections.abc import Callable, Iterable, Iterator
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
from batchwright._engine.store.megatron_index import Index, broken, pair_paths
from batchwright._engine.store.sharded import ShardedDocuments
from batchwright._engine.store.shards import ArrayShard
from batchwright._engine.store.suffixes import series_of

# Smaller files are quick to read again, and could be rewritten within one tick of the file system's clock.
_CACHE_ABOVE_BYTES = 1 << 22


class MegatronDocuments(ShardedDocuments):
    """A document is all of its sequences. Nothing is written beside the pair: what is derived goes to the cache."""

    path: Path

    def __init__(self, path: Path, pad_id: int) -> None:
        self._bin, self.path = pair_paths(path.absolute())
        self._stamp = self._current_stamp()
        try:
            self._index = index = Index.parse(self.path, map_file(self.path, np.uint8))
            in_order, scattered = (map_file(self._bin, np.uint8, scattered=way) for way in (False, True))
        except OSError as error:
            raise StoreError(f"Cannot map {error.filename}: {error.strerror}.") from None
        size = int(index.starts[-1]) + int(index.lengths[-1]) * index.dtype.itemsize
        self._borders = self._derived("offsets", index.starts.nbytes, index.document_offsets)
        if len(in_order) != size:
            raise broken(self._bin, f"it has {len(in_order):,} bytes where its index lists {size:,}")
        contents = Contents((Track(MAIN, {IDS: index.dtype.name}),))
        series = series_of(contents)["track", MAIN]
        ids = series.columns[IDS][0]
        arrays = {series.offsets: self._borders, ids: in_order.view(index.dtype)}
        shard = ArrayShard(str(self._bin), len(self._borders) - 1, arrays, {ids: scattered.view(index.dtype)})
        super().__init__([shard], contents)
        counts = {Notice.SKIPPED_RECORDS: 0, Notice.SEQUENCES: len(index.lengths)}
        self.pad_id, self.summary = pad_id, Summary(documents=len(shard), tokens=len(arrays[ids]), counts=counts)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path, self.pad_id, self._stamp, vars(self).get("fingerprint"))

    @cached_property
    def fingerprint(self) -> str:
        """That of any store of the same documents. The first process to ask reads the pair, and others wait for it."""
        size = self.summary.tokens * self._index.dtype.itemsize
        words = self._derived(
            "fingerprint", size, lambda: [np.frombuffer(bytes.fromhex(self.compute_fingerprint()), "<i8")]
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
        """A pair holds no checksums, so this checks its index and the range of its ids."""
        self._check_unchanged()
        first, sound = 0, True
        for offsets in self._index.document_offsets():
            sound &= np.array_equal(offsets, self._borders[first : first + len(offsets)])
            first += len(offsets)
        if not sound or self.fingerprint != self.compute_fingerprint():
            raise broken(self._bin, f"it differs from what is cached of it in {cache_folder() / 'megatron'}")

    def _check_ids(self, ids: Array) -> None:
        try:
            check_ids(ids)
        except ValueError as error:
            raise broken(self._bin, f"it {error}") from None

    def _derived(self, name: str, from_bytes: int, make: Callable[[], Iterable[Array]]) -> Array:
        def stretches() -> Iterator[dict[str, Array]]:
            yield from ({name: values} for values in make())
            self._check_unchanged()

        cached = cache_folder() / "megatron" / f"{self._stamp[:32]}-{name}"
        return SavedArrays([cached] if from_bytes > _CACHE_ABOVE_BYTES else [], [name], stretches).whole(name)

    def _check_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise _changed(self.path)

    def _current_stamp(self) -> str:
        """Unlike a modification time, a change time cannot be set back."""
        stamps = []
        for path in (self._bin, self.path):
            if not path.is_file():
                raise StoreError(f"There is no file {path}. A Megatron pair needs its .bin and its .idx side by side.")
            status = path.stat()
            stamps.append([os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
        return hash_json(stamps)


def _changed(path: Path) -> StoreError:
    return StoreError(f"The Megatron pair at {path} changed while in use. Open it again.")


def _reopen(path: Path, pad_id: int, stamp: str, fingerprint: str | None) -> MegatronDocuments:
    store = MegatronDocuments(path, pad_id)
    # Another machine's copy has other times, and only the content can vouch for it.
    if store._stamp != stamp and (fingerprint is None or store.fingerprint != fingerprint):
        raise _changed(path)
    return store
