"""Hashes and keyed permutations. They name data and decide its order, so their results may never change."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import xxhash

from batchwright._engine.core.ragged import Array

_ROUNDS = 8
_POWERS_OF_TWO = np.uint64(1) << np.arange(63, dtype=np.uint64)
_ROUND_CONSTANTS = np.arange(1, _ROUNDS + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)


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


def _mix(values: Array) -> Array:
    """The SplitMix64 finaliser, in place."""
    values ^= values >> 30
    values *= 0xBF58476D1CE4E5B9
    values ^= values >> 27
    values *= 0x94D049BB133111EB
    values ^= values >> 31
    return values


def make_key(*parts: int | str) -> np.uint64:
    return np.uint64(int(hash_json(parts)[:16], 16))


def derive_keys(keys: Array | np.uint64, numbers: Array) -> Array:
    """Hash a number, such as the epoch, into each key. Adding it would make one seed replay another."""
    return _mix(_mix(numbers.astype(np.uint64) + _ROUND_CONSTANTS[0]) ^ keys)


def permute(indices: Array, sizes: Array | int, keys: Array | np.uint64, *, inverse: bool = False) -> Array:
    """Map each index below its size to another, one to one. Sizes and keys may differ from index to index."""
    values = indices.astype(np.uint64)
    limits = np.broadcast_to(np.asarray(sizes, np.uint64), values.shape)
    keys = np.broadcast_to(keys, values.shape)
    widths = np.searchsorted(_POWERS_OF_TWO, limits).astype(np.uint64)  # (size - 1).bit_length()
    values = _feistel(values, widths, keys, inverse)
    # Cycle walking: a value past the size goes through the network again.
    outside = np.flatnonzero(values >= limits)
    while len(outside):
        values[outside] = walked = _feistel(values[outside], widths[outside], keys[outside], inverse)
        outside = outside[walked >= limits[outside]]
    return values.astype(np.int64)


def _feistel(values: Array, widths: Array, keys: Array, inverse: bool) -> Array:
    low_bits = widths >> 1
    low_mask = (np.uint64(1) << low_bits) - 1
    high_mask = (np.uint64(1) << (widths - low_bits)) - 1
    high, low = values >> low_bits, values & low_mask
    round_keys = keys + _ROUND_CONSTANTS[:, None]
    for number in reversed(range(_ROUNDS)) if inverse else range(_ROUNDS):
        if number % 2:
            low ^= _mix(high ^ round_keys[number]) & low_mask
        else:
            high ^= _mix(low ^ round_keys[number]) & high_mask
    result: Array = (high << low_bits) | low
    return result
