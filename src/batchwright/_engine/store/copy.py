"""`copy`: any store or view to a folder or a URL, with its saved plans."""

import dataclasses
import os
import shutil
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from batchwright._engine.core.documents import Documents
from batchwright._engine.core.errors import StoreError, check_choice, is_web, warn
from batchwright._engine.core.features import IDS, Features
from batchwright._engine.core.hashing import hash_json
from batchwright._engine.core.jobs import progress
from batchwright._engine.io.arrays import INDEX, SUMS_SUFFIX, BlockSummer, decode_index
from batchwright._engine.io.files import atomic_path, remove_path
from batchwright._engine.io.layouts import BUILD_PREFIX, MANIFEST, FileEntry, is_name
from batchwright._engine.store.dedup import replaced_documents
from batchwright._engine.store.directory import (
    Directory,
    LocalDirectory,
    RemoteDirectory,
    checked_blocks,
    directory_at,
    for_each,
    scratch_directory,
)
from batchwright._engine.store.legacy import completed
from batchwright._engine.store.manifest import (
    HASHES,
    PLANS,
    RECORD_BITS,
    REPLACED_FILE,
    SUMS,
    TOKENIZER_FILE,
    Manifest,
    ShardEntry,
    additions_of,
    fingerprint_of,
)
from batchwright._engine.store.media import write_packs
from batchwright._engine.store.shards import FolderDocuments
from batchwright._engine.store.store import Store, documents_of
from batchwright._engine.store.writer import ShardWriter

_MOST_ADDITIONS = 2**16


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

    Saved plans go along, also to a copy that is there already. A store of format 1 is written in the current
    format, with the block checksums that streaming needs.

    Args:
        store: Any store or view.
        destination: A new or empty folder or URL, or one that holds a store.
        storage_options: For the fsspec file system of a URL.
        overwrite: Replace another store, or send again every file of this one.

    Examples:
        >>> batchwright.copy(store, "s3://corpora/web")
    """
    from batchwright._engine.store.streamed import StreamedDocuments  # Workers start without asyncio.

    documents = documents_of(store)
    check_choice("overwrite", overwrite, (False, True))
    target = directory_at("destination", destination, storage_options)
    try:
        target.check_is_ours("destination")
        if isinstance(documents, FolderDocuments):
            _copy_store(documents, LocalDirectory(documents.path), documents.manifest, target, overwrite)
        elif isinstance(documents, StreamedDocuments):
            build = _copy_store(documents, documents.url, documents.manifest, target, overwrite)
            _copy_plans(LocalDirectory(documents.local_plans), build, overwrite)
        else:
            with scratch_directory() as scratch:
                _copy_store(documents, scratch, _write_store(documents, scratch.path), target, overwrite)
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        raise StoreError(
            f"Cannot copy to {target}: {error.strerror or error}{place}. "
            "Put that right and run the same command again; finished files are kept."
        ) from error


def _copy_store(
    documents: Documents, source: Directory, manifest: Manifest, target: Directory, overwrite: bool
) -> Directory:
    """Copy and publish a build, unless `target` holds this store already. Returns the build that it then has."""
    with target.lock(), ExitStack() as stack:
        old, found = target.read(MANIFEST), target.published()
        other_builds = [name for name in target.builds() if name != manifest.folder]
        if not overwrite and found and _essence(found) == _essence(manifest):
            # Its readers rely on its files, so they are only ever added to.
            if found.folder != manifest.folder or (found.has(SUMS) and not found.has(HASHES)):
                _copy_plans(source / manifest.folder / PLANS, target / found.folder, overwrite)
                return target / found.folder
        elif not overwrite and (old is not None or other_builds):
            raise StoreError(f"{target} holds another store. Use overwrite to replace it, or give another place.")
        added: dict[str, Directory] = {}
        if not manifest.has(HASHES):
            scratch = stack.enter_context(scratch_directory())
            manifest = completed(documents, manifest, source, scratch.path)
            added = {f"{manifest.folder}/{name}": scratch for name in (scratch / manifest.folder).sizes()}
        copy_build(source, manifest, target, verify=overwrite, added=added)
        content = manifest.encode()
        while content != old and not target.publish(content, old):
            if not overwrite:
                raise StoreError(f"Another job has just put a store at {target}. Use overwrite, or give another place.")
            old = target.read(MANIFEST)
        for build in other_builds if overwrite else ():
            target.remove(build)
    return target / manifest.folder


def _essence(manifest: Manifest) -> Manifest:
    """The manifest without what a store's format, or the name of its build, would change."""
    shards = [
        replace(shard, name="", files={name: shard.files[name] for name in shard.files.keys() - {HASHES, SUMS}})
        for shard in manifest.shards
    ]
    return replace(manifest, version=0, folder="", shards=shards, packs=[])


def copy_build(
    source: Directory, manifest: Manifest, target: Directory, *, verify: bool, added: Mapping[str, Directory] = {}
) -> None:
    """Copy the files and plans that `target` lacks. `verify` repairs those that it has; `added` files lie elsewhere."""
    (build := target / manifest.folder).create()
    sizes = build.sizes()

    def transfer(name: str, entry: FileEntry) -> None:
        # A build's name is never used for other content, so a file of the right size is one that was sent.
        if sizes.get(name.partition("/")[2]) != entry.size or (verify and not target.holds(name, entry)):
            target.receive(added.get(name, source), name, entry)

    for_each(transfer, manifest.all_files(), min(source.threads, target.threads))
    _copy_plans(source / manifest.folder / PLANS, build, verify)


def _copy_plans(plans: Directory, build: Directory, overwrite: bool) -> None:
    """Copy saved plans, which spare readers a pass over all lengths. A damaged one is left behind."""
    target = build / PLANS
    if _is_link(plans) or _is_link(target) or (isinstance(plans, RemoteDirectory) and is_web(plans.url)):
        return
    names: list[str] = []
    with suppress(StoreError, OSError):  # Not every server lists its files.
        names = sorted(name for name, size in plans.sizes().items() if size is None and is_name(name))
    for name in names:
        plan, copied = plans / name, target / name
        if (index := plan.read(INDEX)) is None or (not overwrite and _has_plan(copied, index)):
            continue
        try:
            _copy_plan(plan, index, copied)
        except _DamagedPlanError:
            warn(f"The saved plan {plan} cannot be read, and was not copied. Pack again to remake it.")


def _is_link(directory: Directory) -> bool:
    return isinstance(directory, LocalDirectory) and directory.path.is_symlink()


def _has_plan(directory: Directory, index: bytes) -> bool:
    """Whether this plan is there already. One of release 0.1 has no sums, and so does not count."""
    is_same = not _is_link(directory) and directory.read(INDEX) == index
    return is_same and any(name.endswith(SUMS_SUFFIX) for name in directory.sizes())


def _copy_plan(plan: Directory, index: bytes, target: Directory) -> None:
    if isinstance(target, LocalDirectory):
        target.path.parent.mkdir(exist_ok=True)
        with atomic_path(target.path) as temporary:
            temporary.mkdir()
            _fetch_arrays(plan, index, temporary)
            (temporary / INDEX).write_bytes(index)
            remove_path(target.path)
    else:
        with target.staging() as folder:
            _fetch_arrays(plan, index, folder)
            target.create()
        target.write(INDEX, index)  # It goes last, since it tells readers that the plan is whole.


class _DamagedPlanError(Exception):
    pass


def _fetch_arrays(plan: Directory, index: bytes, folder: Path) -> None:
    """Write a plan's arrays into `folder` if they match their checksums, with block sums that are made anew."""
    try:
        for name, entry in decode_index(index).items():
            summer = BlockSummer()
            with (folder / name).open("wb") as file:
                for block in checked_blocks(plan, name, entry):
                    file.write(block)
                    summer.update(block)
            (folder / f"{name}{SUMS_SUFFIX}").write_bytes(summer.finish())
    except (StoreError, FileNotFoundError, msgspec.MsgspecError):
        raise _DamagedPlanError from None


def _write_store(documents: Documents, folder: Path) -> Manifest:
    """Write a view, a store in memory or a token file as a build in `folder`, with origins and metadata."""
    features = _storable(documents.features)
    (unnamed := folder / "unnamed").mkdir()
    shard, packs = _write_shard(documents, features, unnamed), write_packs(documents, unnamed)
    paths = []
    if documents.tokenizer_file is not None:
        paths.append(shutil.copyfile(documents.tokenizer_file, unnamed / TOKENIZER_FILE))
    if shard.added and len(replaced := replaced_documents(documents)):
        np.savetxt(unnamed / REPLACED_FILE, replaced, "[%d,%d,%d]")
        paths.append(unnamed / REPLACED_FILE)
    files = {path.name: FileEntry.of_file(path) for path in paths}
    # Named by its content, so that the same call can resume a copy.
    build = unnamed.rename(folder / f"{BUILD_PREFIX}{hash_json(msgspec.to_builtins(shard.files | files))[:16]}")
    return Manifest(
        fingerprint=fingerprint_of([shard], features),
        folder=build.name,
        features=features,
        pad_id=documents.pad_id,
        tokenizer=documents.tokenizer,
        files=files,
        shards=[shard],
        packs=packs,
        stats=documents.summary.as_stats(),
    )


def _write_shard(documents: Documents, features: Features, folder: Path) -> ShardEntry:
    """Write all documents as one shard. Each input file gets one run, however often a shuffled view returns to it."""
    with ShardWriter(folder, "documents", features) as writer, progress("Copying", len(documents)) as reach:
        runs: dict[str, int] = {}
        for file, skipped in groupby(documents.skipped(), lambda bad: bad.file):
            runs[file] = writer.begin_run(file)
            for bad in skipped:
                writer.note_skipped(bad.record, bad.reason, runs[file])
        for group in documents.chunk_ranges(range(len(documents))):
            origins = list(documents.origins(group))
            for origin in origins:
                if origin.file not in runs:
                    runs[origin.file] = writer.begin_run(origin.file)
            numbers, records = np.array([(runs[origin.file], origin.record) for origin in origins]).T
            writer.append(documents.read(group), numbers << RECORD_BITS | records, numbers)
            reach(group.stop)
        shard = writer.finish()
    return replace(shard, interleaved=len(shard.runs) > 1, added=_additions(documents))


def _additions(documents: Documents) -> list[tuple[int, int]]:
    """When updates added the documents, so that a run goes on from one copy of a growing view to the next.

    A shuffled view would fill the manifest with these. It gets none, since its order changes as it grows anyway.
    """
    if not documents.last_added:
        return []
    times = documents.added_at(range(len(documents)))
    return additions_of(times) if np.count_nonzero(times[1:] != times[:-1]) < _MOST_ADDITIONS else []


def _storable(features: Features) -> Features:
    """Give ids one of a store's two types. Those of a token file may have any integer type."""
    tracks = []
    for track in features.tracks:
        kind = "uint16" if np.can_cast(track.columns[IDS], "uint16") else "int32"
        tracks.append(dataclasses.replace(track, columns=track.columns | {IDS: kind}))
    return dataclasses.replace(features, tracks=tuple(tracks))
