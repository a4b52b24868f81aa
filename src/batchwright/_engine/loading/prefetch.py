"""Building batches ahead, on a background thread."""

import queue
import threading
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
_END = object()


def prefetched(items: Iterator[T], depth: int) -> Generator[T, None, None]:
    """Yield `items` in order. An error arrives where its item would have; closing stops the thread."""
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

    thread = threading.Thread(target=produce, name="batchwright-prefetch", daemon=True)
    thread.start()
    try:
        while True:
            item, error = ready.get()
            if error is not None:
                raise error
            if item is _END:
                return
            yield item
    finally:
        stopped.set()
        # One free slot is all that the producer needs to see the flag.
        with suppress(queue.Empty):
            ready.get_nowait()
        # The garbage collector may close this generator on the producer's own thread.
        if thread is not threading.current_thread():
            thread.join()
