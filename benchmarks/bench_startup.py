"""Whole commands, as a user waits for them. The yardstick is starting Python and loading the same `AutoTokenizer`."""

import json
import shutil
import subprocess
import sys
from functools import partial

from benchmarks.corpus import MEGABYTES, corpus
from benchmarks.harness import SMOKE, WORK, Result, best_seconds

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = WORK / "startup"
CHATS = 500


def python(*arguments):
    subprocess.run([sys.executable, "-W", "ignore", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def prepare(source, tokenizer, out, *flags, fresh=True):
    if fresh:
        shutil.rmtree(FOLDER / out, ignore_errors=True)
    python("-m", "batchwright", "prepare", source, "--tokenizer", tokenizer, "--out", FOLDER / out, "--quiet", *flags)


def write_chats():
    """Of two turns, with about 2,000 characters of real text."""
    texts = [json.loads(line)["text"] for line in corpus(2).read_bytes().splitlines()[:CHATS]]
    chats = [
        [{"role": "user", "content": text[:500]}, {"role": "assistant", "content": text[500:2000]}] for text in texts
    ]
    (FOLDER / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return FOLDER / "chats.jsonl"


def run():
    FOLDER.mkdir(parents=True, exist_ok=True)
    chats = write_chats()
    prepare(chats, SMOL, "reused")
    loading, reuse, small = best_seconds(
        partial(python, "-c", f"from transformers import AutoTokenizer; AutoTokenizer.from_pretrained({SMOL!r})"),
        partial(prepare, chats, SMOL, "reused", fresh=False),
        partial(prepare, chats, SMOL, "new"),
        repeats=3,
    )
    peer = "loading the AutoTokenizer", f"{loading:.2f} s"
    yield Result("The command, reusing a store", f"{reuse:.2f} s", *peer, loading / reuse, 4)
    yield Result(f"The command on {CHATS} chats, with a known tokenizer", f"{small:.2f} s", *peer, loading / small, 2)

    whole = partial(prepare, corpus(), GPT2, "whole", "--special-tokens", "parse")
    if not SMOKE:
        whole()  # The tokenizer is then a known one.
    [ours] = best_seconds(whole, repeats=3)
    shutil.rmtree(WORK / "prepared", ignore_errors=True)  # What datasets has cached.
    [mapped] = best_seconds(partial(python, "-m", "benchmarks.bench_prepare", "datasets", GPT2, corpus()), repeats=1)
    work = f"The command on {MEGABYTES} MB, with GPT-2 known"
    yield Result(work, f"{ours:.1f} s", "datasets.map, with its start-up", f"{mapped:.1f} s", mapped / ours, 12)
    shutil.rmtree(FOLDER)
    shutil.rmtree(WORK / "prepared")
