"""Writing one shard, with its checksums and its share of the fingerprint."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import IO, Self

import msgspec
import numpy as np

from batchwright._engine.core.errors import StoreError
from batchwright._engine.core.hashing import DocumentsDigest, new_checksum
from batchwright._engine.core.ragged import Array, Ragged
from batchwright._engine.store.manifest import (
    RECORDS,
    SKIPPED,
    ColumnType,
    FileEntry,
    Run,
    ShardEntry,
    prefixes_of,
    stored_dtype,
)


def _encodable(text: str) -> str:
    """A file's name, or a quoted record, may hold bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


class _Output:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.file: IO[bytes] = path.open("xb")
        self.checksum = new_checksum()

    def write(self, content: bytes | memoryview) -> None:
        self.file.write(content)
        self.checksum.update(content)

    def finish(self) -> FileEntry:
        self.file.flush()
        os.fsync(self.file.fileno())
        return FileEntry(self.file.tell(), self.checksum.hexdigest())


class ShardWriter:
    """Appends documents to files under a name of its own. Unless it is finished, it removes them on exit."""

    def __init__(self, folder: Path, name: str, columns: Mapping[str, ColumnType]) -> None:
        self._folder, self._name, self._columns = folder, name, dict(columns)
        self._outputs: dict[str, _Output] = {}
        self._digest = DocumentsDigest()
        self._runs: list[Run] = []
        self._finished = False
        self._tokens = dict.fromkeys(prefixes_of(self._columns), 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        for output in self._outputs.values():
            # On a full disk, closing fails as the write did.
            with suppress(OSError):
                output.file.close()
            if not self._finished:
                output.path.unlink(missing_ok=True)

    def begin_run(self, file: str) -> None:
        """Start on the documents of another input file."""
        self._runs.append(Run(_encodable(file), 0))

    def append(self, documents: Mapping[str, Ragged], records: Array) -> None:
        for column, kind in self._columns.items():
            values = documents[column].values
            if kind in ("uint16", "int32") and len(values):
                limits, low, high = np.iinfo(kind), int(values.min()), int(values.max())
                if low < limits.min or high > limits.max:
                    raise StoreError(f"{column} holds values from {low} to {high}, which do not fit {kind}.")
            self._write(f"{column}.bin", values, kind)
        for prefix, written in self._tokens.items():
            offsets = documents[f"{prefix}input_ids"].offsets
            self._write(f"{prefix}offsets", offsets[1:] + written, "int64")
            self._tokens[prefix] += int(offsets[-1])
        self._write(RECORDS, records, "int64")
        self._digest += DocumentsDigest.of(documents)
        self._runs[-1] = Run(self._runs[-1].file, self._runs[-1].documents + len(records))

    def note_skipped(self, record: int, reason: str) -> None:
        self._output(SKIPPED).write(msgspec.json.encode([len(self._runs) - 1, record, _encodable(reason)]) + b"\n")

    def finish(self) -> ShardEntry:
        """Sync the files and describe them."""
        for suffix in (RECORDS, *(f"{c}.bin" for c in self._columns), *(f"{p}offsets" for p in self._tokens)):
            self._output(suffix)
        files = {suffix: output.finish() for suffix, output in self._outputs.items()}
        self._finished = True
        return ShardEntry(self._name, self._digest.count, f"{self._digest.value:032x}", self._runs, files)

    def _write(self, suffix: str, values: Array, kind: str) -> None:
        self._output(suffix).write(np.ascontiguousarray(values, stored_dtype(kind)).data)

    def _output(self, suffix: str) -> _Output:
        if suffix not in self._outputs:
            self._outputs[suffix] = _Output(self._folder / f"{self._name}.{suffix}")
            if suffix.endswith("offsets"):
                self._outputs[suffix].write(bytes(8))
        return self._outputs[suffix]
