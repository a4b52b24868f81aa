import functools
import gc
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", AWS_EC2_METADATA_DISABLED="true", JAX_PLATFORMS="cpu")
# Tests run two at a time, and tiny models only lose by threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
_STARTUP = str(Path(__file__).parent / "support" / "startup")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
for _name in ("RANK", "WORLD_SIZE"):
    os.environ.pop(_name, None)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


# The files that take longest, which start first so that none is left to run alone at the end.
_SLOW_FILES = {
    "test_distributed.py",
    "test_grain_pipelines.py",
    "test_processes.py",
    "test_ray.py",
    "test_trainer_tasks.py",
    "test_whole_runs.py",
    "test_write_boundaries.py",
}


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in _SLOW_FILES)
    gc.freeze()  # Or every full collection would pass over all of torch, JAX and transformers.


@pytest.fixture(scope="session")
def caches(tmp_path_factory):
    return tmp_path_factory.mktemp("caches")


@pytest.fixture(autouse=True)
def private_cache(caches, monkeypatch):
    folder = Path(tempfile.mkdtemp(dir=caches))
    for kind in ("tables", "tokenizers"):  # They are keyed by content, and slow to build.
        (caches / kind).mkdir(exist_ok=True)
        (folder / kind).symlink_to(caches / kind)
    monkeypatch.setenv("BATCHWRIGHT_CACHE", str(folder))


@pytest.fixture(autouse=True, scope="session")
def no_waiting_for_the_disk():
    """Only a power cut could show the difference."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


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

    load = functools.cache(AutoTokenizer.from_pretrained)

    def as_loaded(name, **options):
        tokenizer = load(name, **options)
        # A call with padding or truncation leaves that setting in the backend, for whichever test comes next.
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            backend.no_padding()
            backend.no_truncation()
        return tokenizer

    return as_loaded


@pytest.fixture(scope="module")
def s3_options():
    """The storage options of a real S3 server on loopback."""
    from support.s3 import s3_server

    with s3_server() as options:
        yield options


@pytest.fixture
def s3(s3_options):
    import fsspec

    return fsspec.filesystem("s3", **s3_options, use_listings_cache=False)
