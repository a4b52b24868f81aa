"""What long jobs run with: worker processes, a progress bar, and a garbage collector that keeps out of the way."""

import gc
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection

from batchwright._engine.core.errors import BatchwrightError

_SECONDS_BETWEEN_CHECKS = 0.2
PROGRESS_DELAY_SECONDS = 1.0
# More containers than a batch of records holds, so that most are freed before any collection sees them.
_COLLECTION_THRESHOLD = 100_000


class Worker:
    """A fresh interpreter that calls `serve` with the other end of `connection`, and ends with its parent.

    It never imports the user's script, so that needs no `__main__` guard.
    """

    def __init__(self, serve: Callable[[Connection], None], environment: Mapping[str, str] | None = None) -> None:
        ours, theirs = socket.socketpair()
        self._parent = os.getpid()
        program = (
            f"import gc; gc.disable(); from {__name__} import run; "
            f"from {serve.__module__} import {serve.__name__} as serve; "
            f"run(serve, {theirs.fileno()}, {self._parent})"
        )
        paths = {"PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path)}  # noqa: PTH100
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **(environment or {}), **paths},
                # Ctrl-C then reaches the parent alone, which stops the workers itself.
                process_group=0,
            )
        self.connection = Connection(ours.detach())

    @property
    def is_ours(self) -> bool:
        """Whether this process started the worker, and is no fork of the one that did."""
        return os.getpid() == self._parent

    def stop(self) -> int:
        """Kill the worker, and return its exit status."""
        self.connection.close()
        if not self.is_ours:
            return 0
        self._process.kill()
        return self._process.wait()


def run(serve: Callable[[Connection], None], descriptor: int, parent: int) -> None:
    """A worker's main program. An error is sent in place of the next result."""
    # Imports leave no garbage, and no later collection need pass over what they made.
    gc.freeze()
    gc.enable()
    threading.Thread(target=_exit_with, args=[parent], daemon=True).start()
    connection = Connection(descriptor)
    try:
        serve(connection)
    except Exception as error:
        with suppress(OSError):  # The parent has gone.
            connection.send(portable(error))


def portable(error: Exception) -> Exception:
    """The error, or a stand-in if it would not survive pickling on its way to the parent."""
    if not isinstance(error, BatchwrightError | OSError):
        error.add_note(f"In a worker:\n{traceback.format_exc()}")
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(traceback.format_exc())
    return error


def _exit_with(parent: int) -> None:
    # Waiting for a pipe to close is not enough, since the parent's forks hold it open.
    while os.getppid() == parent:
        time.sleep(_SECONDS_BETWEEN_CHECKS)
    os._exit(1)


def is_watched() -> bool:
    """Whether a person sees stderr, in a terminal or a notebook."""
    return sys.stderr.isatty() or "ipykernel" in sys.modules


@contextmanager
def progress(activity: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that is told how much of `total` is done. A passing bar shows if the work proves long."""
    show_at = time.monotonic() + PROGRESS_DELAY_SECONDS
    update: Callable[[int], None] | None = None

    def reach(done: int) -> None:
        nonlocal update
        if update is None and done < total and time.monotonic() >= show_at and is_watched():
            update = stack.enter_context(_bar(activity, total))
        if update is not None:
            update(done)

    with ExitStack() as stack:
        yield reach


@contextmanager
def _bar(activity: str, total: int) -> Iterator[Callable[[int], None]]:
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        bar = display.add_task(activity, total=total)
        yield lambda done: display.update(bar, completed=done)


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Hold back the garbage collector during work that makes many lists and dicts, and no cycles.

    Records that outlive a few collections set off full ones, which pass over all that the program has imported.
    """
    usual = gc.get_threshold()
    if not 0 < usual[0] < _COLLECTION_THRESHOLD:  # The program's choice, or another thread's, which will undo it.
        yield
        return
    gc.set_threshold(_COLLECTION_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
