"""The disk cache of streamed stores: large chunks of their files, shared by all processes of a machine.

Each chunk is a file that ends with its checksum, so one that a kill or a crash left torn is merely missing. Processes
agree through locks on single bytes of one more file, which the system frees when their holder dies: the first byte
guards the count of the bytes in use, and a chunk's byte says that somebody is downloading it.
"""

import errno
import fcntl
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import xxhash

from batchwright._engine.core.documents import RemoteStore
from batchwright._engine.core.errors import warn
from batchwright._engine.io.files import map_open_file

# Smaller chunks would cost more requests, and larger ones more bytes at the ends of a block of documents.
CHUNK_BYTES = 1 << 19
LOOKUP_CHUNK_BYTES = 1 << 15  # For offsets, plans and checksums, which have a few bytes for each document.
CHUNKS_AT_ONCE = 1 << 11  # A reader has them all mapped, and a process may have only so many maps.
PAGE_BYTES = 1 << 12  # A file takes whole pages of the disk.

_LOCK_FILE = "lock"
_CHUNK_NAME = re.compile(r"[0-9a-f]{32}")
_COUNT_BYTE = 0
_CHECKSUM_BYTES = 8
_MAP_ABOVE_BYTES = 1 << 16
_DOWNLOAD_BYTES = 1 << 25
_VERIFIED_CHUNKS, _MAPPED_CHUNKS, _CHUNKS_IN_MEMORY = 1 << 17, 1 << 13, 1 << 10
_EVICTED_SHARE = 1 / 16  # Evicting lists the whole folder, so it makes room for many chunks at once.
_PAUSE_SECONDS = 0.003
_PATIENCE_SECONDS = 30  # With a process that holds a lock. It may have been stopped.

T = TypeVar("T")
Content = memoryview
Download = Callable[[list[str]], Iterable[Content]]
# How soon each chunk is needed again, for those that are. Smaller is sooner.
Needs = Callable[[], Mapping[str, float]]


@dataclass(frozen=True)
class Access:
    """How a loop reads its streamed stores: the `chunked` ones in whole chunks, and all others by range.

    `readers` processes share the run's rows. `touched` collects the names of the chunks that some stores read.
    `maps` keeps chunks mapped until they are evicted or the loop ends.
    """

    chunked: Collection[RemoteStore]
    readers: int
    needs: Needs
    touched: Mapping[RemoteStore, set[str]]
    maps: "Maps"


@dataclass
class Maps:
    """A chunk takes room on the disk for as long as it is mapped, even once it is evicted."""

    chunks: dict[str, tuple[Content, int]] = field(default_factory=dict)  # With their inodes.
    evictions: int = 0

    def drop_evicted(self, folder: Path, evictions: int) -> None:
        if self.evictions == evictions:
            return
        self.evictions, inodes = evictions, {}
        with suppress(OSError):
            inodes = {entry.name: entry.inode() for entry in os.scandir(folder)}
        self.chunks = {name: kept for name, kept in self.chunks.copy().items() if inodes.get(name) == kept[1]}


# Views and plans lie between a loop and its stores, so this reaches them as context.
access: ContextVar[Access | None] = ContextVar("access", default=None)


def chunk_name(identity: bytes, number: int) -> str:
    """Of one chunk of the file whose content `identity` names."""
    return xxhash.xxh3_128_hexdigest(identity, number)


class ChunkCache:
    """Its files never take more than `limit` bytes. Once writing has failed, it is only read."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit, self.is_writable = folder, limit, limit > 0
        self._verified: dict[str, int] = {}  # Each chunk's inode, when this process checked it.
        self._in_memory: dict[str, Content] = {}

    def get(self, name: str, size: int, maps: Maps | None = None) -> Content | None:
        """A chunk of `size` bytes. Small ones stay in memory, and large ones in `maps`, if given."""
        is_small = size <= _MAP_ABOVE_BYTES
        if is_small and (content := self._in_memory.get(name)) is not None:
            return content
        if maps and (kept := maps.chunks.get(name)):
            return kept[0]
        try:
            with open(f"{self.folder}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
                status = os.fstat(file.fileno())
                if status.st_size != size + _CHECKSUM_BYTES:
                    return None
                content = memoryview(file.read()) if is_small else map_open_file(file, status.st_size)
                if time.time() > status.st_mtime + 1:
                    with suppress(OSError):  # It may be another user's.
                        os.utime(file.fileno())
        except OSError:
            return None
        if is_small or self._verified.get(name) != status.st_ino:
            if _checksum(name, content[:size]) != content[size:]:
                return None
            _remember(self._verified, name, status.st_ino, _VERIFIED_CHUNKS)
        if is_small:
            _remember(self._in_memory, name, content[:size], _CHUNKS_IN_MEMORY)
        elif maps:
            _remember(maps.chunks, name, (content[:size], status.st_ino), _MAPPED_CHUNKS)
        return content[:size]

    def get_all(
        self, sizes: Mapping[str, int], download: Download, needs: Needs, maps: Maps | None = None
    ) -> Iterator[dict[str, Content]]:
        """Yield the chunks of these names and sizes, many at a time. Of all who lack one, only one downloads it.

        It stops early if the cache cannot be written.
        """
        waiting, last_progress = list(sizes), time.monotonic()
        while waiting and (locks := self._locks()):
            if maps:
                maps.drop_evicted(self.folder, locks.evictions)
            names, waiting = waiting, []
            is_patient = time.monotonic() < last_progress + _PATIENCE_SECONDS
            pending, is_cut_short = iter(names), True
            while self.is_writable and is_cut_short:
                found, claimed, missing, missing_bytes = {}, [], [], 0
                try:
                    for name in pending:
                        if is_patient and locks.is_held_here(name):
                            waiting.append(name)
                            continue
                        if (content := self.get(name, sizes[name], maps)) is None and locks.try_lock(_byte_of(name)):
                            claimed.append(name)
                            content = self.get(name, sizes[name], maps)  # Its last holder may have just finished.
                        if content is not None:
                            found[name] = content
                        elif is_patient and claimed[-1:] != [name]:
                            waiting.append(name)
                        else:
                            missing.append(name)
                            missing_bytes += sizes[name]
                        if missing_bytes >= _DOWNLOAD_BYTES or len(found) >= CHUNKS_AT_ONCE:
                            break
                    else:
                        is_cut_short = False
                    if missing:
                        downloaded = dict(zip(missing, download(missing), strict=True))
                        self._put(downloaded, locks, needs)
                        found |= downloaded
                finally:
                    for name in claimed:
                        locks.unlock(_byte_of(name))
                if found:
                    yield found
            if len(waiting) < len(names):
                last_progress = time.monotonic()
            else:
                time.sleep(_PAUSE_SECONDS)

    def discard(self, names: Iterable[str]) -> None:
        for name in names:
            self._in_memory.pop(name, None)
            with suppress(OSError):
                (self.folder / name).unlink()

    def _put(self, chunks: Mapping[str, Content], locks: "_Locks", needs: Needs) -> None:
        checksums = {name: _checksum(name, content) for name, content in chunks.items()}
        try:
            with locks.holding(_COUNT_BYTE):
                used = locks.count
                for name, content in chunks.items():
                    if (size := _on_disk(len(content) + _CHECKSUM_BYTES)) + PAGE_BYTES > self.limit:
                        continue
                    if used is None or used + size > self.limit:
                        used = self._evict(self.limit - max(size, int(self.limit * _EVICTED_SHARE)), needs())
                        locks.evictions += 1
                    locks.count = used = used + size  # First, so that a kill leaves it too high and never too low.
                    self._write(name, content, checksums[name])
        except OSError as error:
            self._give_up(error)

    def _write(self, name: str, content: Content, checksum: bytes) -> None:
        path = self.folder / name
        path.unlink(missing_ok=True)  # Cutting a file short would crash those who have mapped it.
        try:
            with path.open("xb", buffering=0) as file:
                if os.writev(file.fileno(), [content, checksum]) < len(content) + _CHECKSUM_BYTES:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError:
            self.discard([name])
            raise

    def _evict(self, target: int, needs: Mapping[str, float]) -> int:
        """Remove what is not needed, least recently used first, then what is needed last. Returns the bytes left."""
        chunks = []
        for entry in os.scandir(self.folder):
            with suppress(FileNotFoundError):
                if _CHUNK_NAME.fullmatch(entry.name):
                    status = entry.stat(follow_symlinks=False)
                    rank = (1, -needs[entry.name]) if entry.name in needs else (0, status.st_mtime)
                    chunks.append((rank, entry.name, _on_disk(status.st_size)))
        used = PAGE_BYTES + sum(size for _, _, size in chunks)
        for _, name, size in sorted(chunks):
            if used <= target:
                break
            (self.folder / name).unlink(missing_ok=True)
            used -= size
        return used

    def _locks(self) -> "_Locks | None":
        try:
            return _Locks.at(self.folder / _LOCK_FILE) if self.is_writable else None
        except OSError as error:
            self._give_up(error)
            return None

    def _give_up(self, error: OSError) -> None:
        was_writable, self.is_writable = self.is_writable, False
        if was_writable:
            warn(
                f"Cannot keep a cache in {self.folder} ({error.strerror}), so streaming makes many more requests. "
                f"Set BATCHWRIGHT_CACHE to a folder on a local disk with room for {self.limit:,} bytes."
            )


class _Locks:
    """Locks on the bytes of one file. They belong to a process, so its threads share one `_Locks` and take turns here.

    Unlike `flock`, such a lock does not pass to a forked child, which could outlive its holder.
    """

    _opened: dict[tuple[int, Path], "_Locks"] = {}  # noqa: RUF012

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        # It stays open, since closing any descriptor of the file would free all the process's locks.
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        self._holders: dict[int, int] = {}
        fcntl.lockf(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, 1)  # It raises where there are no locks.

    @classmethod
    def at(cls, path: Path) -> "_Locks":
        key = os.getpid(), path
        if key in cls._opened and not os.fstat(cls._opened[key]._descriptor).st_nlink:  # The cache was deleted.
            cls._opened[key] = cls(path)
        return cls._opened.get(key) or cls._opened.setdefault(key, cls(path))

    @property
    def count(self) -> int | None:
        """The bytes in use, which the file holds."""
        return int.from_bytes(os.pread(self._descriptor, 8, 0)) or None

    @count.setter
    def count(self, count: int) -> None:
        os.pwrite(self._descriptor, count.to_bytes(8), 0)

    @property
    def evictions(self) -> int:
        """How often room was made. The file holds that too, so that others know when to drop their maps."""
        return int.from_bytes(os.pread(self._descriptor, 8, 8))

    @evictions.setter
    def evictions(self, evictions: int) -> None:
        os.pwrite(self._descriptor, evictions.to_bytes(8), 8)

    def is_held_here(self, name: str) -> bool:
        """Whether a thread of this process is downloading a chunk, which is known without asking the system."""
        return bool(self._holders) and _byte_of(name) in self._holders

    def try_lock(self, byte: int) -> bool:
        if self._holders.setdefault(byte, threading.get_ident()) != threading.get_ident():
            return False
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except OSError:
            del self._holders[byte]
            return False
        return True

    def unlock(self, byte: int) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, byte)
        del self._holders[byte]

    @contextmanager
    def holding(self, byte: int) -> Iterator[None]:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self.try_lock(byte):
            if time.monotonic() > deadline:
                raise OSError(errno.EBUSY, "a stopped process holds its lock")
            time.sleep(_PAUSE_SECONDS / 2)
        try:
            yield
        finally:
            self.unlock(byte)


def _remember(kept: dict[str, T], name: str, value: T, most: int) -> None:
    if len(kept) >= most:
        kept.clear()
    kept[name] = value


def _byte_of(name: str) -> int:
    return 2 + int(name[:15], 16)


def _checksum(name: str, content: Content) -> bytes:
    return xxhash.xxh3_64_digest(content, _byte_of(name))


def _on_disk(size: int) -> int:
    return -(-size // PAGE_BYTES) * PAGE_BYTES
