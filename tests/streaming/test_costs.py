"""What streaming fetches, and the plans and the cache that keep it small."""

import pickle
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import documents
from support.streaming import files_of, names_in, random_store, run_of, served

import batchwright as bw
from batchwright._engine.io.cache import cache_folder
from batchwright._engine.io.remote_arrays import RemoteArrays, RemoteFile
from batchwright._engine.rows import best_fit as plan

pytestmark = pytest.mark.slow

RELEASED = Path(__file__).parents[1] / "compatibility" / "release-0.1"


@pytest.fixture
def planned(local, tmp_path, monkeypatch):
    """A copy of the local store, with a saved plan for rows of 256."""
    monkeypatch.setattr(plan, "SAVE_ABOVE_DOCUMENTS", 0)
    bw.copy(local, tmp_path / "planned")
    bw.pack(store := bw.open(tmp_path / "planned"), 256)
    return store


def forbid_planning(monkeypatch):
    monkeypatch.setattr(plan, "best_fit", lambda *arguments: pytest.fail("the plan was made again"))


def asked(server, ending=""):
    """The size of each range that was asked for."""
    spans = [span[6:].split("-") for _, path, span in server.requests if span and path.endswith(ending)]
    return [int(last) + 1 - int(first) for first, last in spans]


@pytest.mark.filterwarnings("ignore:.*request for each document")
def test_by_range_each_rank_reads_only_its_rows_and_reports_it(tmp_path, monkeypatch):
    local = random_store(tmp_path / "store", 900, 700)
    with served(local.path) as server:
        for world_size in (1, 8):
            monkeypatch.setenv("BATCHWRIGHT_CACHE", str(tmp_path / f"cache of {world_size}"))
            server.requests.clear()
            data = bw.pack(bw.open(server.url, stream=True, cache_bytes=500_000), 2048)
            loader = bw.Loader(data, 8, steps=30, rank=0, world_size=world_size)
            delivered = 2 * sum(np.count_nonzero(batch["segment_ids"]) for batch in loader)
            traffic = loader.traffic()
            assert (traffic["requests"], traffic["retries"]) == (len(server.requests), 0)
            assert traffic["bytes"] == sum(asked(server)) + len(server.files["/manifest.json"])
            assert delivered < traffic["bytes"] < 4 * delivered
            assert traffic["seconds_waited"] > 0
    assert set(bw.Loader(bw.pack(local, 2048), 8).traffic().values()) == {0}


def test_neighbours_share_a_request(server):
    data = bw.pack(bw.open(server.url, stream=True), 2048, method="concat")
    batch = bw.Loader(data, 8, shuffle=False)[0]
    assert batch["segment_ids"].max() > 5 and asked(server, ".bin") == [2 * 8 * 2048 + 1024]


def test_later_batches_are_fetched_while_the_first_is_in_use(server):
    data = bw.pack(bw.open(server.url, stream=True, cache_bytes=0), 256, method="concat")
    fetched_ahead = threading.Event()
    first_block = "bytes=0-"

    def note(handler, body):
        if handler.path.endswith(".bin") and not handler.headers["Range"].startswith(first_block):
            fetched_ahead.set()

    server.fault = note
    batches = iter(bw.Loader(data, 8, shuffle=False))
    next(batches)
    assert fetched_ahead.wait(30)


def test_a_plan_travels_and_is_read_by_range(planned, tmp_path, monkeypatch):
    expected = run_of(bw.pack(planned, 256))
    forbid_planning(monkeypatch)
    bw.copy(planned, url := f"memory://{tmp_path}/a")
    bw.copy(bw.open(url, stream=True), onward := f"memory://{tmp_path}/b")
    bw.copy(bw.open(onward), tmp_path / "down")
    with served(tmp_path / "down") as server:
        data = bw.pack(bw.open(server.url, stream=True), 256)
        assert asked(server, ".offsets") == asked(server, "shared_documents") == []
        assert run_of(pickle.loads(pickle.dumps(data))) == expected


def test_a_plan_made_from_a_streamed_store_is_copied_to_it(local, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "SAVE_ABOVE_DOCUMENTS", 0)
    bw.copy(local, url := f"memory://{tmp_path}")
    store = bw.open(url, stream=True)
    expected = run_of(bw.pack(store, 256))
    bw.copy(store, url)
    shutil.rmtree(cache_folder())
    forbid_planning(monkeypatch)
    assert run_of(bw.pack(bw.open(url, stream=True), 256)) == expected


@pytest.mark.filterwarnings("ignore:.*no block checksums")
def test_a_released_stores_plan_without_sums_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "SAVE_ABOVE_DOCUMENTS", 0)
    shutil.copytree(RELEASED / "text", tmp_path / "old")
    expected = run_of(bw.pack(bw.open(tmp_path / "old"), 8))
    assert [path.unlink() for path in (tmp_path / "old").glob("build-*/plans/*/*.sums")]
    with served(tmp_path / "old") as server:
        assert run_of(bw.pack(bw.open(server.url, stream=True), 8)) == expected


def test_a_damaged_plan_is_neither_used_nor_copied(planned, tmp_path):
    [path] = planned.path.glob("build-*/plans/*/shared_documents")
    path.write_bytes(path.read_bytes()[::-1])
    with served(planned.path) as server, pytest.raises(bw.BatchwrightError, match="shared_documents does not match"):
        run_of(bw.pack(bw.open(server.url, stream=True), 256))
    with pytest.warns(bw.BatchwrightWarning, match="was not copied"):
        bw.copy(planned, tmp_path / "copy")
    assert not [name for name in files_of(tmp_path / "copy") if "plans" in name]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["chat", "preference"])
def test_copy_adds_checksums_to_a_released_store(tmp_path, kind):
    local = bw.open(RELEASED / kind)
    shutil.copytree(local.path, in_place := tmp_path / "in place")
    for _ in range(2):
        bw.copy(local, tmp_path / "new")
        bw.copy(bw.open(in_place), in_place)
    for folder in (tmp_path / "new", in_place):
        bw.open(folder).verify()
        with served(folder) as server:
            store = bw.open(server.url, stream=True, cache_bytes=0)
            assert run_of(bw.pad(store)) == run_of(bw.pad(local))
            name = names_in(server, "input_ids.bin")[0]
            server.files[name] = server.files[name][::-1]
            with pytest.raises(bw.BatchwrightError, match="does not match its checksum"):
                store[0]


def test_an_unusable_cache_only_costs_requests(local, server, monkeypatch):
    monkeypatch.setenv("BATCHWRIGHT_CACHE", str(local.path / "manifest.json"))
    with pytest.warns(bw.BatchwrightWarning, match="Set BATCHWRIGHT_CACHE"):
        assert documents(bw.open(server.url, stream=True)[:3]) == documents(local[:3])


class ArraysInMemory(RemoteArrays):
    def __init__(self, arrays):
        files = [RemoteFile("", array.nbytes, "") for array in arrays]
        super().__init__(SimpleNamespace(is_chunked=lambda: False), files, np.dtype("<i8"), is_lookup=True)
        self.arrays, self.rounds = arrays, 0

    def take(self, numbers, indices):
        self.rounds += 1
        return np.array([self.arrays[number][index] for number, index in zip(numbers, indices, strict=True)], np.int64)


@settings(max_examples=40)
@given(st.lists(st.integers(1, 30_000), min_size=1, max_size=3), st.floats(0, 6), st.integers(0, 99))
def test_searching_agrees_with_numpy_however_uneven_the_values(sizes, spread, seed):
    random = np.random.default_rng(seed)
    arrays = [random.lognormal(0, spread, size).astype(np.int64).cumsum() for size in sizes]
    numbers = random.integers(0, len(arrays), 30)
    bounds = np.array([random.choice(arrays[number][[0, -1, random.integers(sizes[number])]]) for number in numbers])
    bounds += random.integers(-1, 2, 30)
    remote = ArraysInMemory(arrays)
    expected = [arrays[number].searchsorted(bound, "right") - 1 for number, bound in zip(numbers, bounds, strict=True)]
    assert remote.last_at_most(numbers, bounds).tolist() == expected
    assert remote.rounds < 30
