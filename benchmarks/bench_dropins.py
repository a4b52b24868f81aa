"""CPU time of the small calls that tuners and gradient trainers make, against the last release."""

from benchmarks import released
from benchmarks.harness import SMOKE, Result

# The script prints their times in this order.
WORK = (
    "`MinMaxRandomDataset(500)`",
    "Samples from 512 tensors, at batch sizes 1, 4 and 16",
    "A gradient row with a trivial creator",
    "A cache hit, 1,000 values a side",
    "A cache hit, 1,000,000 values a side",
    "A cache hit, keyed on the weights of a six-layer BERT",
)

SCRIPT = """
import sys, tempfile, time
import torch, transformers
from batchwright import gradients, samples

torch.set_num_threads(1)
repeats = int(sys.argv[1])

def report(work, calls=1):
    work()
    times = []
    for _ in range(repeats):
        began = time.process_time()
        for _ in range(calls):
            work()
        times.append((time.process_time() - began) / calls)
    print(min(times))

configs = [samples.InputConfig((1, 8), (16, 32)), samples.InputConfig((4,), (64,))]
report(lambda: samples.MinMaxRandomDataset(500, configs, seed=0))
tensors = list(torch.zeros(512, 16))
report(lambda: list(samples.samples_generator(tensors, [1, 4, 16])))

def dataset(side, creator, **options):
    item = {"factual": side, "alternative": side, "label": 1, "text": "a"}
    return gradients.GradientTrainingDataset([item], creator, device="cpu", **options)

trivial = dataset(torch.ones(16), lambda side: side)
report(lambda: trivial[0], 1000)

ids = torch.arange(8)
sizes = {"vocab_size": 16, "hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 6}
bert = transformers.BertForMaskedLM(transformers.BertConfig(**sizes)).eval()
creators = [lambda side: torch.ones(1000), lambda side: torch.ones(10**6), gradients.ModelGradients(bert, "*.bias")]
for creator in creators:
    with tempfile.TemporaryDirectory() as folder:
        options = {"cache_dir": folder, "cache_key_fields": ["text"], "cache_version": 1}
        cached = dataset({"input_ids": ids, "labels": ids}, creator, **options)
        report(lambda: cached[0], 10)
        assert cached.cache_stats["misses"] <= 2 < cached.cache_stats["hits"]
"""


def run():
    repeats = [1 if SMOKE else 15]
    ours, theirs = released.least_of_both(SCRIPT, repeats, repeats)
    for work, own, other in zip(WORK, ours, theirs, strict=True):
        shown = [f"{seconds * 1e6:,.0f} µs" for seconds in (own, other)]
        yield Result(work, shown[0], released.NAME, shown[1], ratio=other / own, target=released.LEAST_RATIO)
