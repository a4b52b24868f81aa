"""A folder of gradients that processes share without a lock: an entry appears whole, and may vanish at any time."""

import os
import re
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from batchwright._engine.core.errors import warn
from batchwright._engine.io.files import TEMPORARY_SUFFIX, atomic_file
from batchwright.gradients._entries import read_entry, write_entry

_ENTRY = re.compile(r"(factual|alternative)_[0-9a-f]{64}\.pt")
_UNFINISHED = re.compile(rf"\.{_ENTRY.pattern}\..+{re.escape(TEMPORARY_SUFFIX)}")
_ABANDONED_AFTER_SECONDS = 3600


@dataclass(frozen=True)
class GradientCache:
    folder: str
    max_bytes: int | None
    stats: Counter[str]

    def load(self, side: str, key: str, dtype: torch.dtype) -> torch.Tensor | None:
        path = self._path(side, key)
        try:
            gradient = read_entry(path, dtype)
        except FileNotFoundError:
            pass
        except Exception as error:
            self._report("damaged", f"The cached gradient {path} is unreadable ({type(error).__name__}); recomputing.")
        else:
            self.stats["hits"] += 1
            _mark_used(path)
            return gradient
        self.stats["misses"] += 1
        return None

    def store(self, side: str, key: str, gradient: torch.Tensor) -> None:
        """A gradient that cannot be stored is still of use, so failure only warns."""
        size = gradient.numel() * gradient.element_size()
        if self.max_bytes is not None and size > self.max_bytes:
            message = f"A gradient of {size:,} bytes is not cached, as cache_max_bytes is {self.max_bytes:,}. Raise it."
            self._report("not_stored", message)
            return
        path = self._path(side, key)
        try:
            Path(self.folder).mkdir(parents=True, exist_ok=True)
            with atomic_file(Path(path), durable=False) as file:
                write_entry(file, gradient)
        except (OSError, RuntimeError) as error:
            self._report(
                "not_stored", f"Cannot cache a gradient in {self.folder}: {error}. Check its space and rights."
            )
            return
        _mark_used(path)
        self.evict()

    def evict(self) -> None:
        """Remove the least recently used entries beyond the limit. Other files are neither counted nor touched."""
        if self.max_bytes is None:
            return
        entries = sorted(self._list(_ENTRY), key=lambda entry: entry[1].st_mtime_ns)
        excess = sum(status.st_size for _, status in entries) - self.max_bytes
        for path, status in entries:
            if excess <= 0:
                break
            excess -= status.st_size
            with suppress(OSError):
                path.unlink()
                self.stats["evicted"] += 1

    def remove_abandoned(self) -> None:
        """Remove what killed writers left."""
        for path, status in self._list(_UNFINISHED):
            if time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS:
                with suppress(OSError):
                    path.unlink()

    def _list(self, pattern: re.Pattern[str]) -> list[tuple[Path, os.stat_result]]:
        found = []
        for path in Path(self.folder).iterdir():
            if pattern.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    found.append((path, path.stat()))
        return found

    def _path(self, side: str, key: str) -> str:
        """As text, since making a `Path` takes as long as reading a small entry."""
        return f"{self.folder}{os.sep}{side}_{key}.pt"

    def _report(self, event: str, message: str) -> None:
        self.stats[event] += 1
        if self.stats[event] == 1:
            warn(f"{message} Further cases are counted in cache_stats[{event!r}].")


def _mark_used(path: str) -> None:
    # The file system's own clock ticks too slowly to order quick reads.
    now = time.time_ns()
    with suppress(OSError):
        os.utime(path, ns=(now, now))
