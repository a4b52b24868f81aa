"""Building batches ahead of the consumer: on a thread, or in other processes that take the steps in turn."""

import atexit
import io
import os
import pickle
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from itertools import cycle, islice
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import cloudpickle
import numpy as np

from batchwright._engine.core.errors import BatchwrightError
from batchwright._engine.core.jobs import Worker, portable
from batchwright._engine.core.ragged import Array
from batchwright._engine.io.remote import Address
from batchwright._engine.loader.batches import Batch, BatchBuilder
from batchwright._engine.loader.steps import Steps
from batchwright._engine.order.stream import RowStream

T = TypeVar("T")

_END = object()
_SECONDS_AT_EXIT = 30
_BATCHES_AHEAD = 2  # For each worker.
_NEXT, _END_JOB = b"", b"end"
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # Or each worker would take every core.


def prefetched(items: Iterator[T], depth: int, wake: Callable[[], None] = lambda: None) -> Generator[T, None, None]:
    """Yield `items` in order, while a thread makes the next `depth`. An error arrives where its item would have.

    Closing stops the thread, and calls `wake` in case `items` waits on the consumer.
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


class Workers:
    """Keeps a loader's processes between its loops. Its copies share them, and they end with the last of those."""

    def __init__(self) -> None:
        self._idle: list[_Pool] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, ()

    def batches(self, count: int, builder: BatchBuilder, steps: Steps) -> Iterator[Batch]:
        """Build batches in `count` processes. The first is built here, so that a look starts none."""
        yield from builder.batches(steps.part(0, 1))
        if steps.count == 1:
            return
        pool = self._take(count, builder.stream)
        try:
            with suppress(GeneratorExit):  # A loop that is left early leaves its processes fit for the next.
                yield from pool.batches(builder, steps.part(1, steps.count))
        except BaseException:
            pool.stop()
            raise
        pool.end_job()
        self._idle.append(pool)

    def _take(self, count: int, stream: RowStream) -> "_Pool":
        while self._idle:
            pool = self._idle.pop()
            if len(pool.workers) == count and pool.workers[0].is_ours:
                return pool
        return _Pool(count, stream)


class _Pool:
    """Processes that serve one loop at a time. They end when this object is dropped, or with the program."""

    def __init__(self, count: int, stream: RowStream) -> None:
        self.workers = [Worker(serve, _ONE_THREAD) for _ in range(count)]
        self.stop = weakref.finalize(self, _stop, self.workers)
        self._awaited: deque[Worker] = deque()
        self._traffic = stream.traffic
        # The data may be large, so it is sent once.
        self._shared = [stream.data, *stream.datasets, *stream.sources]
        shared = _pickled(self._shared, [])
        for worker in self.workers:
            _send(worker, shared)

    def batches(self, builder: BatchBuilder, steps: Steps) -> Iterator[Batch]:
        while self._awaited:
            self._receive()  # A batch for an earlier position.
        for number, worker in enumerate(self.workers):
            _send(worker, _pickled((builder, steps.share(number, len(self.workers))), self._shared))
        turns = islice(cycle(self.workers), steps.count)
        self._ask(turns, len(self.workers) * _BATCHES_AHEAD)
        while self._awaited:
            reply = self._receive()
            if isinstance(reply, Exception):
                raise reply
            self._ask(turns, 1)
            yield reply

    def end_job(self) -> None:
        """An open job would keep chunks of a streamed store mapped, and so on the disk, even once they are evicted."""
        for worker in self.workers:
            if worker.is_ours:
                _send(worker, _END_JOB)

    def _ask(self, turns: Iterator[Worker], batches: int) -> None:
        for worker in islice(turns, batches):
            _send(worker, _NEXT)
            self._awaited.append(worker)

    def _receive(self) -> Batch | Exception:
        worker = self._awaited.popleft()
        if not worker.is_ours:
            raise BatchwrightError(
                "This iterator was begun before a fork, and its workers stayed with the parent. "
                "Begin a new loop in this process, after loader.seek(loader.step)."
            )
        try:
            reply = worker.connection.recv()
        except (EOFError, OSError):
            return BatchwrightError(
                f"A worker of the loader died (exit status {worker.stop()}), perhaps for lack of memory. "
                "Use fewer workers."
            )
        if isinstance(reply, Exception):
            return reply
        batch: Batch = reply[0]
        for traffic, (requests, size, retries) in zip(self._traffic, reply[1], strict=True):
            traffic.requests += requests
            traffic.bytes += size
            traffic.retries += retries
        return batch


def _send(worker: Worker, message: bytes) -> None:
    with suppress(OSError):  # A dead worker shows when its reply is read.
        worker.connection.send_bytes(message)


def _stop(workers: list[Worker]) -> None:
    for worker in workers:
        worker.stop()


def serve(connection: Connection) -> None:
    """A worker's program. It gets the data, and then jobs and requests for a job's next batch."""
    shared = pickle.loads(connection.recv_bytes())
    replies: Iterator[tuple[Batch, list[list[int]]]] = iter(())
    while True:
        if (message := connection.recv_bytes()) != _NEXT:
            replies = iter(()) if message == _END_JOB else _with_traffic(*_Unpickler(message, shared).load())
            continue
        try:
            connection.send(next(replies))
        except Exception as error:
            connection.send(portable(error))


def _with_traffic(builder: BatchBuilder, steps: Steps) -> Iterator[tuple[Batch, list[list[int]]]]:
    """Each batch, with the requests, bytes and retries of each streamed store since the batch before."""
    traffic = builder.stream.traffic

    def so_far() -> Array:
        return np.array([(counts.requests, counts.bytes, counts.retries) for counts in traffic])

    now = so_far()
    for batch in builder.batches(steps):
        before, now = now, so_far()
        yield batch, (now - before).tolist()


def _pickled(value: object, shared: Sequence[object]) -> bytes:
    """Pickle `value`, with only a number for each object in `shared`."""
    numbers = {id(item): number for number, item in enumerate(shared)}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, item: object) -> int | None:
            return numbers.get(id(item))

        def reducer_override(self, item: object) -> Any:
            # Other pickles leave credentials out. This one goes to our own child, and nowhere else.
            if isinstance(item, Address):
                return Address, (item.url, item.storage_options, item.lost_credentials)
            return super().reducer_override(item)

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _Unpickler(pickle.Unpickler):
    def __init__(self, message: bytes, shared: Sequence[object]) -> None:
        super().__init__(io.BytesIO(message))
        self._shared = shared

    def persistent_load(self, number: int) -> object:
        return self._shared[number]
