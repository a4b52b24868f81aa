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
ROW, ROWS, EOS = 2048, 8, 50256
# In megabytes. Only the last is read for a whole epoch.
SIZES = (1, 2) if SMOKE else (2, 5, 10, 40)
FOLDER = WORK / "zephon"


def ours(tokenizer, folder):
    from batchwright import Loader, pack, prepare

    def batches():
        store = prepare(folder, FOLDER / "store", tokenizer=tokenizer, special_tokens="parse", quiet=True)
        return (batch["input_ids"] for batch in Loader(pack(store, ROW), ROWS))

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


def measure(side, folder, until):
    """In the child: load the tokenizer and the library, then time the work alone."""
    from transformers import AutoTokenizer

    batches = {"ours": ours, "zephon": zephon}[side](AutoTokenizer.from_pretrained(GPT2), folder)
    began, first, tokens = time.perf_counter(), None, 0
    for ids in batches():
        first = first or time.perf_counter() - began
        tokens += int(np.count_nonzero((ids != 0) & (ids != EOS)))  # The two sides pad with these.
        if until == "first":
            break
    print(json.dumps({"first": first, "epoch": time.perf_counter() - began, "tokens": tokens}))


def compared(work, own, peer):
    return Result(work, f"{own:.2f} s", "Zephon 0.2.0", f"{peer:.2f} s", peer / own)


def run():
    from benchmarks.bench_streaming import PEERS, install_peers

    def timed(side, until):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT / "src", PEERS)))}
        command = [sys.executable, "-m", "benchmarks.bench_zephon", side, FOLDER / "raw", until]
        return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)

    if not install_peers():
        yield Result("Zephon", "not measured: it could not be installed")
        return
    for megabytes in SIZES:
        shutil.rmtree(FOLDER, ignore_errors=True)
        (FOLDER / "raw").mkdir(parents=True)
        (FOLDER / "raw" / "web.jsonl").hardlink_to(corpus(megabytes))
        own, peer = (timed(side, "epoch" if megabytes == SIZES[-1] else "first") for side in ("ours", "zephon"))
        yield compared(f"From {megabytes} MB to the first batch", own["first"], peer["first"])
    # Zephon leaves out its last chunk, which at the smoke size is a large share.
    assert SMOKE or abs(own["tokens"] / peer["tokens"] - 1) < 0.1, (own, peer)
    yield compared(f"From {megabytes} MB to one packed epoch", own["epoch"], peer["epoch"])
    shutil.rmtree(FOLDER)


if __name__ == "__main__":
    measure(*sys.argv[1:])
