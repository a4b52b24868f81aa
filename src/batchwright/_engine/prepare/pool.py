"""The local executor: tasks one by one, in threads, or in worker processes."""

import gc
import math
import os
import pickle
import threading
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from copy import deepcopy
from functools import partial
from itertools import chain
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path

from batchwright._engine.core.errors import BatchwrightError, InputError
from batchwright._engine.core.jobs import Worker, portable
from batchwright._engine.prepare.inputs import Part
from batchwright._engine.prepare.output import ShardResult
from batchwright._engine.prepare.shard_task import Task
from batchwright._engine.tokenizer.backends import is_compiled

Advance = Callable[[Part, int], None]  # It is told how many bytes of a part are done.
Results = Generator[tuple[Part, ShardResult], None, None]
# An executor yields each part with its result, in any order. It draws parts only as it can take them.
Executor = Callable[[Task, Iterator[Part], Advance], Results]

_ATTEMPTS = 2
# Less text than this is done before new workers have built their tokenizers.
_WORTH_WORKERS = 6 << 20
_USUAL_COMPRESSION = 4
# Even where C does most of the work, up to half of it holds the GIL.
_MOST_THREADS = 2


class Pool:
    """Without a number of `workers`, little work runs in this process, and any other on all cores.

    Two workers on long plain texts are threads, which import nothing and share the loaded tokenizer.
    """

    def __init__(self, workers: int | None, has_long_texts: bool) -> None:
        self._cores = workers or available_cores()
        self._least_work = 0 if workers else _WORTH_WORKERS
        self._prefers_threads = has_long_texts and self._cores <= _MOST_THREADS
        self._idle: list[_Worker | _Thread] = []
        self._busy: dict[object, tuple[_Worker | _Thread, Part]] = {}  # By connection.

    def start_early(self, total_bytes: int, part_bytes: int) -> None:
        """Start workers, which then import their libraries while this process loads the tokenizer."""
        count = min(self._cores, total_bytes // part_bytes)
        # The ranks of a training run all call at once, and only one of them will do the work.
        is_a_rank = any(name in os.environ for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))
        if count > 1 and total_bytes >= _WORTH_WORKERS and not is_a_rank and not self._prefers_threads:
            self._idle.extend(_Worker(self._cores // count) for _ in range(count))

    def run(self, task: Task, parts: Iterator[Part], advance: Advance) -> Results:
        first: deque[Part] = deque()
        work = 0
        while (len(first) < self._cores or work < self._least_work) and (part := next(parts, None)):
            first.append(part)
            work += part.size * (_USUAL_COMPRESSION if any(span.source.compression for span in part.spans) else 1)
        count = min(len(first), self._cores)
        if count <= 1 or work < self._least_work:
            self.close()
            for part in chain(first, parts):
                yield part, task(part, partial(advance, part))
            return
        uses_threads = (
            self._prefers_threads and task.recipe.schema.name == "text" and is_compiled(task.recipe.tokenizer)
        )
        start = _Thread if uses_threads else partial(_Worker, self._cores // count)
        try:
            self._idle.extend(start() for _ in range(count - len(self._idle)))
            yield from self._deal_out(task, first, parts, advance, start)
        finally:
            self.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().stop()
        while self._busy:
            self._busy.popitem()[1][0].stop()

    def _deal_out(
        self,
        task: Task,
        waiting: deque[Part],
        later: Iterator[Part],
        advance: Advance,
        start: Callable[[], "_Worker | _Thread"],
    ) -> Results:
        idle, busy, deaths = self._idle, self._busy, Counter[int]()
        failures: dict[int, Exception] = {}  # By the part's number.
        while True:
            while idle and not failures and (part := waiting.popleft() if waiting else next(later, None)):
                worker = idle.pop()
                busy[worker.connection] = worker, part
                worker.submit(task, part)
            # An earlier part may hold an earlier fault, and that is the one to report.
            if failures and all(part.number > min(failures) for _, part in busy.values()):
                raise failures[min(failures)]
            if not busy:
                return
            for connection in wait([worker.connection for worker, _ in busy.values()]):
                worker, part = busy[connection]
                try:
                    message = worker.connection.recv()
                except (EOFError, OSError):
                    message = None
                if isinstance(message, int):
                    advance(part, message)
                    continue
                del busy[connection]
                if isinstance(message, ShardResult):
                    idle.append(worker)
                    yield part, message
                    continue
                status = worker.stop()
                if message is not None:
                    failures[part.number] = message
                    continue
                deaths[part.number] += 1
                if deaths[part.number] == _ATTEMPTS:
                    raise BatchwrightError(
                        f"{_ATTEMPTS} workers died on {part.first_file} (exit status {status}), perhaps for lack of "
                        "memory. Run the same command with fewer workers; finished parts are kept."
                    )
                waiting.appendleft(part)
                idle.append(start())


def serve(connection: Connection) -> None:
    """A worker's program: receive the task, and then run it on each part that arrives."""
    task: Task = connection.recv()
    gc.freeze()  # Or every full collection would pass over all that was imported.
    while True:
        connection.send(task(connection.recv(), connection.send))


class _Worker(Worker):
    def __init__(self, threads: int) -> None:
        super().__init__(serve, thread_limits(threads))
        self.has_task = False

    def submit(self, task: Task, part: Part) -> None:
        try:
            pickled = pickle.dumps(part, pickle.HIGHEST_PROTOCOL)
        except OSError as error:  # Pickling a picture reads its file.
            raise InputError(f"A record cannot be sent to a worker ({error}). Mend it, or give workers=1.") from None
        # A dead worker shows when its result is read.
        with suppress(OSError):
            if not self.has_task:
                self.connection.send(task)
                self.has_task = True
            self.connection.send_bytes(pickled)


class _Thread:
    """A worker within this process. Once it is stopped, its next report of progress fails, which ends its part."""

    def __init__(self) -> None:
        self.connection, self._theirs = Pipe()
        self._thread: threading.Thread | None = None

    def submit(self, task: Task, part: Part) -> None:
        if self._thread is None:
            spec = task.recipe.tokenizer  # It is shared, with its loaded model. All else may keep state.
            self._thread = threading.Thread(target=self._serve, args=[deepcopy(task, {id(spec): spec})], daemon=True)
            self._thread.start()
        with suppress(OSError):  # A thread that has ended shows when its result is read.
            self.connection.send(part)

    def stop(self) -> int:
        self.connection.close()
        if self._thread:
            self._thread.join()
        self._theirs.close()
        return 0

    def _serve(self, task: Task) -> None:
        with self._theirs as connection, suppress(OSError):
            try:
                while True:
                    connection.send(task(connection.recv(), connection.send))
            except Exception as error:
                connection.send(portable(error))


def available_cores(root: Path = Path("/")) -> int:
    """A container sees all of its host's cores, but may have a quota of far fewer."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([visible, *(math.ceil(quota) for quota in _quotas(root))])


def thread_limits(threads: int) -> dict[str, str]:
    """A worker's environment. Without it, each of these libraries starts a thread for every core."""
    tokenizers = dict.fromkeys(("RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS"), str(threads))
    return tokenizers | dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def _quotas(root: Path) -> Iterator[float]:
    """The quotas, in cores, of this process's control groups (version 2 or 1) and of all groups above them."""
    groups = {Path()}
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                path = Path(group.lstrip("/"))
                groups |= {path, *path.parents}
    mount = root / "sys/fs/cgroup"
    for folder in groups:
        version_1 = [mount / "cpu" / folder / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in ([mount / folder / "cpu.max"], version_1):
            with suppress(OSError, ValueError):  # No quota is "max", or -1.
                quota, period = (int(word) for file in files for word in file.read_text().split())
                if quota > 0:
                    yield quota / period
