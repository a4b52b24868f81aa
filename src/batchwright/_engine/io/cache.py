"""The disk cache: where it lies, and how its entries are named, written, checked and evicted.

The cache has a folder for each kind of entry. An entry is named by a hash of all that it depends on, so a stale one is
never found. It is either a file that ends with its checksum, or a folder whose files have checksums of their own.

Most kinds are evicted when they have long been idle. Downloads (`stores`, `tokenizer-files`) never are, because
jobs know them by their path. `chunks` have a `ChunkCache`, whose locks the other kinds can do without: many ranks want
the same chunk at the same moment, the limit is in bytes, and the run's order says what to evict.
"""

import errno
import fcntl
import math
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import xxhash

from batchwright._engine.core.documents import RemoteStore
from batchwright._engine.core.errors import warn
from batchwright._engine.core.hashing import hash_json
from batchwright._engine.io.files import atomic_file, map_open_file, remove_path

# The kinds that are evicted when idle, and how many entries each may have.
MOST_ENTRIES = {"tokenizers": 64, "tables": 64} | dict.fromkeys(
    ("plans", "megatron", "glue", "same-inputs", "scratch"), math.inf
)
_MOST_IDLE_SECONDS, _RENEWAL_SECONDS = 30 * 24 * 3600, 24 * 3600
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}")
# A streamed store's plans, an entry's lock, and what a killed writer left.
_OTHER_NAME = re.compile(r"of-[0-9a-f]{32}|\.[0-9a-f]{32}[a-z-]*\.(lock|[0-9a-f]{12}\.partial)")
_CHECKSUM_BYTES = 8

# Smaller chunks would cost more requests, and larger ones more bytes at the ends of a block of documents.
CHUNK_BYTES = 1 << 19
LOOKUP_CHUNK_BYTES = 1 << 15  # For offsets, plans and checksums, which have a few bytes for each document.
CHUNKS_AT_ONCE = 1 << 11  # A reader has them all mapped, and a process may have only so many maps.
PAGE_BYTES = 1 << 12  # A file takes whole pages of the disk.
_MAP_ABOVE_BYTES = 1 << 16
_DOWNLOAD_BYTES = 1 << 25
_VERIFIED_CHUNKS, _MAPPED_CHUNKS, _CHUNKS_IN_MEMORY = 1 << 17, 1 << 13, 1 << 10
_EVICTED_SHARE = 1 / 16  # Evicting lists the whole folder, so it makes room for many chunks at once.
_PAUSE_SECONDS = 0.003
_PATIENCE_SECONDS = 30  # With a process that holds a lock. It may have been stopped.
# Where the lock file holds the bytes in use, and how often room was made, which tells others to drop their maps.
_USED, _EVICTIONS = 0, 8

T = TypeVar("T")
Content = memoryview
Download = Callable[[list[str]], Iterable[Content]]  # From the names of chunks.
# How soon each chunk is needed again, for those that are. Smaller is sooner.
Needs = Callable[[], Mapping[str, float]]

_used_here: set[Path] = set()
_renewed_at = time.time()


def cache_folder() -> Path:
    if chosen := os.environ.get("BATCHWRIGHT_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "batchwright"


def entry_path(kind: str, key: object) -> Path:
    """The place of an entry. `key` is a JSON tree of all that its content depends on."""
    return cache_folder() / kind / hash_json(key)[:32]


def read_entry(path: Path) -> memoryview | None:
    """Map an entry's content. Returns None if it is missing or damaged."""
    if (content := _checked_content(path)) is not None:
        mark_used(path)
    return content


def _checked_content(path: Path) -> memoryview | None:
    try:
        with path.open("rb", buffering=0) as file:
            mapped = map_open_file(file, os.fstat(file.fileno()).st_size)
    except OSError:
        return None
    content = mapped[:-_CHECKSUM_BYTES]
    return content if _checksum(path.name, content) == mapped[-_CHECKSUM_BYTES:] else None


def write_entry(path: Path, content: bytes | memoryview) -> None:
    """Add an entry. A cache that cannot be written only costs time, so that is no error."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path, durable=False) as file:
            file.writelines([content, _checksum(path.name, content)])
    evict_beside(path)


def _checksum(name: str, content: bytes | memoryview) -> bytes:
    """The checksum that ends an entry. It covers the name too, so that a sound file in the wrong place fails."""
    return xxhash.xxh3_64_digest(content, xxhash.xxh3_64_intdigest(name.encode()))


def mark_used(path: Path) -> None:
    """Put off the eviction of the entry that holds `path`, if there is one."""
    if entry := _entry_holding(path):
        _used_here.add(entry)
        with suppress(OSError):  # It may be another user's.
            os.utime(entry)


def renew_used() -> None:
    """Mark this process's entries again once a day. On NFS, a map does not outlive its eviction by another machine."""
    global _renewed_at
    if time.time() > _renewed_at + _RENEWAL_SECONDS:
        _renewed_at = time.time()
        for entry in _used_here.copy():
            mark_used(entry)


def evict_beside(path: Path) -> None:
    """After `path` was added, remove the entries of its kind that have long been idle, or are too many."""
    if (added := _entry_holding(path)) is None:
        return
    with suppress(OSError):
        others = [entry for entry in added.parent.iterdir() if _ENTRY_NAME.search(entry.name) and entry != added]
        newest_first = sorted(((entry.lstat().st_mtime, entry) for entry in others), reverse=True)
        for count, (used, entry) in enumerate(newest_first, 2):
            is_due = count > MOST_ENTRIES[added.parent.name] or used < time.time() - _MOST_IDLE_SECONDS
            if is_due and _is_ours(entry):
                remove_path(entry)


def _is_ours(entry: Path) -> bool:
    """The folder may be the user's, and other tools name things by hashes too. So an entry must show its checksums."""
    if not _ENTRY_NAME.match(entry.name):
        return _OTHER_NAME.fullmatch(entry.name) is not None
    return _checked_content(entry) is not None if entry.is_file() else any(entry.glob("*.sums"))


def _entry_holding(path: Path) -> Path | None:
    """The entry that is or holds `path`. None for any path but those of the kinds that are evicted."""
    root = cache_folder()
    parts = path.relative_to(root).parts if path.is_relative_to(root) else ()
    return root.joinpath(*parts[:2]) if len(parts) > 1 and parts[0] in MOST_ENTRIES else None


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
    """The chunks that a loop has mapped. Each takes room on the disk until it is dropped, even once it is evicted."""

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
    """The name of one chunk of the file whose content `identity` names."""
    return xxhash.xxh3_128_hexdigest(identity, number)


class ChunkCache:
    """Large chunks of streamed files, which all processes of a machine share. They take at most `limit` bytes.

    Once writing has failed, the cache is only read.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit, self.is_writable = folder, limit, limit > 0
        self._verified: dict[str, int] = {}  # Each chunk's inode, when this process checked it.
        self._in_memory: dict[str, Content] = {}

    def get(self, name: str, size: int, maps: Maps | None = None) -> Content | None:
        """Read a chunk of `size` bytes, if it is there. Small ones stay in memory, and large ones in `maps`."""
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
                maps.drop_evicted(self.folder, locks.read(_EVICTIONS))
            pending, wanted, waiting = deque(waiting), len(waiting), []
            is_patient = time.monotonic() < last_progress + _PATIENCE_SECONDS
            while pending and self.is_writable:
                found: dict[str, Content] = {}
                missing, missing_bytes = [], 0
                with ExitStack() as claims:
                    while pending and missing_bytes < _DOWNLOAD_BYTES and len(found) < CHUNKS_AT_ONCE:
                        name = pending.popleft()
                        if is_patient and locks.is_held_here(name):
                            waiting.append(name)
                            continue
                        content = self.get(name, sizes[name], maps)
                        if is_claimed := content is None and locks.try_lock(_byte_of(name)):
                            claims.callback(locks.unlock, _byte_of(name))
                            content = self.get(name, sizes[name], maps)  # Its last holder may have just finished.
                        if content is not None:
                            found[name] = content
                        elif is_claimed or not is_patient:
                            missing.append(name)
                            missing_bytes += sizes[name]
                        else:
                            waiting.append(name)
                    if missing:
                        downloaded = dict(zip(missing, download(missing), strict=True))
                        self._put(downloaded, locks, needs)
                        found |= downloaded
                if found:
                    yield found
            if len(waiting) < wanted:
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
            with locks.holding(_USED):
                used = locks.read(_USED)
                for name, content in chunks.items():
                    if (size := _on_disk(len(content) + _CHECKSUM_BYTES)) + PAGE_BYTES > self.limit:
                        continue
                    if not used or used + size > self.limit:
                        used = self._evict(self.limit - max(size, int(self.limit * _EVICTED_SHARE)), needs())
                        locks.write(_EVICTIONS, locks.read(_EVICTIONS) + 1)
                    used += size
                    locks.write(_USED, used)  # First, so that a kill leaves it too high and never too low.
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
                if _ENTRY_NAME.fullmatch(entry.name):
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
            return _Locks.at(self.folder / "lock") if self.is_writable else None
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
    """Locks on single bytes of one file. The first guards its counts, and a chunk's says that it is being downloaded.

    The system frees them when their holder dies. Unlike `flock`, they do not pass to a forked child, which could
    outlive it. They belong to a process, so its threads share one `_Locks` and take turns here.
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

    def read(self, place: int) -> int:
        return int.from_bytes(os.pread(self._descriptor, 8, place))

    def write(self, place: int, count: int) -> None:
        os.pwrite(self._descriptor, count.to_bytes(8), place)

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


def _on_disk(size: int) -> int:
    return -(-size // PAGE_BYTES) * PAGE_BYTES
