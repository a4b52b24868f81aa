"""A run of many stages beside a fixed mixture: loading, resuming, and changing the weights."""

import json
import shutil
from collections import deque
from functools import partial

import numpy as np

import batchwright as bw
from benchmarks import synthetic
from benchmarks.harness import SMOKE, WORK, Result, best_seconds

FOLDER = WORK / "stages"
SOURCES, STAGES, DOCUMENTS = (5, 10, 50) if SMOKE else (100, 1000, 500)
ROWS, LENGTH, STEPS_IN_A_STAGE, FAR_STEP = 32, 2048, 2, 10**9


def make_sources():
    def source(number):
        bw.copy(bw.from_tokens(synthetic.documents(DOCUMENTS, 700, number)), FOLDER / str(number))
        return bw.pack(bw.open(FOLDER / str(number)), LENGTH)

    return {f"source {number}": source(number) for number in range(SOURCES)}


def random_weights(names, seed):
    return dict(zip(names, np.random.default_rng(seed).uniform(0.1, 1, len(names)).tolist(), strict=True))


def staged(sources, steps_in_each, ramp):
    rows = ROWS * steps_in_each
    stages = [bw.Stage(random_weights(sources, n), rows=rows, ramp=ramp and n > 0) for n in range(STAGES)]
    return bw.mix(sources, stages=stages)


def loading(sources):
    steps = STAGES * STEPS_IN_A_STAGE
    mixtures = [staged(sources, STEPS_IN_A_STAGE, ramp) for ramp in (False, True)]
    fixed = bw.mix(sources, weights=random_weights(sources, 0))

    def load(data):
        deque(bw.Loader(data, ROWS, steps=steps), maxlen=0)

    def rate(seconds):
        return f"{steps * ROWS * LENGTH / seconds / 1e6:.0f} M tokens/s"

    peer, *timings = best_seconds(*(partial(load, data) for data in (fixed, *mixtures)))
    for kind, own in zip(("stages", "ramps"), timings, strict=True):
        work = f"Loading {SOURCES} sources through {STAGES:,} {kind} of {STEPS_IN_A_STAGE} steps each"
        yield Result(work, rate(own), "a fixed mixture", rate(peer), peer / own, 0.8)


def resuming(sources):
    """The stages are spread over the run, so that the far state has all of them behind it."""
    plan = partial(staged, sources, FAR_STEP // STAGES, ramp=False)
    data = plan()

    def state_at(step):
        loader = bw.Loader(data, ROWS, steps=FAR_STEP + 1)
        loader.seek(step)
        return json.dumps(loader.state_dict())

    def resume(text):
        loader = bw.Loader(data, ROWS, steps=FAR_STEP + 1)
        loader.load_state_dict(json.loads(text))
        next(iter(loader))

    near, far = best_seconds(partial(resume, state_at(0)), partial(resume, state_at(FAR_STEP)), repeats=20)
    work = f"From a state's JSON to the first batch, at step 10^9 of {SOURCES} sources and {STAGES:,} stages"
    yield Result(work, f"{1e3 * far:.1f} ms", "at step 0", f"{1e3 * near:.1f} ms", near / far, 0.5)
    yield Result("Planning those stages with mix", f"{best_seconds(plan, repeats=2)[0]:.2f} s")


def reweighing(sources):
    five = dict(list(sources.items())[:5])
    loader = bw.Loader(bw.mix(five, temperature=1), ROWS, steps=STAGES)

    def run():
        for _ in loader:
            loader.set_weights(random_weights(five, loader.step))

    [seconds] = best_seconds(run, repeats=1)
    yield Result("A step with set_weights on five sources", f"{1e3 * seconds / STAGES:.2f} ms")
    size = len(json.dumps(loader.state_dict()))
    yield Result(f"The state after {STAGES:,} such steps", f"{size / 1e3:.0f} kB", "the limit", "100 kB", 1e5 / size, 1)


def run():
    shutil.rmtree(FOLDER, ignore_errors=True)
    sources = make_sources()
    yield from loading(sources)
    yield from resuming(sources)
    yield from reweighing(sources)
    shutil.rmtree(FOLDER)
