"""Where the time of one row goes."""

import time
from collections.abc import Callable


class Stopwatch:
    """`synchronise` waits for queued device work before each reading."""

    def __init__(self, synchronise: Callable[[], None]) -> None:
        self._synchronise = synchronise
        self._seconds = dict.fromkeys(("merge", "factual", "alternative", "combine"), 0.0)
        self._began = self._last = self._now()

    def _now(self) -> float:
        self._synchronise()
        return time.perf_counter()

    def lap(self, phase: str) -> None:
        """Add the time since the last lap to `phase`."""
        before, self._last = self._last, self._now()
        self._seconds[phase] += self._last - before

    def summary(self) -> str:
        phases = self._seconds | {"total": self._last - self._began}
        return ", ".join(f"{phase}={seconds:.3f}s" for phase, seconds in phases.items())
