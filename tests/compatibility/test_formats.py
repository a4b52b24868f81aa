"""Stores and states that earlier releases wrote must open whole, and give the same batches."""

import json
import shutil
import warnings
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from compatibility import format_2

import batchwright as bw

FOLDERS = [Path(__file__).with_name(name) for name in ("format-1", "format-2")]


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
    return [{key: np.asarray(values).tolist() for key, values in entry.items()} for entry in dicts]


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
    for name in expected:
        (store := bw.open(folder / name)).verify()
        assert content(store) == expected[name]


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_released_states_resume_with_the_same_batches(folder):
    expected = json.loads((folder / "expected.json").read_text())["loaders"]
    made = loaders(folder) | (format_2.new_loaders(folder) if folder == format_2.FOLDER else {})
    assert made.keys() == expected.keys()
    for name, loader in made.items():
        loader.load_state_dict(expected[name]["state"])
        assert as_lists(islice(loader, 3)) == expected[name]["batches"] != []


def test_views_hold_the_released_documents():
    expected = json.loads((format_2.FOLDER / "expected.json").read_text())["views"]
    assert {name: format_2.records_of(view) for name, view in format_2.views(format_2.FOLDER).items()} == expected


@pytest.mark.parametrize("name", format_2.JOBS)
def test_overwrite_makes_a_store_of_format_2_again(name, tmp_path):
    shutil.copytree(format_2.FOLDER / name, tmp_path / name)
    with pytest.raises(bw.StoreError, match=r"earlier release.*overwrite=True"):
        format_2.prepare(name, tmp_path)
    records, options = format_2.JOBS[name]
    with warnings.catch_warnings(action="ignore"):
        fresh = bw.prepare(records, tmp_path / name, tokenizer="bytes", quiet=True, overwrite=True, **options)
        assert format_2.prepare(name, tmp_path).fingerprint == fresh.fingerprint
    assert content(fresh) == content(bw.open(format_2.FOLDER / name))
