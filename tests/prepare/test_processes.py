"""Faults that meet a real job of several processes."""

import os
import random
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
from support import run_cli
from support.faults import Fatal, finished_shards, litter, namespace, prepare, shards, wait_until, write_corpus

import batchwright as bw

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """About 180 parts, and the store of an unbroken run in one part."""
    folder = tmp_path_factory.mktemp("corpus")
    write_corpus(folder / "in.jsonl", 1200)
    return folder / "in.jsonl", prepare(folder / "in.jsonl", folder / "unbroken", part_bytes=None)


def arguments(source, out, workers=2, part_bytes=256):
    return [
        "prepare",
        source,
        "--tokenizer=bytes",
        f"--out={out}",
        f"--workers={workers}",
        f"--part-bytes={part_bytes}",
    ]


@contextmanager
def running(*given):
    # A background shell ignores SIGINT, and its children would inherit that.
    program = "import signal; signal.signal(2, signal.default_int_handler); from batchwright.cli import main; main()"
    command = [sys.executable, "-c", program, *map(str, given)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as job:
        try:
            yield job
        finally:
            job.kill()


def wait_for_parts(out, count):
    wait_until(lambda: len(list(out.glob("build-*/*.receipt"))) >= count)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_resumes(corpus, out, finished):
    source, unbroken = corpus
    store = prepare(source, out)
    store.verify()
    assert (store.fingerprint, store.stats) == (unbroken.fingerprint, unbroken.stats)
    assert store.origin(-1) == unbroken.origin(-1)
    assert finished <= shards(store)
    assert not litter(store)


def test_killed_again_and_again_at_random_times_with_changing_workers(corpus, tmp_path):
    rng, finished = random.Random(0), set()
    for workers in (2, 1, 3):
        with running(*arguments(corpus[0], tmp_path, workers)) as job:
            wait_for_parts(tmp_path, len(finished) + rng.randrange(5, 25))
            children = psutil.Process(job.pid).children()
        assert job.returncode == -signal.SIGKILL
        assert len(children) == (workers if workers > 1 else 0)
        wait_until(lambda children=children: all(map(has_ended, children)))
        with pytest.raises(bw.BatchwrightError, match="unfinished"):
            bw.open(tmp_path)
        before, finished = finished, finished_shards(tmp_path)
        assert before < finished
    assert_resumes(corpus, tmp_path, finished)


def test_a_killed_worker_is_replaced(corpus, tmp_path):
    with running(*arguments(corpus[0], tmp_path)) as job:
        wait_for_parts(tmp_path, 10)
        psutil.Process(job.pid).children()[0].kill()
        assert job.wait() == 0, job.stderr.read()
    assert bw.open(tmp_path).fingerprint == corpus[1].fingerprint
    assert_resumes(corpus, tmp_path, set())


def test_a_part_that_kills_every_worker_is_an_error(tmp_path):
    records = ({"text": Fatal("x") if number == 30 else "fine"} for number in range(60))
    with pytest.raises(bw.BatchwrightError, match=r"2 workers died .*exit status 9.*fewer workers"):
        prepare(records, tmp_path, workers=2)


def test_ctrl_c_stops_the_workers_and_says_how_to_go_on(corpus, tmp_path):
    with running(*arguments(corpus[0], tmp_path)) as job:
        wait_for_parts(tmp_path, 10)
        children = psutil.Process(job.pid).children()
        os.killpg(job.pid, signal.SIGINT)
        message = job.communicate()[1]
    assert job.returncode == 130
    assert "finished parts are kept" in message and "Traceback" not in message
    assert children and all(map(has_ended, children))
    assert_resumes(corpus, tmp_path, finished_shards(tmp_path))


@pytest.mark.parametrize("first_job", [signal.SIGCONT, signal.SIGKILL], ids=["finishes", "dies"])
def test_a_second_job_waits_for_the_first(corpus, tmp_path, first_job):
    with running(*arguments(corpus[0], tmp_path, 1)) as first:
        wait_for_parts(tmp_path, 10)
        first.send_signal(signal.SIGSTOP)
        with running(*arguments(corpus[0], tmp_path, 1)) as second:
            assert "Waiting for another job" in second.stderr.readline()
            finished = finished_shards(tmp_path)
            first.send_signal(first_job)
            summary = second.stderr.read()
            assert second.wait() == 0
        assert first.wait() == (0 if first_job == signal.SIGCONT else -signal.SIGKILL)
    assert ("reused" if first_job == signal.SIGCONT else "from an earlier run") in summary
    assert_resumes(corpus, tmp_path, finished)


def test_a_second_job_with_other_inputs_does_not_replace_the_first(corpus, tmp_path):
    write_corpus(tmp_path / "other.jsonl", 3)
    out = tmp_path / "out"
    with running(*arguments(corpus[0], out, 1)) as first:
        wait_for_parts(out, 10)
        first.send_signal(signal.SIGSTOP)
        with running(*arguments(tmp_path / "other.jsonl", out, 1)) as second:
            assert "Waiting for another job" in second.stderr.readline()
            first.send_signal(signal.SIGCONT)
            assert "holds a store already" in second.stderr.read()
            assert (first.wait(), second.wait()) == (0, 1)
    assert bw.open(out).fingerprint == corpus[1].fingerprint


def test_a_disk_that_really_fills_up(corpus, tmp_path):
    if not (sandbox := namespace("--mount")):
        pytest.skip("needs a mount namespace for a small file system")
    disk, script = tmp_path / "disk", """
        mount -t tmpfs -o size=100k none disk || exit 77
        "$@" 2> message; echo $? > status
        cp -R disk/out stopped
        mount -o remount,size=9m disk && "$@" && cp -R disk/out resumed
    """  # fmt: skip
    disk.mkdir()
    command = [sys.executable, "-m", "batchwright", *map(str, arguments(corpus[0], disk / "out", part_bytes=8192))]
    result = subprocess.run([*sandbox, "sh", "-c", script, "sh", *command], cwd=tmp_path, capture_output=True)
    if result.returncode == 77:
        pytest.skip("may not mount a tmpfs")
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "status").read_text() == "1\n"
    message = (tmp_path / "message").read_text()
    assert "No space left on device" in message and "same command" in message and "Traceback" not in message
    store = bw.open(tmp_path / "resumed")
    store.verify()
    assert store.fingerprint == corpus[1].fingerprint
    assert set() < finished_shards(tmp_path / "stopped") < shards(store)


def test_a_limit_on_file_size(corpus, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    # Enough for every shard, but not for the manifest.
    result = run_cli(*arguments(corpus[0], tmp_path, 1), check=False, preexec_fn=limit)
    assert result.returncode == 1
    assert result.stderr.startswith(f"Error: Cannot write to {tmp_path}: File too large")
    finished = finished_shards(tmp_path)
    assert len(finished) > 150
    assert_resumes(corpus, tmp_path, finished)
