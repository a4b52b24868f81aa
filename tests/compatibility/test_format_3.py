"""The stores and states of release 0.3 must open whole, and give the same batches."""

import json

import pytest
from compatibility import format_3
from compatibility.format_3 import FOLDER, JOBS, MEDIA

import batchwright as bw

EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED["stores"])
def test_a_store_opens_whole(name):
    (store := bw.open(FOLDER / name)).verify()
    assert format_3.content(store) == EXPECTED["stores"][name]


@pytest.mark.parametrize("name", MEDIA)
def test_a_store_keeps_its_pictures(name):
    assert format_3.media_of(bw.open(FOLDER / name)) == EXPECTED["media"][name]


@pytest.mark.parametrize("name", JOBS)
def test_the_same_job_gives_the_released_fingerprint(name, tmp_path):
    assert format_3.prepare(name, tmp_path).fingerprint == EXPECTED["stores"][name]["fingerprint"]


@pytest.mark.parametrize("name", EXPECTED["loaders"])
def test_a_state_resumes_with_the_same_batches(name):
    loader, expected = format_3.loaders(FOLDER)[name], EXPECTED["loaders"][name]
    loader.load_state_dict(expected["state"])
    assert format_3.batches_of(loader) == expected["batches"] != []
