"""From ranges of files to their bytes: in whole blocks, joined into few requests, and compared with their sums."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from batchwright._engine.core.errors import StoreError
from batchwright._engine.core.ragged import Array, ranges
from batchwright._engine.io.block_sums import BLOCK_BYTES, SUM_TYPE, count_blocks, sum_block
from batchwright._engine.io.ranged.cache import BlockCache
from batchwright._engine.io.ranged.client import RangeClient, Request

# A block's id is its file's number in a list, and below that its own number in the file.
_FILE_SHIFT = 40
_NUMBER_MASK = (1 << _FILE_SHIFT) - 1
_GAP_BLOCKS = 4  # So many unwanted blocks are worth a request.
_REQUEST_BLOCKS = 1 << 10
_PAGE_BLOCKS = 16
# A larger read is part of a pass over the store, and would only push other blocks out of the cache.
_MOST_CACHED_BLOCKS = 1 << 14


@dataclass(frozen=True, slots=True)
class FarFile:
    """`identity` names its content in the cache. Its blocks' sums lie in `sums`, from number `first_sum` on."""

    name: str
    size: int
    identity: bytes
    sums: "FarFile | None" = None
    first_sum: int = 0


class BlockReader:
    """With `in_pages`, a block for the cache brings its neighbours along, which pays if the cache can keep them."""

    def __init__(self, client: RangeClient, cache: BlockCache, in_pages: bool) -> None:
        self.client, self._cache, self._page = client, cache, _PAGE_BLOCKS if in_pages else 1

    def read(
        self, files: Sequence[FarFile], numbers: Array, starts: Array, sizes: Array, *, cached: bool, anew: bool = False
    ) -> tuple[bytes, Array]:
        """Range `i` is `sizes[i]` bytes of `files[numbers[i]]` from `starts[i]`. Returns a buffer and each one's place.

        `cached` is for what is wanted again soon. `anew` replaces what the cache holds.
        """
        firsts = (numbers << _FILE_SHIFT) + starts // BLOCK_BYTES
        counts = np.where(sizes > 0, (starts % BLOCK_BYTES + sizes - 1) // BLOCK_BYTES + 1, 0)
        wanted = np.unique(ranges(firsts, counts))
        ids, cached = wanted.tolist(), cached and len(wanted) <= _MOST_CACHED_BLOCKS
        blocks: dict[int, bytes] = {}
        for own in ids if cached and not anew else ():
            if (block := self._cache.get(files[own >> _FILE_SHIFT].identity, own & _NUMBER_MASK)) is not None:
                blocks[own] = block
        if missing := [own for own in ids if own not in blocks]:
            fetched = self._verified(files, self._with_pages(files, missing) if cached else missing)
            for own, block in fetched.items() if cached else ():
                self._cache.put(files[own >> _FILE_SHIFT].identity, own & _NUMBER_MASK, block)
            blocks |= fetched
        places = np.where(sizes > 0, wanted.searchsorted(firsts) * BLOCK_BYTES + starts % BLOCK_BYTES, 0)
        return b"".join([blocks[own] for own in ids]), places

    def _with_pages(self, files: Sequence[FarFile], ids: list[int]) -> list[int]:
        whole: list[int] = []
        for first in dict.fromkeys(own - own % self._page for own in ids):
            left = count_blocks(files[first >> _FILE_SHIFT].size) - (first & _NUMBER_MASK)
            whole += range(first, first + min(self._page, left))
        return whole

    def _verified(self, files: Sequence[FarFile], ids: list[int]) -> dict[int, bytes]:
        """A block that fails is asked for once more, with its sum, since the fault may have been on the way."""
        blocks: dict[int, bytes] = {}
        for anew in (False, True):
            runs = _runs(ids)
            arriving = self.client.begin([_request(files, ids[run.start], ids[run.stop - 1]) for run in runs])
            try:
                sums = self._sums(files, ids, anew)
                replies = arriving.result()
            finally:
                arriving.cancel()
            failed = []
            for run, reply in zip(runs, replies, strict=True):
                for index in run:
                    own, start = ids[index], (ids[index] - ids[run.start]) * BLOCK_BYTES
                    block = reply.content[start : start + BLOCK_BYTES]
                    if sums[index] is None or sums[index] == sum_block(block, own & _NUMBER_MASK):
                        blocks[own] = block.ljust(BLOCK_BYTES, b"\0")
                    else:
                        failed.append(own)
            if not (ids := failed):
                return blocks
        name, start = files[ids[0] >> _FILE_SHIFT].name, (ids[0] & _NUMBER_MASK) * BLOCK_BYTES
        raise StoreError(
            f"The store at {self.client} is damaged: {name} does not match its checksum from byte {start:,} on. "
            "Copy it there again with overwrite."
        )

    def _sums(self, files: Sequence[FarFile], ids: list[int], anew: bool) -> list[int | None]:
        """None for a block whose file has none."""
        sums_files: dict[FarFile, int] = {}
        located = {}
        for number in dict.fromkeys(own >> _FILE_SHIFT for own in ids):
            if (own_sums := files[number].sums) is not None:
                located[number] = sums_files.setdefault(own_sums, len(sums_files)), files[number].first_sum
        summed = [index for index, own in enumerate(ids) if own >> _FILE_SHIFT in located]
        sums = np.full(len(ids), None)
        if summed:
            numbers, first_sums = np.array([located[ids[index] >> _FILE_SHIFT] for index in summed]).T
            starts = (first_sums + (np.array(ids)[summed] & _NUMBER_MASK)) * SUM_TYPE.itemsize
            sizes = np.full_like(starts, SUM_TYPE.itemsize)
            buffer, places = self.read(list(sums_files), numbers, starts, sizes, cached=True, anew=anew)
            sums[summed] = np.frombuffer(buffer, SUM_TYPE)[places // SUM_TYPE.itemsize].tolist()
        found: list[int | None] = sums.tolist()
        return found


def _runs(ids: list[int]) -> list[range]:
    """The stretches of ascending `ids` that one request each brings."""
    array = np.array(ids)
    is_border = (np.diff(array) > _GAP_BLOCKS + 1) | (np.diff(array // _REQUEST_BLOCKS) > 0)
    borders = [0, *(np.flatnonzero(is_border) + 1).tolist(), len(ids)]
    return list(map(range, borders, borders[1:]))


def _request(files: Sequence[FarFile], first: int, last: int) -> Request:
    file = files[first >> _FILE_SHIFT]
    stop = min(((last & _NUMBER_MASK) + 1) * BLOCK_BYTES, file.size)
    return Request(file.name, range((first & _NUMBER_MASK) * BLOCK_BYTES, stop), file.size)
