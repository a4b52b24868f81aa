"""Reading ahead of the batches, for stores at a URL. The order is known, so what is read is never a guess."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import TypeVar

from batchwright._engine.core.traffic import Traffic
from batchwright._engine.loading.passes import Steps
from batchwright._engine.order.stream import RowStream

T = TypeVar("T")
# For a block of steps: an item for each of them, and the block's number of pieces.
Work = Callable[[Steps], tuple[Iterator[T], int]]

# A block looks up its plan, then its offsets, then its tokens. With several under way the network is never idle.
_BLOCKS_AHEAD = 3
_BLOCK_PIECES = 2**12
_BLOCK_TOKENS = 2**22
_USUAL_ROW_LENGTH = 2**11


def traffic_of(stream: RowStream) -> list[Traffic]:
    """One for each streamed store behind the sources."""
    return list(dict.fromkeys(own for rows in stream.sources for own in rows.documents.traffic()))


def read_ahead(stream: RowStream, steps: Steps, rows: int, work: Work[T]) -> Iterator[T]:
    """An item for each of `steps`, at `rows` rows each. An error arrives in place of its block's first item.

    Blocks start at one step, so that the first batch comes at once.
    """
    traffic, longest = traffic_of(stream), _BLOCK_TOKENS // (rows * (stream.shape.length or _USUAL_ROW_LENGTH))
    if steps.count == 0:
        return
    first = steps.part(0, 1)
    pending, begun, count = deque([(first, _begin(work, first))]), 1, 1
    process = os.getpid()
    while pending:
        if os.getpid() != process:  # The threads stayed behind in a fork.
            pending, process = deque((block, _begin(work, block)) for block, _ in pending), os.getpid()
        block, future = pending.popleft()
        items, pieces = _wait_for(future, traffic)
        while len(pending) < _BLOCKS_AHEAD and begun < steps.count:
            count = max(1, min(2 * count, longest, block.count * _BLOCK_PIECES // max(pieces, 1)))
            later = steps.part(begun, count)
            pending.append((later, _begin(work, later)))
            begun += count
        yield from items


def _begin(work: Callable[[Steps], T], block: Steps) -> Future[T]:
    """Not in an executor, whose threads would keep a finished program waiting for a slow server."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work(block))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="batchwright-ahead", daemon=True).start()
    return future


def _wait_for(future: Future[T], traffic: Sequence[Traffic]) -> T:
    began = time.perf_counter()
    try:
        return future.result()
    finally:
        waited = time.perf_counter() - began
        for own in traffic:
            own.seconds_waited += waited / len(traffic)
