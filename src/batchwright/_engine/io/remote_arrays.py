"""Arrays in files at a URL, read in cached chunks or by range. Every block is compared with its checksum."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import msgspec
import numpy as np

from batchwright._engine.core.documents import RemoteStore
from batchwright._engine.core.errors import StoreError, warn
from batchwright._engine.core.kernels import Buffers
from batchwright._engine.core.ragged import Array, offsets_of, ranges
from batchwright._engine.io import cache
from batchwright._engine.io.arrays import (
    BLOCK_BYTES,
    INDEX,
    SAVED_TYPE,
    SUM_TYPE,
    SUMS_SUFFIX,
    Arrays,
    LocalArrays,
    Stretch,
    count_blocks,
    decode_index,
    sum_blocks,
)
from batchwright._engine.io.cache import ChunkCache, Content, access, chunk_name
from batchwright._engine.io.ranges import RangeClient, Request

# A place in any of a list of files is one number: the file's, and below that the block's or the chunk's.
_FILE_SHIFT = 40
_NUMBER_MASK = (1 << _FILE_SHIFT) - 1
_GAP_BLOCKS = 4  # So many unwanted blocks are worth a request.
_REQUEST_BLOCKS = 1 << 12  # A multiple of a chunk's, so that no span lies in two requests.
_RANGES_AT_ONCE = 1 << 16  # A few bytes may cost a whole block of memory.
_KEPT_BYTES = 1 << 20  # A lookup of this size comes with one wait, and then costs no more than a local one.
# Beyond one filling of the cache, chunks may bring so many bytes for each that is used. Then ranges take over.
_MOST_WASTE = 4


@dataclass(frozen=True, slots=True)
class RemoteFile:
    """A file of a streamed store. The checksums of its blocks lie in `sums`, from number `first_sum` on."""

    name: str
    size: int
    checksum: str
    sums: "RemoteFile | None" = None
    first_sum: int = 0


class Spans(NamedTuple):
    """Span `i` is `sizes[i]` bytes of the file `numbers[i]`, from its byte `starts[i]`."""

    numbers: Array
    starts: Array
    sizes: Array

    def at(self, chosen: Array) -> "Spans":
        return Spans(self.numbers[chosen], self.starts[chosen], self.sizes[chosen])


# Some of the spans that were asked for: their indices, some buffers, and each span's buffer and start in it.
Found = tuple[Array, Collection[bytes | Content], Array, Array]
Chunks = dict[str, tuple[int, int, int]]  # By its name in the cache, each chunk's file, start and size.


class RemoteArrays(Arrays):
    """One array in each of `files`. A *lookup* is a small array that is read at random, such as offsets or a plan."""

    def __init__(
        self, reader: "RemoteReader", files: Sequence[RemoteFile], dtype: np.dtype[Any], *, is_lookup: bool
    ) -> None:
        self._reader, self._files, self._is_lookup, self.dtype = reader, files, is_lookup, dtype
        self._chunk_bytes = cache.LOOKUP_CHUNK_BYTES if is_lookup else cache.CHUNK_BYTES
        self.counts = np.array([file.size for file in files], np.int64) // dtype.itemsize
        self._firsts = offsets_of(self.counts)
        self._kept: Array | None = None

    def take(self, numbers: Array, indices: Array) -> Array:
        spans = self._in_bytes(numbers, indices, np.ones_like(indices))
        if (kept := self._keep_if_small()) is None:
            return self._read(spans, self._is_lookup)
        taken: Array = kept[self._firsts[numbers] + indices]
        return taken

    def read_sums(self, numbers: Array, starts: Array, lengths: Array, *, refresh: bool) -> Array:
        """Read checksums, which are used once and so never kept. `refresh` first drops them from the cache."""
        return self._joined(self._in_bytes(numbers, starts, lengths), self._is_lookup, refresh)

    def stretches(self, wanted: Sequence[Stretch]) -> list[Array]:
        numbers, starts, stops = np.array(wanted, np.int64).reshape(-1, 3).T
        spans = self._in_bytes(numbers, starts, stops - starts)
        # A long stretch is part of a pass over the store, and would only push other chunks out of the cache.
        joined = self._joined(spans, self._is_lookup and spans.sizes.sum() <= self._chunk_bytes)
        return np.split(joined, (stops - starts).cumsum())[:-1]

    def fetch(self, numbers: Array, starts: Array, lengths: Array, scattered: bool) -> tuple[list[Array], Array, Array]:
        joined = self._joined(self._in_bytes(numbers, starts, lengths), self._is_lookup)
        return [joined], np.zeros_like(numbers), offsets_of(lengths)[:-1]

    def last_at_most(self, numbers: Array, bounds: Array) -> Array:
        """Search by interpolation. Offsets grow almost evenly, so that takes few rounds of requests."""
        if (kept := self._keep_if_small()) is not None:
            return LocalArrays(np.split(kept, self._firsts[1:-1])).last_at_most(numbers, bounds)
        low, high = np.zeros_like(bounds), self.counts[numbers] - 1
        low_values, high_values = self._take_both(numbers, low, high)
        is_below = bounds < low_values
        low, high = np.where(bounds >= high_values, high, low), np.where(is_below, low, high)
        block, rounds = BLOCK_BYTES // self.dtype.itemsize, 0
        while len(open_ := np.flatnonzero(high - low > block)):
            rounds += 1
            share = (bounds[open_] - low_values[open_]) / (high_values[open_] - low_values[open_])
            # Halving now and then keeps uneven values from taking many rounds.
            guess = low[open_] + ((high - low)[open_] * (share if rounds % 3 else 0.5)).astype(np.int64)
            first = guess - guess % block
            probes = [probe.clip(low[open_] + 1, high[open_] - 1) for probe in (first, first + block - 1)]
            for probe, values in zip(probes, self._take_both(numbers[open_], *probes), strict=True):
                is_at_most = values <= bounds[open_]
                rises, falls = is_at_most & (probe > low[open_]), ~is_at_most & (probe < high[open_])
                low[open_[rises]], low_values[open_[rises]] = probe[rises], values[rises]
                high[open_[falls]], high_values[open_[falls]] = probe[falls], values[falls]
        between = np.maximum(high - low - 1, 0)
        is_at_most = self.take(numbers.repeat(between), ranges(low + 1, between)) <= bounds.repeat(between)
        found: Array = low + np.diff(offsets_of(is_at_most)[offsets_of(between)]) - is_below
        return found

    def _keep_if_small(self) -> Array | None:
        """All arrays back to back, once a loop that reads whole chunks has asked for some of a small lookup."""
        is_small = self._is_lookup and self._firsts[-1] * self.dtype.itemsize <= _KEPT_BYTES
        if self._kept is None and is_small and self._reader.is_chunked():
            spans = self._in_bytes(np.arange(len(self.counts)), np.zeros_like(self.counts), self.counts)
            self._kept = self._joined(spans, is_lookup=True)
        return self._kept

    def _take_both(self, numbers: Array, some: Array, others: Array) -> list[Array]:
        return np.split(self.take(np.tile(numbers, 2), np.concatenate([some, others])), 2)

    def _in_bytes(self, numbers: Array, starts: Array, lengths: Array) -> Spans:
        if (is_outside := (starts < 0) | (lengths < 0) | (starts + lengths > self.counts[numbers])).any():
            name = self._files[numbers[is_outside.argmax()]].name
            raise StoreError(f"The store at {self._reader.client} is damaged: it points outside {name}. Copy it again.")
        return Spans(numbers, starts * self.dtype.itemsize, lengths * self.dtype.itemsize)

    def _joined(self, spans: Spans, is_lookup: bool, refresh: bool = False) -> Array:
        """Read spans of any length, back to back, in parts that each lie within one chunk."""
        numbers, starts, sizes = spans
        chunks = _chunks_crossed(starts, sizes, self._chunk_bytes)
        borders = ranges(starts // self._chunk_bytes, chunks) * self._chunk_bytes
        part_starts = np.maximum(borders, starts.repeat(chunks))
        part_sizes = np.minimum(borders + self._chunk_bytes, (starts + sizes).repeat(chunks)) - part_starts
        return self._read(Spans(numbers.repeat(chunks), part_starts, part_sizes), is_lookup, refresh)

    def _read(self, spans: Spans, is_lookup: bool, refresh: bool = False) -> Array:
        """Read spans that each lie within one chunk. They are copied as they are found, to free the chunks."""
        parts: list[Array] = []
        numbers, starts = np.empty((2, len(spans.sizes)), np.int64)
        for chosen, buffers, *places in self._reader.find(self._files, spans, self._chunk_bytes, is_lookup, refresh):
            sizes = spans.sizes[chosen]
            numbers[chosen], starts[chosen] = len(parts), offsets_of(sizes)[:-1]
            parts.append(_gather([np.frombuffer(buffer, np.uint8) for buffer in buffers], *places, sizes))
        return np.frombuffer(parts[0] if len(parts) == 1 else _gather(parts, numbers, starts, spans.sizes), self.dtype)


class RemoteReader:
    """Reads one store's files. With `keeps_lookups`, the cache has room for all of its offsets, plans and checksums."""

    def __init__(self, client: RangeClient, chunks: ChunkCache, store: RemoteStore, keeps_lookups: bool) -> None:
        self.client, self._cache, self._store, self._keeps_lookups = client, chunks, store, keeps_lookups
        self._allowance = chunks.limit  # The bytes of chunks that may still be downloaded.

    def is_chunked(self) -> bool:
        """Whether the caller is a loop that reads this store in whole chunks."""
        return (loop := access.get()) is not None and self._store in loop.chunked

    def find(
        self, files: Sequence[RemoteFile], spans: Spans, chunk_bytes: int, is_lookup: bool, refresh: bool
    ) -> Iterator[Found]:
        """Find spans that each lie within one chunk: in the cache where the loop reads chunks, and else by range.

        The indices of those that are found together ascend.
        """
        if not len(spans.numbers):
            return
        is_missing, loop = np.ones(len(spans.numbers), bool), access.get()
        takes_chunks = self.is_chunked() or (is_lookup and self._keeps_lookups)
        indices, places = np.divmod(spans.starts, chunk_bytes)
        ids = (spans.numbers << _FILE_SHIFT) + indices
        if takes_chunks or (loop is None and self._cache.limit):
            distinct, chunk_of_span = np.unique(ids, return_inverse=True)
            chunks = self._chunks(files, distinct, chunk_bytes)
            ranks = {name: rank for rank, name in enumerate(chunks)}
            if refresh:
                self._cache.discard(chunks)
            used = int(spans.sizes.sum())
            for found in self._through_cache(files, chunks, used) if takes_chunks else self._cached(chunks):
                buffers = np.full(len(chunks), -1)
                buffers[[ranks[name] for name in found]] = np.arange(len(found))
                chosen = np.flatnonzero((buffers := buffers[chunk_of_span]) >= 0)
                is_missing[chosen] = False
                yield chosen, found.values(), buffers[chosen], places[chosen]
        missing = np.flatnonzero(is_missing)
        missing = missing[ids[missing].argsort()]  # Neighbours may share a request.
        for first in range(0, len(missing), _RANGES_AT_ONCE):
            chosen = np.sort(missing[first : first + _RANGES_AT_ONCE])
            yield chosen, *self._download(files, spans.at(chosen))

    def _chunks(self, files: Sequence[RemoteFile], ids: Array, chunk_bytes: int) -> Chunks:
        chunks = {}
        for number, index in zip((ids >> _FILE_SHIFT).tolist(), (ids & _NUMBER_MASK).tolist(), strict=True):
            file, start = files[number], index * chunk_bytes
            # Content that no checksum vouches for is known by its place and its version too.
            place = "" if file.sums else f"{self.client} {self.client.versions.get(file.name)}"
            name = chunk_name(f"{file.name} {file.checksum} {chunk_bytes} {place}".encode(), index)
            chunks[name] = number, start, min(chunk_bytes, file.size - start)
        return chunks

    def _cached(self, chunks: Chunks) -> Iterator[dict[str, Content]]:
        contents = ((name, self._cache.get(name, size)) for name, (_, _, size) in chunks.items())
        found = ((name, content) for name, content in contents if content is not None)
        while some := dict(islice(found, cache.CHUNKS_AT_ONCE)):
            yield some

    def _through_cache(self, files: Sequence[RemoteFile], chunks: Chunks, used: int) -> Iterator[dict[str, Content]]:
        """Read chunks, and download the missing ones unless too few of the bytes in recent ones were `used`.

        That happens where other jobs take the cache away, or where a view leaves out most documents.
        """
        loop = access.get()
        if loop is not None and self._store in loop.touched:
            loop.touched[self._store].update(chunks)
        self._allowance = min(self._allowance + _MOST_WASTE * used * (loop.readers if loop else 1), self._cache.limit)
        if self._allowance <= 0 or not self._cache.is_writable:
            return self._cached(chunks)
        sizes = {name: size for name, (_, _, size) in chunks.items()}
        download = partial(self._download_chunks, files, chunks)
        needs, maps = (loop.needs, loop.maps) if loop else (dict, None)
        return self._cache.get_all(sizes, download, needs, maps)

    def _download_chunks(self, files: Sequence[RemoteFile], chunks: Chunks, names: list[str]) -> list[memoryview]:
        spans = Spans(*np.array([chunks[name] for name in names]).T)
        self._allowance -= int(spans.sizes.sum())
        contents, runs, places = self._download(files, spans)
        found = zip(runs.tolist(), places.tolist(), spans.sizes.tolist(), strict=True)
        return [memoryview(contents[run])[place : place + size] for run, place, size in found]

    def _download(self, files: Sequence[RemoteFile], spans: Spans) -> tuple[list[bytes], Array, Array]:
        """Request runs of whole blocks that cover the spans. Returns them, and each span's run and place in it."""
        numbers, starts, sizes = spans
        firsts = (numbers << _FILE_SHIFT) + starts // BLOCK_BYTES
        order = firsts.argsort()
        lows = firsts[order]
        highs = np.maximum.accumulate(lows + _chunks_crossed(starts, sizes, BLOCK_BYTES)[order])
        is_border = (lows[1:] - highs[:-1] > _GAP_BLOCKS) | (np.diff(lows // _REQUEST_BLOCKS) > 0)
        run_firsts = lows[np.append(True, is_border)]
        run_lengths = highs[np.append(is_border, True)] - run_firsts
        contents = self._verified(files, run_firsts, run_lengths)
        runs = run_firsts.searchsorted(firsts, side="right") - 1
        return contents, runs, (firsts - run_firsts[runs]) * BLOCK_BYTES + starts % BLOCK_BYTES

    def _verified(self, files: Sequence[RemoteFile], firsts: Array, lengths: Array) -> list[bytes]:
        """Download runs of blocks. One that fails its checksums is fetched again with them, in case the way is bad."""
        runs = [
            (files[first >> _FILE_SHIFT], range(first & _NUMBER_MASK, (first & _NUMBER_MASK) + length))
            for first, length in zip(firsts.tolist(), lengths.tolist(), strict=True)
        ]
        contents, pending = [b""] * len(runs), dict.fromkeys(range(len(runs)), 0)
        for refresh in (False, True):
            arriving = self.client.begin([_request(*runs[index]) for index in pending])
            try:
                expected = self._sums([runs[index] for index in pending], refresh)
                replies = arriving.result()
            finally:
                arriving.cancel()
            failed = {}
            for index, reply, sums in zip(pending, replies, expected, strict=True):
                contents[index], blocks = reply.content, runs[index][1]
                if len(sums) and (is_wrong := sum_blocks(reply.content, blocks, blocks.start) != sums).any():
                    failed[index] = blocks[is_wrong.argmax()]
            if not (pending := failed):
                return contents
        index, block = next(iter(pending.items()))
        raise StoreError(
            f"The store at {self.client} is damaged: {runs[index][0].name} does not match its checksum from byte "
            f"{block * BLOCK_BYTES:,} on. Copy it there again with overwrite."
        )

    def _sums(self, runs: Sequence[tuple[RemoteFile, range]], refresh: bool) -> Iterator[Array]:
        """Read the checksums of each run's blocks. They are empty where its file has none."""
        sums_files: dict[RemoteFile, int] = {}
        wanted = [
            (sums_files.setdefault(file.sums, len(sums_files)), file.first_sum + blocks.start, len(blocks))
            if file.sums
            else (0, 0, 0)
            for file, blocks in runs
        ]
        numbers, starts, lengths = np.array(wanted).T
        arrays, has_sums = RemoteArrays(self, list(sums_files), SUM_TYPE, is_lookup=True), lengths > 0
        sums = arrays.read_sums(numbers[has_sums], starts[has_sums], lengths[has_sums], refresh=refresh)
        borders = offsets_of(lengths).tolist()
        return (sums[part] for part in map(slice, borders, borders[1:]))


@dataclass(frozen=True)
class RemotePlans:
    """A folder of saved plans at a URL, as `SavedArrays` wrote it. `path` is its place in the store."""

    reader: RemoteReader
    path: str

    def __truediv__(self, name: str) -> "RemotePlans":
        return RemotePlans(self.reader, f"{self.path}/{name}")

    def arrays(self, names: Collection[str]) -> dict[str, RemoteArrays] | None:
        """Open a plan's arrays, if it is there. Its index is copied last, so a plan that has one is whole."""
        content = self.reader.client.whole(f"{self.path}/{INDEX}", may_be_hidden=True)
        if content is None:
            return None
        try:
            index = decode_index(content)
            entries = {name: index[name] for name in names}
        except (KeyError, msgspec.MsgspecError):
            warn(f"The plan {self.path} at {self.reader.client} is damaged, and is made again on this machine.")
            return None
        arrays = {}
        for name, entry in entries.items():
            path, sums_size = f"{self.path}/{name}", count_blocks(entry.size) * SUM_TYPE.itemsize
            file = RemoteFile(
                path, entry.size, entry.checksum, RemoteFile(path + SUMS_SUFFIX, sums_size, entry.checksum)
            )
            arrays[name] = RemoteArrays(self.reader, [file], SAVED_TYPE, is_lookup=True)
        return arrays


def _gather(buffers: Sequence[Array], *pieces: Array) -> Array:
    return Buffers(buffers, np.uint8).gather(*(np.ascontiguousarray(array, np.int64) for array in pieces))


def _chunks_crossed(starts: Array, sizes: Array, chunk_bytes: int) -> Array:
    return np.where(sizes > 0, (starts % chunk_bytes + sizes - 1) // chunk_bytes + 1, 0)


def _request(file: RemoteFile, blocks: range) -> Request:
    return Request(file.name, range(blocks.start * BLOCK_BYTES, min(blocks.stop * BLOCK_BYTES, file.size)), file.size)
