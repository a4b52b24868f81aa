"""Which failures of a remote file system are worth another try, and how long to wait for it."""

import errno
import math
import os
import random
import re
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from batchwright._engine.core.errors import ArgumentError, brief

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 15.0
_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
# s3fs gives EBUSY for a 503, and EREMOTEIO (121) for a 500.
_PASSING_ERRNOS = {errno.EBUSY, errno.EIO, errno.ETIMEDOUT, errno.ECONNRESET, errno.EPIPE, 121}
# Each client has error classes of its own, and importing them all would be slow.
_PASSING_KINDS = re.compile(r"Timeout|Connection|Disconnected|Payload|IncompleteRead|ProtocolError|CutShort")
_LASTING_KINDS = re.compile(r"SSL|Certificate")


class CutShortError(Exception):
    """A body that ended before the size that its server gave."""


def silence_seconds() -> float:
    """How long a web server may send nothing. A download as a whole has no time limit."""
    return _setting("BATCHWRIGHT_TIMEOUT", 60)


def retried(action: Callable[[], T]) -> T:
    """Run `action` until it succeeds, fails for good, or has failed too often."""
    waits = pauses()
    while True:
        try:
            return action()
        except Exception as error:
            if not may_pass(error) or (pause := next(waits, None)) is None:
                raise
        time.sleep(pause)


def pauses() -> Iterator[float]:
    """The seconds to wait before each further try."""
    return map(_pause, range(math.ceil(_setting("BATCHWRIGHT_RETRIES", 6))))


def _pause(failures: int) -> float:
    # The jitter keeps many workers from coming back at once. It has a generator of its own, not the user's.
    return min(_FIRST_PAUSE * 2.0**failures, _LONGEST_PAUSE) * random.SystemRandom().uniform(0.5, 1)


def may_pass(error: BaseException) -> bool:
    status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(status, int):
        return status in _PASSING_STATUSES
    kinds = " ".join(kind.__name__ for kind in type(error).__mro__)
    if _LASTING_KINDS.search(kinds):
        return False
    if _PASSING_KINDS.search(kinds) or getattr(error, "errno", None) in _PASSING_ERRNOS:
        return True
    # fsspec reports any failure of a web server as a missing file, with the real one as its cause.
    return error.__cause__ is not None and may_pass(error.__cause__)


def _setting(name: str, default: float) -> float:
    given = os.environ.get(name) or str(default)
    if not re.fullmatch(r"\d+(\.\d+)?", given):
        raise ArgumentError(f"{name} is {brief(given)} in the environment; set it to a number such as {default}.")
    return float(given)
