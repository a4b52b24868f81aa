"""A bar for work that proves long. It shows on a terminal or in a notebook, and leaves nothing behind."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

DELAY_SECONDS = 1.0


def is_watched() -> bool:
    return sys.stderr.isatty() or "ipykernel" in sys.modules


@contextmanager
def progress(activity: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that is told how much of `total` is done."""
    show_at = time.monotonic() + DELAY_SECONDS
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
