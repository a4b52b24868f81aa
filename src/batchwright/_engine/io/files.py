"""Local files: atomic writing, memory maps that hold no file descriptor, and locks between processes."""

import ctypes
import errno
import fcntl
import functools
import glob
import mmap
import os
import secrets
import shutil
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from batchwright._engine.core.errors import ArgumentError, as_url, brief, warn
from batchwright._engine.core.ragged import Array

TEMPORARY_SUFFIX = ".partial"
NO_LINKS = (errno.EPERM, errno.EXDEV, errno.EMLINK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EACCES)

HELD_SUFFIX = ".held"
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def sync_path(path: Path) -> None:
    """Force a file's content, or a folder's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def temporary_beside(path: Path) -> Path:
    return path.with_name(f".{path.name[:100]}.{secrets.token_hex(6)}{TEMPORARY_SUFFIX}")


@contextmanager
def atomic_path(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a private name beside `path`. The file or folder made there becomes `path` whole, or not at all.

    `durable=False` skips syncing, for caches that check what they read.
    """
    temporary = temporary_beside(path)
    try:
        yield temporary
        if durable:
            for written in (*temporary.rglob("*"), temporary):
                sync_path(written)
        temporary.replace(path)
        if durable:
            sync_path(path.parent)
    finally:
        remove_path(temporary)


def replace_together(staging: Path, paths: Sequence[Path]) -> None:
    """Move the files of `staging` onto `paths` beside it. Killed anywhere, these hold all old files or all new ones.

    For a moment, each path is a link through one shared link, which is then turned from the old files to the new.
    """

    def link(path: Path, target: str) -> None:
        (staging / ".link").symlink_to(target)
        (staging / ".link").replace(path)

    try:
        (old := staging / ".old").mkdir()
        for path in filter(Path.exists, paths):
            os.link(path.resolve(), old / path.name)
        link(staging / ".current", old.name)
    except OSError as error:
        if error.errno not in NO_LINKS:
            raise
        paths[-1].unlink(missing_ok=True)  # The most that can be done then is never to mix old and new.
        for path in paths:
            (staging / path.name).replace(path)
    else:
        for path in paths:
            link(path, f"{staging.name}/.current/{path.name}")
        link(staging / ".current", ".")
        for path in paths:
            os.link(staging / path.name, staging / ".link")
            (staging / ".link").replace(path)
    sync_path(staging.parent)


def remove_path(path: Path) -> None:
    """Remove a file or a folder, if it is there. A link is removed, and never followed."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def remove_leftovers(path: Path) -> None:
    """Remove what killed writers of `path` left beside it. A writer that is still at work then fails."""
    for temporary in path.parent.glob(f".{glob.escape(path.name[:100])}.*{TEMPORARY_SUFFIX}"):
        remove_path(temporary)


@contextmanager
def atomic_file(path: Path, *, durable: bool = True) -> Iterator[IO[bytes]]:
    with atomic_path(path, durable=durable) as temporary, temporary.open("wb") as file:
        yield file


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_file(path) as file:
        file.write(content)


def local_path(argument: str, given: object, wanted: str) -> Path:
    """`given` as an absolute path, with no link followed. `wanted` says what the argument should name."""
    if not isinstance(given, str | os.PathLike) or not os.fspath(given) or "://" in str(given) or as_url(given):
        raise ArgumentError(f"{argument} is {brief(given)}; give {wanted} on a local or mounted file system.")
    return Path(os.path.abspath(Path(given).expanduser()))  # noqa: PTH100


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc


def map_file(path: Path, dtype: DTypeLike, *, scattered: bool = False) -> Array:
    """Map a whole file as a read-only array.

    Python's `mmap` keeps a descriptor open for each map, which thousands of shards would exhaust.
    `scattered` switches off reading ahead, which would fetch hundreds of pages for each one that is wanted.
    """
    with path.open("rb", buffering=0) as file:
        return np.frombuffer(map_open_file(file, os.fstat(file.fileno()).st_size, scattered=scattered), dtype)


def map_open_file(file: IO[bytes], size: int, *, scattered: bool = False) -> memoryview:
    if size == 0:
        return memoryview(b"")
    address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == ctypes.c_void_p(-1).value:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), file.name)
    if scattered:
        _libc().madvise(address, size, mmap.MADV_RANDOM)
    memory = (ctypes.c_ubyte * size).from_address(address)
    # Not at exit: a prefetch thread may still be reading then.
    weakref.finalize(memory, _libc().munmap, address, size).atexit = False
    return memoryview(memory).cast("B").toreadonly()


@contextmanager
def file_lock(path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Wait for the lock at `path`, and hold it. Where there is `flock`, the system frees it when its holder dies."""
    from filelock import FileLock, SoftFileLock, Timeout

    path.parent.mkdir(parents=True, exist_ok=True)
    has_flock = _has_flock(path)
    lock = FileLock(path) if has_flock else SoftFileLock(f"{path}{HELD_SUFFIX}")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        if not has_flock:
            warn(
                f"Waiting for {lock.lock_file} to go. This file system has no flock, so a job that was killed "
                "leaves that file behind. If no other job is at work there, delete it."
            )
        on_wait()
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def passing_lock(path: Path) -> Iterator[None]:
    """A `file_lock` that leaves no file behind, for a folder that is the user's."""
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with path.open("ab") as opened_first, file_lock(path):
            # Otherwise the holder before us removed the file that we waited for, and another may hold its successor.
            if _is_at(opened_first, path):
                try:
                    yield
                finally:
                    path.unlink()
                return


def _is_at(file: IO[bytes], path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _has_flock(path: Path) -> bool:
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in _NO_FLOCK
    return True
