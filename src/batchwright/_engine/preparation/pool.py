"""The local executor: tasks in this process, or in worker processes.

Workers are fresh interpreters that never import the user's script, so it needs no `__main__` guard. They end
when this process does, even if it is killed.
"""

import os
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from multiprocessing.connection import Connection, wait

from batchwright._engine.core.errors import BatchwrightError
from batchwright._engine.preparation.build import Receipt
from batchwright._engine.preparation.cores import available_cores, thread_limits
from batchwright._engine.preparation.grouping import Part
from batchwright._engine.preparation.sampling import MEMORY
from batchwright._engine.preparation.task import Task

Advance = Callable[[Part, int], None]
Results = Generator[tuple[Part, Receipt], None, None]

_ATTEMPTS = 2


def run_locally(task: Task, parts: Iterator[Part], advance: Advance, workers: int | None) -> Results:
    """Yield each part with its receipt, in any order. Parts are drawn only as workers become free."""
    cores = workers or available_cores()
    first = list(islice(parts, cores))
    if len(first) > 1:
        yield from _run_in_pool(task, deque(first), parts, advance, threads=cores // len(first))
    else:
        for part in chain(first, parts):
            yield part, task(part, partial(advance, part))


class _Worker:
    def __init__(self, threads: int) -> None:
        ours, theirs = socket.socketpair()
        paths = {"PYTHONPATH": os.pathsep.join(path for path in sys.path if path)}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "batchwright._engine.preparation.worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | thread_limits(threads) | paths,
                # Ctrl-C then reaches this process alone, which stops the workers itself.
                process_group=0,
            )
        self.connection = Connection(ours.detach())
        self.has_task = False

    def submit(self, task: Task, part: Part) -> None:
        # A dead worker shows when its result is read.
        with suppress(OSError):
            if not self.has_task:
                self.connection.send(task)
                self.has_task = True
            self.connection.send(part)

    def stop(self) -> int:
        self.process.kill()
        self.process.communicate()
        self.connection.close()
        return self.process.returncode


def _run_in_pool(task: Task, waiting: deque[Part], later: Iterator[Part], advance: Advance, threads: int) -> Results:
    idle: list[_Worker] = []
    busy: dict[object, tuple[_Worker, Part]] = {}
    deaths: dict[str, int] = {}
    positions: dict[str, int] = {}
    failure: tuple[int, Exception] | None = None
    try:
        idle.extend(_Worker(threads) for _ in waiting)
        while True:
            while idle and not failure and (part := waiting.popleft() if waiting else next(later, None)):
                positions.setdefault(part.key, len(positions))
                worker = idle.pop()
                busy[worker.connection] = worker, part
                worker.submit(task, part)
            # An earlier part may hold an earlier fault, and that is the one to report.
            if failure and all(positions[part.key] > failure[0] for _, part in busy.values()):
                raise failure[1]
            if not busy:
                return
            for connection in wait([worker.connection for worker, _ in busy.values()]):
                worker, part = busy[connection]
                try:
                    message = worker.connection.recv()
                except (EOFError, OSError):
                    del busy[connection]
                    status = worker.stop()
                    deaths[part.key] = deaths.get(part.key, 0) + 1
                    if deaths[part.key] == _ATTEMPTS:
                        raise _died(part, status) from None
                    waiting.append(part)
                    idle.append(_Worker(threads))
                    continue
                if isinstance(message, int):
                    advance(part, message)
                elif isinstance(message, Receipt):
                    idle.append(busy.pop(connection)[0])
                    yield part, message
                else:
                    busy.pop(connection)[0].stop()
                    if failure is None or positions[part.key] < failure[0]:
                        failure = positions[part.key], message
    finally:
        for worker in (*idle, *(worker for worker, _ in busy.values())):
            worker.stop()


def _died(part: Part, status: int) -> BatchwrightError:
    place = part.spans[0].source.path if part.spans else MEMORY
    return BatchwrightError(
        f"{_ATTEMPTS} workers died on {place} (exit status {status}), perhaps for lack of memory. "
        "Run the same command with fewer workers; finished parts are kept."
    )
