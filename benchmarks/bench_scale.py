"""Planning and first batches on sparse stores of 10 and 100 million documents, and a store of 5,000 shards.

The token files are holes, so this measures indices and plans, and not a disk's speed. The page cache is warm.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.harness import SMOKE, WORK, Result
from tests.support.sparse import write_sparse_store

SMALL, LARGE = (1_100_000, 2_200_000) if SMOKE else (10_000_000, 100_000_000)
SHARD_DOCUMENTS = 1_100_000 if SMOKE else 5_000_000
SHARDS = 300 if SMOKE else 5000
ROW, BATCH = 8192, 64

PLAN = f"""
import sys, time, batchwright as bw
from batchwright import pack
store = bw.open(sys.argv[1])
began = time.perf_counter()
data = pack(store, {ROW})
print(time.perf_counter() - began)
assert data.stats["tokens"] == store.stats["tokens"]
"""
FIRST_BATCH = f"""
import resource, sys, batchwright as bw
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
batch = next(iter(bw.Loader(bw.pack(bw.open(sys.argv[1]), {ROW}), {BATCH})))
assert batch["segment_ids"].shape == ({BATCH}, {ROW}) and batch["segment_ids"].any()
"""
EPOCH = f"""
import resource, sys, numpy, batchwright as bw
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
store = bw.open(sys.argv[1])
delivered = sum(numpy.count_nonzero(batch["segment_ids"]) for batch in bw.Loader(bw.pack(store, {ROW}), {BATCH}))
assert delivered == store.stats["tokens"]
"""


def shard_lengths(shards, documents):
    """Log-normal, like web text: a median of 665 tokens and a mean of about 1,100."""
    generator = np.random.default_rng(0)
    return (generator.lognormal(6.5, 1.0, documents).astype(np.int64) + 1 for _ in range(shards))


def run_measured(script, store):
    """The output, the seconds from the interpreter's start, and the peak of private memory, sampled every 5 ms."""
    began, peak = time.perf_counter(), 0
    with psutil.Popen([sys.executable, "-c", script, store], stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                memory = process.memory_info()
                # Mapped files count as resident, but are the system's to drop. Only Linux says how much they are.
                peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.005)
        assert process.returncode == 0
        return process.stdout.read(), time.perf_counter() - began, peak


def measure_store(documents):
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        store = write_sparse_store(Path(folder), shard_lengths(documents // SHARD_DOCUMENTS, SHARD_DOCUMENTS))
        assert SMOKE or all(path.stat().st_size > 2 * 2**32 for path in store.glob("*/*.bin"))
        planning, _, peak = run_measured(PLAN, store)
        return float(planning), peak, run_measured(FIRST_BATCH, store)[1]


def run():
    seconds = {}
    for documents in (SMALL, LARGE):
        seconds[documents], peak, first = measure_store(documents)
        size = f"{documents / 1e6:g} million documents"
        yield Result(f"Plan and save, {size}", f"{seconds[documents]:.2f} s")
        yield Result(f"Private memory of planning, {size}", f"{peak / 1e6:.0f} MB", "limit", "2 GB", 2e9 / peak, 1)
        yield Result(f"New process to first batch, plan saved, {size}", f"{first:.2f} s", "limit", "2 s", 2 / first, 1)
    small, large = (1e9 * seconds[documents] / documents for documents in (SMALL, LARGE))
    work = "Planning time for a document, larger store"
    yield Result(work, f"{large:.0f} ns", "smaller store", f"{small:.0f} ns", small / large, 0.8)

    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        store = write_sparse_store(Path(folder), shard_lengths(SHARDS, 20))
        for name, script in (("first batch", FIRST_BATCH), ("end of an epoch", EPOCH)):
            work = f"New process to {name}, {SHARDS:,} shards under 256 open files"
            yield Result(work, f"{run_measured(script, store)[1]:.2f} s")
