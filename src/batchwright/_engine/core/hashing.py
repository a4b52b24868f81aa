"""Every hash that names data. The results are stored and decide order, so they may never change."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from batchwright._engine.core.ragged import Ragged

_PRIME = 2**127 - 1
_BASE = 0x5851F42D4C957F2D14057B7EF767814F
_CANONICAL_TYPES = {"b": "u1", "i": "<i4", "u": "<i4", "f": "<f4"}


def hash_chunks(chunks: Iterable[bytes | memoryview]) -> str:
    """SHA-256, in hex."""
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def hash_json(tree: object) -> str:
    return hash_chunks([json.dumps(tree, sort_keys=True, separators=(",", ":")).encode()])


def new_checksum() -> xxhash.xxh3_128:
    """A running checksum for bulk data, where SHA-256 would be slower than the disk."""
    return xxhash.xxh3_128()


def checksum_file(path: Path) -> str:
    checksum = new_checksum()
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            checksum.update(chunk)
    return checksum.hexdigest()


@dataclass(frozen=True, slots=True)
class DocumentsDigest:
    """A polynomial over per-document hashes. Digests of neighbouring runs add up, wherever the border lies."""

    count: int = 0
    value: int = 0

    @classmethod
    def of(cls, columns: Mapping[str, Ragged]) -> "DocumentsDigest":
        hashes: list[int] = []
        for name in sorted(columns):
            column = columns[name]
            # One width for all integers, so that uint16 and int32 stores of the same ids agree.
            values = np.ascontiguousarray(column.values, _CANONICAL_TYPES[column.values.dtype.kind])
            view, bounds = values.data, column.offsets.tolist()
            seeds = [previous % 2**64 for previous in hashes] or [0] * len(column)
            hashes = [
                xxhash.xxh3_128_intdigest(view[start:stop], seed)
                for start, stop, seed in zip(bounds, bounds[1:], seeds, strict=False)
            ]
        value = 0
        for document in hashes:
            value = (value * _BASE + document) % _PRIME
        return cls(len(hashes), value)

    def __add__(self, later: "DocumentsDigest") -> "DocumentsDigest":
        value = (self.value * pow(_BASE, later.count, _PRIME) + later.value) % _PRIME
        return DocumentsDigest(self.count + later.count, value)

    def fingerprint(self, column_names: Iterable[str]) -> str:
        return hash_json({"columns": sorted(column_names), "documents": self.count, "digest": f"{self.value:032x}"})
