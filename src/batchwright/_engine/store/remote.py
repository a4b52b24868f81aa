"""A store at a URL, opened through a verified copy in the cache."""

from contextlib import suppress

from batchwright._engine.core.errors import StoreError
from batchwright._engine.core.hashing import hash_chunks
from batchwright._engine.io.files import cache_folder
from batchwright._engine.io.store_names import BUILD_NAME, MANIFEST, FileEntry
from batchwright._engine.store.folder import FolderDocuments
from batchwright._engine.store.manifest import PLANS, Manifest, decode_manifest
from batchwright._engine.store.places import Folder, Url, for_each
from batchwright._engine.store.plan_copying import copy_plans


def open_url(url: Url) -> FolderDocuments:
    """One process downloads, and the others wait for it. The copy is named by the manifest, so it is never stale."""
    content = url.read_manifest()
    if content is None:
        raise no_store_at(url)
    manifest = decode_manifest(content, url)
    cache = Folder(cache_folder() / "stores" / hash_chunks([content])[:32])
    try:
        if not _is_untouched(cache, manifest, content):
            with cache.locked():
                if not _is_untouched(cache, manifest, content):
                    _download(url, manifest, cache)
                    cache.write_manifest(content)
    except OSError as error:
        size = sum(entry.size for entry in manifest.all_files().values())
        raise StoreError(
            f"Cannot keep {url} in {cache}: {error.strerror or error}. "
            f"Set BATCHWRIGHT_CACHE to a folder with room for {size:,} bytes."
        ) from error
    return FolderDocuments(cache.path)


def no_store_at(url: Url) -> StoreError:
    if any(map(BUILD_NAME.fullmatch, url.names())):
        return StoreError(f"The store at {url} is unfinished. Run the same copy or prepare again to resume.")
    return StoreError(f"No store at {url}: it has no {MANIFEST}. Give the URL that copy or prepare wrote to.")


def _is_untouched(cache: Folder, manifest: Manifest, content: bytes) -> bool:
    """The manifest was written after every file was checked, so a newer file has been changed since."""
    with suppress(OSError):
        checked = (cache.path / MANIFEST).stat().st_mtime_ns
        statuses = ((cache.path.joinpath(name).lstat(), entry) for name, entry in manifest.all_files().items())
        return cache.read_manifest() == content and all(
            status.st_size == entry.size and status.st_mtime_ns <= checked for status, entry in statuses
        )
    return False


def _download(url: Url, manifest: Manifest, cache: Folder) -> None:
    present = cache.begin(manifest.folder)

    def fetch(name: str, entry: FileEntry) -> None:
        if name not in present or not cache.is_proven(name, entry):
            cache.receive(url, name, entry)

    for_each(fetch, manifest.all_files(), url.threads)
    copy_plans(url, f"{manifest.folder}/{PLANS}", cache, manifest.folder, overwrite=False)
