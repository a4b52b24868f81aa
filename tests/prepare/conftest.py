import os

import pytest


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """These tests write thousands of tiny shards, and none of them cuts the power."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
