import pytest
from support.streaming import random_store, served

from batchwright._engine.io import http


@pytest.fixture(scope="session")
def local(tmp_path_factory):
    return random_store(tmp_path_factory.mktemp("streamed") / "text", 1200, 150)


@pytest.fixture
def server(local):
    with served(local.path) as running:
        yield running


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(http, "_FIRST_PAUSE", 0.002)
    monkeypatch.setenv("BATCHWRIGHT_RETRIES", "3")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
