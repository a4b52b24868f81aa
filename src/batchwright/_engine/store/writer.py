"""Writing one shard, with its checksums and its share of the fingerprint."""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import IO, Self

import msgspec
import numpy as np

from batchwright._engine.core.documents import Digest, hash_documents
from batchwright._engine.core.errors import StoreError
from batchwright._engine.core.features import Chunk, Features
from batchwright._engine.core.hashing import new_checksum
from batchwright._engine.core.ragged import Array
from batchwright._engine.io.arrays import BlockSummer
from batchwright._engine.io.layouts import FileEntry
from batchwright._engine.store.manifest import (
    HASHES,
    RECORDS,
    SKIPPED,
    SUMS,
    FileRun,
    ShardEntry,
    columns_in,
    series_of,
    stored_dtype,
)


class ShardWriter:
    """Appends documents to the files of one shard. Unless it is finished, it removes them on exit."""

    def __init__(self, folder: Path, name: str, features: Features) -> None:
        self._folder, self._name, self._features = folder, name, features
        self._series = series_of(features)
        self._written = dict.fromkeys(self._series, 0)
        self._files: dict[str, ShardFile] = {}
        self._digest = Digest()
        self._runs: list[FileRun] = []
        self._finished = False
        self.tokens = self.supervised_tokens = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for written in self._files.values():
            # On a full disk, closing fails as the write did.
            with suppress(OSError):
                written.file.close()
            if not self._finished:
                written.path.unlink(missing_ok=True)

    def begin_run(self, file: str) -> int:
        """Start on the documents of another input file, and return the number of their run."""
        self._runs.append(FileRun(encodable(file), 0))
        return len(self._runs) - 1

    def append(self, chunk: Chunk, records: Array, runs: Array | None = None) -> None:
        """Write documents, each with its line or row in `records` and its run in `runs`, or else in the last run."""
        for key, series in self._series.items():
            columns = columns_in(chunk, *key)
            for column, (suffix, kind) in series.columns.items():
                _check_fits(column, columns[column].values, kind)
                self._write(suffix, columns[column].values, kind)
            offsets = columns[series.leading].offsets
            self._write(series.offsets, offsets[1:] + self._written[key], "int64")
            self._written[key] += int(offsets[-1])
        hashes = hash_documents(chunk, self._features)
        self._write(RECORDS, records, "int64")
        self._write(HASHES, hashes.ravel(), "uint64")
        self._digest += Digest.of(hashes)
        self.tokens += chunk.tokens
        self.supervised_tokens += chunk.supervised_tokens
        for run, documents in ({-1: len(records)} if runs is None else Counter(runs.tolist())).items():
            self._runs[run] = FileRun(self._runs[run].file, self._runs[run].documents + documents)

    def note_skipped(self, record: int, reason: str, run: int) -> None:
        self._file(SKIPPED).write(msgspec.json.encode([run, record, encodable(reason)]) + b"\n")

    def finish(self) -> ShardEntry:
        """Sync the files and describe them."""
        summed = [RECORDS, HASHES]
        for series in self._series.values():
            summed += [series.offsets, *(suffix for suffix, _ in series.columns.values())]
        self._file(SUMS).write(b"".join(self._file(suffix).summer.finish() for suffix in sorted(summed)))
        for file in self._files.values():
            file.file.flush()  # All before any is synced, so that the file system can commit them together.
        files = {suffix: file.finish() for suffix, file in self._files.items()}
        self._finished = True
        return ShardEntry(self._name, self._digest.count, f"{self._digest.value:032x}", self._runs, files)

    def _write(self, suffix: str, values: Array, kind: str) -> None:
        self._file(suffix).write(np.ascontiguousarray(values, stored_dtype(kind).base).reshape(-1).data)

    def _file(self, suffix: str) -> "ShardFile":
        if suffix not in self._files:
            self._files[suffix] = ShardFile(self._folder / f"{self._name}.{suffix}")
            if any(suffix == series.offsets for series in self._series.values()):
                self._files[suffix].write(bytes(8))
        return self._files[suffix]


class ShardFile:
    """A new file, which is checksummed as it is written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file: IO[bytes] = path.open("xb")
        self.checksum, self.summer = new_checksum(), BlockSummer()

    def write(self, content: bytes | memoryview) -> None:
        self.file.write(content)
        self.checksum.update(content)
        self.summer.update(content)

    def finish(self) -> FileEntry:
        self.file.flush()
        os.fsync(self.file.fileno())
        return FileEntry(self.file.tell(), self.checksum.hexdigest())


def encodable(text: str) -> str:
    """Escape the bytes that are not UTF-8, which a file's name or a quoted record may hold."""
    return text.encode(errors="backslashreplace").decode()


def _check_fits(column: str, values: Array, kind: str) -> None:
    if kind in ("uint16", "int32") and len(values):
        limits, low, high = np.iinfo(kind), int(values.min()), int(values.max())
        if low < limits.min or high > limits.max:
            raise StoreError(f"{column} holds values from {low} to {high}, which do not fit {kind}.")
