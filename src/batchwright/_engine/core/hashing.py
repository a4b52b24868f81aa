"""The hashes that name data. The results are stored and decide order, so they may never change."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import xxhash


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
