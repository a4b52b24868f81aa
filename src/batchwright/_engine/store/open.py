"""`open`: from a path or a URL to a store."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from batchwright._engine.core.columns import ID_LIMIT
from batchwright._engine.core.documents import Documents
from batchwright._engine.core.errors import ArgumentError, StoreError, check_choice, check_integer
from batchwright._engine.core.hashing import hash_chunks
from batchwright._engine.io.cache import cache_folder
from batchwright._engine.io.layouts import BUILD_PREFIX, MANIFEST, refuse_foreign_layout_at
from batchwright._engine.store.copy import copy_build
from batchwright._engine.store.directory import LocalDirectory, RemoteDirectory, directory_at
from batchwright._engine.store.manifest import Manifest, decode_manifest
from batchwright._engine.store.shards import FolderDocuments
from batchwright._engine.store.store import Store
from batchwright._engine.store.token_files import (
    MegatronDocuments,
    Reading,
    TokenFileDocuments,
    describes_itself,
    pair_paths,
)


def open_store(
    path: str | os.PathLike[str],
    *,
    storage_options: Mapping[str, Any] | None = None,
    pad_id: int | None = None,
    stream: bool = False,
    cache_bytes: int | None = None,
    dtype: Any = None,
    separator: int | None = None,
    separator_begins: bool | None = None,
) -> Store:
    """Open a store. A missing, unfinished or damaged one raises.

    Args:
        path: The folder that `prepare` wrote. Or the URL that `copy` wrote to, which is downloaded to the cache once
            for all ranks. Or a Megatron pair, by its `.bin`, its `.idx` or their prefix. Or a token file of llm.c,
            nanoGPT, OLMo or datatrove. Pairs and token files are read in place.
        storage_options: For the fsspec file system of a URL.
        pad_id: For a Megatron pair or a token file, which have none of their own. The default is 0.
        stream: Leave a store at its URL, and read only the parts that are needed. Batches and states are the same
            as a local copy's. A local store is mapped either way, so one script serves both.
        cache_bytes: With `stream`, the limit of the disk cache that this machine's processes share. The default is
            16 GiB. A store that fits it is read fastest; for a larger one, see `block_tokens` of `pack`.
        dtype: For a file of bare ids: `"uint16"`, `"uint32"` or `"int32"`.
        separator: For a token file without an index: the id between documents.
        separator_begins: Whether the separator begins a document. By default it does so in llm.c's files, and ends
            one in all others.

    Examples:
        >>> store = batchwright.open("s3://corpora/web", stream=True)
    """
    check_choice("stream", stream, (False, True))
    if cache_bytes is not None and not stream:
        raise ArgumentError("cache_bytes limits the cache of a streamed store; add stream=True, or leave it out.")
    cache_bytes = None if cache_bytes is None else check_integer("cache_bytes", cache_bytes, 0, 2**50)
    place = directory_at("path", path, storage_options)
    reading = Reading.of(dtype, separator, separator_begins)
    if isinstance(place, LocalDirectory):
        if (foreign := _open_foreign(place.path, reading, pad_id)) is not None:
            return Store(foreign)
    elif reading != Reading():
        raise ArgumentError(f"path is {place}; a token file is mapped in place, so download or mount it first.")
    if pad_id is not None:
        raise ArgumentError(
            f"pad_id is for Megatron pairs and token files, and there is none at {place}; leave it out."
        )
    if isinstance(place, LocalDirectory):
        return Store(FolderDocuments(place.path))
    if str(place).endswith((".bin", ".idx")):
        raise ArgumentError(f"path is {place}; a Megatron pair is mapped in place, so download or mount it first.")
    if stream:
        from batchwright._engine.store.streamed import stream_store  # Local jobs and workers start without asyncio.

        return Store(stream_store(place, cache_bytes))
    return Store(_download(place))


def _open_foreign(path: Path, reading: Reading, pad_id: int | None) -> Documents | None:
    """Open another tool's token file or Megatron pair. Returns None if `path` is neither."""
    refuse_foreign_layout_at(path)
    pad_id = check_integer("pad_id", 0 if pad_id is None else pad_id, 0, ID_LIMIT - 1)
    # Unlike Path.exists, lexists does not raise for a folder that may not be read.
    has_tokens, has_index = map(os.path.lexists, pair_paths(path))
    if reading != Reading() or (not has_index and describes_itself(path)):
        return TokenFileDocuments(path, reading, pad_id)
    if (has_tokens or has_index) and not os.path.lexists(path / MANIFEST) and not any(path.glob(f"{BUILD_PREFIX}*")):
        return MegatronDocuments(path, pad_id)
    return None


def _download(url: RemoteDirectory) -> FolderDocuments:
    """Download a store into the cache, in one process for all. It is named by its manifest, so it is never stale."""
    content = url.read(MANIFEST)
    if content is None:
        raise url.no_store()
    manifest = decode_manifest(content, url)
    cache = LocalDirectory(cache_folder() / "stores" / hash_chunks([content])[:32])
    try:
        if not _is_untouched(cache, manifest, content):
            with cache.lock():
                if not _is_untouched(cache, manifest, content):
                    copy_build(url, manifest, cache, verify=True)
                    cache.write(MANIFEST, content)
    except OSError as error:
        size = sum(entry.size for entry in manifest.all_files().values())
        raise StoreError(
            f"Cannot keep {url} in {cache}: {error.strerror or error}. "
            f"Set BATCHWRIGHT_CACHE to a folder with room for {size:,} bytes."
        ) from error
    return FolderDocuments(cache.path)


def _is_untouched(cache: LocalDirectory, manifest: Manifest, content: bytes) -> bool:
    """Whether a download is whole. Its manifest was written after every file was checked, so none may be newer."""
    with suppress(OSError):
        checked = (cache.path / MANIFEST).stat().st_mtime_ns
        statuses = ((cache.path.joinpath(name).lstat(), entry) for name, entry in manifest.all_files().items())
        return cache.read(MANIFEST) == content and all(
            status.st_size == entry.size and status.st_mtime_ns <= checked for status, entry in statuses
        )
    return False
