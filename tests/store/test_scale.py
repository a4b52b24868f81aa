"""Saved plans, many shards, offsets past 32 bits, and sharing a store among processes."""

import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import documents, run_python
from support.faults import manifest, namespace, prepare, write_corpus
from support.sparse import BUILD, write_sparse_store

import batchwright as bw
from batchwright._engine.io import arrays as saved_arrays
from batchwright._engine.rows import best_fit as plan


@pytest.fixture
def store(tmp_path, monkeypatch):
    """A small store whose plans are saved."""
    monkeypatch.setattr(plan, "SAVE_ABOVE_DOCUMENTS", 0)
    write_corpus(tmp_path / "in.jsonl", 60)
    return prepare(tmp_path / "in.jsonl", tmp_path / "store")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Two groups of documents, which is enough for a saved plan."""
    lengths = np.arange(2**20 + 999) * 7919 % 3000 + 1
    return write_sparse_store(tmp_path_factory.mktemp("large"), np.array_split(lengths, 3))


def rows(data, size=4):
    return [batch["input_ids"].tolist() for batch in bw.Loader(data, size)]


def plans_folder(store):
    return store.path / manifest(store)["folder"] / "plans"


def plans(store):
    return list(plans_folder(store).glob("[!.]*"))


def test_a_saved_plan_is_the_plan_in_memory_and_is_made_once(store, monkeypatch):
    expected = rows(bw.pack(bw.from_tokens(documents(store), pad_id=257), 30))
    assert rows(bw.pack(store, 30)) == expected
    bw.pack(store, 31)
    with pytest.raises(bw.BatchwrightError, match="exceed the row length"):
        bw.pack(store, 30, overflow="error")
    assert len(plans(store)) == 2
    monkeypatch.setattr(plan, "best_fit", None)
    assert rows(bw.pack(bw.open(store.path), 30)) == expected


@pytest.mark.parametrize("name", ["index.json", "shared_documents", "accounts"])
@pytest.mark.parametrize("content", [None, b"", b"{}", b"12345678"])
def test_a_damaged_plan_is_made_again(store, name, content):
    expected = rows(bw.pack(store, 30))
    path = plans(store)[0] / name
    path.unlink() if content is None else path.write_bytes(content)
    assert rows(bw.pack(store, 30)) == expected
    store.verify()


def test_a_flipped_byte_in_a_plan_fails_at_verify(store):
    bw.pack(store, 30)
    path = plans(store)[0] / "shared_documents"
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(bw.BatchwrightError, match=r"saved plan .* Delete that folder"):
        store.verify()


def test_a_killed_writers_remains_are_removed(store):
    bw.pack(store, 30)
    [folder] = plans(store)
    remains = folder.rename(folder.with_name(f".{folder.name}.0123456789ab.partial"))
    bw.pack(store, 30)
    assert plans(store) == [folder] and not remains.exists()


def test_plans_follow_no_link_out_of_the_store(store, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    plans_folder(store).symlink_to(tmp_path / "elsewhere")
    assert rows(bw.pack(store, 30))
    assert not list((tmp_path / "elsewhere").iterdir())


def test_a_pickled_dataset_finds_its_plan_or_makes_it_again(store):
    data = bw.pack(store, 30)
    expected, pickled = rows(data), pickle.dumps(data)
    assert b"shared_documents" not in pickled and len(pickled) < 1500
    shutil.rmtree(plans_folder(store))
    assert rows(pickle.loads(pickled)) == expected


RANK_SCRIPT = """
import sys, batchwright as bw
def note_planning(event, arguments):
    if event == "os.mkdir" and str(arguments[0]).endswith(".partial"):
        print("planned")
sys.addaudithook(note_planning)
store = bw.open(sys.argv[1])
print(",".join(str(piece["document"]) for piece in bw.Loader(bw.pack(store, 2048), 8).explain(1000)))
"""


@pytest.mark.slow
def test_of_racing_ranks_one_plans(large):
    with ThreadPoolExecutor(3) as threads:
        words = "".join(threads.map(lambda _: run_python("-c", RANK_SCRIPT, large).stdout, range(3))).split()
    assert words.count("planned") == 1
    assert len(words) == 4 and len(set(words)) == 2


def test_racing_writers_need_no_lock(tmp_path, monkeypatch):
    """Some network file systems lock only within one machine."""
    monkeypatch.setattr(saved_arrays, "file_lock", lambda path: nullcontext())

    def overtaken():
        yield {"a": np.arange(3)}
        saved_arrays.SavedArrays([tmp_path / "plan"], ["a"], lambda: [{"a": np.arange(3)}])

    assert saved_arrays.SavedArrays([tmp_path / "plan"], ["a"], overtaken).whole("a").tolist() == [0, 1, 2]
    assert list(tmp_path.iterdir()) == [tmp_path / "plan"]


@pytest.mark.parametrize("name", ["shared_documents", "shared_offsets", "long_documents", "long_offsets"])
@pytest.mark.parametrize("is_released", [False, True])
def test_a_zeroed_page_of_a_plan_is_noticed_before_a_wrong_batch(tmp_path, monkeypatch, name, is_released):
    monkeypatch.setattr(plan, "SAVE_ABOVE_DOCUMENTS", 0)
    bw.copy(bw.from_tokens([[n] * (1 + n % 23) for n in range(6000)]), tmp_path)
    expected = rows(bw.pack(store := bw.open(tmp_path), 16), 64)
    [folder] = plans(store)
    with (folder / name).open("r+b") as file:
        file.seek(4096)
        file.write(bytes(4096))
    for sums in folder.glob("*.sums") if is_released else ():
        sums.unlink()
    with nullcontext() if is_released else pytest.warns(bw.BatchwrightWarning, match="damaged, and is made again"):
        assert rows(bw.pack(store, 16), 64) == expected
    store.verify()


READ_ONLY_SCRIPT = """
import os, batchwright as bw
from batchwright._engine.rows import best_fit as plan
plan.SAVE_ABOVE_DOCUMENTS = 0
assert not os.access("store", os.W_OK)
store = bw.prepare("in.jsonl", "store", tokenizer="bytes")
store.verify()
print([batch["input_ids"].tolist() for batch in bw.Loader(bw.pack(store, 30), 4)])
"""


@pytest.mark.parametrize("cache", ["cache", "store/cache"], ids=["writable cache", "read-only cache"])
@pytest.mark.slow
def test_a_read_only_store(store, tmp_path, cache):
    # Root ignores permissions, except in a user namespace.
    if (sandbox := namespace("--user") if os.geteuid() == 0 else []) is None:
        pytest.skip("needs a user whom permissions bind")
    folders = [store.path, store.path / manifest(store)["folder"]]
    (folders[1] / "job.json").touch()  # As if tidying had been cut short.
    try:
        for folder in folders:
            folder.chmod(0o555)
        command = [*sandbox, sys.executable, "-c", READ_ONLY_SCRIPT]
        environment = os.environ | {"BATCHWRIGHT_CACHE": cache}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    finally:
        for folder in folders:
            folder.chmod(0o755)
    assert result.returncode == 0, result.stderr
    assert not plans(store)
    assert len(list((tmp_path / cache).glob("plans/[!.]*"))) == (cache == "cache")
    assert result.stdout.strip() == str(rows(bw.pack(store, 30)))


MANY_SHARDS_SCRIPT = """
import resource, sys, numpy as np, batchwright as bw
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
store = bw.open(sys.argv[1])
for data in (bw.pack(store, 16), bw.pack(store, 16, method="concat")):
    print(sum(np.count_nonzero(batch["segment_ids"]) for batch in bw.Loader(data, 512)))
"""


@pytest.mark.slow
def test_1000_shards_under_256_descriptors(tmp_path):
    write_sparse_store(tmp_path, [[3, 7]] * 1000)
    assert run_python("-c", MANY_SHARDS_SCRIPT, tmp_path).stdout.split() == ["10000"] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_maps_are_bounded_and_end_with_their_store(store, monkeypatch):
    def maps():
        return Path("/proc/self/maps").read_text().count(str(store.path))

    expected = documents(bw.open(store.path))
    assert maps() == 0
    monkeypatch.setattr(saved_arrays, "MAX_MAPS", 3)
    monkeypatch.setattr(saved_arrays, "_mapped", type(saved_arrays._mapped)())
    assert documents(store) == documents(store) == expected
    assert maps() == 3


@pytest.mark.parametrize("method", ["best_fit", "concat", "pad"])
def test_offsets_past_32_bits(tmp_path, method):
    write_sparse_store(tmp_path, [[5], [2**31, 2**31 + 2**20 - 5, 4]])
    with (tmp_path / BUILD / "s1.input_ids.bin").open("r+b") as file:
        file.seek(-8, os.SEEK_END)
        assert file.tell() > 2**33
        file.write(np.array([6, 7, 8, 9], "<u2").tobytes())
    store, length = bw.open(tmp_path), 2**20
    assert store[3]["input_ids"].tolist() == [6, 7, 8, 9]
    data = bw.pad(store, length, overflow="split") if method == "pad" else bw.pack(store, length, method=method)
    assert data.stats["tokens"] == 2**32 + 2**20 + 4
    [row] = [own["row"] for own in bw.Loader(data, len(data), shuffle=False).explain(0) if own["document"] == 3]
    ids = bw.Loader(data, 1, shuffle=False)[row]["input_ids"]
    assert ids[ids > 0].tolist() == [6, 7, 8, 9]


KILLED_PLANNER_SCRIPT = """
import sys, batchwright as bw
def wait_in_mid_plan(event, arguments):
    if event == "open" and ".partial/" in str(arguments[0]):
        print("planning", flush=True)
        input()
store = bw.open(sys.argv[1])
sys.addaudithook(wait_in_mid_plan)
bw.pack(store, 4096)
"""


@pytest.mark.slow
def test_a_rank_that_is_killed_while_it_plans_blocks_nobody(large):
    command = [sys.executable, "-c", KILLED_PLANNER_SCRIPT, large]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as planner:
        assert planner.stdout.readline() == b"planning\n"
        planner.kill()
    script = "import sys, batchwright as bw; print(bw.pack(bw.open(sys.argv[1]), 4096).stats['tokens'])"
    assert int(run_python("-c", script, large, timeout=120).stdout) == bw.open(large).stats["tokens"]
    assert not list(large.rglob("*.partial"))


FORK_SCRIPT = """
import os, sys, psutil, batchwright as bw
def private():
    return sum(entry.private_dirty for entry in psutil.Process().memory_maps() if "build-" not in entry.path)
store = bw.open(sys.argv[1])
data = bw.pack(store, 2048)
from batchwright import Loader, pad  # Or the worker would import them.
if os.fork() == 0:
    before = private()
    for batch in Loader(pad(store, 1, overflow="truncate"), 1024, steps=60):
        pass
    for batch in Loader(data, 8, steps=50):
        pass
    print(private() - before, flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.skipif(not psutil.LINUX, reason="needs Linux's account of memory")
@pytest.mark.slow
def test_a_forked_worker_copies_nothing_for_each_document(large):
    # With a moving threshold, glibc may keep tens of MB of freed arrays, depending on what lies behind them.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}
    # Reading at random would copy most pages of a million Python objects, which take more than 100 MB.
    assert int(run_python("-c", FORK_SCRIPT, large, env=environment).stdout) < 40e6


@pytest.mark.parametrize("size", [1, 7, 64, 1000, 1003])
def test_the_windowed_shuffle_gives_every_row_once_and_stays_in_its_windows(size):
    data = bw.pad(bw.from_tokens(np.arange(size)[:, None]))
    loader = bw.Loader(data, size, steps=2, shuffle=bw.WindowedShuffle(block_rows=10, window_blocks=4))
    epochs = [batch["input_ids"][:, 0] for batch in loader]
    for order in epochs:
        assert sorted(order) == list(range(size))
        assert all(len(set(order[start : start + 40] // 10)) <= 4 for start in range(0, size, 40))
    if size >= 1000:
        assert set(epochs[0][:40]) != set(epochs[1][:40])
        assert np.ptp(epochs[0][:200]) > size / 2
        assert np.mean(np.diff(epochs[0] // 10) != 0) > 0.6
