"""`update=True` after a tenth more files, against a fresh build of them all. Each is a whole command."""

import os
import shutil
import subprocess
import sys

import batchwright as bw
from benchmarks.corpus import MEGABYTES, corpus
from benchmarks.harness import WORK, Result, best_seconds

GPT2 = "openai-community/gpt2"
FOLDER = WORK / "update"
OLD_FILES = 10


def prepare(out, *flags):
    command = ["prepare", FOLDER / "in", "--tokenizer", GPT2, "--out", FOLDER / out, "--quiet", *flags]
    subprocess.run([sys.executable, "-W", "ignore", "-m", "batchwright", *command], check=True)


def reset():
    for out in ("updated", "fresh"):
        shutil.rmtree(FOLDER / out, ignore_errors=True)
    shutil.copytree(FOLDER / "old", FOLDER / "updated", copy_function=os.link)


def run():
    shutil.rmtree(FOLDER, ignore_errors=True)
    (FOLDER / "in").mkdir(parents=True)
    # Repeated text helps the fresh build, whose workers cache words, and not the update.
    for number in range(OLD_FILES):
        (FOLDER / "in" / f"{number}0.jsonl").hardlink_to(corpus())
    prepare("old")
    (FOLDER / "in" / "45.jsonl").hardlink_to(corpus())
    _, update, fresh = best_seconds(reset, lambda: prepare("updated", "--update"), lambda: prepare("fresh"), repeats=3)
    assert bw.open(FOLDER / "updated").fingerprint == bw.open(FOLDER / "fresh").fingerprint
    shutil.rmtree(FOLDER)
    work = f"Update of {OLD_FILES * MEGABYTES:,} MB with a tenth more files"
    yield Result(work, f"{update:.1f} s", "a fresh build", f"{fresh:.1f} s", fresh / update, 4)
