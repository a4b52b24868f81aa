"""Where a job writes. It fills a build, a subfolder of the store's directory, and then publishes that."""

import os
import random
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from batchwright._engine.core.counters import Count, Ignored
from batchwright._engine.core.documents import Documents
from batchwright._engine.core.errors import ArgumentError, StoreError, as_url, warn, without_secrets
from batchwright._engine.io.files import local_path
from batchwright._engine.io.layouts import MANIFEST, FileEntry, new_build_name
from batchwright._engine.prepare.fields import FieldNotes
from batchwright._engine.store.directory import Directory, LocalDirectory, RemoteDirectory
from batchwright._engine.store.manifest import PLANS, Manifest, PackEntry, ShardEntry, damaged, decode_manifest
from batchwright._engine.store.shards import FolderDocuments, check_files
from batchwright._engine.tokenizer.reference import Sample

if TYPE_CHECKING:
    from batchwright._engine.prepare.job import Job

T = TypeVar("T")
MediaFiles = dict[str, tuple[str, str]]  # For the path of each picture or clip that records name, its stamp and key.

REFERENCE_ONLY = "reference-only"  # A build has this file once a fast backend has proved wrong.
_JOB_FILE = "job.json"
_RESULT_SUFFIX, _CLAIM_SUFFIX = ".receipt", ".claim"
_PAUSES = (0.5, 1.0, 2.0, 4.0)  # The longest waits for another job's claim to go, in seconds.


def open_output(out: str | os.PathLike[str], storage_options: Mapping[str, Any]) -> "Output":
    """Refuses a place that holds anything but a store, or the beginning of one."""
    url = as_url(out)
    if url is None or url.startswith("file://"):
        path = local_path("out", url.removeprefix("file://") if url else out, "a URL, or a folder")
        output: Output = FolderOutput(LocalDirectory(path), path)
    elif re.search(r"[*?[]", (name := without_secrets(url)).rpartition("://")[2].partition("/")[2]):
        # fsspec would take the path for a pattern when it deletes.
        raise ArgumentError(f"out is {name}; give a URL without *, ? or [ in its path.")
    else:
        output = UrlOutput(RemoteDirectory(url, storage_options), None)
    output.root.check_is_ours("output folder")
    return output


class JobFile(msgspec.Struct, frozen=True):
    """What an unfinished build was started with. `spared` names finished builds whose manifest was not to be seen."""

    settings: dict[str, Any]
    started: datetime
    revision: int = 0
    spared: list[str] = []


class ShardResult(msgspec.Struct, frozen=True):
    """What a task made of its part. `reached` holds the lines or rows of each of its spans."""

    shard: ShardEntry
    reached: list[int]
    counts: dict[Count, int]
    tokens: int
    supervised_tokens: int
    engine: str | None
    samples: list[Sample] = msgspec.field(default_factory=list, name="specimens")
    fields: list[FieldNotes] = []
    ignored: list[Ignored] = []
    packs: list[PackEntry] = []
    media_files: MediaFiles = {}

    def all_files(self) -> dict[str, int]:
        return files_of(self.shard) | {name: size for pack in self.packs for name, size in files_of(pack).items()}


def files_of(shard: ShardEntry | PackEntry) -> dict[str, int]:
    """The sizes of a shard's files, by name."""
    return {f"{shard.name}.{suffix}": entry.size for suffix, entry in shard.files.items()}


@dataclass(frozen=True)
class Build:
    """Shards, and until they are published what a later run needs to resume: a job file, and each part's result."""

    name: str
    directory: Directory

    def start(self, job_file: JobFile) -> None:
        self.directory.create()
        self.directory.write(_JOB_FILE, msgspec.json.encode(job_file))

    def job_file(self) -> JobFile | None:
        return self._decoded(_JOB_FILE, JobFile)

    def save_result(self, part_name: str, result: ShardResult) -> None:
        self.directory.write(f"{part_name}{_RESULT_SUFFIX}", msgspec.json.encode(result))

    def results(self) -> dict[str, ShardResult]:
        """The saved results whose files are all there, by the name of their part."""
        sizes = self.directory.sizes()
        names = [name for name in sizes if name.endswith(_RESULT_SUFFIX)]
        results = self.directory.each(lambda name: self._decoded(name, ShardResult), names)
        return {
            name.removesuffix(_RESULT_SUFFIX): result
            for name, result in zip(names, results, strict=True)
            if result and result.all_files().items() <= sizes.items()
        }

    def claims(self) -> list[str]:
        """The files by which jobs at a URL say that they are about to publish this build."""
        return [name for name in self.directory.sizes() if name.endswith(_CLAIM_SUFFIX)]

    def add(self, name: str, content: bytes) -> FileEntry:
        """Write a file for the manifest to list."""
        self.directory.write(name, content)
        return FileEntry.of(content)

    def verified(self, name: str, entry: FileEntry | None) -> bytes | None:
        """A file's content, or None unless it matches its `entry` in a manifest."""
        content = self.directory.read(name)
        return content if content is not None and FileEntry.of(content) == entry else None

    def listed(self, manifest: Manifest, name: str, kind: type[T]) -> T | None:
        """Decode a JSON file that the manifest lists. Returns None if it does not, or the file is damaged."""
        with suppress(ValueError, msgspec.DecodeError):
            return msgspec.json.decode(self.verified(name, manifest.files.get(name)) or b"", type=kind)
        return None

    def link(self, source: "Build", names: Collection[str]) -> None:
        self.directory.each(lambda name: self.directory.link(source.directory, name), names)

    def clear(self, keep: Collection[str] = ()) -> None:
        """Remove all files but these. The job file and claims stay too, since the order in which they go matters."""
        names = [name for name in self.directory.sizes() if name != _JOB_FILE and not name.endswith(_CLAIM_SUFFIX)]
        self.directory.each(self.directory.remove, [name for name in names if name not in keep])

    def _decoded(self, name: str, kind: type[T]) -> T | None:
        with suppress(OSError, ValueError, msgspec.DecodeError):
            return msgspec.json.decode(self.directory.read(name) or b"", type=kind)
        return None


@dataclass
class Output(ABC):
    """A store's directory, in which builds are begun, published and removed. `folder` is its path, if it is local."""

    root: Directory
    folder: Path | None

    def __str__(self) -> str:
        return str(self.root)

    @abstractmethod
    def stored(self) -> Manifest | None:
        """The manifest of the store that is here. Raises for one that is damaged, or whose files have other sizes."""

    @abstractmethod
    def open(self) -> Documents: ...

    @abstractmethod
    def publish(self, manifest: Manifest, found: bytes | None) -> bool:
        """Make a build the store. Returns False if another job has meanwhile replaced `found`, the old manifest."""

    @abstractmethod
    def discard(self, build: Build) -> None:
        """Remove a build, unless it has become the store's."""

    def build(self, name: str) -> Build:
        return Build(name, self.root / name)

    def begin(self, job: "Job", started: datetime | None) -> tuple[Build, datetime]:
        """Resume the unfinished build that has the job's settings, or start one. Returns it and its time of start."""
        finished, unfinished = self._other_builds()
        # Parts from before a fix are not worth keeping, nor an error.
        resumable = [(build, file) for build, file in unfinished if file and file.revision == job.revision]
        for build, file in resumable:
            if not job.difference_from(file.settings):
                if self.folder:  # At a URL, files without a result may be those of a job that is still running.
                    _remove_abandoned(build)
                return build, file.started
        for build, file in resumable:
            if not job.overwrite and any(result.shard.documents for result in build.results().values()):
                raise StoreError(
                    f"{self} holds an unfinished job, and {job.difference_from(file.settings)}. "
                    "Repeat its settings to resume it, or use overwrite to start again."
                )
        for build, _ in unfinished:
            self.discard(build)
        spared = [] if MANIFEST in self.root.sizes() else finished
        for name in spared:
            warn(
                f"{self.root / name} is a finished build, but no {MANIFEST} is to be seen beside it. Another machine "
                "may be reading it, so it stays, and the store is made again. Delete it once no job uses it."
            )
        build, started = self.build(new_build_name()), started or datetime.now().astimezone()
        build.start(JobFile(job.settings, started, job.revision, spared))
        return build, started

    def needs_tidying(self, manifest: Manifest) -> bool:
        """Whether the job that published a store was stopped while it tidied, and we may finish that."""
        if self.folder and not os.access(self.folder / manifest.folder, os.W_OK):
            return False
        return manifest.folder in self.root.builds() and _JOB_FILE in self.build(manifest.folder).directory.sizes()

    def finish_tidying(self) -> None:
        """Without this, the store's build would pass for an unfinished one once it is replaced."""
        if (published := self.root.published()) and self.needs_tidying(published):
            self._tidy(published)

    def _tidy(self, manifest: Manifest, *, keep_other_builds: bool = False) -> None:
        """Remove results, abandoned attempts and replaced builds."""
        current = self.build(manifest.folder)
        current.clear({PLANS, *_names_in(manifest)})
        spared = file.spared if (file := current.job_file()) else []
        for name in () if keep_other_builds else self.root.builds():
            if name != current.name and name not in spared and self.build(name).job_file() is None:
                self.discard(self.build(name))
        # While the job file is there, a later run knows that tidying was cut short. Once it is gone, nobody can
        # publish this build again, so the claims can go.
        current.directory.remove(_JOB_FILE)
        current.directory.each(current.directory.remove, current.claims())

    def _other_builds(self) -> tuple[list[str], list[tuple[Build, JobFile | None]]]:
        """Beside the store's build: the names of the finished ones, and the unfinished ones with their job files."""
        published, finished, unfinished = self.root.published(), [], []
        for build in map(self.build, self.root.builds()):
            # An empty build may be another job's, which is about to write its job file.
            if (published and build.name == published.folder) or not (names := build.directory.sizes()):
                continue
            # Only publishing leaves a build with shards, but without its job file and its results.
            is_tidied = _JOB_FILE not in names and not any(name.endswith(_RESULT_SUFFIX) for name in names)
            if is_tidied and any(name.endswith(".bin") for name in names):
                finished.append(build.name)
            else:
                unfinished.append((build, build.job_file()))
        return finished, unfinished


class FolderOutput(Output):
    """A local folder, whose lock makes jobs take turns."""

    folder: Path

    def stored(self) -> Manifest | None:
        return self.open().manifest if (self.folder / MANIFEST).exists() else None

    def open(self) -> FolderDocuments:
        return FolderDocuments(self.folder)

    def publish(self, manifest: Manifest, found: bytes | None) -> bool:
        # Other machines may have written the shards, and the old store is about to go.
        check_files(self.folder, manifest)
        if is_published := self.root.publish(manifest.encode(), found):
            self._tidy(manifest)
        return is_published

    def discard(self, build: Build) -> None:
        if (published := self.root.published()) and published.folder == build.name:
            return
        build.clear()  # The job file goes last, so that the remains never pass for a finished build.
        self.root.remove(build.name)


class UrlOutput(Output):
    """A URL, which has no lock, so that any number of jobs may be at work.

    No file is ever rewritten, and a manifest lists the shards of one job. So a store cannot be mixed, and the one
    danger is that a job deletes what another is about to publish. Writes are seen at once, so two rules suffice:

    - To publish a build, first put a claim in it. Go on only if it has no other claim, and still has its job file.
    - To delete a build, first remove its job file. Go on only if it has no claim, and the manifest does not name it.

    Of two jobs that do so at the same time, at least one sees the other's first step. The first manifest is written
    on the condition that there is none, so of two different jobs, one is told of the other.
    """

    root: RemoteDirectory

    def stored(self) -> Manifest | None:
        while (content := self.root.read(MANIFEST)) is not None:
            manifest = decode_manifest(content, self)
            if (lacking := self._first_lacking(manifest)) is None:
                return manifest
            if self.root.read(MANIFEST) == content:  # Or else another job has just replaced the store.
                raise damaged(self, f"{lacking} is missing, or has another size than was written")
        return None

    def open(self) -> Documents:
        from batchwright._engine.store.streamed import stream_store  # Local jobs start without asyncio.

        return stream_store(self.root)

    def publish(self, manifest: Manifest, found: bytes | None) -> bool:
        for pause in _PAUSES:
            if (is_published := self._claim_and_publish(manifest, found)) is not None:
                return is_published
            time.sleep(random.SystemRandom().uniform(0, pause))
        # The claim is a killed job's, or a slow one's. There is no telling which, so the shards move to a new build.
        build, moved = self.build(manifest.folder), self.build(new_build_name())
        if (job_file := build.job_file()) is None:
            raise self._overtaken()
        moved.start(job_file)
        moved.link(build, _names_in(manifest))
        is_published = bool(self._claim_and_publish(msgspec.structs.replace(manifest, folder=moved.name), found))
        self.discard(build if is_published else moved)
        return is_published

    def discard(self, build: Build) -> None:
        build.directory.remove(_JOB_FILE)
        is_claimed = bool(build.claims())
        if (published := self.root.published()) and published.folder == build.name:
            self._tidy(published, keep_other_builds=True)  # A job that shared this build has published it.
        elif is_claimed:
            warn(f"{build.directory} stays, since another job may be publishing it. Delete it once no job runs.")
        else:
            self.root.remove(build.name)

    def _claim_and_publish(self, manifest: Manifest, found: bytes | None) -> bool | None:
        """As `publish`, but returns None if another job claims the build."""
        build, claim = self.build(manifest.folder), f"{secrets.token_hex(8)}{_CLAIM_SUFFIX}"
        build.directory.write(claim, b"")
        if build.claims() != [claim]:
            build.directory.remove(claim)
            return None
        if build.job_file() is None or self._first_lacking(manifest):
            build.directory.remove(claim)
            raise self._overtaken()
        if is_published := self.root.publish(manifest.encode(), found):
            # With no store before this one, another finished build is of a job beside ours, which may be reading it.
            self._tidy(manifest, keep_other_builds=found is None)
        else:
            build.directory.remove(claim)
        return is_published

    def _first_lacking(self, manifest: Manifest) -> str | None:
        sizes = self.build(manifest.folder).directory.sizes()
        files = manifest.all_files().items()
        return next((path for path, entry in files if sizes.get(path.partition("/")[2]) != entry.size), None)

    def _overtaken(self) -> StoreError:
        return StoreError(
            f"Another job on {self} has published or removed this job's files. Let it end, and run the same "
            "command again, or give another place."
        )


def _remove_abandoned(build: Build) -> None:
    """Free the space that killed tasks took, which a job that filled the disk needs back."""
    keep = {REFERENCE_ONLY}
    for part_name, result in build.results().items():
        keep |= {f"{part_name}{_RESULT_SUFFIX}", *result.all_files()}
    build.clear(keep)


def _names_in(manifest: Manifest) -> list[str]:
    """The names of a store's files within its build."""
    return [path.partition("/")[2] for path in manifest.all_files()]
