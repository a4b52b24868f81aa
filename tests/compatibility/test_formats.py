"""Stores and states that earlier releases wrote must open whole, and give the same batches."""

import json
from itertools import islice
from pathlib import Path

import pytest

import batchwright as bw

FOLDERS = sorted(Path(__file__).parent.glob("format-*"))


def stores(folder):
    return {name: bw.open(folder / name) for name in ("text", "masked", "pairs")}


def loaders(folder):
    text, masked, pairs = stores(folder).values()
    sources = {"text": bw.pack(text, 16), "masked": bw.pack(masked, 16), "joined": bw.pack(text, 16, method="concat")}
    return {
        "mixture": bw.Loader(bw.mix(sources, weights={"text": 0.5, "masked": 0.3, "joined": 0.2}), 4, seed=7, steps=99),
        "epochs": bw.Loader(bw.pad(text, 16, side="left", overflow="split"), 3, seed=-1, shift=True),
        "windowed": bw.Loader(sources["text"], 2, shuffle=bw.WindowedShuffle(3, 2)),
        "pairs": bw.Loader(bw.pad(pairs, multiple_of=4), 2, shuffle=False),
    }


def as_lists(dicts):
    return [{key: values.tolist() for key, values in entry.items()} for entry in dicts]


def content(store):
    return {
        "fingerprint": store.fingerprint,
        "documents": as_lists(store),
        "origins": [[store.origin(index).file, store.origin(index).record] for index in range(len(store))],
        "skipped": [[bad.file, bad.record] for bad in store.skipped()],
        "tokens": store.stats["tokens"],
    }


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_released_stores_open_whole(folder):
    expected = json.loads((folder / "expected.json").read_text())["stores"]
    for name, store in stores(folder).items():
        store.verify()
        assert content(store) == expected[name]


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_released_states_resume_with_the_same_batches(folder):
    expected = json.loads((folder / "expected.json").read_text())["loaders"]
    for name, loader in loaders(folder).items():
        loader.load_state_dict(expected[name]["state"])
        assert as_lists(islice(loader, 3)) == expected[name]["batches"] != []


def test_a_released_format_is_there():
    assert FOLDERS
