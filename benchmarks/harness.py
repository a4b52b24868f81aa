"""Timing, and the form in which a benchmark reports."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / ".bench"
SHARED_DATA = Path(os.environ.get("BATCHWRIGHT_BENCH_DATA", ROOT.parent / "shared" / "data"))
# With BENCH_SMOKE=1 every benchmark runs at a tiny size, which shows that it works and measures nothing.
SMOKE = os.environ.get("BENCH_SMOKE") == "1"


@dataclass(frozen=True)
class Result:
    """One comparison. `ratio` says how many times better we are; `target` is the least that it should be."""

    work: str
    ours: str
    peer_name: str = ""
    peer: str = ""
    ratio: float | None = None
    target: float | None = None


def best_seconds(*functions, repeats=5):
    """The shortest time of each function. They take turns, so that a noisy neighbour hits all alike."""
    best = [float("inf")] * len(functions)
    for _ in range(1 if SMOKE else repeats):
        for index, function in enumerate(functions):
            began = time.perf_counter()
            function()
            best[index] = min(best[index], time.perf_counter() - began)
    return best
