"""Where a store lies: a local folder, or a URL of any fsspec file system.

A store's files go into a build, a subfolder that no reader looks at. `Directory.publish` then writes the manifest,
which names that build. So a store is whole or absent, and an old one stays usable until that moment.
"""

import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, TypeVar

from batchwright._engine.core.errors import ArgumentError, StoreError, as_url, brief, is_web, without_secrets
from batchwright._engine.core.hashing import checksum_file, new_checksum
from batchwright._engine.io import files
from batchwright._engine.io.cache import entry_path, evict_beside
from batchwright._engine.io.layouts import BUILD_NAME, LOCK, MANIFEST, FileEntry, is_by_product
from batchwright._engine.io.remote import Remote, is_folder
from batchwright._engine.store.manifest import Manifest, damaged, decode_manifest, looks_like_manifest

T = TypeVar("T")

_THREADS = 8
_BLOCK_BYTES = 1 << 23


def directory_at(
    argument: str, given: object, storage_options: Mapping[str, Any] | None
) -> "LocalDirectory | RemoteDirectory":
    """The directory that the user gave as `argument`."""
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise ArgumentError(f"{argument} is {brief(given)}; give the folder or URL of a store.")
    if not isinstance(storage_options, Mapping | None):
        raise ArgumentError("storage_options is no dict; give a dict from names to values.")
    location = str(as_url(given) or os.fspath(given)).removeprefix("file://")
    if "://" in location:
        return RemoteDirectory(location, storage_options or {})
    return LocalDirectory(Path(location).expanduser().absolute())


class Directory(ABC):
    """A folder in which each file appears whole or not at all. It pickles, and prints without secrets."""

    def check_is_ours(self, role: str) -> None:
        """Refuse to write among the user's files. Beside a store, or beside a job that was begun, they do no harm."""
        sizes, has_builds = self.sizes(), bool(self.builds())
        foreign = sorted(name for name in sizes if name == MANIFEST or not is_by_product(name))
        if MANIFEST in sizes:
            # A damaged manifest is still ours if our builds lie beside it.
            is_ours = sizes[MANIFEST] is not None and (has_builds or looks_like_manifest(self.read(MANIFEST) or b""))
        else:
            is_ours = has_builds or not foreign
        if not is_ours:
            listed = ", ".join(map(repr, foreign[:3])) + (", ..." if len(foreign) > 3 else "")
            raise StoreError(
                f"The {role} {self} holds something else ({listed}). "
                "Give a new or empty folder; even overwrite replaces only a store."
            )

    def builds(self) -> list[str]:
        return sorted(name for name, size in self.sizes().items() if size is None and BUILD_NAME.fullmatch(name))

    def publish(self, manifest: bytes, replacing: bytes | None) -> bool:
        """Write the manifest in place of `replacing`. Returns False if another job has meanwhile written its own."""
        if replacing is None:
            return self.write_first(MANIFEST, manifest)
        if self.read(MANIFEST) not in (replacing, manifest):
            return False
        self.write(MANIFEST, manifest)
        return True

    def published(self) -> Manifest | None:
        """The manifest, or None if it is missing or damaged."""
        content = self.read(MANIFEST)
        with suppress(StoreError):
            return None if content is None else decode_manifest(content, self)
        return None

    @property
    @abstractmethod
    def threads(self) -> int:
        """How many large files to transfer at once."""

    @abstractmethod
    def __truediv__(self, name: str) -> Self: ...

    def lock(self, on_wait: Callable[[], None] = lambda: None) -> AbstractContextManager[None]:
        """Make writers take turns, where the file system can."""
        return nullcontext()

    @abstractmethod
    def create(self) -> None:
        """Make the directory ready for files."""

    @abstractmethod
    def sizes(self) -> dict[str, int | None]:
        """Each entry's size by its name: None for a folder, and -1 for a link. Empty if there is no such directory."""

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """A small file's content, or None if it is missing."""

    @abstractmethod
    def blocks(self, name: str) -> Iterator[bytes]:
        """A large file's content."""

    @abstractmethod
    def write(self, name: str, content: bytes) -> None: ...

    def write_first(self, name: str, content: bytes) -> bool:
        """Write a new file. Returns False if another job was first, which a lock rules out."""
        self.write(name, content)
        return True

    @abstractmethod
    def staging(self) -> AbstractContextManager[Path]:
        """Yield a local folder. The files that are left in it end up here."""

    @abstractmethod
    def link(self, source: Self, name: str) -> None:
        """Share a file with another directory of the same file system, without sending its bytes."""

    @abstractmethod
    def receive(self, source: "Directory", name: str, entry: FileEntry) -> None:
        """Copy a file from anywhere. It appears only if it matches its checksum."""

    def holds(self, name: str, entry: FileEntry) -> bool:
        """Whether a file is known to match its checksum. At a URL, reading it back would cost as much as sending it."""
        return False

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file or a folder, if it is there."""

    def each(self, action: Callable[[str], T], names: Iterable[str]) -> list[T]:
        """Do something small to many files, as many at once as suits the file system."""
        return list(map(action, names))


class LocalDirectory(Directory):
    threads = _THREADS

    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.path / name)

    def check_is_ours(self, role: str) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise StoreError(f"The {role} {self} is a file. Give a new or empty folder.")
        super().check_is_ours(role)

    @contextmanager
    def lock(self, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
        with files.file_lock(self.path / LOCK, on_wait):
            # NFS may remember that there was no manifest before the wait, until this machine changes the folder.
            with suppress(OSError):
                os.utime(self.path)
            files.remove_leftovers(self.path / MANIFEST)
            yield

    def create(self) -> None:
        if self.path.is_symlink():
            self.path.unlink()
        self.path.mkdir(exist_ok=True)
        files.sync_path(self.path.parent)
        for temporary in self.path.glob(f".*{files.TEMPORARY_SUFFIX}"):
            files.remove_path(temporary)

    def sizes(self) -> dict[str, int | None]:
        sizes: dict[str, int | None] = {}
        with suppress(FileNotFoundError), os.scandir(self.path) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    sizes[entry.name] = -1 if entry.is_symlink() else None if entry.is_dir() else entry.stat().st_size
        return sizes

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return (self.path / name).read_bytes() if (self.path / name).is_file() else None
        return None

    def blocks(self, name: str) -> Iterator[bytes]:
        with (self.path / name).open("rb") as file:
            yield from iter(partial(file.read, _BLOCK_BYTES), b"")

    def write(self, name: str, content: bytes) -> None:
        files.write_atomically(self.path / name, content)

    def staging(self) -> AbstractContextManager[Path]:
        return nullcontext(self.path)

    def link(self, source: Self, name: str) -> None:
        self.remove(name)
        try:
            os.link(source.path / name, self.path / name)
        except OSError as error:
            if error.errno not in files.NO_LINKS:
                raise
            with files.atomic_path(self.path / name) as temporary:
                shutil.copyfile(source.path / name, temporary)

    def receive(self, source: Directory, name: str, entry: FileEntry) -> None:
        with files.atomic_file(self.path / name) as file:
            file.writelines(checked_blocks(source, name, entry))

    def holds(self, name: str, entry: FileEntry) -> bool:
        return checksum_file(self.path / name) == entry.checksum

    def remove(self, name: str) -> None:
        files.remove_path(self.path / name)


class RemoteDirectory(Directory):
    """The folder `below` a URL."""

    def __init__(self, url: str, storage_options: Mapping[str, Any], below: tuple[str, ...] = ()) -> None:
        self.url, self.storage_options, self._below = url, storage_options, below

    def __str__(self) -> str:
        return "/".join([without_secrets(self.url).rstrip("/"), *self._below])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.url, self.storage_options, self._below)

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.url, self.storage_options, (*self._below, name))

    @property
    def threads(self) -> int:
        # The clients of object stores are asynchronous. Others, such as FTP's, may not be shared among threads.
        return _THREADS if self._remote.system.async_impl else 1

    def create(self) -> None:
        # An object store has no folders, and would make a bucket of a misspelt name.
        if not self._remote.system.async_impl:
            self._change(self._remote.system.makedirs, self._path(), exist_ok=True)

    def no_store(self) -> StoreError:
        """The error for a URL without a manifest."""
        if self.builds():
            return StoreError(f"The store at {self} is unfinished. Run the same copy or prepare again to resume.")
        return StoreError(f"No store at {self}: it has no {MANIFEST}. Give the URL that copy or prepare wrote to.")

    def sizes(self) -> dict[str, int | None]:
        self._remote.system.invalidate_cache()
        entries = self._remote.entries(self._path())
        return {path.rpartition("/")[2]: None if is_folder(entry) else entry["size"] for path, entry in entries.items()}

    def read(self, name: str) -> bytes | None:
        remote, path = self._remote, self._path(name)
        if is_web(self.url):
            return None if (details := remote.details(path)) is None else b"".join(self._blocks(path, details))

        def fetch() -> bytes | None:
            # In one request, since another job may replace a manifest between two.
            remote.system.invalidate_cache()
            with suppress(FileNotFoundError):
                return bytes(remote.system.cat_file(path))
            return None

        if (content := remote.attempt(fetch)) is None:
            remote.details(path)  # It raises where a client says "not found" for another failure.
        return content

    def blocks(self, name: str) -> Iterator[bytes]:
        if (details := self._remote.details(self._path(name))) is None:
            raise damaged(self, f"{name} is missing")
        yield from self._blocks(self._path(name), details)

    def write(self, name: str, content: bytes) -> None:
        self._change(self._remote.system.pipe_file, self._path(name), content)

    def write_first(self, name: str, content: bytes) -> bool:
        return self._remote.create(self._path(name), content)

    @contextmanager
    def staging(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="batchwright-") as folder:
            yield Path(folder)
            self.each(lambda name: self._upload(Path(folder, name), name), LocalDirectory(Path(folder)).sizes())

    def link(self, source: Self, name: str) -> None:
        self._remote.copy(source._path(name), self._path(name))

    def receive(self, source: Directory, name: str, entry: FileEntry) -> None:
        if not isinstance(source, LocalDirectory):
            # The file passes through the disk, so that it is checked before it is sent.
            with scratch_directory() as scratch, (path := scratch.path / "file").open("wb") as file:
                file.writelines(checked_blocks(source, name, entry))
                file.flush()
                self._upload(path, name)
        elif source.holds(name, entry):
            self._upload(source.path / name, name)
        else:
            raise damaged(source, f"{name} does not match its checksum")

    def remove(self, name: str) -> None:
        self._remote.remove(self._path(name))

    def each(self, action: Callable[[str], T], names: Iterable[str]) -> list[T]:
        return self._remote.each(action, names)

    @cached_property
    def _remote(self) -> Remote:
        remote = Remote(self.url, self.storage_options, StoreError)
        remote.system.invalidate_cache()
        return remote

    def _path(self, *names: str) -> str:
        below = "/".join([*self._below, *names])
        return self._remote.below(below) if below else str(self._remote.path.rstrip("/"))

    def _blocks(self, path: str, details: dict[str, Any]) -> Iterator[bytes]:
        with self._remote.open(path, details["size"] or 0, in_order=True, is_checked=True) as file:
            yield from iter(partial(file.read, _BLOCK_BYTES), b"")

    def _upload(self, path: Path, name: str) -> None:
        self._change(self._remote.system.put_file, str(path), self._path(name))

    def _change(self, method: Callable[..., object], *arguments: object, **options: object) -> None:
        self._remote.attempt(partial(method, *arguments, **options), "written to")


@contextmanager
def scratch_directory() -> Iterator[LocalDirectory]:
    """A temporary directory in the cache, which has more room than the system's may have."""
    path = files.temporary_beside(entry_path("scratch", None))
    path.mkdir(mode=0o700, parents=True)
    try:
        evict_beside(path)  # What killed jobs left.
        yield LocalDirectory(path)
    finally:
        files.remove_path(path)


def checked_blocks(source: Directory, name: str, entry: FileEntry) -> Iterator[bytes]:
    """Yield a file's content, and then raise unless it matched its checksum."""
    checksum, size = new_checksum(), 0
    for block in source.blocks(name):
        size += len(block)
        if size > entry.size:
            break
        checksum.update(block)
        yield block
    if (size, checksum.hexdigest()) != (entry.size, entry.checksum):
        raise damaged(source, f"{name} does not match its checksum")


def for_each(transfer: Callable[[str, FileEntry], object], entries: Mapping[str, FileEntry], threads: int) -> None:
    """Transfer several files at once, since an object store is slow on one connection. The first error ends it."""
    pool = ThreadPoolExecutor(threads)
    try:
        list(pool.map(transfer, entries, entries.values()))
    finally:
        pool.shutdown(cancel_futures=True)
