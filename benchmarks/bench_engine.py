"""The loader on many ranks and on a cold disk, and the engine beside its last release. Each reads its own stores."""

import shutil
from collections import deque
from functools import partial

import batchwright as bw
from benchmarks import released, synthetic
from benchmarks.harness import SMOKE, WORK, Result, best_seconds

FOLDER = WORK / "engine"
TOKENS, COLD_TOKENS, STEPS = (10**6, 10**6, 20) if SMOKE else (5 * 10**7, 3 * 10**8, 3000)
RANKS, RANK_ROWS, RANK_STEPS = (16 if SMOKE else 4096), 24, 20

WRITE = """
import sys
from benchmarks import synthetic
tokens, mean = map(int, sys.argv[2:])
synthetic.stored(synthetic.documents(tokens // mean, mean), sys.argv[1])
"""
WARM = f"""
import sys, time, collections, batchwright as bw
data, best = bw.pack(bw.open(sys.argv[1]), 2048), 1e9
for _ in range(6):
    began = time.perf_counter()
    collections.deque(bw.Loader(data, 8, steps={STEPS}, format="torch"), maxlen=0)
    best = min(best, time.perf_counter() - began)
print(best)
"""
COLD = """
import os, pathlib, pickle, resource, sys, time, batchwright as bw
from batchwright import *  # Imported before anything is timed.

def cold(work, plan=lambda store: store):
    # A mapped page is never dropped, so the rows are planned on a store that is then closed.
    planned = pickle.dumps(plan(bw.open(sys.argv[1])))
    for path in pathlib.Path(sys.argv[1]).glob("*/*.*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    data = pickle.loads(planned)
    blocks, began = resource.getrusage(resource.RUSAGE_SELF).ru_inblock, time.perf_counter()
    result = work(data)
    return time.perf_counter() - began, 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - blocks), result

def stored_bytes(data, **options):
    return 2 * sum(int((batch["segment_ids"] > 0).sum()) for batch in bw.Loader(data, 8, **options))

best_fit = lambda store: bw.pack(store, 2048)
concat = lambda store: bw.pack(store, 2048, method="concat")
for plan in (best_fit, concat):
    _, read, delivered = cold(lambda data: stored_bytes(data, steps=100), plan)
    print(read / delivered)
for plan in (best_fit, concat):
    print(cold(lambda data: stored_bytes(data, shuffle=False), plan)[0])
print(cold(lambda store: store.verify())[0])
print(cold(lambda store: bw.export(store, f"{sys.argv[1]}-export", overwrite=True))[0])
"""


def stores(tokens, mean):
    """The same documents, as this tree and as the release write them."""
    folders = [FOLDER / f"{side}-{tokens}-{mean}" for side in ("own", "released")]
    for folder, is_released in zip(folders, (False, True), strict=True):
        released.run_script(WRITE, folder, tokens, mean, released=is_released)
    return [[folder] for folder in folders]


def warm_cache():
    for mean in (700, 60):
        [own], [then] = released.least_of_both(WARM, *stores(TOKENS, mean))
        own_rate, then_rate = (f"{STEPS * 8 * 2048 / seconds / 1e6:.0f} M tokens/s" for seconds in (own, then))
        yield Result(
            f"Loader, documents of about {mean} tokens",
            own_rate,
            released.NAME,
            then_rate,
            then / own,
            released.LEAST_RATIO,
        )


def cold_disk():
    own, then = released.least_of_both(COLD, *stores(COLD_TOKENS, 700))
    for method, ours, theirs in zip(("best fit", "concat"), own, then, strict=False):
        work = f"Bytes read from a cold disk for each delivered, shuffled, {method}"
        # A file system in memory reads nothing, and gives no ratio.
        yield Result(work, f"{ours:.1f}", f"limit, where {released.NAME} reads {theirs:.0f}", "6", ours and 6 / ours, 1)
    works = ("An unshuffled epoch, best fit", "An unshuffled epoch, concat", "verify", "export")
    for work, ours, theirs in zip(works, own[2:], then[2:], strict=True):
        yield Result(
            f"{work}, from a cold disk",
            f"{ours:.2f} s",
            released.NAME,
            f"{theirs:.2f} s",
            theirs / ours,
            released.LEAST_RATIO,
        )


def many_ranks():
    arrays = synthetic.documents(TOKENS // 700, 700)
    bw.copy(bw.from_tokens(arrays, loss_masks=[ids % 3 > 0 for ids in arrays]), FOLDER / "masked")
    data = bw.pack(bw.open(FOLDER / "masked"), 2048, overflow="split")

    def run(**options):
        deque(bw.Loader(data, RANKS * RANK_ROWS, steps=RANK_STEPS, rank=7, world_size=RANKS, **options), maxlen=0)

    run(format="torch")
    counted, uncounted = (partial(run, model="unchecked", global_count=count) for count in (True, False))
    [first] = best_seconds(counted, repeats=1)
    plain, *others = (
        1e3 * seconds / RANK_STEPS for seconds in best_seconds(partial(run, format="torch"), counted, uncounted)
    )
    for what, limit, own in zip(("the global count", "global_count=False"), (60, 3), others, strict=True):
        work = f"One rank's step of {RANK_ROWS} x 2,048 at {RANKS:,} ranks, for transformers, with {what}"
        yield Result(work, f"{own:.2f} ms", "format='torch'", f"{plain:.2f} ms", plain / own, round(1 / limit, 4))
    yield Result(f"The first {RANK_STEPS} of those steps, which count each row's targets once", f"{first:.2f} s")


def run():
    shutil.rmtree(FOLDER, ignore_errors=True)
    yield from warm_cache()
    yield from cold_disk()
    yield from many_ranks()
    shutil.rmtree(FOLDER)
