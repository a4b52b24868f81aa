"""Choosing documents: filter and split against `datasets`, loading through a view, and the searches.

The large store is prepared once, and kept for later runs.
"""

import shutil
import subprocess
import sys
from collections import deque
from functools import partial

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet

import batchwright as bw
from benchmarks import synthetic
from benchmarks.corpus import corpus
from benchmarks.harness import SMOKE, WORK, Result, best_seconds

DOCUMENTS, FILES = (20_000 if SMOKE else 10_000_000), 10
TOKENS = 1_000_000 if SMOKE else 50_000_000
ROWS, LENGTH, STEPS = 8, 2048, 20 if SMOKE else 2000
FOLDER = WORK / "views"
GPT2 = "openai-community/gpt2"

# VmHWM starts afresh in a new program, and counts the pages of mapped files too.
MEASURE_MEMORY = """
import sys, batchwright
store = batchwright.open(sys.argv[1])
sides = store.select(store.metadata("score") > 0.5).split(0.01)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def scored_files():
    """Parquet files of short documents, each with a score."""
    files = [FOLDER / f"scored-{DOCUMENTS}-{number}.parquet" for number in range(FILES)]
    for number, file in enumerate(files):
        if not file.exists():
            generator, lengths = np.random.default_rng(number), synthetic.lengths(DOCUMENTS // FILES, 12, number) + 3
            offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
            ids = pyarrow.ListArray.from_arrays(offsets, generator.integers(0, 50257, offsets[-1], dtype=np.int32))
            table = pyarrow.table({"input_ids": ids, "score": generator.random(len(lengths)).round(6)})
            pyarrow.parquet.write_table(table, file.with_suffix(".part"))
            file.with_suffix(".part").rename(file)
    return files


def filter_and_split():
    files = scored_files()
    store = bw.prepare(files, FOLDER / f"scored-{DOCUMENTS}", tokenizer=None, metadata=["score"], quiet=True)
    dataset = datasets.Dataset(pyarrow.concat_tables(map(pyarrow.parquet.read_table, files)), fingerprint="benchmark")
    kept = {}

    def ours():
        kept["ours"] = sum(map(len, store.select(store.metadata("score") > 0.5).split(0.01)))

    def theirs():
        # Its fastest way: large batches of the one column, as NumPy arrays.
        good = dataset.with_format("numpy").filter(
            lambda scores: scores > 0.5, input_columns="score", batched=True, batch_size=100_000
        )
        kept["peer"] = sum(map(len, good.train_test_split(0.01, seed=0).values()))

    seconds, peer_seconds = best_seconds(ours, theirs, repeats=2)
    assert kept["ours"] == kept["peer"]
    work, peer = f"Filter by a score and split, {DOCUMENTS:,} documents", "datasets filter and train_test_split"
    yield Result(work, f"{seconds:.2f} s", peer, f"{peer_seconds:.2f} s", peer_seconds / seconds, 5)
    peak = 1024 * int(subprocess.check_output([sys.executable, "-c", MEASURE_MEMORY, store.path]))
    yield Result("Peak memory of that process", f"{peak / 1e6:.0f} MB", "the limit", "1,000 MB", 1e9 / peak, 1)


def load(data):
    deque(bw.Loader(data, ROWS, steps=STEPS), maxlen=0)


def loading():
    for mean in (700, 60):
        store = synthetic.stored(synthetic.documents(TOKENS // mean, mean), FOLDER / "work" / str(mean))
        views = {
            "a chain of select, deduplicate and split": store.select(store.lengths() > 1).deduplicate().split(0.01)[0],
            "a concat of two stores": bw.concat([store[::2], bw.open(store.path)[1::2]]),
        }
        packed = [bw.pack(own, LENGTH) for own in (store, *views.values())]
        seconds = best_seconds(*(partial(load, data) for data in packed))
        direct, *rates = (STEPS * ROWS * LENGTH / own / 1e6 for own in seconds)
        for name, rate in zip(views, rates, strict=True):
            work = f"Loader through {name}, documents of about {mean} tokens"
            yield Result(work, f"{rate:.0f} M tokens/s", "the store", f"{direct:.0f} M tokens/s", rate / direct, 0.8)


def scaling():
    """One document in twenty is a copy, and the benchmark is a few of the documents."""
    arrays = synthetic.documents(TOKENS // 200, 200)
    arrays[1::20] = arrays[::20][: len(arrays[1::20])]
    sizes = {"small": len(arrays) // 10, "large": len(arrays)}
    small, large = (synthetic.stored(arrays[:size], FOLDER / "work" / name) for name, size in sizes.items())
    benchmark = small.select(small.lengths() >= 13)[: len(small) // 250]
    for name, call in {
        "deduplicate": bw.Store.deduplicate,
        "decontaminate": lambda own: own.decontaminate(benchmark),
    }.items():
        seconds = best_seconds(partial(call, small), partial(call, large), repeats=3)
        at_a_tenth, rate = (own.stats["tokens"] / time / 1e6 for own, time in zip((small, large), seconds, strict=True))
        work, peer = f"{name}, {large.stats['tokens']:,} tokens", f"{at_a_tenth:.0f} M tokens/s"
        yield Result(work, f"{rate:.0f} M tokens/s", "a tenth of the data", peer, rate / at_a_tenth, 0.7)


def finding():
    """In real text, for phrases that it lacks, so that both read everything."""
    store = bw.prepare(corpus(), FOLDER / "work" / "text", tokenizer=GPT2, quiet=True)
    content = np.concatenate([document["input_ids"] for document in store]).astype(np.uint16).tobytes()
    phrases = bw.prepare(
        [{"text": " the quick brown fox naps"}, {"text": " of the in a to the"}],
        FOLDER / "work" / "phrases",
        tokenizer=GPT2,
        quiet=True,
    )
    for name, document in zip(("rare", "common"), phrases, strict=True):
        ids = document["input_ids"][:-1]
        needle = ids.astype(np.uint16).tobytes()
        assert needle not in content
        seconds = best_seconds(partial(store.find, ids), partial(content.find, needle))
        own, peer = (len(content) / time / 1e9 for time in seconds)
        yield Result(
            f"find, a phrase of {name} words", f"{own:.2f} GB/s", "bytes.find", f"{peer:.2f} GB/s", own / peer, 0.25
        )


def run():
    shutil.rmtree(FOLDER / "work", ignore_errors=True)
    (FOLDER / "work").mkdir(parents=True)
    for part in (filter_and_split, loading, scaling, finding):
        yield from part()
    shutil.rmtree(FOLDER / "work")
