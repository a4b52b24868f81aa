"""Working ahead of the consumer: on blocks of steps, and on whole batches."""

import atexit
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any, Generic, TypeVar

from batchwright._engine.core.documents import Traffic
from batchwright._engine.core.errors import BatchwrightError
from batchwright._engine.io.chunk_cache import Access, access
from batchwright._engine.loader.steps import Steps
from batchwright._engine.loader.streaming import Streaming
from batchwright._engine.order.stream import RowStream

T = TypeVar("T")
# For a block of steps: an item for each of them, and the block's number of pieces.
Work = Callable[[Steps], tuple[Iterator[T], int]]

# Blocks start at one step, so that the first batch comes at once, and grow to these limits.
_GROWTH, _BLOCK_ROWS, _BLOCK_PIECES = 8, 2**15, 2**17
# Those of a streamed store hold their tokens. Each waits for its plan, then its offsets, then its tokens, so several
# are under way at once. Read by range, each piece is a request.
_STREAMED_GROWTH, _STREAMED_BYTES, _RANGED_PIECES = 2, 2**25, 2**12
_BLOCKS_AHEAD = 3

_END = object()
_SECONDS_AT_EXIT = 30


def each_step(stream: RowStream, steps: Steps, rows: int, work: Work[T]) -> Iterator[T]:
    """An item for each of `steps`, at `rows` rows each. An error arrives in place of its block's first item."""
    if steps.count == 0:
        return
    traffic = traffic_of(stream)
    streaming = Streaming(stream, steps, rows) if traffic else None
    growth, most_rows, most_pieces = _GROWTH, _BLOCK_ROWS, _BLOCK_PIECES
    if streaming:
        growth, most_rows = _STREAMED_GROWTH, min(most_rows, _STREAMED_BYTES // streaming.row_bytes)
        most_pieces = _BLOCK_PIECES if streaming.is_chunked else _RANGED_PIECES
    # The first block waits for no whole chunks: it takes what the cache has, and the rest by range.
    pending = deque([(steps.part(0, 1), _Job(partial(work, steps.part(0, 1))))])
    begun, count = 1, 1
    scouts: list[_Job[None]] = []
    try:
        while pending:
            block, job = pending.popleft()
            began = time.perf_counter()
            try:
                items, pieces = job.result()
            finally:
                for counts in traffic:
                    counts.seconds_waited += (time.perf_counter() - began) / len(traffic)
            if streaming and steps.count > 1:
                streaming.reach(block)
                for scout in [scout for scout in scouts if scout.is_over]:
                    scouts.remove(scout)
                    scout.result()  # Raises what went wrong in it.
                scouts += [_Job(call).start(None) for call in streaming.due_scouts()]
            while len(pending) < (_BLOCKS_AHEAD if streaming else 1) and begun < steps.count:
                limits = [growth * count, most_rows // rows, block.count * most_pieces // max(pieces, 1)]
                count = max(1, int(min(*limits, streaming.most_steps() if streaming else steps.count)))
                job = _Job(partial(work, later := steps.part(begun, count)))
                pending.append((later, job.start(streaming.access) if streaming else job))
                begun += count
            yield from items
    finally:
        if streaming:
            streaming.close()


def traffic_of(stream: RowStream) -> list[Traffic]:
    """One for each streamed store behind the sources."""
    return list(dict.fromkeys(store.traffic for rows in stream.sources for store in rows.documents.remote_stores()))


class _Job(Generic[T]):
    """A call that is made when its result is asked for, unless `start` has given it a thread."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._call, self._context, self._process = call, Context(), 0
        self._future: Future[T] = Future()

    def start(self, reading: Access | None) -> "_Job[T]":
        """Not in an executor, whose threads would keep a finished program waiting for a slow server."""
        self._context.run(access.set, reading)
        self._process = os.getpid()
        threading.Thread(target=self._run, name="batchwright-ahead", daemon=True).start()
        return self

    @property
    def is_over(self) -> bool:
        return self._process != os.getpid() or self._future.done()

    def result(self) -> T:
        # A fork leaves the thread behind.
        return self._future.result() if self._process == os.getpid() else self._context.copy().run(self._call)

    def _run(self) -> None:
        try:
            self._future.set_result(self._context.run(self._call))
        except BaseException as error:
            self._future.set_exception(error)


def prefetched(items: Iterator[T], depth: int, wake: Callable[[], None] = lambda: None) -> Generator[T, None, None]:
    """Yield `items` in order. An error arrives where its item would have; closing stops the thread.

    `wake` is called then, for items that wait on the consumer.
    """
    ready: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue(depth)
    stopped = threading.Event()

    def produce() -> None:
        try:
            for item in items:
                ready.put((item, None))
                if stopped.is_set():
                    return
            ready.put((_END, None))
        except BaseException as error:
            ready.put((_END, error))

    def stop(seconds: float | None = None) -> None:
        # After a fork there is no thread to stop, and the queue's lock may be held for good.
        if os.getpid() != process:
            return
        stopped.set()
        wake()
        # One free slot is all that the producer needs to see the flag.
        with suppress(queue.Empty):
            ready.get_nowait()
        # The garbage collector may close this generator on the producer's own thread.
        if thread is not threading.current_thread():
            thread.join(seconds)

    thread = threading.Thread(target=produce, name="batchwright-prefetch", daemon=True)
    thread.start()
    process = os.getpid()
    # Python would kill the thread at its exit, which aborts the process if the thread is inside JAX or torch.
    atexit.register(stop, _SECONDS_AT_EXIT)
    try:
        while True:
            if os.getpid() != process:
                raise BatchwrightError(
                    "This iterator was begun before a fork, and its prefetch thread stayed in the parent. "
                    "Begin a new loop in this process, after loader.seek(loader.step), or use prefetch=0."
                )
            item, error = ready.get()
            if error is not None:
                raise error
            if item is _END:
                return
            yield item
    finally:
        atexit.unregister(stop)
        stop()
