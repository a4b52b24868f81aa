"""The output folder: what may be reused, what may be replaced, and what is never touched."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from batchwright._engine.core.errors import StoreError, warn
from batchwright._engine.core.notices import Notice
from batchwright._engine.io.files import remove_leftovers, remove_path, sync_path, write_atomically
from batchwright._engine.io.locks import file_lock
from batchwright._engine.io.store_names import BUILD_NAME, LOCK, MANIFEST, is_by_product, new_build_name
from batchwright._engine.preparation.fixes import FIXES, doubts, missed_fixes
from batchwright._engine.preparation.reuse import Request, changed_settings, difference
from batchwright._engine.preparation.task import RECEIPT_SUFFIX, Receipt
from batchwright._engine.store.folder import FolderDocuments, check_files
from batchwright._engine.store.manifest import PLANS, Manifest, looks_like_manifest, read_manifest

_JOB = "job.json"


class Job(msgspec.Struct, frozen=True):
    """What an unfinished build was started with. `spared` names finished builds whose manifest was not to be seen."""

    settings: dict[str, Any]
    started: datetime
    reference_only: bool = False
    fixes: int = 0
    spared: list[str] = []


class Output:
    """Each run builds in a subfolder of its own, so an old store stays usable until the manifest is replaced."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path, self._overwrite = path, overwrite

    def check_is_ours(self) -> None:
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise StoreError(f"The output {self.path} is a file. Give a new or empty folder.")
        foreign = sorted(entry.name for entry in self.path.iterdir() if not self._is_ours(entry))
        # Files beside a store, or beside a job that was begun here, are the user's and do no harm.
        if foreign and (MANIFEST in foreign or not (self._builds() or (self.path / MANIFEST).exists())):
            listed = ", ".join(map(repr, foreign[:3])) + (", ..." if len(foreign) > 3 else "")
            raise StoreError(
                f"The output folder {self.path} holds something else ({listed}). "
                "Give a new or empty folder; even overwrite replaces only a store."
            )

    def reusable(self, request: Request) -> FolderDocuments | None:
        """The finished store, if it came from the same inputs and settings. Raises for one that may not be replaced."""
        if not (self.path / MANIFEST).exists():
            return None
        try:
            store = FolderDocuments(self.path)
            job = store.manifest.job
            for fix in missed_fixes(store.manifest, request):
                job = fix.translate(job, request)
            if reason := difference(job, store.summary.counts.get(Notice.SKIPPED_RECORDS, 0), request):
                raise StoreError(
                    f"{self.path} holds a store already, and {reason}. "
                    "Use overwrite to replace it, or give another folder."
                )
            if self._overwrite:
                # Whoever asks to overwrite may doubt the store or its inputs, so reuse needs more proof.
                if job.get("changes") != request.changes or doubts(store.manifest, request):
                    return None
                store.verify()
        except StoreError:
            if self._overwrite:
                return None
            raise
        return store

    @contextmanager
    def locked(self, on_wait: Callable[[], None]) -> Iterator[None]:
        """A second job waits for the first, as the ranks of a training run would want. A crash frees the lock."""
        with file_lock(self.path / LOCK, on_wait):
            # NFS may remember that there was no manifest before the wait, until this machine changes the folder.
            with suppress(OSError):
                os.utime(self.path)
            yield

    def begin(self, settings: dict[str, Any]) -> tuple[Path, Job]:
        """Resume the unfinished build that has these settings, or start one."""
        published = self._published()
        if published and self.needs_tidying(published):
            self.tidy(published)  # Or its build would later pass for an unfinished one.
        others = [build for build in self._builds() if not published or build.name != published.folder]
        finished = [build for build in others if _is_finished(build)]
        unfinished = {build: _read_job(build) for build in others if build not in finished}
        # Parts from before a fix are not worth keeping, nor an error.
        resumable = {build: job for build, job in unfinished.items() if job and job.fixes == len(FIXES)}
        for build, job in resumable.items():
            if not changed_settings(job.settings, settings):
                _remove_abandoned(build)
                return build, job
        for build, job in resumable.items():
            if not self._overwrite and any(receipt.shard.documents for receipt in _receipts(build).values()):
                raise StoreError(
                    f"{self.path} holds an unfinished job, and {changed_settings(job.settings, settings)}. "
                    "Repeat its settings to resume it, or use overwrite to start again."
                )
        for build in unfinished:
            _remove_unfinished(build)
        spared = [] if (self.path / MANIFEST).exists() else [build.name for build in finished]
        for name in spared:
            warn(
                f"{self.path / name} is a finished build, but no {MANIFEST} is to be seen beside it. Another machine "
                "may be reading it, so it stays, and the store is made again. Delete it once no job uses it."
            )
        build = self.path / new_build_name()
        build.mkdir()
        sync_path(self.path)
        job = Job(settings, datetime.now().astimezone(), fixes=len(FIXES), spared=spared)
        save_job(build, job)
        return build, job

    def publish(self, manifest: Manifest) -> None:
        # Other machines may have written the shards, and the old store is about to go.
        check_files(self.path, manifest)
        write_atomically(self.path / MANIFEST, manifest.encode())
        self.tidy(manifest)

    def tidy(self, manifest: Manifest) -> None:
        """Remove receipts, abandoned attempts and replaced builds."""
        keep = {self.path / name for name in manifest.all_files()}
        current = self.path / manifest.folder
        # The job file goes last: while it is there, a later run knows that tidying was cut short.
        for entry in current.iterdir():
            if entry not in keep and entry.name not in (PLANS, _JOB):
                remove_path(entry)
        spared = job.spared if (job := _read_job(current)) else []
        for build in self._builds():
            if build != current and build.name not in spared and _read_job(build) is None:
                remove_path(build)
        remove_leftovers(self.path / MANIFEST)
        (current / _JOB).unlink(missing_ok=True)

    def needs_tidying(self, manifest: Manifest) -> bool:
        build = self.path / manifest.folder
        return build in self._builds() and (build / _JOB).exists() and os.access(build, os.W_OK)

    def _builds(self) -> list[Path]:
        named = (entry for entry in self.path.iterdir() if BUILD_NAME.fullmatch(entry.name))
        return sorted(entry for entry in named if entry.is_dir() and not entry.is_symlink())

    def _published(self) -> Manifest | None:
        try:
            return read_manifest(self.path)
        except StoreError:
            return None

    def _is_ours(self, entry: Path) -> bool:
        if entry.name == MANIFEST:
            # A damaged manifest is still ours if our builds lie beside it.
            return entry.is_file() and (bool(self._builds()) or looks_like_manifest(entry.read_bytes()))
        return is_by_product(entry.name)


def save_job(build: Path, job: Job) -> None:
    write_atomically(build / _JOB, msgspec.json.encode(job))


def _read_job(build: Path) -> Job | None:
    try:
        return msgspec.json.decode((build / _JOB).read_bytes(), type=Job)
    except (OSError, ValueError, msgspec.DecodeError):
        return None


def _receipts(build: Path) -> dict[Path, Receipt]:
    receipts = {}
    for path in build.glob(f"*{RECEIPT_SUFFIX}"):
        with suppress(OSError, ValueError, msgspec.DecodeError):
            receipts[path] = msgspec.json.decode(path.read_bytes(), type=Receipt)
    return receipts


def _remove_abandoned(build: Path) -> None:
    """Free the space that killed tasks took, which a job that filled the disk needs back."""
    receipts = _receipts(build)
    keep = {_JOB, *(path.name for path in receipts)}
    keep.update(f"{receipt.shard.name}.{suffix}" for receipt in receipts.values() for suffix in receipt.shard.files)
    for entry in build.iterdir():
        if entry.name not in keep:
            remove_path(entry)


def _is_finished(build: Path) -> bool:
    """Only publishing leaves a build with shards, but without its job file and its receipts."""
    names = [entry.name for entry in build.iterdir()]
    is_tidied = _JOB not in names and not any(name.endswith(RECEIPT_SUFFIX) for name in names)
    return is_tidied and any(name.endswith(".bin") for name in names)


def _remove_unfinished(build: Path) -> None:
    """The job file goes last, so that the remains never pass for a finished build."""
    for entry in build.iterdir():
        if entry.name != _JOB:
            remove_path(entry)
    remove_path(build)
