"""A checksum for each small block of a file, so that any range of it can be verified on its own."""

from collections.abc import Iterable

import numpy as np
import xxhash

from batchwright._engine.core.ragged import Array

# About one document: a larger block would multiply the bytes that a ranged read must fetch.
BLOCK_BYTES = 1 << 10
SUM_TYPE = np.dtype("<u4")


def count_blocks(size: int) -> int:
    return -(-size // BLOCK_BYTES)


def sum_block(content: bytes, number: int) -> int:
    """As `sum_blocks`, of one block."""
    return xxhash.xxh3_64_intdigest(content, number) & 0xFFFF_FFFF


def sum_blocks(content: bytes | memoryview, blocks: Iterable[int], first_block: int = 0) -> Array:
    """The sums of some blocks of a file. `content` is the file from the start of `first_block` on.

    A block's number is its seed, so a block that is sound but misplaced fails too.
    """
    view, skipped = memoryview(content).cast("B"), first_block * BLOCK_BYTES
    sums = [
        xxhash.xxh3_64_intdigest(view[block * BLOCK_BYTES - skipped : (block + 1) * BLOCK_BYTES - skipped], block)
        for block in blocks
    ]
    return np.array(sums, np.uint64).astype(SUM_TYPE)


class BlockSummer:
    """Sums a file as it is written."""

    def __init__(self) -> None:
        self._sums = bytearray()
        self._rest = b""

    def update(self, content: bytes | memoryview) -> None:
        pending = self._rest + content
        whole = len(pending) // BLOCK_BYTES
        self._add(pending, whole)
        self._rest = pending[whole * BLOCK_BYTES :]

    def finish(self) -> bytes:
        self._add(self._rest, count_blocks(len(self._rest)))
        return bytes(self._sums)

    def _add(self, content: bytes, count: int) -> None:
        first = len(self._sums) // SUM_TYPE.itemsize
        self._sums += sum_blocks(content, range(first, first + count), first).tobytes()
