"""The output folder: what may be reused, what may be replaced, and what is never touched."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from batchwright._engine.core.errors import StoreError
from batchwright._engine.core.files import file_lock, remove_leftovers, remove_path, sync_path, write_atomically
from batchwright._engine.core.store_names import BUILD_NAME, LOCK, MANIFEST, is_by_product, new_build_name
from batchwright._engine.preparation.task import RECEIPT_SUFFIX, Receipt
from batchwright._engine.store.folder import FolderStore, check_files
from batchwright._engine.store.manifest import PLANS, Manifest, looks_like_manifest, read_manifest

_JOB = "job.json"


class Job(msgspec.Struct, frozen=True):
    """What an unfinished build was started with."""

    settings: dict[str, Any]
    started: datetime
    reference_only: bool = False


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

    def reusable(self, job: dict[str, Any]) -> FolderStore | None:
        """The finished store, if it came from the same inputs and settings. Raises for one that may not be replaced."""
        if not (self.path / MANIFEST).exists():
            return None
        try:
            store = FolderStore(self.path)
            old = store.manifest.job
            if difference := _difference(old, job, store.stats.get("skipped_records", 0)):
                raise StoreError(
                    f"{self.path} holds a store already, and {difference}. "
                    "Use overwrite to replace it, or give another folder."
                )
            if self._overwrite:
                # Whoever asks to overwrite may doubt the store or its inputs, so reuse needs more proof.
                if old.get("changes") != job["changes"]:
                    return None
                store.verify()
        except StoreError:
            if self._overwrite:
                return None
            raise
        return store

    def locked(self, on_wait: Callable[[], None]) -> AbstractContextManager[None]:
        """A second job waits for the first, as the ranks of a training run would want. A crash frees the lock."""
        return file_lock(self.path / LOCK, on_wait)

    def begin(self, settings: dict[str, Any]) -> tuple[Path, Job]:
        """Resume the unfinished build that has these settings, or start one."""
        published = self._published()
        if published and self.needs_tidying(published):
            self.tidy(published)  # Or its build would later pass for an unfinished one.
        current = published.folder if published else None
        unfinished = {build: _read_job(build) for build in self._builds() if build.name != current}
        for build, job in unfinished.items():
            if job and job.settings == settings:
                _remove_abandoned(build)
                return build, job
        for build, job in unfinished.items():
            if job and not self._overwrite and any(r.shard.documents for r in _receipts(build).values()):
                raise StoreError(
                    f"{self.path} holds an unfinished job, and {_changed_setting(job.settings, settings)}. "
                    "Repeat its settings to resume it, or use overwrite to start again."
                )
        for build in unfinished:
            (build / _JOB).unlink(missing_ok=True)
            remove_path(build)
        build = self.path / new_build_name()
        build.mkdir()
        sync_path(self.path)
        job = Job(settings, datetime.now().astimezone())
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
        for build in self._builds():
            if build != current and _read_job(build) is None:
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


def _difference(old: dict[str, Any], new: dict[str, Any], skipped: int) -> str | None:
    if new["inputs"] is None or old.get("inputs") is None:
        return "there is no telling whether its input is the same, as with a generator or a URL without an ETag"
    if old["inputs"] != new["inputs"]:
        return "the inputs have changed since"
    if skipped and new["on_error"] == "raise":
        return "it was made with on_error='skip'"
    return None if old["settings"] == new["settings"] else _changed_setting(old["settings"], new["settings"])


def _changed_setting(old: dict[str, Any], new: dict[str, Any]) -> str:
    names = [name for name in new | old if old.get(name) != new.get(name)]
    return f"it was made with another {' and '.join(names)}"
