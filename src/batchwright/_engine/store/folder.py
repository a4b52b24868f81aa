"""Stores that lie in a folder, as `prepare` writes them."""

import os
import stat
from pathlib import Path
from typing import Any

from batchwright._engine.core.errors import StoreError
from batchwright._engine.core.hashing import checksum_file
from batchwright._engine.store.manifest import PLANS, TOKENIZER_FILE, Manifest, damaged, read_manifest, stored_dtype
from batchwright._engine.store.saved_arrays import verify_arrays
from batchwright._engine.store.shards import FileShard
from batchwright._engine.store.store import Store


class FolderStore(Store):
    """Opening checks every file's size; `verify` checks their hashes."""

    path: Path

    def __init__(self, path: Path, expected_fingerprint: str | None = None) -> None:
        path = path.absolute()
        self.manifest = manifest = _checked_manifest(path)
        if expected_fingerprint not in (None, manifest.fingerprint):
            raise StoreError(f"The store at {path} was replaced by other data while in use. Open it again.")
        dtypes = {column: stored_dtype(kind) for column, kind in manifest.columns.items()}
        folder = path / manifest.folder
        shards = [FileShard(folder, entry, dtypes) for entry in manifest.shards]
        super().__init__(
            shards, dtypes, pad_id=manifest.pad_id, stats=manifest.stats, tokenizer=manifest.tokenizer, path=path
        )
        self.fingerprint = manifest.fingerprint

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.fingerprint)

    @property
    def tokenizer_file(self) -> Path | None:
        return self.path / self.manifest.folder / TOKENIZER_FILE if TOKENIZER_FILE in self.manifest.files else None

    @property
    def plans_folder(self) -> Path | None:
        folder = self.path / self.manifest.folder / PLANS
        return None if folder.is_symlink() else folder

    def verify(self) -> None:
        check_files(self.path, self.manifest)
        for name, entry in self.manifest.all_files().items():
            try:
                checksum = checksum_file(self.path / name)
            except OSError as error:
                raise damaged(self.path, f"{name} cannot be read ({error.strerror})") from None
            if checksum != entry.checksum:
                raise damaged(self.path, f"{name} does not match its checksum")
        super().verify()
        for plan in self.plans_folder.glob("[!.]*") if self.plans_folder else ():
            verify_arrays(plan)


def check_files(path: Path, manifest: Manifest) -> None:
    """Raise unless every file lies within `path`, and has the size that was written."""
    _check_within(path, manifest.folder)
    for name, entry in manifest.all_files().items():
        try:
            status = os.lstat(f"{path}/{name}")  # A Path for each of 20,000 files is slow.
            if stat.S_ISLNK(status.st_mode):
                _check_within(path, name)
                status = (path / name).stat()
        except OSError as error:
            raise damaged(path, f"{name} cannot be read ({error.strerror})") from None
        if not stat.S_ISREG(status.st_mode):
            raise damaged(path, f"{name} is not a file")
        if status.st_size != entry.size:
            raise damaged(path, f"{name} has {status.st_size:,} bytes where {entry.size:,} were written")


def _check_within(path: Path, name: str) -> None:
    if not Path(os.path.realpath(path / name)).is_relative_to(os.path.realpath(path)):
        raise StoreError(
            f"In the store at {path}, {name} is a link that leads outside its folder. "
            "If you trust the link, replace it with its target, as `cp -RL` does."
        )


def _checked_manifest(path: Path) -> Manifest:
    manifest = read_manifest(path)
    while True:
        try:
            check_files(path, manifest)
            return manifest
        except StoreError:
            # Another job may have replaced the store since its manifest was read.
            checked, manifest = manifest, read_manifest(path)
            if manifest.folder == checked.folder:
                raise
