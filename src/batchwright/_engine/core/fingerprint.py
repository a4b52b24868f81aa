"""Each document's hash, and the fingerprint that follows from them. Stores keep both, so they may never change."""

from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import numpy as np
import xxhash

from batchwright._engine.core.features import IDS, Chunk, Features
from batchwright._engine.core.hashing import hash_json
from batchwright._engine.core.ragged import Array

HASH_BYTES = 16

_PRIME = 2**127 - 1
_BASE = 0x5851F42D4C957F2D14057B7EF767814F
_BLOCK = 2048
# One width for all integers, so that uint16 and int32 stores of the same ids agree.
_CANONICAL_TYPES = {"b": "u1", "i": "<i4", "u": "<i4", "f": "<f4"}


def hash_documents(chunk: Chunk, features: Features) -> Array:
    """128 bits for each document, as a `(documents, 2)` array of uint64: the high half, then the low one."""
    columns = {}
    for track in features.tracks:
        for name, kind in track.columns.items():
            column, stored = chunk.tracks[track.name][name], np.dtype(kind).base
            is_wide = name != IDS and stored.itemsize == 8
            canonical = stored.newbyteorder("<") if is_wide else _CANONICAL_TYPES[column.values.dtype.kind]
            columns[track.key(name)] = np.ascontiguousarray(column.values, canonical), column.offsets
    columns |= {name: (np.ascontiguousarray(field.values), field.offsets) for name, field in chunk.values.items()}
    hashes = np.zeros((len(chunk), 2), np.uint64)
    for key in sorted(columns):
        values, offsets = columns[key]
        view, borders, seeds = values.data, offsets.tolist(), hashes[:, 1].tolist()
        places = zip(borders, borders[1:], seeds, strict=False)
        digests = [xxhash.xxh3_128_digest(view[start:stop], seed) for start, stop, seed in places]
        hashes = np.frombuffer(b"".join(digests), ">u8").reshape(-1, 2).astype(np.uint64)
    return hashes


@dataclass(frozen=True, slots=True)
class Digest:
    """A polynomial over documents' hashes. Digests of neighbouring documents add up, wherever the border lies."""

    count: int = 0
    value: int = 0

    @classmethod
    def of(cls, hashes: Array) -> "Digest":
        """Hashes and powers are cut into 16-bit limbs, whose products over a block add up exactly in 64 bits."""
        digest = cls()
        for first in range(0, len(hashes), _BLOCK):
            limbs = np.ascontiguousarray(hashes[first : first + _BLOCK, ::-1], "<u8").view("<u2").astype(np.uint64)
            sums = (limbs.T @ _powers()[-len(limbs) :]).tolist()
            value = sum(
                total << 16 * (row + column) for row, totals in enumerate(sums) for column, total in enumerate(totals)
            )
            digest += cls(len(limbs), value % _PRIME)
        return digest

    def __add__(self, later: "Digest") -> "Digest":
        value = (self.value * pow(_BASE, later.count, _PRIME) + later.value) % _PRIME
        return Digest(self.count + later.count, value)

    def fingerprint(self, features: Features) -> str:
        keys = [*features.column_types, *(field.name for field in features.values)]
        tree = {"columns": sorted(keys), "documents": self.count, "digest": f"{self.value:032x}"}
        names = {field.name: field.names for field in features.values if field.names is not None}
        # They decide the batches too.
        pads = {track.key(name): pad for track in features.tracks for name, pad in track.pad_values.items()}
        pads |= {
            field.name: field.column.pad_value for field in features.values if field.column and field.column.pad_value
        }
        targets = sorted(track.key(name) for track in features.tracks for name in track.target_columns)
        optional = {"names": names, "pad_values": pads, "target_columns": targets, "processor": features.processor}
        return hash_json(tree | {key: entry for key, entry in optional.items() if entry})


@cache
def _powers() -> Array:
    """The limbs of the base's powers, descending to the power 0."""
    powers = accumulate(range(_BLOCK - 1), lambda power, _: power * _BASE % _PRIME, initial=1)
    content = b"".join(power.to_bytes(HASH_BYTES, "little") for power in powers)
    return np.frombuffer(content, "<u2").reshape(_BLOCK, -1)[::-1].astype(np.uint64)
