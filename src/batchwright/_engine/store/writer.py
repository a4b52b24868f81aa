"""Writing one shard, with its checksums and its share of the fingerprint."""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import IO, Self

import msgspec
import numpy as np

from batchwright._engine.core.errors import StoreError
from batchwright._engine.core.features import Chunk, Features
from batchwright._engine.core.fingerprint import Digest, hash_documents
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

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        for written in self._files.values():
            # On a full disk, closing fails as the write did.
            with suppress(OSError):
                written.file.close()
            if not self._finished:
                written.path.unlink(missing_ok=True)

    @property
    def run(self) -> int:
        """The number of the input file that is being written."""
        return len(self._runs) - 1

    def begin_run(self, file: str) -> None:
        """Start on the documents of another input file."""
        self._runs.append(FileRun(encodable(file), 0))

    def append(self, chunk: Chunk, records: Array, runs: Array | None = None) -> None:
        """`records` holds each document's line or row in its file, and `runs` its run, where that is not the last."""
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
        for run, documents in ({self.run: len(records)} if runs is None else Counter(runs.tolist())).items():
            self._runs[run] = FileRun(self._runs[run].file, self._runs[run].documents + documents)

    def note_skipped(self, record: int, reason: str, run: int | None = None) -> None:
        entry = [self.run if run is None else run, record, encodable(reason)]
        self._file(SKIPPED).write(msgspec.json.encode(entry) + b"\n")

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
    """A file's name, or a quoted record, may hold bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def _check_fits(column: str, values: Array, kind: str) -> None:
    if kind in ("uint16", "int32") and len(values):
        limits, low, high = np.iinfo(kind), int(values.min()), int(values.max())
        if low < limits.min or high > limits.max:
            raise StoreError(f"{column} holds values from {low} to {high}, which do not fit {kind}.")
