"""Where a store's files can be copied from and to: a folder, or a URL."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

from batchwright._engine.core.credentials import public_name, scrubbed
from batchwright._engine.core.errors import ArgumentError, BatchwrightError, StoreError, brief
from batchwright._engine.core.files import (
    TEMPORARY_SUFFIX,
    atomic_file,
    file_lock,
    remove_leftovers,
    remove_path,
    sync_path,
    write_atomically,
)
from batchwright._engine.core.hashing import checksum_file, new_checksum
from batchwright._engine.core.store_names import LOCK, MANIFEST
from batchwright._engine.store.manifest import FileEntry, damaged

_THREADS = 8
_BLOCK_BYTES = 1 << 23


def place_of(argument: str, given: object, storage_options: Mapping[str, Any] | None) -> "Folder | Url":
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise ArgumentError(f"{argument} is {brief(given)}; give the folder or URL of a store.")
    if not isinstance(storage_options, Mapping | None):
        raise ArgumentError("storage_options is no dict; give a dict from names to values.")
    text = os.fspath(given).removeprefix("file://")
    return Url(text, storage_options or {}) if "://" in text else Folder(Path(text).expanduser().absolute())


def for_each(transfer: Callable[[str, FileEntry], None], files: Mapping[str, FileEntry], threads: int) -> None:
    """Several files at a time, since an object store is slow on one connection. The first error ends it."""
    pool = ThreadPoolExecutor(threads)
    try:
        for future in [pool.submit(transfer, name, entry) for name, entry in files.items()]:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)


class Folder:
    threads = _THREADS

    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The same lock as `prepare` takes."""
        with file_lock(self.path / LOCK):
            remove_leftovers(self.path / MANIFEST)
            yield

    def names(self) -> list[str]:
        return [entry.name for entry in self.path.iterdir()] if self.path.exists() else []

    def read_manifest(self) -> bytes | None:
        return (self.path / MANIFEST).read_bytes() if (self.path / MANIFEST).is_file() else None

    def write_manifest(self, content: bytes) -> None:
        write_atomically(self.path / MANIFEST, content)

    def blocks(self, name: str) -> Iterator[bytes]:
        with (self.path / name).open("rb") as file:
            yield from _blocks(file)

    def begin(self, build: str) -> dict[str, int]:
        """Make ready for a build's files, and return the sizes of those that are here already."""
        folder = self.path / build
        if folder.is_symlink():
            folder.unlink()
        folder.mkdir(exist_ok=True)
        sync_path(self.path)
        for temporary in folder.glob(f".*{TEMPORARY_SUFFIX}"):
            remove_path(temporary)
        return {f"{build}/{file.name}": file.stat().st_size for file in folder.iterdir() if not file.is_symlink()}

    def is_proven(self, name: str, entry: FileEntry) -> bool:
        return checksum_file(self.path / name) == entry.checksum

    def receive(self, source: "Folder | Url", name: str, entry: FileEntry) -> None:
        """The file appears only if it matches its checksum."""
        checksum, size = new_checksum(), 0
        with atomic_file(self.path / name) as file:
            for block in source.blocks(name):
                size += len(block)
                if size > entry.size:
                    break
                checksum.update(block)
                file.write(block)
            if (size, checksum.hexdigest()) != (entry.size, entry.checksum):
                raise damaged(source, f"{name} does not match its checksum")

    def remove(self, name: str) -> None:
        remove_path(self.path / name)


class Url:
    """A folder of any fsspec file system."""

    def __init__(self, url: str, storage_options: Mapping[str, Any]) -> None:
        from fsspec.core import url_to_fs

        # This name identifies nothing, so it does without the user and the query too.
        self._shown = re.sub(r"(?<=://)[^/]*@|\?.*", "", public_name(url))
        self._url, self._options = url, storage_options
        with self._reporting("use"):
            self._files, root = url_to_fs(url, **storage_options)
            self._files.invalidate_cache()
        self._root: str = root.rstrip("/")
        # The clients of object stores are asynchronous. Others, such as FTP's, may not be shared among threads.
        self._is_object_store: bool = self._files.async_impl
        self.threads = _THREADS if self._is_object_store else 1

    def __str__(self) -> str:
        return self._shown

    def locked(self) -> AbstractContextManager[None]:
        """Object stores have no locks."""
        return nullcontext()

    def names(self) -> list[str]:
        return list(self._sizes(self._root))

    def read_manifest(self) -> bytes | None:
        with self._reporting("read"), suppress(FileNotFoundError):
            return bytes(self._files.cat_file(f"{self._root}/{MANIFEST}"))
        return None

    def write_manifest(self, content: bytes) -> None:
        with self._reporting("write to"):
            self._files.pipe_file(f"{self._root}/{MANIFEST}", content)

    def blocks(self, name: str) -> Iterator[bytes]:
        with self._reporting("read"):
            try:
                with self._files.open(f"{self._root}/{name}", "rb", block_size=_BLOCK_BYTES) as file:
                    yield from _blocks(file)
            except FileNotFoundError:
                raise damaged(self, f"{name} is missing") from None

    def begin(self, build: str) -> dict[str, int]:
        # An object store has no folders, and would make a bucket of a misspelt name.
        if not self._is_object_store:
            with self._reporting("write to"):
                self._files.makedirs(f"{self._root}/{build}", exist_ok=True)
        return {f"{build}/{name}": size for name, size in self._sizes(f"{self._root}/{build}").items()}

    def is_proven(self, name: str, entry: FileEntry) -> bool:
        """Reading a file back would cost as much as sending it again."""
        return False

    def receive(self, source: Folder, name: str, entry: FileEntry) -> None:
        if not source.is_proven(name, entry):
            raise damaged(source, f"{name} does not match its checksum")
        with self._reporting("write to"):
            self._files.put_file(str(source.path / name), f"{self._root}/{name}")

    def remove(self, name: str) -> None:
        with self._reporting("tidy"):
            for path in self._files.find(f"{self._root}/{name}"):
                self._files.rm_file(path)
            with suppress(OSError):
                self._files.rmdir(f"{self._root}/{name}")

    def _sizes(self, folder: str) -> dict[str, int]:
        with self._reporting("list"), suppress(FileNotFoundError):
            sizes = {entry["name"].rstrip("/"): entry["size"] for entry in self._files.ls(folder, detail=True)}
            # Consoles mark a folder with an empty object of its name.
            return {path.rpartition("/")[2]: size for path, size in sizes.items() if path != folder or size}
        return {}

    @contextmanager
    def _reporting(self, verb: str) -> Iterator[None]:
        try:
            yield
        except BatchwrightError:
            raise
        except Exception as error:  # Each file system's client has errors of its own.
            message = scrubbed(str(error).replace(self._url, self._shown), self._url, self._options)
            reason = message.rstrip(".") or type(error).__name__
            raise StoreError(f"Cannot {verb} {self}: {reason}. Check the URL and storage_options.") from None


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    while block := file.read(_BLOCK_BYTES):
        yield block
