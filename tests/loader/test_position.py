"""Where a loop starts, and what a state resumes."""

import copy
import gc
import os
import pickle
import signal
import subprocess
import sys
import time
import warnings
from itertools import islice

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from loader.test_loader import numbered, rows, saved
from support.streaming import served

import batchwright as bw
from batchwright._engine.io.cache import cache_folder

LENGTH = 6
DATA = numbered(2 * LENGTH)
# The rows of batch n of the endless sequence, which passes from one epoch into the next.
SEQUENCE = [rows([batch]) for batch in bw.Loader(DATA, 2, steps=60 * LENGTH)]


class Model:
    """The rules in brief. `at` counts batches through the sequence, and `looped` says that a loop brought it there."""

    def __init__(self, steps):
        self.steps, self.at, self.looped = steps, 0, False

    def start(self):
        return -(-self.at // LENGTH) * LENGTH if self.looped and not self.steps else self.at

    def end(self, at):
        return self.steps or at - at % LENGTH + LENGTH

    def move(self, at):
        self.at, self.looped = at, False

    def seek(self, step):
        self.move(step if self.steps else self.at - self.at % LENGTH + step)


ACTIONS = st.one_of(
    st.tuples(st.sampled_from(["look", "save", "load"]), st.just(0)), st.tuples(st.just("seek"), st.integers(0, 5))
)
# A loop is a list of what happens after each of its batches.
PROGRAMS = st.lists(ACTIONS | st.lists(st.none() | ACTIONS, min_size=2, max_size=9), max_size=6)


def check(program, steps, **options):
    loader, model = bw.Loader(DATA, 2, steps=steps, **options), Model(steps)
    kept = saved(loader), 0

    def act(name, number):
        nonlocal kept
        if name == "look" and model.at != steps:
            before = saved(loader)
            next(iter(loader))
            assert saved(loader) == before
        elif name == "save":
            kept = saved(loader), model.at
        elif name == "load":
            loader.load_state_dict(kept[0])
            model.move(kept[1])
        elif name == "seek":
            loader.seek(number)
            model.seek(number)

    for item in program:
        if isinstance(item, tuple):
            act(*item)
        elif model.at == steps and model.looped:
            with pytest.raises(bw.BatchwrightError, match=r"seek\(0\)"):
                next(iter(loader))
        else:
            model.at, model.looped, has_ended, batches = model.start(), True, model.at == steps, iter(loader)
            for action in item:
                batch = next(batches, None)
                assert (batch is None) == has_ended
                if has_ended:
                    model.looped |= model.at == steps
                    break
                assert rows([batch]) == SEQUENCE[model.at]
                has_ended = model.at + 1 == model.end(model.at)
                model.at, model.looped = model.at + 1, True
                if action:
                    act(*action)
                    if action[0] == "load" or (action[0] == "seek" and steps):
                        has_ended = model.at == steps
            batches.close()
        assert (loader.epoch, loader.step) == ((0, model.at) if steps else divmod(model.at, LENGTH))


@pytest.mark.filterwarnings("ignore:.*only looks")
@settings(max_examples=120)
@given(PROGRAMS, st.sampled_from([None, 9]), st.sampled_from([0, 2]))
def test_looks_early_exits_seeks_and_loads_follow_the_rules(program, steps, prefetch):
    check(program, steps, prefetch=prefetch)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*only looks")
@settings(max_examples=3)
@given(PROGRAMS, st.sampled_from([None, 9]), st.sampled_from([0, 2]))
def test_workers_follow_them_too(program, steps, prefetch):
    check([[None, ("save", 0), ("seek", 0), None, ("load", 0)], *program], steps, prefetch=prefetch, workers=2)


def test_a_look_whose_iterator_is_kept_costs_no_batch():
    loader = bw.Loader(DATA, 2, steps=9)
    kept = iter(loader)
    next(kept)
    assert rows(loader) == sum(SEQUENCE[:9], [])  # noqa: RUF017


def test_a_state_of_a_loops_first_batch_resumes_after_it():
    loader = bw.Loader(DATA, 2)
    assert [loader.step for _ in islice(loader, 1)] == [1]
    assert loader.step == 0


def test_a_program_that_only_looks_is_told_so():
    loader = bw.Loader(DATA, 2)
    with warnings.catch_warnings(action="error"):
        for _ in loader:
            for _ in range(4):
                next(iter(loader))
    with pytest.warns(bw.BatchwrightWarning, match="only looks"):
        for _ in range(5):
            next(iter(loader))


def test_an_unshuffled_run_may_be_looped_over_again():
    loader = bw.Loader(DATA, 2, steps=2, shuffle=False)
    assert rows(loader) == rows(loader) == [1, 2, 3, 4]


def test_set_epoch_gives_a_whole_epoch_after_a_loop_and_spares_a_loaded_state():
    loader, resumed = bw.Loader(DATA, 2), bw.Loader(DATA, 2)
    list(islice(loader, 4))
    resumed.load_state_dict(saved(loader))
    seen = []
    for own in (loader, resumed):
        own.set_epoch(0)
        for batch in own:
            own.set_epoch(0)
            seen.append(rows([batch]))
    assert seen == SEQUENCE[:LENGTH] + SEQUENCE[4:LENGTH]


def test_a_loop_inside_a_loop_needs_a_copy():
    loader = bw.Loader(DATA, 2, steps=9)
    with pytest.raises(bw.BatchwrightError, match=r"copy\.copy"):
        for _ in loader:
            list(islice(loader, 2))
    loader.seek(0)
    assert [len(list(copy.copy(loader))) for _ in loader] == list(range(8, -1, -1))


@pytest.mark.slow
def test_workers_give_the_same_batches_through_ramps_new_weights_and_noise():
    store = bw.from_tokens([[4 + n] * (1 + n % 9) for n in range(60)])
    data = bw.mix({"a": bw.pad(store[:20]), "b": bw.pad(store[20:])}, weights={"a": 1, "b": 2})
    options = {"rank": 1, "world_size": 2, "with_num_targets": True, "shuffle_within_batch": True}

    def run(workers):
        noise = bw.MaskedLM(0.3, mask_id=3, vocabulary_size=70, control_ids=[0])
        loader = bw.Loader(data, {0: 2, 7: 6}, steps=20, objective=noise, workers=workers, **options)
        for batch in loader:
            if loader.step in (4, 12, 13):
                loader.set_weights({"a": loader.step, "b": 5})
            yield {key: np.asarray(values).tolist() for key, values in batch.items()}, saved(loader)

    assert list(run(3)) == list(run(0))


@pytest.mark.slow
def test_workers_start_after_the_first_batch_and_their_death_is_an_error():
    gc.collect()
    others, batches = set(psutil.Process().children()), iter(bw.Loader(DATA, 2, steps=100, workers=2))
    next(batches)
    assert set(psutil.Process().children()) == others
    next(batches)
    first, _ = set(psutil.Process().children()) - others
    first.kill()
    with pytest.raises(bw.BatchwrightError, match="worker of the loader died"):
        list(batches)
    assert set(psutil.Process().children()) == others


@pytest.mark.slow
def test_workers_serve_every_loop_of_a_loader_and_end_with_it():
    gc.collect()
    others, loader = set(psutil.Process().children()), bw.Loader(DATA, 2, workers=2, prefetch=2)
    assert [rows([batch]) for batch in islice(loader, 2)] == SEQUENCE[:2]
    workers = set(psutil.Process().children()) - others
    assert [rows([batch]) for _ in range(2) for batch in loader] == SEQUENCE[LENGTH : 3 * LENGTH]
    assert len(workers) == 2 and set(psutil.Process().children()) == others | workers
    del loader
    assert set(psutil.Process().children()) == others


@pytest.mark.slow
def test_a_workers_error_reaches_the_loop(tmp_path):
    store = bw.prepare([{"text": f"Text {n}"} for n in range(20)], tmp_path / "store", tokenizer="bytes", quiet=True)
    batches = iter(bw.Loader(bw.pad(store), 2, workers=1))
    next(batches)
    (store.path / "manifest.json").unlink()
    with pytest.raises(bw.StoreError):
        next(batches)


KILLED = """
import batchwright as bw, time
for step, batch in enumerate(bw.Loader(bw.pad(bw.from_tokens([[1]] * 9)), 1, workers=2)):
    if step == 3:
        print(flush=True)
        time.sleep(600)
"""


@pytest.mark.slow
def test_workers_end_with_a_parent_that_is_killed():
    with subprocess.Popen([sys.executable, "-c", KILLED], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        workers = psutil.Process(parent.pid).children()
        os.kill(parent.pid, signal.SIGKILL)
        assert parent.stdout.read() == b""  # The workers hold this pipe open until they end.
    assert len(workers) == 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_copies_at_once_pickles_and_forks_never_take_each_others_batches_from_workers():
    loader, expected = bw.Loader(DATA, 2, steps=9, workers=1), SEQUENCE[:9]
    assert [rows([batch]) for batch in islice(loader, 2)] == expected[:2]
    if (child := os.fork()) == 0:
        try:
            os._exit([rows([batch]) for batch in loader] != expected[2:])
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    at_once = zip(loader, copy.copy(loader), pickle.loads(pickle.dumps(loader)), strict=True)
    assert [[rows([batch]) for batch in batches] for batches in at_once] == [[step] * 3 for step in expected[2:]]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="psutil lists a process's maps on Linux")
def test_idle_workers_keep_no_chunk_of_a_streamed_store(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    bw.copy(bw.from_tokens(np.arange(2**18).reshape(64, -1) % 999), tmp_path / "store")
    with served(tmp_path / "store") as server:
        loader, others = bw.Loader(bw.pad(bw.open(server.url, stream=True)), 2, workers=1), psutil.Process().children()

        def holds_chunks():
            [worker] = set(psutil.Process().children()) - set(others)
            return any(str(cache_folder()) in mapped.path for mapped in worker.memory_maps())

        list(loader)  # It fills the cache.
        assert sum(holds_chunks() for _ in loader) > 0
        deadline = time.monotonic() + 60
        while holds_chunks():
            assert time.monotonic() < deadline
            time.sleep(0.01)
