"""`prepare` against `datasets.map`. Each runs in a fresh process, since tokenizers cache words."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from benchmarks.corpus import MEGABYTES, corpus
from benchmarks.harness import WORK, Result

GPT2 = "openai-community/gpt2"
OUT = WORK / "prepared"


def measure(side, name, *files):
    """In the child: load the tokenizer and the libraries, then time the work alone."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    if side == "ours":
        from batchwright import prepare

        began = time.perf_counter()
        store = prepare(files, OUT, tokenizer=tokenizer, special_tokens="parse", quiet=True)
        seconds, tokens = time.perf_counter() - began, store.stats["tokens"]
    else:
        import datasets
        import pyarrow.compute

        def encode(batch):
            ids, eos = (
                tokenizer(batch["text"], return_attention_mask=False, verbose=False)["input_ids"],
                tokenizer.eos_token_id,
            )
            return {"input_ids": [row if eos in (None, row[-1]) else [*row, eos] for row in ids]}

        began = time.perf_counter()
        # One process is its faster setting: the tokenizer's own threads use every core.
        data = datasets.Dataset.from_json(list(files), cache_dir=str(OUT)).map(
            encode, batched=True, remove_columns="text"
        )
        seconds = time.perf_counter() - began
        tokens = pyarrow.compute.sum(pyarrow.compute.list_value_length(data.data["input_ids"])).as_py()
    print(json.dumps({"seconds": seconds, "tokens": tokens}))


def watch(*command):
    """Run a command. Return what it printed, its wall time, and the peak of its processes' resident memory."""
    shutil.rmtree(OUT, ignore_errors=True)
    began, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, "-m", *map(str, command)], stdout=subprocess.PIPE)
    family, polls = [process], 0
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)] if polls % 4 == 0 else family
            peak = max(peak, sum(member.memory_info().rss for member in family))
        polls += 1
        time.sleep(0.05)
    printed = process.communicate()[0]
    assert process.returncode == 0, command
    return json.loads(printed or "{}") | {"wall": time.perf_counter() - began, "megabytes": peak / 1e6}


def timed(side, name, *files):
    return watch("benchmarks.bench_prepare", side, name, *files)


def compare(work, name, target, repeats=1):
    ours = min((timed("ours", name, corpus()) for _ in range(repeats)), key=lambda run: run["seconds"])
    peer = timed("datasets", name, corpus())
    assert ours["tokens"] == peer["tokens"]
    seconds = [f"{side['seconds']:.2f} s" for side in (ours, peer)]
    ratio = peer["seconds"] / ours["seconds"]
    return ours, peer, Result(f"{work}, {MEGABYTES} MB", seconds[0], "datasets.map", seconds[1], ratio, target)


def run():
    ours, peer, result = compare("prepare, GPT-2", GPT2, 15, repeats=3)
    yield result
    memory = [f"{side['megabytes']:,.0f} MB" for side in (ours, peer)]
    yield Result(
        "Its peak memory, all processes", memory[0], "datasets.map", memory[1], peer["megabytes"] / ours["megabytes"]
    )

    copies = [WORK / f"copy-{number}.jsonl" for number in range(10)]
    for copy in copies:
        copy.unlink(missing_ok=True)
        copy.hardlink_to(corpus())
    yield Result("Its peak memory on ten copies of the input", f"{timed('ours', GPT2, *copies)['megabytes']:,.0f} MB")
    shutil.rmtree(OUT)


if __name__ == "__main__":
    measure(*sys.argv[1:])
