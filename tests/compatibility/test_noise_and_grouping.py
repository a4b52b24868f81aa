"""Noise and grouped orders are part of what a run trains on. A change to any number here changes users' runs."""

import hashlib
import json

import pytest
from support import write_jsonl

import batchwright as bw

MASKED = bw.MaskedLM(0.3, mask_id=3, vocabulary_size=100, control_ids=[0])
SPANS = bw.SpanCorruption(0.3, 2, sentinel_ids=range(199, 99, -1), eos_id=1)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pinned")
    texts = [{"text": f"Line {n} has a few words, and more. " * (1 + n % 5)} for n in range(30)]
    return bw.prepare(write_jsonl(folder / "texts.jsonl", texts), folder / "store", tokenizer="bytes", workers=1)


def digest(data, objective):
    """Of a run that passes the end of an epoch."""
    loader = bw.Loader(data, 16, seed=7, steps=8, objective=objective)
    arrays = [batch[key].tolist() for batch in loader for key in ("input_ids", "labels")]
    return hashlib.sha256(json.dumps(arrays).encode()).hexdigest()[:16]


def test_the_noise_of_one_document():
    data = bw.pad(bw.from_tokens([range(10, 30)]))
    masked, spans = (bw.Loader(data, 1, objective=objective)[0] for objective in (MASKED, SPANS))
    assert masked["input_ids"][0].tolist() == [10, 3, 12, 3, 3, 15, 3, 17, 18, 19, 20, 21, 3, 23, 3, 25, 26, 3, 28, 29]
    assert spans["input_ids"][0].tolist() == [10, 11, 12, 13, 14, 15, 16, 199, 19, 20, 21, 22, 23, 198, 26, 197, 29]
    assert spans["labels"][0].tolist() == [199, 17, 18, 198, 24, 25, 197, 27, 28, 1]


def test_the_noise_and_the_grouping_of_whole_runs(store):
    packed, padded = bw.pack(store, 64), bw.pad(store)
    mixed = bw.mix({"a": packed, "b": packed}, weights={"a": 3, "b": 1})
    assert digest(padded, MASKED) == "255919c97c1cbb57"
    assert digest(mixed, MASKED) == "6b28bad19036aaba"
    assert digest(packed, bw.MaskedLM(whole_word=True, mask_id=3)) == "a57973196aeb8985"
    assert digest(padded, SPANS) == "26a24360f5d970c7"
    assert digest(mixed, SPANS) == "05b80ef28cf51277"
    assert digest(bw.pad(store, group_by_length=8), None) == "13498bbc7c6a0feb"
    assert (
        digest(bw.pad(bw.from_tokens([[n] * (1 + n % 97) for n in range(3000)]), group_by_length=True), None)
        == "5c2d9b4c9d8c51d9"
    )
