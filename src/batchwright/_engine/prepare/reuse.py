"""The store that a job finds: whether it is reused, updated or replaced, and which of its shards an update keeps."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

import msgspec
import numpy as np
from msgspec.structs import replace

from batchwright._engine.core.counters import Count
from batchwright._engine.core.documents import HASH_BYTES
from batchwright._engine.core.errors import StoreError, brief, counted, is_web, warn
from batchwright._engine.core.hashing import hash_chunks, hash_json, make_key
from batchwright._engine.core.ragged import Array
from batchwright._engine.core.unused import may_be_lost
from batchwright._engine.io.cache import entry_path, read_entry, write_entry
from batchwright._engine.io.layouts import MANIFEST
from batchwright._engine.prepare.inputs import MEMORY, Cut, FileStates, Grouping, Inputs, Part
from batchwright._engine.prepare.job import REVISIONS, Job, has_unknown_code
from batchwright._engine.prepare.media import MEDIA_FILES, have_changed
from batchwright._engine.prepare.output import Build, MediaFiles, Output, ShardResult
from batchwright._engine.store.legacy import first_revision
from batchwright._engine.store.manifest import HASHES, LINES, Manifest, ShardEntry, additions_of, series_of
from batchwright._engine.store.writer import encodable
from batchwright._engine.tokenizer.reference import fast_backends_in

STATES_FILE, PARTS_FILE = "inputs.json", "parts.json"


@dataclass
class Existing:
    """What a job finds at its output. `content` is the manifest file's. `manifest` is None if no store is to be kept.

    `unknown` says why only doing the work can tell whether the inputs have changed. Where files were compared one by
    one, `known` holds the store's states of them, and `unchanged` those that still hold.
    """

    content: bytes | None
    manifest: Manifest | None = None
    has_changed: bool = False
    unknown: str | None = None
    known: FileStates = field(default_factory=dict)
    unchanged: FileStates = field(default_factory=dict)

    @property
    def current(self) -> Manifest | None:
        """The manifest, if the store is known to be what the job would make."""
        return None if self.has_changed or self.unknown else self.manifest


def check_existing(job: Job, output: Output, earlier: Existing | None = None) -> Existing:
    """Compare the store at `output` with the job, unless it is still the `earlier` one. Raises if it is in the way."""
    content = output.root.read(MANIFEST)
    if earlier and earlier.content == content:
        return earlier
    try:
        manifest = output.stored()
        return _compare(job, output, content, manifest) if manifest else Existing(content)
    except StoreError:
        if job.overwrite:
            return Existing(content)
        raise


def _compare(job: Job, output: Output, content: bytes | None, manifest: Manifest) -> Existing:
    if "settings" not in manifest.job:
        raise _in_the_way(output, "there is no telling what it was made from")
    if _is_outdated(job, manifest):
        raise StoreError(
            f"{output} holds a store of an earlier release, which may have read these inputs wrongly. Give "
            "overwrite=True to make it again. batchwright.open still opens it as it is, as for a saved run."
        )
    if job.engine == "tokenizers" and (fast := fast_backends_in(manifest.summary.engine)):
        raise _in_the_way(output, f"it was made with {fast[0]}, while engine is 'tokenizers'")
    existing = _compare_inputs(job, output.build(manifest.folder), content, manifest)
    if existing.has_changed and not job.update:
        raise _in_the_way(output, "the inputs have changed since", "update to bring it up to date, use ")
    if job.update and not job.overwrite:
        _refuse_removal(job.inputs, output, manifest, existing.known)
    # Changed files may have been repaired, and a bad record that is left will raise.
    has_skipped = manifest.summary.counts.get(Count.SKIPPED_RECORDS)
    if has_skipped and job.recipe.on_error == "raise" and not existing.has_changed:
        raise _in_the_way(output, "it was made with on_error='skip'")
    if reason := job.difference_from(manifest.job["settings"], only_known=True):
        raise _in_the_way(output, reason)
    if job.overwrite:
        output.open().verify()  # Whoever asks to overwrite may doubt the store.
    return existing


def _is_outdated(job: Job, manifest: Manifest) -> bool:
    """Whether a later fix may have made the store wrong."""
    revision = manifest.job.get("revision")
    if not isinstance(revision, int):
        sources = job.inputs.sources
        formats = {"http" if is_web(source.path.rpartition("::")[2]) else source.format for source in sources}
        kinds = (finding.kind for finding in job.recipe.schema.columns.findings.values())
        may_lose = any(may_be_lost(kind, "text") for kind in kinds)
        revision = 0 if may_lose else first_revision(manifest.job, manifest.stats, manifest.features, formats)
    return revision < REVISIONS.get(manifest.summary.schema or "", 1)


def _compare_inputs(job: Job, build: Build, content: bytes | None, manifest: Manifest) -> Existing:
    """Compare the inputs as a whole and, unless that shows them untouched, file by file."""
    inputs, then, unknown = job.inputs, manifest.job, None
    if inputs.identity is None or then.get("inputs") is None:
        unknown = "its input, such as a generator or a URL without an ETag, cannot be compared"
    elif has_unknown_code(job.settings) or has_unknown_code(then["settings"]):
        unknown = "a transform without transform_version cannot be compared"
    has_new_media = MEDIA_FILES in manifest.files and have_changed(
        build.listed(manifest, MEDIA_FILES, MediaFiles) or {}
    )
    if not inputs.sources:
        return Existing(content, manifest, has_new_media or _has_other_identity(inputs, manifest), unknown)

    old, new = [then.get("inputs"), then.get("changes")], [inputs.identity, inputs.changes]
    # This entry says that the files, though copied or touched, have been read and found the same.
    same_inputs = entry_path("same-inputs", old + new)
    if not unknown and not has_new_media and (old == new or read_entry(same_inputs) is not None):
        return Existing(content, manifest)

    known = _known_states(inputs, build, manifest)
    same = _compare_files(inputs, known)
    has_new_files = False in same.values() or same.keys() != known.keys()
    if not has_new_files and None in same.values():
        unknown = unknown or "its files were written to or copied, and it has no checksums of them"
    if not has_new_files and not unknown:
        write_entry(same_inputs, b"")
    unchanged = {path: known[path] for path, is_same in same.items() if is_same}
    return Existing(content, manifest, has_new_files or has_new_media, unknown, known, unchanged)


def _has_other_identity(inputs: Inputs, manifest: Manifest) -> bool:
    return len({manifest.job.get("inputs"), inputs.identity} - {None}) > 1


def _known_states(inputs: Inputs, build: Build, manifest: Manifest) -> FileStates:
    """The states of the files when the store was made."""
    if (states := build.listed(manifest, STATES_FILE, FileStates)) is not None:
        return states
    # The manifest alone can tell only whether all its files together are as they were.
    files = _documents_by_file(manifest)
    sources = [source for source in inputs.sources if encodable(source.path) in files]
    if hash_json([source.describe() for source in sources]) != manifest.job.get("inputs"):
        return {}
    states = {source.path: inputs.states[source.path] for source in sources}
    is_untouched = hash_json([state.change_time for state in states.values()]) == manifest.job.get("changes")
    return states if is_untouched else {path: replace(state, change_time=-1) for path, state in states.items()}


def _compare_files(inputs: Inputs, known: FileStates) -> dict[str, bool | None]:
    """For each path, whether it holds what it held. None where only its change time differs, and no checksum tells."""
    same: dict[str, bool | None] = {}
    doubtful = []
    for source in inputs.sources:
        now, then = inputs.states[source.path], known.get(source.path)
        if then is None or then.size != now.size:
            same[source.path] = False
        elif now.is_untouched(then):
            same[source.path] = True
        elif then.checksum:
            doubtful.append(source)
        else:
            same[source.path] = None if then.stamp == now.stamp else False
    summed = inputs.with_checksums(doubtful, {})
    return same | {path: state.checksum == known[path].checksum for path, state in summed.items()}


def _refuse_removal(inputs: Inputs, output: Output, manifest: Manifest, known: FileStates) -> None:
    """Raise if an update would lose the documents of files that are gone, and not just moved."""
    files = {encodable(source.path) for source in inputs.sources} or {MEMORY}
    gone = {file: count for file, count in _documents_by_file(manifest).items() if count and file not in files}
    sizes = {known[file].size for file in gone if file in known}
    new = [source for source in inputs.sources if source.path not in known and source.size in sizes]
    moved = {state.checksum for state in inputs.with_checksums(new, {}).values()} - {None}
    if lost := {file: count for file, count in gone.items() if file not in known or known[file].checksum not in moved}:
        raise _would_remove(
            output,
            f"{counted(sum(lost.values()), 'document')} of {counted(len(lost), 'file')} that the inputs no "
            f"longer hold: {brief(list(lost), 200)}",
        )


def _documents_by_file(manifest: Manifest) -> Counter[str]:
    counts: Counter[str] = Counter()
    for run in (run for shard in manifest.shards for run in shard.runs):
        counts[run.file] += run.documents
    return counts


@dataclass(frozen=True)
class Reusable:
    """What an update takes over from a store. A chat template may have rendered `started`. `results` are by key."""

    build: Build | None = None
    started: datetime | None = None
    grouping: Grouping = field(default_factory=Grouping)
    results: dict[str, ShardResult] = field(default_factory=dict)


class _PartEntry(msgspec.Struct, frozen=True):
    """`cuts` has one for each span's file. The result lacks what the manifest says."""

    key: str
    cuts: list[Cut]
    result: ShardResult = msgspec.field(name="receipt")


class _PartsFile(msgspec.Struct, frozen=True):
    started: datetime
    parts: list[_PartEntry]


def reusable_shards(job: Job, output: Output, existing: Existing) -> Reusable:
    """For an update, find the store's shards whose input files are all unchanged."""
    manifest = existing.manifest
    if not job.update or manifest is None or not job.inputs.sources:
        return Reusable()
    build = output.build(manifest.folder)
    saved = None if existing.unknown else build.listed(manifest, PARTS_FILE, _PartsFile)
    if saved is None or [part.result.shard.name for part in saved.parts] != [shard.name for shard in manifest.shards]:
        reason = existing.unknown or "it has no record of its parts"
        warn(f"The update of {output} tokenises every file again, since {reason}.")
        return Reusable()
    reusable = Reusable(build, saved.started)
    for part, shard in zip(saved.parts, manifest.shards, strict=True):
        files = [run.file for run in shard.runs]
        reusable.grouping.add(part.key, files, part.cuts)
        if all(file in existing.unchanged for file in files):
            reusable.results[part.key] = replace(part.result, shard=shard)
    return reusable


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


def with_times_added(shards: list[ShardEntry], build: Build, old: Manifest, old_build: Build) -> list[ShardEntry]:
    """Note when each document of an update was added. By that, a saved run finds those that it began with."""
    earlier = {(shard.digest, shard.documents): shard for shard in old.shards}
    kept = {(shard.digest, shard.documents) for shard in shards}
    gone = [shard for key, shard in earlier.items() if key not in kept]
    fresh = [shard for shard in shards if (shard.digest, shard.documents) not in earlier]
    now = max(time.time_ns() // 1000, *(at + 1 for shard in old.shards for _, at in shard.additions))
    # A part that was tokenised again may hold documents of one that is gone. Those keep their times.
    runs = np.array([run for shard in gone for run in shard.additions], np.int64).reshape(-1, 2)
    fresh_keys = _document_keys(fresh, build)
    _, in_gone, in_fresh = np.intersect1d(_document_keys(gone, old_build), fresh_keys, return_indices=True)
    times = np.full(len(fresh_keys), now)
    times[in_fresh] = runs[:, 1].repeat(runs[:, 0])[in_gone]

    noted = []
    for shard in shards:
        if same := earlier.get((shard.digest, shard.documents)):
            noted.append(replace(shard, added=same.added))
            continue
        of_shard, times = np.split(times, [shard.documents])
        noted.append(replace(shard, added=additions_of(of_shard)))
    return noted


def _document_keys(shards: Sequence[ShardEntry], build: Build) -> Array:
    """A number for each document, from its content, its file and the count of equal ones before it there."""
    found = [np.zeros(0, np.uint64)]
    for shard, hashes in zip(shards, _read_each(build, shards, HASHES), strict=True):
        files = np.array([make_key(run.file) for run in shard.runs], np.uint64)
        found.append(np.frombuffer(hashes, "<u8")[::2] ^ files.repeat([run.documents for run in shard.runs]))
    keys = np.concatenate(found)
    order = keys.argsort(kind="stable")
    keys[order] += (np.arange(len(keys)) - keys[order].searchsorted(keys[order])).astype(np.uint64)
    return keys


def store_to_keep(job: Job, output: Output, existing: Existing, made: Manifest) -> Manifest | None:
    """The existing store's manifest, if the one that the job has `made` is no better. Raises if neither may go."""
    if (old := existing.manifest) is None or existing.current:
        return old
    if existing.unknown:
        is_alike = (old.fingerprint, old.features) == (made.fingerprint, made.features)
        if is_alike and _hash_metadata(output, old) == _hash_metadata(output, made):
            # The new store may know more: what it came from, or what was left out this time.
            knows_as_much = old.summary.counts == made.summary.counts and not _has_other_identity(job.inputs, old)
            if knows_as_much and not job.is_repeatable:
                return old
        elif not job.overwrite and not job.update:
            raise _in_the_way(output, f"this job gave other documents (it was run, since {existing.unknown})")
    # Records in memory have no names by which a missing one could have been told beforehand.
    is_guarded = job.update and not job.overwrite and not job.inputs.sources
    if is_guarded and (lost := len(np.setdiff1d(_read_hashes(output, old), _read_hashes(output, made)))):
        raise _would_remove(output, f"{counted(lost, 'document')} that the records no longer hold")
    return None


def _hash_metadata(output: Output, manifest: Manifest) -> str:
    """Metadata is no part of the fingerprint. Its files are joined, so that it does not matter where shards end."""
    build, series = output.build(manifest.folder), series_of(manifest.features)
    suffixes = [series["metadata", field.name].columns[LINES][0] for field in manifest.features.metadata]
    return hash_chunks(content for suffix in suffixes for content in _read_each(build, manifest.shards, suffix))


def _read_hashes(output: Output, manifest: Manifest) -> Array:
    return np.frombuffer(b"".join(_read_each(output.build(manifest.folder), manifest.shards, HASHES)), f"S{HASH_BYTES}")


def _read_each(build: Build, shards: Sequence[ShardEntry], suffix: str) -> Iterator[bytes]:
    """Read one file of each shard."""
    return (build.directory.read(f"{shard.name}.{suffix}") or b"" for shard in shards)


def _would_remove(output: Output, what: str) -> StoreError:
    return StoreError(
        f"The update of {output} would remove {what}. Give the old inputs too, or add overwrite=True to remove them."
    )


def _in_the_way(output: Output, reason: str, other_way: str = "") -> StoreError:
    return StoreError(
        f"{output} holds a store already, and {reason}. Use {other_way}overwrite to replace it, or give another folder."
    )
