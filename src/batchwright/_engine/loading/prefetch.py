"""Building batches ahead, on a background thread."""

import atexit
import os
import queue
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from batchwright._engine.core.errors import BatchwrightError

T = TypeVar("T")
_END = object()
_SECONDS_AT_EXIT = 30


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
