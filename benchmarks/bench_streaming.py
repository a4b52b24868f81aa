"""Streaming from an S3 server on loopback that waits 30 ms before each reply. Every run starts with an empty cache.

LitData gets the same tokens in its own format, in shards of the same size, and a cache without a limit. It is installed
into `.bench/peers`, or taken from `$BATCHWRIGHT_BENCH_PEERS`, and sees the rest of this environment. It cuts rows
without regard to documents and checks no bytes, so it does an easier job.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import batchwright as bw
from batchwright._engine.core.counters import Summary
from batchwright._engine.core.features import IDS, MAIN, Chunk, Features, Track
from batchwright._engine.core.ragged import Ragged, offsets_of
from batchwright._engine.io.layouts import MANIFEST, new_build_name
from batchwright._engine.order.shuffle import rows_at
from batchwright._engine.store.manifest import Manifest, fingerprint_of
from batchwright._engine.store.writer import ShardWriter
from benchmarks import synthetic
from benchmarks.harness import ROOT, SMOKE, WORK, Result
from benchmarks.slow_s3 import slow_s3
from benchmarks.streaming_clients import ROW, ROWS_A_RANK, open_data

SHARDS, SHARD_TOKENS = (10, 350_000) if SMOKE else (100, 3_500_000)
BLOCK_TOKENS, RANKS, RESUMED_STEP = 2**21, 8, 10**6
# The windows are what a cache of an eighth of the store holds. A smoke run's store is smaller than one.
CACHE_BYTES = 2**30 if SMOKE else 2 * SHARDS * SHARD_TOKENS // 8
WINDOW_BLOCKS, WINDOW_BLOCKS_OF_FIVE = 6, 1
PEERS = Path(os.environ.get("BATCHWRIGHT_BENCH_PEERS", WORK / "peers"))
# Without their dependencies, since LitData's would bring torchvision and another torch.
PACKAGES = (
    *("zephon==0.2.0", "litdata==0.2.76", "obstore==0.12.1"),
    *("backports.zstd", "optree", "tenacity", "tifffile"),
)
LITDATA = "LitData 0.2.76"


def write_store(folder, shards, mean_tokens, seed=0):
    """Random tokens, written directly because `prepare` is not what is measured."""
    features, entries, tokens = Features((Track(MAIN, {IDS: "uint16"}),)), [], 0
    count = SHARD_TOKENS // mean_tokens
    (build := folder / new_build_name()).mkdir(parents=True)
    for number in range(shards):
        offsets = offsets_of(synthetic.lengths(count, mean_tokens, seed=seed + number))
        ids = np.random.default_rng(seed + number).integers(0, 50257, offsets[-1], np.uint16)
        with ShardWriter(build, f"shard-{number}", features) as writer:
            writer.begin_run("random")
            writer.append(Chunk({MAIN: {IDS: Ragged(ids, offsets)}}), np.arange(count) + 1)
            entries.append(writer.finish())
        tokens += len(ids)
    manifest = Manifest(
        fingerprint=fingerprint_of(entries, features),
        folder=build.name,
        features=features,
        pad_id=0,
        tokenizer=None,
        shards=entries,
        stats=Summary(documents=shards * count, tokens=tokens).as_stats(),
    )
    (folder / MANIFEST).write_bytes(manifest.encode())


def install_peers():
    """Whether they are there."""
    if not (PEERS / "zephon").exists():
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", PEERS, *PACKAGES])
    return (PEERS / "zephon").exists()


def run_client(program, environment, **arguments):
    paths = os.pathsep.join(map(str, (ROOT / "src", ROOT, PEERS)))
    environment = environment | {"PYTHONPATH": paths, "LITDATA_DISABLE_VERSION_CHECK": "1"}
    command = [sys.executable, "-m", "benchmarks.streaming_clients", program, json.dumps(arguments, default=str)]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True, timeout=600).stdout
    return json.loads(output.splitlines()[-1])


def stream(server, program, **arguments):
    """The server does the counting. A token is delivered as two bytes."""
    server.take_counts()
    with tempfile.TemporaryDirectory(dir=WORK) as cache:
        found = run_client(program, server.environment(), cache=cache, **arguments)
    counts = server.take_counts()
    return found | {
        "speed": found["tokens"] / found["seconds"] / 1e6,
        "overhead": counts["bytes"] / (2 * found["tokens"]),
        "requests": counts["requests"] * 1e6 / found["tokens"],
    }


def write_jobs(bucket):
    """The arguments of each of our runs. Their stores are written, with the plans saved."""
    write_store(bucket / "long", SHARDS, 700)
    write_store(bucket / "short", SHARDS, 60)
    five = [f"part-{number}" for number in range(5)]
    for number, name in enumerate(five):
        write_store(bucket / name, SHARDS // 5, 700, seed=1000 * number)

    def job(names, window_blocks=None, **options):
        open_data([bucket / name for name in names], **options)
        options["cache_bytes"] = CACHE_BYTES if window_blocks else None
        data = {"urls": [f"s3://corpora/{name}" for name in names], **options}
        return {"data": data, "window_blocks": window_blocks}

    rows = SHARDS * SHARD_TOKENS // ROW * 9 // 10
    staged = job(five, WINDOW_BLOCKS_OF_FIVE, block_tokens=BLOCK_TOKENS, stage_rows=rows // 2)
    return {
        "that fits the cache": job(["long"]),
        "of 8 times the cache, in blocks": job(["long"], WINDOW_BLOCKS, block_tokens=BLOCK_TOKENS),
        "the same, of 60-token documents": job(["short"], WINDOW_BLOCKS, block_tokens=BLOCK_TOKENS),
        "the same, as five staged sources": staged | {"steps": rows // ROWS_A_RANK},
    }


def epochs(server, jobs, has_peer):
    """Whole ones, so that nobody is charged for chunks that it fetched and had no time to use."""
    theirs = stream(server, "litdata", url="s3://corpora/litdata") if has_peer else None
    for (name, job), target in zip(jobs.items(), (1, 1, 0.5, 0.5), strict=True):
        ours = stream(server, "batchwright", **job)
        work, speed = f"Stream a store: {name}", f"{ours['speed']:.1f} M tokens/s"
        if theirs:
            yield Result(
                work, speed, LITDATA, f"{theirs['speed']:.1f} M tokens/s", ours["speed"] / theirs["speed"], target
            )
        else:
            yield Result(work, speed, LITDATA, "not measured: it could not be installed")
        yield below("Its requests for a million tokens", ours["requests"], 20)
        yield below("Its bytes fetched for each used", ours["overhead"], 1.3)
        if target == 1:
            of_many = stream(server, "batchwright", ranks=RANKS, **job)
            yield below(f"The same, by {RANKS} ranks on one machine", of_many["overhead"], 1.5)
    if theirs:
        costs = f"{theirs['requests']:.1f} requests a million tokens, {theirs['overhead']:.2f} bytes for each used"
        yield Result("LitData's epoch", f"{costs}, first batch in {theirs['first']:.2f} s")


def first_batches(server, bucket, jobs):
    for name, job in list(jobs.items())[:2]:
        data = open_data([bucket / "long"], job["data"].get("block_tokens"))
        shuffle = bw.BlockShuffle(window_blocks=WINDOW_BLOCKS) if job["window_blocks"] else True
        loader = bw.Loader(data, ROWS_A_RANK, steps=RESUMED_STEP + 1, shuffle=shuffle)
        loader.seek(RESUMED_STEP)
        resumed = {"steps": RESUMED_STEP + 1, "state": loader.state_dict()}
        for when, arguments in {"": {"steps": 1}, ", resumed at step 10^6": resumed}.items():
            seconds = stream(server, "batchwright", **job, **arguments)["first"]
            yield below(f"Seconds to the first batch{when}: {name}", seconds, 3.2)


def below(work, value, goal):
    return Result(work, f"{value:.2f}", "goal", f"under {goal}", goal / value, 1)


def mixing():
    """How far the topics of 1,024 consecutive rows, and of 100 times as many, are from their shares in the store.

    The store has 10^11 tokens and is sorted into 100 topics, of sizes 1, 1/2, 1/3 and so on. The distance is the share
    of the rows that would have to change their topic.
    """
    block_rows = BLOCK_TOKENS // ROW
    blocks = np.arange(10**11 // BLOCK_TOKENS + 1) * block_rows
    shares = (sizes := 1 / np.arange(1, 101)) / sizes.sum()
    starts = np.random.default_rng(0).integers(0, 4 * blocks[-1], 3 if SMOKE else 40)

    def distance(shuffle, count):
        source = np.full(count, blocks[-1]), np.zeros(count, np.uint64)
        samples = (rows_at(start + np.arange(count), *source, shuffle, blocks) for start in starts)
        topics = (shares.cumsum().searchsorted(rows / blocks[-1]) for rows in samples)
        return np.mean([np.abs(np.bincount(topic, minlength=100) / count - shares).sum() / 2 for topic in topics])

    windows = {f"windows of {size:,} blocks": bw.BlockShuffle(window_blocks=size) for size in (16, 64, 256, 1024, 4096)}
    for name, shuffle in {"the full shuffle": True, **windows}.items():
        one, many = (distance(shuffle, count) for count in (1024, 102_400))
        yield Result(f"Topics out of proportion, with {name}", f"{one:.1%} in a batch, {many:.1%} in 100 batches")


def run():
    has_peer = install_peers()
    with tempfile.TemporaryDirectory(dir=WORK) as root:
        jobs = write_jobs(bucket := Path(root) / "corpora")
        if has_peer:
            run_client("write_litdata", dict(os.environ), store_folder=bucket / "long", folder=bucket / "litdata")
        with slow_s3(root) as server:
            yield from epochs(server, jobs, has_peer)
            yield from first_batches(server, bucket, jobs)
    yield from mixing()
