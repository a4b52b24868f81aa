"""From JSON Lines to one packed epoch, beside Zephon, which tokenises as it goes. Each side runs in a fresh process."""

import json
import os
import shutil
import subprocess
import sys
import time

import numpy as np

from benchmarks.corpus import corpus
from benchmarks.harness import ROOT, SMOKE, WORK, Result

GPT2 = "openai-community/gpt2"
ROW, ROWS, MEGABYTES = 2048, 8, 2 if SMOKE else 40
FOLDER = WORK / "zephon"


def ours(tokenizer, folder):
    import batchwright as bw

    def batches():
        store = bw.prepare(folder, FOLDER / "store", tokenizer=tokenizer, special_tokens="parse", quiet=True)
        return (batch["input_ids"] for batch in bw.Loader(bw.pack(store, ROW), ROWS))

    return batches


def zephon(tokenizer, folder):
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

    def batches():
        source = StaticMixtureWorkSource([Dataset.from_path("web", folder)], MixtureSpec({"web": 1.0}), chunk_size=256)
        options = {"split_long_samples": True, "max_length": ROW, "add_attention_mask": False}
        tokens = Pipeline(source).tokenize(tokenizer, field="text", special_tokens="eos", **options)
        packed = tokens.pack_flat(ROW, num_bins=128, pad_token_id=0).batch(ROWS)
        return (batch.to_training(dtype=np.int64)["input_ids"] for batch in packed)

    return batches


def measure(side, folder):
    """In the child: load the tokenizer and the library, then time the work alone."""
    from transformers import AutoTokenizer

    batches = {"ours": ours, "zephon": zephon}[side](AutoTokenizer.from_pretrained(GPT2), folder)
    began, first, rows = time.perf_counter(), None, 0
    for ids in batches():
        first = first or time.perf_counter() - began
        rows += len(ids)
    print(json.dumps({"first": first, "epoch": time.perf_counter() - began, "rows": rows}))


def run():
    from benchmarks.bench_streaming import PEERS, install_peers

    def timed(side):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT / "src", PEERS)))}
        command = [sys.executable, "-m", "benchmarks.bench_zephon", side, FOLDER / "raw"]
        return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)

    if not install_peers():
        yield Result("Zephon", "not measured: it could not be installed")
        return
    shutil.rmtree(FOLDER, ignore_errors=True)
    (FOLDER / "raw").mkdir(parents=True)
    (FOLDER / "raw" / "web.jsonl").hardlink_to(corpus(MEGABYTES))
    own, peer = timed("ours"), timed("zephon")
    # Zephon leaves out its last chunk, which at the smoke size is a large share.
    assert SMOKE or abs(own["rows"] / peer["rows"] - 1) < 0.1, (own, peer)
    for name, work in {"epoch": "one packed epoch", "first": "the first batch"}.items():
        seconds = [f"{side[name]:.2f} s" for side in (own, peer)]
        yield Result(f"From {MEGABYTES} MB to {work}", seconds[0], "Zephon 0.2.0", seconds[1], peer[name] / own[name])
    shutil.rmtree(FOLDER)


if __name__ == "__main__":
    measure(*sys.argv[1:])
