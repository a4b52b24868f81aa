"""How many cores a job may use, and keeping each worker to its share."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def available_cores(root: Path = Path("/")) -> int:
    """A container sees all of its host's cores, but may have a quota of far fewer."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([visible, *(math.ceil(quota) for quota in _quotas(root))])


def thread_limits(threads: int) -> dict[str, str]:
    """A worker's environment. Without it, each of these libraries starts a thread for every core."""
    tokenizers = dict.fromkeys(("RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS"), str(threads))
    return tokenizers | dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def _quotas(root: Path) -> Iterator[float]:
    """In cores: of this process's control groups, version 2 or 1, and of all groups above them."""
    groups = {Path()}
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(group.lstrip("/"))
                groups |= {own, *own.parents}
    mount = root / "sys/fs/cgroup"
    for folder in groups:
        version_1 = [mount / "cpu" / folder / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in ([mount / folder / "cpu.max"], version_1):
            with suppress(OSError, ValueError):  # No quota is "max", or -1.
                quota, period = (int(word) for file in files for word in file.read_text().split())
                if quota > 0:
                    yield quota / period
