"""Input statistics of DistilBERT over SST-2: length-sorted, dynamically padded batches against rows padded to 128."""

import torch
from transformers import AutoModelForSequenceClassification

from batchwright import calibration, glue
from benchmarks.harness import SHARED_DATA, SMOKE, Result, best_seconds

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES, BATCH_SIZE = (4, 2) if SMOKE else (256, 16)


def run():
    model = AutoModelForSequenceClassification.from_pretrained(MODEL)
    # Without the folder, the split comes from the hub.
    store = glue.load_glue_store("sst2", MODEL, "train", base_path=SHARED_DATA / "glue")
    rows = calibration.sample_documents(store, SENTENCES)
    results = {}

    def dynamic():
        results["dynamic"] = calibration.collect_covariance(model, rows.batches(BATCH_SIZE))

    def fixed():
        results["fixed"] = calibration.collect_covariance(model, rows.batches(BATCH_SIZE, sort=False, width=128))

    ours, peer = best_seconds(dynamic, fixed, repeats=2)
    assert results["dynamic"].keys() == results["fixed"].keys()
    for name, got in results["dynamic"].items():
        want = results["fixed"][name]
        error = torch.dist(got.second_moment, want.second_moment) / want.second_moment.norm()
        assert got.count == want.count and error < 1e-4, (name, error)
    yield Result(
        f"Input covariance of DistilBERT, {SENTENCES} SST-2 training sentences in batches of {BATCH_SIZE}",
        f"{ours:.2f} s",
        "rows padded to 128",
        f"{peer:.2f} s",
        ratio=peer / ours,
        target=3,
    )
