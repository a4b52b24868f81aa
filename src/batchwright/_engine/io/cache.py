"""The disk cache: where it lies, and how its entries are named, written, checked and evicted.

The cache has a folder for each kind of entry. An entry is named by a hash of all that it depends on, so a stale one is
never found. It is either a file that ends with its checksum, or a folder whose files have checksums of their own.

Two kinds are not evicted here. `stores` are whole downloads, which running jobs know by their path. `chunks` are
limited in bytes, and go in the order in which a run will need them: see `chunk_cache.py`.
"""

import math
import os
import re
import time
from contextlib import suppress
from pathlib import Path

import xxhash

from batchwright._engine.core.hashing import hash_json
from batchwright._engine.io.files import atomic_file, map_open_file, remove_path

CHECKSUM_BYTES = 8

# The kinds that are evicted, and how many entries each may have.
MOST_ENTRIES = {"tokenizers": 64, "tables": 64} | dict.fromkeys(
    ("plans", "megatron", "glue", "same-inputs", "scratch"), math.inf
)
_MOST_IDLE_SECONDS = 30 * 24 * 3600
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}")


def cache_folder() -> Path:
    if chosen := os.environ.get("BATCHWRIGHT_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "batchwright"


def entry_path(kind: str, key: object) -> Path:
    """The place of an entry. `key` is a JSON tree of all that its content depends on."""
    return cache_folder() / kind / hash_json(key)[:32]


def read_entry(path: Path) -> memoryview | None:
    """Map an entry's content. Returns None if it is missing or damaged."""
    try:
        with path.open("rb", buffering=0) as file:
            mapped = map_open_file(file, os.fstat(file.fileno()).st_size)
    except OSError:
        return None
    content = mapped[:-CHECKSUM_BYTES]
    if checksum_of(path.name, content) != mapped[-CHECKSUM_BYTES:]:
        return None
    mark_used(path)
    return content


def write_entry(path: Path, content: bytes | memoryview) -> None:
    """Add an entry. A cache that cannot be written only costs time, so that is no error."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path, durable=False) as file:
            file.writelines([content, checksum_of(path.name, content)])
    evict_beside(path)


def checksum_of(name: str, content: bytes | memoryview) -> bytes:
    """The checksum that ends an entry. It covers the name too, so that a sound file in the wrong place fails."""
    return xxhash.xxh3_64_digest(content, xxhash.xxh3_64_intdigest(name.encode()))


def mark_used(path: Path) -> None:
    """Put off the eviction of the entry that holds `path`, if there is one."""
    if entry := _entry_holding(path):
        with suppress(OSError):  # It may be another user's.
            os.utime(entry)


def evict_beside(path: Path) -> None:
    """After `path` was added, remove the entries of its kind that have long been idle, or are too many."""
    if (added := _entry_holding(path)) is None:
        return
    with suppress(OSError):
        # The folder may be the user's, so only names that we could have given are touched.
        others = [entry for entry in added.parent.iterdir() if _ENTRY_NAME.search(entry.name) and entry != added]
        newest_first = sorted(((entry.lstat().st_mtime, entry) for entry in others), reverse=True)
        for count, (used, entry) in enumerate(newest_first, 2):
            if count > MOST_ENTRIES[added.parent.name] or used < time.time() - _MOST_IDLE_SECONDS:
                remove_path(entry)


def _entry_holding(path: Path) -> Path | None:
    """The entry that is or holds `path`. None for any path but those of the kinds that are evicted."""
    root = cache_folder()
    parts = path.relative_to(root).parts if path.is_relative_to(root) else ()
    return root.joinpath(*parts[:2]) if len(parts) > 1 and parts[0] in MOST_ENTRIES else None
