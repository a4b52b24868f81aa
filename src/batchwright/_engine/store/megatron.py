"""A Megatron `.bin`/`.idx` pair, mapped in place as a store."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from batchwright._engine.core.errors import StoreError
from batchwright._engine.core.hashing import hash_json
from batchwright._engine.core.ragged import Array, Ragged
from batchwright._engine.io.files import cache_folder, map_file
from batchwright._engine.store.columns import check_ids
from batchwright._engine.store.megatron_index import Index, broken, pair_paths
from batchwright._engine.store.saved_arrays import saved_or_made
from batchwright._engine.store.shards import ArrayShard
from batchwright._engine.store.store import Store

# Smaller files are quick to read again, and could be rewritten within one tick of the file system's clock.
_CACHE_ABOVE_BYTES = 1 << 22


class MegatronStore(Store):
    """A document is all of its sequences. Nothing is written beside the pair: what is derived goes to the cache."""

    path: Path

    def __init__(self, path: Path, pad_id: int) -> None:
        self._bin, self._idx = pair_paths(path.absolute())
        self._stamp = self._current_stamp()
        try:
            self._index = index = Index.parse(self._idx, map_file(self._idx, np.uint8))
            content = map_file(self._bin, np.uint8)
        except OSError as error:
            raise StoreError(f"Cannot map {error.filename}: {error.strerror}.") from None
        size = int(index.starts[-1]) + int(index.lengths[-1]) * index.dtype.itemsize
        self._offsets = self._derived("offsets", index.starts.nbytes, index.document_offsets)
        if len(content) != size:
            raise broken(self._bin, f"it has {len(content):,} bytes where its index lists {size:,}")
        documents = Ragged(content.view(index.dtype), self._offsets)
        stats = {"documents": len(documents), "tokens": len(documents.values), "skipped_records": 0}
        super().__init__(
            [ArrayShard({"input_ids": documents}, str(self._bin))],
            {"input_ids": index.dtype},
            pad_id=pad_id,
            stats=stats | {"sequences": len(index.lengths)},
            path=self._idx,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path, self.pad_id, self._stamp, vars(self).get("fingerprint"))

    @cached_property
    def fingerprint(self) -> str:
        """That of any store of the same documents. The first process to ask reads the pair, and others wait for it."""
        size = self.stats["tokens"] * self._index.dtype.itemsize
        words = self._derived(
            "fingerprint", size, lambda: [np.frombuffer(bytes.fromhex(self._hash_documents()), "<i8")]
        )
        return words.tobytes().hex()

    def chunks(self) -> Iterator[dict[str, Ragged]]:
        for chunk in super().chunks():
            self._check_ids(chunk["input_ids"].values)
            yield chunk

    def verify(self) -> None:
        """A pair holds no checksums, so this checks its index and the range of its ids."""
        self._check_unchanged()
        first, sound = 0, True
        for offsets in self._index.document_offsets():
            sound &= np.array_equal(offsets, self._offsets[first : first + len(offsets)])
            first += len(offsets)
        if not sound or self.fingerprint != self._hash_documents():
            raise broken(self._bin, f"it differs from what is cached of it in {cache_folder() / 'megatron'}")

    def _as_given(self, values: Array) -> Array:
        self._check_ids(values)
        return super()._as_given(values)

    def _check_ids(self, ids: Array) -> None:
        try:
            check_ids(ids)
        except ValueError as error:
            raise broken(self._bin, f"it {error}") from None

    def _derived(self, name: str, from_bytes: int, make: Callable[[], Iterable[Array]]) -> Array:
        def chunks() -> Iterator[dict[str, Array]]:
            yield from ({name: values} for values in make())
            self._check_unchanged()

        folders = [cache_folder() / "megatron" / f"{self._stamp[:32]}-{name}"] * (from_bytes > _CACHE_ABOVE_BYTES)
        return saved_or_made(folders, [name], chunks)[name]

    def _check_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise _changed(self._idx)

    def _current_stamp(self) -> str:
        """Unlike a modification time, a change time cannot be set back."""
        stamps = []
        for path in (self._bin, self._idx):
            if not path.is_file():
                raise StoreError(f"There is no file {path}. A Megatron pair needs its .bin and its .idx side by side.")
            status = path.stat()
            stamps.append([os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
        return hash_json(stamps)


def _changed(path: Path) -> StoreError:
    return StoreError(f"The Megatron pair at {path} changed while in use. Open it again.")


def _reopen(path: Path, pad_id: int, stamp: str, fingerprint: str | None) -> MegatronStore:
    store = MegatronStore(path, pad_id)
    # Another machine's copy has other times, and only the content can vouch for it.
    if store._stamp != stamp and (fingerprint is None or store.fingerprint != fingerprint):
        raise _changed(path)
    return store
