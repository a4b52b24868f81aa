"""Whether the store that a job finds is reused, updated or replaced, and which of its shards an update keeps."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from batchwright._engine.core.counters import Count
from batchwright._engine.core.errors import StoreError, brief, counted, warn
from batchwright._engine.core.fingerprint import HASH_BYTES
from batchwright._engine.core.hashing import hash_chunks, hash_json, make_key
from batchwright._engine.core.ragged import Array
from batchwright._engine.io.local import cache_folder
from batchwright._engine.prepare.build import (
    STATES_FILE,
    Build,
    FileStates,
    MediaFiles,
    ShardResult,
    compare_files,
    with_checksums,
)
from batchwright._engine.prepare.config import Config, changed_settings, is_outdated, why_unknown
from batchwright._engine.prepare.inputs import MEMORY, Cut, Grouping, KnownPart, Part
from batchwright._engine.prepare.media import MEDIA_FILES, have_changed
from batchwright._engine.prepare.output import Output
from batchwright._engine.store.directory import Directory
from batchwright._engine.store.manifest import HASHES, LINES, Manifest, ShardEntry, series_of
from batchwright._engine.store.writer import encodable
from batchwright._engine.tokenizer.verify import fast_backends_in

PARTS_FILE = "parts.json"


@dataclass(frozen=True)
class Comparison:
    """A store that has the job's settings. Unless it is current, its files have changed, or that is `unknown`."""

    manifest: Manifest
    is_current: bool
    unknown: str | None  # Why the inputs cannot be compared.
    unchanged: FileStates
    root: Directory


def check_existing(output: Output, config: Config) -> Comparison | None:
    """Compare the store at `output` with the job. Raises if it is in the way; None if there is none to keep."""
    try:
        manifest = output.stored()
        return None if manifest is None else _compare(output, config, manifest)
    except StoreError:
        if config.overwrite:
            return None
        raise


def _compare(output: Output, config: Config, manifest: Manifest) -> Comparison:
    job = manifest.job
    if "settings" not in job:
        raise _in_the_way(output, "there is no telling what it was made from")
    if is_outdated(manifest, config):
        raise StoreError(
            f"{output} holds a store of an earlier release, which may have read these inputs wrongly. Give "
            "overwrite=True to make it again. batchwright.open still opens it as it is, as for a saved run."
        )
    if config.reference_only and (fast := fast_backends_in(manifest.summary.engine)):
        raise _in_the_way(output, f"it was made with {fast[0]}, while engine is 'tokenizers'")
    unknown = why_unknown(job, config)
    has_new_inputs = _has_new_inputs(config, job)
    marker = _same_inputs_marker(config, job)
    known: FileStates = {}
    unchanged: FileStates = {}
    entry = manifest.files.get(MEDIA_FILES)
    has_new_media = bool(entry) and have_changed(
        output.build(manifest.folder).checked(MEDIA_FILES, entry, MediaFiles) or {}
    )
    if not (unknown or has_new_media) and os.path.lexists(marker):
        has_new_inputs = False
    elif config.inputs.sources and (has_new_inputs or has_new_media or unknown or job.get("changes") != config.changes):
        known = _known_states(output, config, manifest)
        same = compare_files(config.inputs.sources, config.states, known)
        unchanged = {path: known[path] for path, is_same in same.items() if is_same}
        has_new_inputs = False in same.values() or same.keys() != known.keys()
        if not has_new_inputs and None in same.values():
            unknown = unknown or "its files were written to or copied, and it has no checksums of them"
        elif not has_new_inputs and not unknown:
            with suppress(OSError):
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()
    has_new_inputs |= has_new_media
    if has_new_inputs and not config.update:
        raise _in_the_way(output, "the inputs have changed since", "update to bring it up to date, use ")
    if config.update and not config.overwrite:
        _refuse_removal(output, config, manifest, known)
    has_skipped = manifest.summary.counts.get(Count.SKIPPED_RECORDS)
    # Changed files may have been repaired, and a bad record that is left will raise.
    if has_skipped and config.recipe.on_error == "raise" and not has_new_inputs:
        raise _in_the_way(output, "it was made with on_error='skip'")
    if reason := changed_settings(job["settings"], config.settings, only_known=True):
        raise _in_the_way(output, reason)
    if config.overwrite:
        output.open().verify()  # Whoever asks to overwrite may doubt the store.
    return Comparison(manifest, not has_new_inputs and not unknown, unknown, unchanged, output.root)


def _has_new_inputs(config: Config, job: dict[str, Any]) -> bool:
    return len({job.get("inputs"), config.inputs.identity} - {None}) > 1


def _same_inputs_marker(config: Config, job: dict[str, Any]) -> Path:
    """A file that says that these inputs, though copied or touched, are the job's. So they are read only once."""
    both = [job.get("inputs"), job.get("changes"), config.inputs.identity, config.changes]
    return cache_folder() / "same-inputs" / hash_json(both)[:32]


def _known_states(output: Output, config: Config, manifest: Manifest) -> FileStates:
    build = output.build(manifest.folder)
    if (states := build.checked(STATES_FILE, manifest.files.get(STATES_FILE), FileStates)) is not None:
        return states
    # The manifest alone can tell only whether all its files together are as they were.
    files, now = _documents_by_file(manifest), config.states
    sources = [source for source in config.inputs.sources if encodable(source.path) in files]
    times = [now[source.path].change_time for source in sources]
    is_untouched = hash_json(times) == manifest.job.get("changes")
    if hash_json([source.describe() for source in sources]) != manifest.job.get("inputs"):
        return {}
    states = {source.path: now[source.path] for source in sources}
    return states if is_untouched else {path: replace(state, change_time=-1) for path, state in states.items()}


def _refuse_removal(output: Output, config: Config, manifest: Manifest, known: FileStates) -> None:
    """Raise if an update would lose the documents of files that are gone, and not just moved."""
    sources = config.inputs.sources
    files = {encodable(source.path) for source in sources} or {MEMORY}
    missing = {file: count for file, count in _documents_by_file(manifest).items() if count and file not in files}
    if missing:
        sizes = {known[file].size for file in missing if file in known}
        new = [source for source in sources if source.path not in known and source.size in sizes]
        moved = {state.checksum for state in with_checksums(new, config.states, {}).values()} - {None}
        for file in [file for file in missing if file in known and known[file].checksum in moved]:
            del missing[file]
    if missing:
        raise _would_remove(
            output,
            f"{counted(sum(missing.values()), 'document')} of {counted(len(missing), 'file')} that the inputs no "
            f"longer hold: {brief(list(missing), 200)}",
        )


def _documents_by_file(manifest: Manifest) -> Counter[str]:
    counts: Counter[str] = Counter()
    for run in (run for shard in manifest.shards for run in shard.runs):
        counts[run.file] += run.documents
    return counts


@dataclass(frozen=True)
class Reusable:
    """The shards of a store that an update keeps, by their parts' keys. A chat template may have rendered `started`."""

    build: Build
    started: datetime
    grouping: Grouping
    results: dict[str, ShardResult]


def reusable_shards(output: Output, config: Config, existing: Comparison | None) -> Reusable | None:
    """For an update, the store's shards whose input files are all unchanged."""
    if not config.update or existing is None or not config.inputs.sources:
        return None
    manifest = existing.manifest
    build = output.build(manifest.folder)
    saved = None if existing.unknown else build.checked(PARTS_FILE, manifest.files.get(PARTS_FILE), _PartsFile)
    if saved is None or [part.result.shard.name for part in saved.parts] != [shard.name for shard in manifest.shards]:
        reason = existing.unknown or "it has no record of its parts"
        warn(f"The update of {output} tokenises every file again, since {reason}.")
        return None
    grouping, results = Grouping(), {}
    for part, shard in zip(saved.parts, manifest.shards, strict=True):
        files = [run.file for run in shard.runs]
        grouping.cuts.update(zip(files, part.cuts, strict=False))
        grouping.by_first_file.setdefault(files[0], []).append(KnownPart(part.key, files))
        if all(file in existing.unchanged for file in files):
            results[part.key] = replace(part.result, shard=shard)
    return Reusable(build, saved.started, grouping, results)


class _PartEntry(msgspec.Struct, frozen=True):
    """`cuts` has one for each span's file. The result lacks what the manifest says."""

    key: str
    cuts: list[Cut]
    result: ShardResult = msgspec.field(name="receipt")


class _PartsFile(msgspec.Struct, frozen=True):
    started: datetime
    parts: list[_PartEntry]


def encode_parts(done: Sequence[tuple[Part, ShardResult]], started: datetime, cuts: Mapping[str, Cut]) -> bytes:
    """What a store remembers of its parts, for a later update."""
    entries = [
        _PartEntry(
            part.key,
            [cuts[span.source.path] for span in part.spans],
            replace(result, shard=replace(result.shard, runs=[], files={}), packs=[]),
        )
        for part, result in done
    ]
    return msgspec.json.encode(_PartsFile(started, entries))


def check_replacement(output: Output, config: Config, existing: Comparison, made: Manifest) -> bool:
    """Whether the store that the job has `made` is to replace the existing one. Raises if it may not."""
    old = existing.manifest
    if existing.is_current:
        return False
    if existing.unknown:
        is_alike = (old.fingerprint, old.features) == (made.fingerprint, made.features)
        if is_alike and _metadata_hash(output, old) == _metadata_hash(output, made):
            # The new store may know more: what it came from, or what was left out this time.
            knows_as_much = old.summary.counts == made.summary.counts and not _has_new_inputs(config, old.job)
            if knows_as_much and not config.is_repeatable:
                return False
        elif not config.overwrite and not config.update:
            raise _in_the_way(output, f"this job gave other documents (it was run, since {existing.unknown})")
    # Records in memory have no names by which a missing one could have been told beforehand.
    is_guarded = config.update and not config.overwrite and not config.inputs.sources
    if is_guarded and (lost := len(np.setdiff1d(_hashes(output, old), _hashes(output, made)))):
        raise _would_remove(output, f"{counted(lost, 'document')} that the records no longer hold")
    return True


def _metadata_hash(output: Output, manifest: Manifest) -> str:
    """Metadata is no part of the fingerprint. Its files are joined, so that it does not matter where shards end."""
    series = series_of(manifest.features)
    suffixes = [series["metadata", field.name].columns[LINES][0] for field in manifest.features.metadata]
    return hash_chunks(content for suffix in suffixes for content in _shard_files(output, manifest, suffix))


def _hashes(output: Output, manifest: Manifest) -> Array:
    return np.frombuffer(b"".join(_shard_files(output, manifest, HASHES)), f"S{HASH_BYTES}")


def _shard_files(output: Output, manifest: Manifest, suffix: str) -> Iterator[bytes]:
    """The content of one file of each shard."""
    directory = output.build(manifest.folder).directory
    return (directory.read(f"{shard.name}.{suffix}") or b"" for shard in manifest.shards)


def _would_remove(output: Output, what: str) -> StoreError:
    return StoreError(
        f"The update of {output} would remove {what}. Give the old inputs too, or add overwrite=True to remove them."
    )


def _in_the_way(output: Output, reason: str, other_way: str = "") -> StoreError:
    return StoreError(
        f"{output} holds a store already, and {reason}. Use {other_way}overwrite to replace it, or give another folder."
    )


def with_times_added(shards: list[ShardEntry], build: Build, existing: Comparison) -> list[ShardEntry]:
    """Note when each document of an update was added. By that, a saved run finds those that it began with."""
    earlier = {(shard.digest, shard.documents): shard for shard in existing.manifest.shards}
    kept = {(shard.digest, shard.documents) for shard in shards}
    gone = [shard for key, shard in earlier.items() if key not in kept]
    now = max(time.time_ns() // 1000, *(at + 1 for shard in earlier.values() for _, at in shard.added or [(0, 0)]))
    # A part that was tokenised again may hold documents of one that is gone.
    old_keys = _document_keys(gone, existing.root / existing.manifest.folder)
    runs = np.array([run for shard in gone for run in shard.added or [(shard.documents, 0)]], np.int64).reshape(-1, 2)
    new_keys = _document_keys(
        [shard for shard in shards if (shard.digest, shard.documents) not in earlier], build.directory
    )
    _, old, new = np.intersect1d(old_keys, new_keys, return_indices=True)
    times = np.full(len(new_keys), now)
    times[new] = runs[:, 1].repeat(runs[:, 0])[old]

    noted = []
    for shard in shards:
        if same := earlier.get((shard.digest, shard.documents)):
            noted.append(replace(shard, added=same.added))
            continue
        of_shard, times = np.split(times, [shard.documents])
        starts = np.flatnonzero(np.diff(of_shard, prepend=-1))
        added = zip(np.diff(starts, append=len(of_shard)).tolist(), of_shard[starts].tolist(), strict=True)
        noted.append(replace(shard, added=list(added)))
    return noted


def _document_keys(shards: Sequence[ShardEntry], directory: Directory) -> Array:
    """A number for each document, from its content, its file and the count of equal ones before it there."""
    found = [np.zeros(0, np.uint64)]
    for shard in shards:
        hashes = np.frombuffer(directory.read(f"{shard.name}.{HASHES}") or b"", "<u8")[::2]
        files = np.array([make_key(run.file) for run in shard.runs], np.uint64)
        found.append(hashes ^ files.repeat([run.documents for run in shard.runs]))
    keys = np.concatenate(found)
    order = keys.argsort(kind="stable")
    keys[order] += (np.arange(len(keys)) - keys[order].searchsorted(keys[order])).astype(np.uint64)
    return keys
