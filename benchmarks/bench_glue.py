"""`load_glue_split`, at first and again, against `datasets.map` with its cache: what neuralops' loader runs."""

import os
import shutil
import warnings

import datasets
import torch
from transformers import AutoTokenizer

from batchwright import glue
from benchmarks.harness import SHARED_DATA, SMOKE, WORK, Result, best_seconds

BERT, FOLDER = "google-bert/bert-base-uncased", WORK / "glue"
SIZES = (100,) if SMOKE else (872, 67_349)  # The rows of SST-2's validation and training splits.


def ours():
    return glue.load_glue_split("sst2", "train", BERT, base_path=FOLDER / "ours", strict=True)


def peer():
    split, tokenizer = datasets.load_from_disk(FOLDER / "peer/sst2")["train"], AutoTokenizer.from_pretrained(BERT)

    def tokenise(rows):
        return tokenizer(rows["sentence"], truncation=True, padding="max_length", max_length=128)

    split = split.map(tokenise, batched=True, remove_columns=["sentence", "idx"])
    return split.rename_column("label", "labels").with_format("torch")


def run():
    os.environ["BATCHWRIGHT_CACHE"] = str(FOLDER / "cache")
    warnings.simplefilter("ignore")
    sentences = glue.load_glue_local("sst2", SHARED_DATA / "glue")["train"]
    AutoTokenizer.from_pretrained(BERT)
    for rows in SIZES:
        shutil.rmtree(FOLDER, ignore_errors=True)
        split = sentences.select([row % len(sentences) for row in range(rows)])
        for name in ("ours", "peer"):
            datasets.DatasetDict(train=split).save_to_disk(FOLDER / name / "sst2")
        for when, repeats in (("for the first time", 1), ("again", 7)):
            own, other = best_seconds(ours, peer, repeats=repeats)
            work = f"Load a GLUE split of {rows:,} rows {when}"
            yield Result(work, f"{own * 1e3:,.0f} ms", "datasets.map", f"{other * 1e3:,.0f} ms", other / own, target=1)
        torch.testing.assert_close(ours()[:1000], peer()[:1000])
        # Or the peer's cache missed, and it was no cache hit that was timed.
        assert len(list(FOLDER.glob("peer/sst2/train/cache-*"))) == 1
    shutil.rmtree(FOLDER)
