"""A store that stays at its URL, and is read as it is needed."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from batchwright._engine.core.documents import PlanFolder, RemoteStore
from batchwright._engine.core.errors import StoreError
from batchwright._engine.core.hashing import checksum_file, hash_json
from batchwright._engine.io.arrays import Arrays, count_blocks
from batchwright._engine.io.cache import PAGE_BYTES, ChunkCache, cache_folder, entry_path
from batchwright._engine.io.files import write_atomically
from batchwright._engine.io.layouts import FileEntry
from batchwright._engine.io.ranges import RangeClient
from batchwright._engine.io.remote import Address
from batchwright._engine.io.remote_arrays import RemoteArrays, RemoteFile, RemotePlans, RemoteReader
from batchwright._engine.store.directory import RemoteDirectory, checked_blocks, for_each
from batchwright._engine.store.legacy import pin_files_without_sums
from batchwright._engine.store.manifest import (
    PACK_BYTES,
    PACK_INDEX,
    PLANS,
    SUMS,
    TOKENIZER_FILE,
    PackEntry,
    ShardEntry,
    damaged,
    decode_manifest,
)
from batchwright._engine.store.shards import PreparedDocuments

_CACHE_BYTES = 2**34  # Room for the default windows of `BlockShuffle`, with blocks of 2^21 ids of two bytes.
_PLAN_BYTES_A_DOCUMENT = 12


def stream_store(url: RemoteDirectory, cache_bytes: int | None = None) -> "StreamedDocuments":
    address = Address(url.url, url.storage_options)
    return StreamedDocuments(address, _CACHE_BYTES if cache_bytes is None else cache_bytes)


class StreamedDocuments(PreparedDocuments):
    """A store at a URL. `expected` and `versions` are the fingerprint and pinned versions of one that was pickled."""

    def __init__(
        self,
        address: Address,
        cache_bytes: int,
        expected: str | None = None,
        versions: Mapping[str, str | None] | None = None,
        has_warned: bool = False,
    ) -> None:
        self._client = client = RangeClient(address)
        if client.manifest is None:
            raise self.url.no_store()
        super().__init__(decode_manifest(client.manifest, client))
        if expected not in (None, self.fingerprint):
            raise client.replaced("it holds other documents")
        pin_files_without_sums(client, self.manifest, versions or {})

        read = [series for (role, _), series in self._series.items() if role != "metadata"]
        lookups = self._size_of([SUMS, *(series.offsets for series in read)]) + _PLAN_BYTES_A_DOCUMENT * len(self)
        size = lookups + self._size_of([suffix for series in read for suffix, _ in series.columns.values()])
        size += self._size_of([PACK_BYTES, PACK_INDEX])
        self._store = RemoteStore(self.place, size, cache_bytes, client.traffic, has_warned)
        cache = ChunkCache(cache_folder() / "chunks", cache_bytes)
        self._reader = RemoteReader(client, cache, self._store, size <= cache_bytes or 2 * lookups <= cache_bytes)

    def __reduce__(self) -> tuple[Any, ...]:
        client, store = self._client, self._store
        arguments = client.address, store.cache_bytes, self.fingerprint, client.versions, store.has_warned
        return type(self), arguments, {"pad_id": self.pad_id}

    @property
    def place(self) -> str:
        return str(self._client)

    @property
    def url(self) -> RemoteDirectory:
        """The store's directory, for reading whole files."""
        return RemoteDirectory(self._client.address.url, self._client.address.storage_options)

    @property
    def local_plans(self) -> Path:
        """Plans that this machine made. `copy` takes them along."""
        return cache_folder() / PLANS / f"of-{hash_json(self.fingerprint)[:32]}"

    @cached_property
    def tokenizer_file(self) -> Path | None:  # type: ignore[override]
        entry = self.manifest.files.get(TOKENIZER_FILE)
        if entry is None:
            return None
        path = entry_path("tokenizer-files", entry.checksum)
        try:
            if not path.is_file() or checksum_file(path) != entry.checksum:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, self._read_whole(TOKENIZER_FILE, entry))
        except OSError as error:
            raise StoreError(
                f"Cannot write {path}: {error.strerror}. Set BATCHWRIGHT_CACHE to another folder."
            ) from None
        return path

    def plan_folders(self) -> list[PlanFolder]:
        remote = RemotePlans(self._reader, f"{self.manifest.folder}/{PLANS}")
        return [self.local_plans, remote] if self.manifest.has(SUMS) else [self.local_plans]

    def remote_stores(self) -> Sequence[RemoteStore]:
        return [self._store]

    def verify(self) -> None:
        url = self.url
        for_each(lambda name, entry: all(checked_blocks(url, name, entry)), self.manifest.all_files(), url.threads)
        super().verify()

    def _open_in(self, parts: Sequence[ShardEntry | PackEntry], suffix: str, dtype: np.dtype[Any]) -> Arrays:
        files = [self._file(part, suffix) for part in parts]
        is_lookup = any(suffix == series.offsets for series in self._series.values())
        return RemoteArrays(self._reader, files, dtype, is_lookup=is_lookup)

    def _file(self, shard: ShardEntry | PackEntry, suffix: str) -> RemoteFile:
        stem, entry, sums = f"{self.manifest.folder}/{shard.name}", shard.files[suffix], shard.files.get(SUMS)
        first_sum = sum(count_blocks(shard.files[other].size) for other in shard.summed_suffixes if other < suffix)
        sums_file = RemoteFile(f"{stem}.{SUMS}", sums.size, sums.checksum) if sums else None
        return RemoteFile(f"{stem}.{suffix}", entry.size, entry.checksum, sums_file, first_sum)

    def _size_of(self, suffixes: Sequence[str]) -> int:
        """The room that these files of all shards take in the cache, where each chunk needs one more page."""
        parts: list[ShardEntry | PackEntry] = [*self.manifest.shards, *self.manifest.packs]
        entries = (part.files.get(suffix) for part in parts for suffix in suffixes)
        return sum(entry.size + entry.size // 128 + PAGE_BYTES for entry in entries if entry)

    def _lines(self, name: str, entry: FileEntry) -> Iterable[bytes]:
        return self._read_whole(name, entry).splitlines()

    def _read_whole(self, name: str, entry: FileEntry) -> bytes:
        """Read a small file of the build, which needs no block checksums."""
        content = self._client.whole(path := f"{self.manifest.folder}/{name}")
        if content is None:
            raise self._client.replaced(f"{path} is gone")
        if FileEntry.of(content) != entry:
            raise damaged(self.place, f"{path} does not match its checksum")
        return content
