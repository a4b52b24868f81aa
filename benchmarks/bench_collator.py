"""The masked collator against transformers' `DataCollatorForSeq2Seq`, and the speed of `InferSegmentations`."""

import warnings

import numpy as np
import torch
from transformers import AutoTokenizer, DataCollatorForSeq2Seq

from batchwright.seq2seq import DataCollatorForStainedGlassSeq2Seq
from batchwright.transforms import InferSegmentations
from benchmarks.harness import SMOKE, Result, best_seconds

ROWS, BATCHES = 32, 2 if SMOKE else 50
CONTAINERS = {"lists": np.ndarray.tolist, "arrays": np.array, "tensors": torch.tensor}


def collating(tokenizer, container):
    random, convert = np.random.default_rng(0), CONTAINERS[container]
    batches = []
    for _ in range(BATCHES):
        rows = [random.integers(0, len(tokenizer), length) for length in random.integers(20, 501, ROWS)]
        batches.append([{"input_ids": convert(row), "labels": convert(row)} for row in rows])
    ours, peer = DataCollatorForStainedGlassSeq2Seq(tokenizer), DataCollatorForSeq2Seq(tokenizer)
    for batch in batches:
        torch.testing.assert_close(ours(batch), dict(peer(batch)))

    def one_pass(collator):
        for batch in batches:
            collator(batch)

    our_time, peer_time = best_seconds(lambda: one_pass(ours), lambda: one_pass(peer))
    return Result(
        f"Collate {ROWS} rows of 20 to 500 tokens with labels, from {container}",
        f"{BATCHES / our_time:,.0f} batches/s",
        "transformers DataCollatorForSeq2Seq",
        f"{BATCHES / peer_time:,.0f} batches/s",
        peer_time / our_time,
        target=10,
    )


def segments_by_loop(inputs, eod):
    numbers, positions = np.empty(inputs.shape, np.int64), np.empty(inputs.shape, np.int32)
    for row, tokens in enumerate(inputs):
        starts = [0, *(np.flatnonzero(tokens[1:] == eod) + 1).tolist(), len(tokens)]
        for number in range(1, len(starts)):
            start, stop = starts[number - 1], starts[number]
            numbers[row, start:stop], positions[row, start:stop] = number, np.arange(stop - start)
    return numbers, positions


def segmenting():
    # One token in 256 is EOD.
    inputs = np.random.default_rng(0).integers(0, 256, (ROWS, 2048), np.int32)
    data = {"inputs": inputs, "inputs_segmentation": np.ones_like(inputs), "targets_segmentation": np.ones_like(inputs)}
    transform = InferSegmentations(0)
    found, expected = transform.map(dict(data)), segments_by_loop(inputs, 0)
    np.testing.assert_array_equal([found["inputs_segmentation"], found["inputs_position"]], expected)
    (seconds,) = best_seconds(lambda: transform.map(dict(data)), repeats=50)
    return Result(f"InferSegmentations on {ROWS} rows of 2,048 tokens", f"{inputs.size / seconds / 1e6:,.0f}M tokens/s")


def run():
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    with warnings.catch_warnings():
        # The peer warns of its own slow conversion.
        warnings.filterwarnings("ignore", "Creating a tensor from a list")
        results = [collating(tokenizer, container) for container in CONTAINERS]
    yield from results
    yield segmenting()
