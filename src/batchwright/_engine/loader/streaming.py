"""How a loop reads its streamed stores. The order is known, so the choice is made first, and nothing is guessed."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from batchwright._engine.core.documents import RemoteStore, Rows
from batchwright._engine.core.errors import BatchwrightError, warn
from batchwright._engine.io import cache
from batchwright._engine.io.cache import Access, Maps, access
from batchwright._engine.loader.steps import Steps
from batchwright._engine.order.shuffle import BlockShuffle, Shuffle
from batchwright._engine.order.stream import RowStream
from batchwright._engine.store.views import as_view

# The cache holds the window in use and the next one, and has some room for ranks that lag.
_WINDOWS_CACHED = 2.5
_SCOUTED_WINDOWS = 0.75  # How far ahead chunks are fetched.
# Plans and offsets must be there before tokens can be asked for. They are small, so they are fetched further ahead.
_LOCATED_WINDOWS = 2.5
_SCOUTS_AT_ONCE = 12
_STRETCHES_A_WINDOW = 3  # Reading and scouting advance by such parts of a window.
_SAMPLES_A_CHUNK = 8
_SAMPLES_AT_ONCE = 1 << 10
_LOOKUPS_A_BLOCK = 6  # Offsets, checksums and the arrays of a plan.
_CHUNKS_IN_ORDER = 16  # What counts as a window where nothing is shuffled.
_MOST_SCATTER = 4  # A view whose documents lie further apart would waste most of each chunk.
_SHARE_ROWS = 1 << 12
_ADVISED_BLOCK_TOKENS = 2**21


class Streaming:
    """Chooses for each store between whole chunks and ranges, and fetches the chunks of the next window ahead.

    A store is read in chunks if the cache can hold all of it, or the windows of the sources that read from it.
    `rows` is this process's share of each of `steps`.
    """

    def __init__(self, stream: RowStream, steps: Steps, rows: int) -> None:
        self._stream, self._steps, self._readers = stream, steps, steps.stride * steps.size // rows
        sources = [
            _Source.of(number, source, stream.shuffle)
            for number, source in enumerate(stream.sources)
            if len(source) and source.documents.remote_stores()
        ]
        # Windows that overlap make a row larger than its share of the store.
        self.row_bytes = math.ceil(max([1, 2 * (stream.shape.length or 0), *(source.row_bytes for source in sources)]))
        needs: defaultdict[RemoteStore, float] = defaultdict(float)
        for source in sources:
            size = sum(store.size for store in source.stores)
            for store in source.stores:
                needs[store] += source.cache_bytes * store.size / size
        cache_bytes = {store: min(need, store.size) for store, need in needs.items()}
        self._chunked = _fitting(cache_bytes)
        self.is_chunked = len(self._chunked) == len(needs)
        if not self.is_chunked:
            self._warn_of_ranges(sources, sum(cache_bytes.values()))

        whole = {store for store in self._chunked if cache_bytes[store] == store.size}
        self._windowed = [
            source
            for source in sources
            if math.isfinite(source.window_rows) and set(source.stores) <= self._chunked
            if not set(source.stores) <= whole
        ]
        self._scouts = [
            _Scout(source, lead, with_tokens)
            for source in self._windowed
            for lead, with_tokens in ((_SCOUTED_WINDOWS, True), (_LOCATED_WINDOWS, False))
        ]
        self._kept: set[str] = set()  # The chunks of stores that stay in the cache whole.
        self.access = Access(self._chunked, self._readers, self._needs, dict.fromkeys(whole, self._kept), Maps())
        self._taken, self._shares = [0] * len(stream.sources), [1.0] * len(stream.sources)
        self._is_over = False

    def close(self) -> None:
        self._is_over = True
        self.access.maps.chunks.clear()

    def reach(self, steps: Steps) -> None:
        """Note that the loop has come to these steps."""
        if self._windowed:
            position = max(int(steps.part(0, 1).positions(range(1))[0]), 0)
            self._taken = self._stream.counts(position)
            later = self._stream.counts(position + _SHARE_ROWS)
            self._shares = [max(then - now, 1) / _SHARE_ROWS for now, then in zip(self._taken, later, strict=True)]

    def most_steps(self) -> float:
        """The most steps in a block. Blocks that are read at the same time must not lie many windows apart."""
        rows = min((source.window_rows / self._shares[source.number] for source in self._windowed), default=math.inf)
        return rows / _STRETCHES_A_WINDOW / (self._steps.stride * self._steps.size)

    def due_scouts(self) -> list[Callable[[], None]]:
        """The calls that should start now, each on a thread.

        They read a sample of all ranks' coming rows, which brings their chunks and shows when each is needed.
        """
        room = _SCOUTS_AT_ONCE - sum(scout.is_out for scout in self._scouts)
        due = [scout for scout in self._scouts if not scout.is_out and self._next_stretch(scout)]
        due.sort(key=lambda scout: (scout.done - self._taken[scout.source.number]) / scout.source.window_rows)
        for scout in due[:room]:
            scout.is_out = True
        return [partial(self._scout, scout) for scout in due[:room]]

    @cached_property
    def _ends(self) -> list[int]:
        """The rows that each source has given at the end of the loop."""
        last = self._steps.part(self._steps.count - 1, 1).positions(range(self._steps.size))
        return self._stream.counts(int(last.max()) + 1)

    def _next_stretch(self, scout: "_Scout") -> range:
        """The places in the order that a scout is to sample next. There are none if it is far enough ahead."""
        source, taken = scout.source, self._taken[scout.source.number]
        if (start := max(scout.done, taken)) >= taken + scout.lead * source.window_rows:
            return range(0)
        rows = math.ceil(source.window_rows / (_STRETCHES_A_WINDOW if scout.with_tokens else 1))
        return range(start, min(start + rows, self._ends[source.number]), source.sample_step)

    def _scout(self, scout: "_Scout") -> None:
        with suppress(BatchwrightError):  # The batch that needs these bytes will raise it.
            while not self._is_over and (places := self._next_stretch(scout)):
                scout.done = places.stop
                self._sample(scout, places)
        scout.is_out = False

    def _sample(self, scout: "_Scout", places: range) -> None:
        source, rows, names = scout.source, scout.source.rows, set[str]()
        scout.stretches.append((places.stop, names))
        while scout.stretches and scout.stretches[0][0] < self._taken[source.number]:
            scout.stretches.popleft()
        access.set(replace(self.access, touched=dict.fromkeys(self._chunked, names)))
        for first in range(0, len(places), _SAMPLES_AT_ONCE):
            if self._is_over:
                return
            taken = np.array(places[first : first + _SAMPLES_AT_ONCE])
            numbers, _ = self._stream.rows_at(np.full_like(taken, source.number), taken)
            for track in rows.documents.features.tracks:
                pieces = rows.locate(numbers, track.name).pieces
                rows.documents.fetch(pieces, track.name, track.columns if scout.with_tokens else (), scattered=True)

    def _needs(self) -> dict[str, float]:
        """For each chunk that is needed again, in how many rows of the run."""
        needs = dict.fromkeys(self._kept.copy(), 0.0)
        for scout in reversed(self._scouts):
            taken, share = self._taken[scout.source.number], self._shares[scout.source.number]
            for stop, names in reversed(scout.stretches.copy()):
                if stop >= taken:
                    needs |= dict.fromkeys(names.copy(), (stop - taken) / share)
        return needs

    def _warn_of_ranges(self, sources: list["_Source"], needed: float) -> None:
        stores = [store for source in sources for store in source.stores]
        limit = min(store.cache_bytes for store in stores)
        for source in sources:
            slow = [store for store in source.stores if store not in self._chunked]
            # Ranges suit a small part of a store, such as its held-out documents, and whoever asked for no cache.
            if not slow or slow[0].has_warned or not limit or (source.is_scattered and source.used_bytes <= limit):
                continue
            for store in stores:
                store.has_warned = True
            warn(
                f"{slow[0].url} is read with a request for each document, which is slow, because cache_bytes is "
                f"{limit:,} and this order needs {math.ceil(needed):,}. Raise cache_bytes to that in open"
                f"{_advice(sources, source, limit)}."
            )


@dataclass(eq=False)
class _Source:
    """A source that is streamed. A *window* is a stretch of its order whose rows lie in the same few chunks.

    `cache_bytes` is the room that reading it in chunks takes.
    """

    number: int
    rows: Rows
    used_bytes: float
    is_scattered: bool
    window_rows: float = math.inf
    cache_bytes: float = math.inf

    @classmethod
    def of(cls, number: int, rows: Rows, shuffle: Shuffle) -> "_Source":
        documents, parent = rows.documents, as_view(rows.documents).source
        is_scattered = documents.remote_bytes(1) > _MOST_SCATTER * parent.remote_bytes(1)
        source = cls(number, rows, parent.remote_bytes(len(documents)), is_scattered)
        if (spread := documents.remote_bytes(len(documents))) <= _MOST_SCATTER * source.used_bytes:
            source.cache_bytes = _in_chunks(spread)
        if shuffle is True or is_scattered:
            return source
        documents_a_row = len(documents) / len(rows)
        if shuffle is False:
            in_order = _CHUNKS_IN_ORDER * cache.CHUNK_BYTES / source.row_bytes
            blocks, block_rows = 1, max(rows.neighbourhood / documents_a_row, in_order)
        elif isinstance(shuffle, BlockShuffle) and rows.blocks is not None:
            blocks, block_rows = shuffle.window_blocks, len(rows) / (len(rows.blocks) - 1)
        else:
            blocks, block_rows = shuffle.window_blocks, shuffle.block_rows
        block_bytes = documents.remote_bytes(max(block_rows * documents_a_row, rows.neighbourhood))
        windows = _WINDOWS_CACHED * blocks * _in_chunks(block_bytes)
        if 2 * block_bytes >= cache.CHUNK_BYTES and windows < source.cache_bytes:
            source.window_rows, source.cache_bytes = blocks * block_rows, windows
        return source

    @property
    def stores(self) -> Sequence[RemoteStore]:
        return self.rows.documents.remote_stores()

    @property
    def row_bytes(self) -> float:
        return self.used_bytes / len(self.rows)

    @property
    def sample_step(self) -> int:
        return max(int(cache.CHUNK_BYTES / self.row_bytes / _SAMPLES_A_CHUNK), 1)


@dataclass
class _Scout:
    """Stays `lead` windows ahead of the loop in one source, of whose order it has `done` so many rows.

    `stretches` holds where each stretch of that ends, and the chunks that it needs.
    """

    source: _Source
    lead: float
    with_tokens: bool
    done: int = 0
    is_out: bool = False
    stretches: deque[tuple[int, set[str]]] = field(default_factory=deque)


def _in_chunks(size: float) -> float:
    """The room that a stretch of a store takes, since it begins and ends inside chunks."""
    return size + cache.CHUNK_BYTES + _LOOKUPS_A_BLOCK * cache.LOOKUP_CHUNK_BYTES


def _fitting(cache_bytes: dict[RemoteStore, float]) -> set[RemoteStore]:
    """The stores to read in chunks: all if they fit, else the smallest, with half of the cache left for lookups."""
    limit = min((store.cache_bytes for store in cache_bytes), default=0)
    if sum(cache_bytes.values()) <= limit:
        return set(cache_bytes)
    stores = sorted(cache_bytes, key=cache_bytes.__getitem__)
    totals = np.cumsum([cache_bytes[store] for store in stores])
    return set(stores[: np.count_nonzero(totals <= limit / 2)])


def _advice(sources: list[_Source], slow: _Source, limit: int) -> str:
    """The other setting that would help, if there is one."""
    if slow.is_scattered:
        return ", or stream a copy of this view, whose documents then lie together"
    shape = slow.rows.shape
    if slow.rows.blocks is not None:
        block_rows, setting = math.ceil(len(slow.rows) / (len(slow.rows.blocks) - 1)), "shuffle=BlockShuffle("
    elif shape.packed and shape.length:
        block_rows = _ADVISED_BLOCK_TOKENS // shape.length
        setting = f"pack(block_tokens={_ADVISED_BLOCK_TOKENS}) with shuffle=BlockShuffle("
    else:
        block_rows = math.ceil(2 * _ADVISED_BLOCK_TOKENS / slow.row_bytes)
        setting = f"shuffle=BlockShuffle(block_rows={block_rows}, "
    room = _WINDOWS_CACHED * sum(_in_chunks(block_rows * source.row_bytes) for source in sources)
    blocks = min(int(limit / room), BlockShuffle().window_blocks)
    return f", or use {setting}window_blocks={blocks})" if blocks else ""
