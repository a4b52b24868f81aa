"""Reading in cached chunks: what it fetches, when it is chosen, and what it survives. Chunks are 1/16 of their size."""

import errno
import itertools
import multiprocessing
import os
import re
import signal
import threading
import warnings
from contextlib import suppress

import numpy as np
import pytest
import xxhash
from support.streaming import names_in

import batchwright as bw
from batchwright._engine.io import cache as chunk_cache
from batchwright._engine.io.cache import ChunkCache, cache_folder, chunk_name

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::batchwright.BatchwrightWarning", "ignore:.*fork")]
FORK = multiprocessing.get_context("fork")
STORE_BYTES, BLOCK_TOKENS, ROW = 2**24, 2**17, 1024
EIGHTH = STORE_BYTES // 8
WINDOWS = bw.BlockShuffle(window_blocks=2)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    random = np.random.default_rng(0)
    borders = np.unique(random.integers(1, STORE_BYTES // 2, STORE_BYTES // 1400))
    documents = np.split(random.integers(0, 50_000, STORE_BYTES // 2, np.uint16), borders)
    bw.copy(bw.from_tokens(documents), folder := tmp_path_factory.mktemp("chunks") / "store")
    return bw.open(folder)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunk_cache, "CHUNK_BYTES", 2**15)
    monkeypatch.setattr(chunk_cache, "_MAP_ABOVE_BYTES", 2**12)
    monkeypatch.setattr(chunk_cache, "LOOKUP_CHUNK_BYTES", 2**12)


def in_blocks(store, **options):
    return bw.pack(store, ROW, block_tokens=BLOCK_TOKENS, **options)


def staged(store):
    sources = {name: in_blocks(store[first : first + len(store) // 2]) for name, first in (("a", 0), ("b", 5900))}
    return bw.mix(sources, stages=[bw.Stage({"a": 7, "b": 1}, rows=4096), bw.Stage({"a": 1, "b": 7})])


def digests(data, size=32, each=lambda: None, **options):
    found = []
    for batch in bw.Loader(data, size, **options):
        found.append(xxhash.xxh3_64_digest(batch["input_ids"].tobytes()))
        each()
    return found


def fetched(server):
    spans = (span[6:].split("-") for _, _, span in server.requests if span)
    return sum(int(last) + 1 - int(first) for first, last in spans)


def bytes_on_disk():
    """Of the files that were there both before and after they were measured, so that no chunk counts with its heir."""
    sizes = {}
    for path in list(cache_folder().glob("chunks/*")):
        with suppress(FileNotFoundError):
            sizes[path] = path.stat().st_size
    return sum(size for path, size in sizes.items() if path.exists())


def test_a_store_that_fits_is_fetched_once_and_kept(local, server):
    expected = digests(bw.pack(local, ROW))
    assert digests(bw.pack(bw.open(server.url, stream=True), ROW)) == expected
    assert fetched(server) < 1.05 * STORE_BYTES and len(server.requests) < 700
    data = bw.pack(bw.open(server.url, stream=True), ROW)
    server.requests.clear()
    assert digests(data) == expected and server.requests == []


@pytest.mark.parametrize(
    ("rows", "shuffle", "cache_bytes"),
    [
        (in_blocks, WINDOWS, EIGHTH),
        (lambda store: in_blocks(store, method="concat"), WINDOWS, EIGHTH),
        (lambda store: in_blocks(store.split(0.02)[0], seed=1), WINDOWS, EIGHTH),
        (lambda store: bw.pack(store, ROW, method="concat"), False, EIGHTH),
        (staged, WINDOWS, 2 * EIGHTH),
    ],
    ids=["best fit", "concat", "view", "in order", "stages"],
)
def test_a_larger_store_is_fetched_about_once_within_the_limit(local, server, rows, shuffle, cache_bytes):
    sizes, options = [], {"shuffle": shuffle, "steps": 250}
    data = rows(bw.open(server.url, stream=True, cache_bytes=cache_bytes))
    found = digests(data, each=lambda: sizes.append(bytes_on_disk()), **options)
    assert found == digests(rows(local), **options)
    assert fetched(server) < 1.3 * STORE_BYTES and len(server.requests) < 900
    assert cache_bytes / 2 < max(sizes) <= cache_bytes


@pytest.mark.parametrize("workers", [0, 2])
def test_objectives_workers_and_ranks_after_a_resume(local, server, workers):
    runs = []
    for store in (local, bw.open(server.url, stream=True, cache_bytes=STORE_BYTES * (1 + workers) // 2)):
        options = {"shuffle": WINDOWS, "objective": bw.MaskedLM(mask_id=7, random_share=0), "rank": 1, "world_size": 3}
        loader = bw.Loader(in_blocks(store), 6, steps=10**6 + 20, workers=0 if store is local else workers, **options)
        loader.seek(10**6)
        runs.append([batch["labels"].tolist() for batch in loader])
    assert runs[0] == runs[1]


def test_ranks_on_one_machine_share_each_download(local, server):
    results, barrier = FORK.Queue(), FORK.Barrier(4, timeout=60)

    def run(rank):
        data = in_blocks(bw.open(server.url, stream=True, cache_bytes=EIGHTH))
        results.put((rank, digests(data, 64, barrier.wait, shuffle=WINDOWS, rank=rank, world_size=4)))

    expected = {rank: digests(in_blocks(local), 64, shuffle=WINDOWS, rank=rank, world_size=4) for rank in range(4)}
    for rank in range(4):
        FORK.Process(target=run, args=(rank,), daemon=True).start()
    assert dict(results.get(timeout=120) for _ in range(4)) == expected
    assert fetched(server) < 1.5 * STORE_BYTES and bytes_on_disk() <= EIGHTH


def test_the_next_window_arrives_before_any_batch_needs_it(server):
    data, arrived = in_blocks(bw.open(server.url, stream=True, cache_bytes=EIGHTH)), threading.Event()
    server.requests.clear()
    server.fault = lambda *_: fetched(server) > 3.5 * 2 * BLOCK_TOKENS and arrived.set()
    batches = iter(bw.Loader(data, 8, shuffle=WINDOWS, prefetch=0))
    for _ in range(16):  # Half of the first window.
        next(batches)
    assert arrived.wait(10), fetched(server)


def test_half_a_store_of_cache_means_ranges_and_advice_that_works(local, server):
    def cost(data, **options):
        server.requests.clear()
        digests(data, 16, steps=24, **options)
        return fetched(server) / (24 * 16 * ROW * 2), len(server.requests)

    store = bw.open(server.url, stream=True, cache_bytes=STORE_BYTES // 2)
    data = bw.pack(store, ROW)
    with pytest.warns(bw.BatchwrightWarning, match="request for each document") as caught:
        (waste, requests), _ = cost(data), cost(data, seed=1)
    assert waste < 3 and requests > 600 and len(caught) == 1
    needed = int(re.search(r"needs ([\d,]+)", str(caught[0].message))[1].replace(",", ""))
    assert cost(bw.pack(bw.open(server.url, stream=True, cache_bytes=needed), ROW))[1] < 600

    with pytest.warns(bw.BatchwrightWarning, match=r"or use shuffle=BlockShuffle\(window_blocks=\d+\)") as caught:
        cost(in_blocks(bw.open(server.url, stream=True, cache_bytes=STORE_BYTES // 2)))
    shuffle = bw.BlockShuffle(window_blocks=int(re.search(r"blocks=(\d+)", str(caught[0].message))[1]))
    assert cost(in_blocks(bw.open(server.url, stream=True, cache_bytes=STORE_BYTES // 2)), shuffle=shuffle)[1] < 200


def test_a_scattered_view_is_read_by_range(local, server):
    store = bw.open(server.url, stream=True, cache_bytes=EIGHTH)
    data = in_blocks(store[::100])
    server.requests.clear()
    assert digests(data, shuffle=False) == digests(in_blocks(local[::100]), shuffle=False)
    assert fetched(server) < STORE_BYTES / 20
    shuffled = store.select(np.random.default_rng(0).permutation(len(store)))
    with pytest.warns(bw.BatchwrightWarning, match="stream a copy of this view"):
        digests(in_blocks(shuffled), shuffle=WINDOWS, steps=1)


def test_a_cache_that_others_keep_emptying_does_not_thrash(local, server, monkeypatch):
    monkeypatch.setattr(ChunkCache, "get", lambda *_: None)
    data, options = in_blocks(bw.open(server.url, stream=True, cache_bytes=EIGHTH)), {"shuffle": WINDOWS, "steps": 200}
    assert digests(data, 2, **options) == digests(in_blocks(local), 2, **options)
    assert fetched(server) < 2 * EIGHTH + 8 * (200 * 2 * ROW * 2)


@pytest.mark.parametrize("step", ["download", "write"])
def test_a_killed_rank_blocks_and_misleads_nobody(local, server, step):
    def die(*arguments):
        if step == "write":
            os.write(arguments[0], arguments[1][0][:100])
        os.kill(os.getpid(), signal.SIGKILL)

    def run():
        return digests(in_blocks(bw.open(server.url, stream=True, cache_bytes=EIGHTH)), shuffle=WINDOWS, steps=12)

    def run_and_die():
        setattr(*((os, "writev") if step == "write" else (ChunkCache, "_put")), die)
        run()

    (victim := FORK.Process(target=run_and_die, daemon=True)).start()
    victim.join(60)
    assert victim.exitcode == -signal.SIGKILL
    server.requests.clear()
    assert run() == digests(in_blocks(local), shuffle=WINDOWS, steps=12)
    assert len(server.requests) < 200 and bytes_on_disk() <= EIGHTH


def test_a_full_disk_costs_one_warning_and_requests(local, server, monkeypatch):
    def writev(descriptor, parts, write=os.writev):
        if bytes_on_disk() > 100_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, parts)

    monkeypatch.setattr(os, "writev", writev)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", bw.BatchwrightWarning)
        found = digests(bw.pack(bw.open(server.url, stream=True), ROW), 4, steps=20)
    assert found == digests(bw.pack(local, ROW), 4, steps=20)
    [message] = [str(warning.message) for warning in caught if warning.category is bw.BatchwrightWarning]
    assert "No space left" in message and "Set BATCHWRIGHT_CACHE" in message


def test_damage_to_the_cache_is_fetched_again_and_to_the_store_is_an_error(local, server):
    def run():
        return digests(in_blocks(bw.open(server.url, stream=True)), shuffle=WINDOWS, steps=8)

    def flip_cached_bytes():
        for path in cache_folder().glob("chunks/[0-9a-f]*"):
            content = np.fromfile(path, np.uint8)
            content[::64] ^= 1
            path.unlink()
            content.tofile(path)

    expected = digests(in_blocks(local), shuffle=WINDOWS, steps=8)
    assert run() == expected
    flip_cached_bytes()
    assert run() == expected
    flip_cached_bytes()
    batches = iter(bw.Loader(in_blocks(bw.open(server.url, stream=True)), 32, shuffle=WINDOWS, prefetch=0))
    [name] = names_in(server, ".bin")
    next(batches)
    server.files[name] = server.files[name][::-1]
    with pytest.raises(bw.BatchwrightError, match=r"input_ids\.bin does not match its checksum"):
        list(batches)


def test_503s_are_outlasted_or_end_in_one_error(local, server):
    def refuse(handler, body):
        if is_refused := handler.path.endswith(".bin") and next(tries) % period == 0:
            handler.answer(503)
        return is_refused

    expected = digests(in_blocks(local), shuffle=WINDOWS, steps=40)
    loader = bw.Loader(in_blocks(bw.open(server.url, stream=True, cache_bytes=EIGHTH)), 32, shuffle=WINDOWS)
    server.fault, tries, period = refuse, itertools.count(), 17
    with pytest.raises(bw.BatchwrightError, match="503"):
        for step, batch in enumerate(loader):
            if step < 40:
                assert xxhash.xxh3_64_digest(batch["input_ids"].tobytes()) == expected[step]
            period = 17 if step < 40 else 1
    assert loader.step > 40 and loader.traffic()["retries"] > 0


def test_what_is_not_needed_goes_first_and_then_what_is_needed_last(tmp_path):
    cache, size = ChunkCache(tmp_path, 4 * 4096), 4000
    soon, late, never, new, newer = (chunk_name(b"file", number) for number in range(5))

    def add(*names):
        found = cache.get_all(
            dict.fromkeys(names, size), lambda names: [memoryview(bytes(size))] * len(names), lambda: needs
        )
        assert set().union(*found) == set(names)
        return {path.name for path in tmp_path.iterdir()} - {"lock", "notes"}

    (tmp_path / "notes").touch()
    needs = {soon: 1, late: 9, new: 2}
    assert add(soon, late, never) == {soon, late, never}
    assert add(new) == {soon, late, new}
    assert add(newer) == {soon, new, newer} and (tmp_path / "notes").exists()
