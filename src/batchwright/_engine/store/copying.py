"""`copy`: a store to another folder, or to a URL."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from batchwright._engine.core.checks import check_choice
from batchwright._engine.core.errors import StoreError, brief
from batchwright._engine.io.files import cache_folder
from batchwright._engine.io.store_names import BUILD_NAME, MANIFEST, FileEntry, is_by_product
from batchwright._engine.store.folder import FolderDocuments
from batchwright._engine.store.manifest import Manifest, decode_manifest, looks_like_manifest
from batchwright._engine.store.places import Folder, Url, for_each, place_of
from batchwright._engine.store.rewriting import write_store
from batchwright._engine.store.store import Store, documents_of


def copy(
    store: Store,
    destination: str | os.PathLike[str],
    *,
    storage_options: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> None:
    """Copy a store to a folder or an fsspec URL, from which `open` takes it.

    Every file is checked against its checksum and the manifest goes last, so the copy is whole or absent. The same
    call resumes a copy that was cut short. `overwrite` replaces another store, or repairs a copy of this one. The
    copy of a view is a store of its own, with the view's fingerprint, origins and metadata.
    """
    documents = documents_of(store)
    check_choice("overwrite", overwrite, (False, True))
    target = place_of("destination", destination, storage_options)
    try:
        _refuse_foreign(target)
        if isinstance(documents, FolderDocuments):
            _copy_files(Folder(documents.path), documents.manifest, target, overwrite)
            return
        cache_folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache_folder()) as staging:
            _copy_files(Folder(Path(staging)), write_store(documents, Path(staging)), target, overwrite)
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        raise StoreError(
            f"Cannot copy to {target}: {error.strerror or error}{place}. "
            "Put that right and run the same command again; finished files are kept."
        ) from error


def _refuse_foreign(target: Folder | Url) -> None:
    names = target.names()
    has_builds = any(map(BUILD_NAME.fullmatch, names))
    foreign = sorted(name for name in names if not is_by_product(name))
    if foreign and not (MANIFEST in names and (has_builds or looks_like_manifest(target.read_manifest() or b""))):
        raise StoreError(
            f"The destination {target} holds something else ({brief(foreign)}). "
            "Give a new or empty folder; even overwrite replaces only a store."
        )


def _copy_files(source: Folder, manifest: Manifest, target: Folder | Url, overwrite: bool) -> None:
    content = manifest.encode()
    with target.locked():
        old = target.read_manifest()
        other_builds = [name for name in target.names() if BUILD_NAME.fullmatch(name) and name != manifest.folder]
        if not overwrite and old is not None and old != content and _is_older_copy(old, manifest, target):
            return
        if not overwrite and old != content and (old is not None or other_builds):
            raise StoreError(f"{target} holds another store. Use overwrite to replace it, or give another place.")
        sizes = target.begin(manifest.folder)

        def transfer(name: str, entry: FileEntry) -> None:
            # A build's name is never used for other content, so a file of the right size is one that was sent.
            if sizes.get(name) != entry.size or (overwrite and not target.is_proven(name, entry)):
                target.receive(source, name, entry)

        for_each(transfer, manifest.all_files(), target.threads)
        if old != content:
            target.write_manifest(content)
        for build in other_builds if overwrite else ():
            target.remove(build)


def _is_older_copy(content: bytes, manifest: Manifest, target: Folder | Url) -> bool:
    """Whether the manifest at the destination is that of the same store, copied in format 1."""
    try:
        old = decode_manifest(content, target)
    except StoreError:
        return False
    is_format_1 = msgspec.json.decode(content)["version"] == 1
    return is_format_1 and msgspec.structs.replace(old, folder=manifest.folder, shards=manifest.shards) == manifest
