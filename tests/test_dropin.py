"""`dropin.install`, on a small package of our own that has the original's name and checks `isinstance`."""

import importlib
import sys

import pytest
import torch

import batchwright as bw
from batchwright import dropin, samples

PACKAGES = {path.partition(".")[0] for path in dropin._OURS}
FILES = {
    "__init__.py": "from aitune.torch.tuning import tune",
    "torch/__init__.py": "",
    "torch/dataloader.py": "class DataLoaderFactory: ...",
    "torch/tuning.py": "from .dataloader import DataLoaderFactory as F\ndef tune(x): return isinstance(x, F)",
}


@pytest.fixture(autouse=True)
def fresh_imports(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES]:
        del sys.modules[name]


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    (tmp_path / "aitune" / "torch").mkdir(parents=True)
    for name, text in FILES.items():
        (tmp_path / "aitune" / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)


def test_the_rest_of_the_package_uses_our_classes(stand_in):
    dropin.install("aitune")
    import aitune.torch.dataloader

    assert aitune.tune(samples.DataLoaderFactory([torch.ones(1)]))
    assert aitune.torch.dataloader is samples
    assert samples.__spec__.name == "batchwright.samples"
    finders = len(sys.meta_path)
    dropin.install("aitune")
    assert len(sys.meta_path) == finders


def test_too_late_a_call_is_an_error(stand_in):
    import aitune

    assert not aitune.tune(samples.DataLoaderFactory([torch.ones(1)]))
    with pytest.raises(bw.BatchwrightError, match="before the first import of aitune"):
        dropin.install("aitune")


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("aitune.torch.dataloader", "samples_generator"),
        ("gradiend.trainer.core.dataset", "PreComputedTrainingDataset"),
        ("neuralops.data.glue_loader", "load_glue_split"),
        ("stainedglass_core.huggingface.data.data_collator", "DataCollatorForStainedGlassSeq2Seq"),
        ("xlstm_jax.dataset.batch", "LLMBatch"),
        ("xlstm_jax.dataset.grain_transforms", "InferSegmentations"),
    ],
)
def test_each_path_works_without_its_package(path, name):
    package = path.partition(".")[0]
    dropin.install(package)
    assert getattr(importlib.import_module(path), name).__module__.startswith("batchwright.")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(f"{package}.other")


def test_an_unknown_package_is_refused():
    with pytest.raises(bw.ArgumentError, match="use one of 'aitune'"):
        dropin.install("torch")
