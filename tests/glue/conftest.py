import datasets
import pytest
from contracts import replay

from batchwright import glue


class StandInHub:
    """Takes the place of `datasets.load_dataset`. It holds nothing until a test fills `data`."""

    def __init__(self):
        self.calls, self.data = [], {}

    def __call__(self, path, name):
        self.calls.append((path, name))
        if (path, name) not in self.data:
            raise ConnectionError(f"cannot reach {path}")
        return self.data[path, name]


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """Every test runs in an empty folder, whose `local` is GLUE_LOCAL_DIR, and cannot reach the real hub's data."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(glue, "GLUE_LOCAL_DIR", tmp_path / "local")
    monkeypatch.setattr(datasets, "load_dataset", stand_in := StandInHub())
    return stand_in


@pytest.fixture
def words():
    """The folder of a tokenizer of 22 words, which marks pairs and pads."""
    return replay.tokenizer_dir({"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "wrap": True})
