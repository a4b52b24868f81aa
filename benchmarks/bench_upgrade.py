"""`prepare` on plain JSON Lines and on chats, beside the last release. Loading the tokenizer is not timed."""

import json
import shutil

from benchmarks import released
from benchmarks.bench_startup import GPT2, SMOL
from benchmarks.corpus import MEGABYTES, corpus
from benchmarks.harness import SMOKE, WORK, Result

FOLDER = WORK / "upgrade"
CHATS = 200 if SMOKE else 10_000
SCRIPT = """
import shutil, sys, time, warnings
from transformers import AutoTokenizer
import batchwright as bw

warnings.simplefilter("ignore")
out, *jobs = sys.argv[1:]
for file, name in zip(jobs[::2], jobs[1::2]):
    tokenizer, times = AutoTokenizer.from_pretrained(name), []
    for _ in range(2):
        shutil.rmtree(out, ignore_errors=True)
        began = time.perf_counter()
        store = bw.prepare(file, out, tokenizer=tokenizer, quiet=True)
        times.append(time.perf_counter() - began)
    print(min(times), int(store.fingerprint[:12], 16))
"""


def write_chats():
    texts = [json.loads(line)["text"] for line in corpus().read_bytes().splitlines()[:CHATS]]
    chats = (
        [{"role": "user", "content": text[:300]}, {"role": "assistant", "content": text[300:1200]}] for text in texts
    )
    (FOLDER / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return FOLDER / "chats.jsonl"


def run():
    FOLDER.mkdir(parents=True, exist_ok=True)
    arguments = FOLDER / "store", corpus(), GPT2, write_chats(), SMOL
    ours, theirs = released.least_of_both(SCRIPT, arguments, arguments, repeats=1)
    assert ours[1::2] == theirs[1::2], "the fingerprints differ"
    works = f"prepare, GPT-2, {MEGABYTES} MB of JSON Lines", f"prepare, {CHATS:,} chats"
    for work, own, peer in zip(works, ours[::2], theirs[::2], strict=True):
        yield Result(work, f"{own:.2f} s", released.NAME, f"{peer:.2f} s", peer / own, released.LEAST_RATIO)
    shutil.rmtree(FOLDER)
