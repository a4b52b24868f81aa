import functools
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", AWS_EC2_METADATA_DISABLED="true", JAX_PLATFORMS="cpu")
# Tests run two at a time, and tiny models only lose by threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
for _name in ("RANK", "WORLD_SIZE"):
    os.environ.pop(_name, None)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("BATCHWRIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public data sets, which is no part of the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the public data sets in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def hub_tokenizer():
    """Load a tokenizer by name, once. Tests share it, so copy it before changing it."""
    from transformers import AutoTokenizer

    return functools.cache(AutoTokenizer.from_pretrained)
