"""Locks between processes."""

import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from batchwright._engine.core.errors import warn

HELD_SUFFIX = ".held"
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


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
