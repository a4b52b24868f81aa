"""The output folder: what may be reused, what may be replaced, and what is never touched."""

import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from batchwright._engine.core.errors import StoreError
from batchwright._engine.core.files import TEMPORARY_SUFFIX, write_atomically
from batchwright._engine.preparation.task import RECEIPT_SUFFIX
from batchwright._engine.store.folder import FolderStore
from batchwright._engine.store.manifest import BUILD_PREFIX, FORMAT, MANIFEST, PLANS, Manifest, read_manifest

_LOCK = ".batchwright.lock"
_JOB = "job.json"
_BUILD_NAME = re.compile(rf"{BUILD_PREFIX}[0-9a-f]{{16}}")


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

    @contextmanager
    def locked(self, on_wait: Callable[[], None]) -> Iterator[None]:
        """A second job waits for the first, as the ranks of a training run would want. A crash frees the lock."""
        from filelock import FileLock, Timeout

        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / _LOCK)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            on_wait()
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def begin(self, settings: dict[str, Any]) -> tuple[Path, Job]:
        """Resume the unfinished build that has these settings, or start one."""
        published = self._published()
        unfinished = {build: _read_job(build) for build in self._builds() if build.name != published}
        for build, job in unfinished.items():
            if job and job.settings == settings:
                return build, job
        for build, job in unfinished.items():
            if job and not self._overwrite and any(build.glob(f"*{RECEIPT_SUFFIX}")):
                raise StoreError(
                    f"{self.path} holds an unfinished job, and {_changed_setting(job.settings, settings)}. "
                    "Repeat its settings to resume it, or use overwrite to start again."
                )
        for build in unfinished:
            shutil.rmtree(build)
        build = self.path / f"{BUILD_PREFIX}{secrets.token_hex(8)}"
        build.mkdir()
        job = Job(settings, datetime.now().astimezone())
        save_job(build, job)
        return build, job

    def publish(self, manifest: Manifest) -> None:
        write_atomically(self.path / MANIFEST, manifest.encode())
        self.tidy(manifest)

    def tidy(self, manifest: Manifest) -> None:
        """Remove receipts, abandoned attempts and replaced builds."""
        keep = {self.path / name for name in manifest.all_files()}
        current = self.path / manifest.folder
        # The job file goes last: while it is there, a later run knows that tidying was cut short.
        for entry in current.iterdir():
            if entry not in keep and entry.name not in (PLANS, _JOB):
                entry.unlink(missing_ok=True)
        for build in self._builds():
            if build != current and _read_job(build) is None:
                shutil.rmtree(build, ignore_errors=True)
        for temporary in self.path.glob(f".{MANIFEST}.*{TEMPORARY_SUFFIX}"):
            temporary.unlink(missing_ok=True)
        (current / _JOB).unlink(missing_ok=True)

    def needs_tidying(self, manifest: Manifest) -> bool:
        return (self.path / manifest.folder / _JOB).exists()

    def _builds(self) -> list[Path]:
        return sorted(entry for entry in self.path.iterdir() if _BUILD_NAME.fullmatch(entry.name) and entry.is_dir())

    def _published(self) -> str | None:
        try:
            return read_manifest(self.path).folder
        except StoreError:
            return None

    def _is_ours(self, entry: Path) -> bool:
        if entry.name == MANIFEST:
            # A damaged manifest is still ours if our builds lie beside it.
            return entry.is_file() and (bool(self._builds()) or FORMAT.encode() in entry.read_bytes()[:200])
        is_temporary = entry.name.startswith(f".{MANIFEST}.") and entry.name.endswith(TEMPORARY_SUFFIX)
        return (
            is_temporary or entry.name in (_LOCK, ".DS_Store", "lost+found") or bool(_BUILD_NAME.fullmatch(entry.name))
        )


def save_job(build: Path, job: Job) -> None:
    write_atomically(build / _JOB, msgspec.json.encode(job))


def _read_job(build: Path) -> Job | None:
    try:
        return msgspec.json.decode((build / _JOB).read_bytes(), type=Job)
    except (OSError, msgspec.DecodeError):
        return None


def _difference(old: dict[str, Any], new: dict[str, Any], skipped: int) -> str | None:
    if new["inputs"] is None or old.get("inputs") is None:
        return "there is no telling whether a generator's records are the same"
    if old["inputs"] != new["inputs"]:
        return "the inputs have changed since"
    if skipped and new["on_error"] == "raise":
        return "it was made with on_error='skip'"
    return None if old["settings"] == new["settings"] else _changed_setting(old["settings"], new["settings"])


def _changed_setting(old: dict[str, Any], new: dict[str, Any]) -> str:
    names = [name for name in new | old if old.get(name) != new.get(name)]
    return f"it was made with another {' and '.join(names)}"
