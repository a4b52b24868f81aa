"""Random histories of stages, resumes, new weights, batch sizes and world sizes, against plain lists and loops."""

import random
from collections import Counter
from functools import cache
from itertools import islice

import numpy as np
import pytest
from loader.sources import NAMES, documents_in, name_of, own_order, rows, saved, shares, store

import batchwright as bw

STEPS = 60
SHUFFLES = [True, False, bw.WindowedShuffle(2, 3), bw.BlockShuffle(2, 3)]
PLANS = [
    lambda own: bw.pack(own, 8),
    lambda own: bw.pack(own, 8, method="concat"),
    lambda own: bw.pack(own[::-1][::-1], 8, seed=1),
    lambda own: bw.pad(own, 8, overflow="split"),
    lambda own: bw.pad(own, 8, overflow="drop"),
    lambda own: bw.pack(own, 8, method="concat", overflow="drop"),
    lambda own: bw.pad(own, group_by_length=5),
    lambda own: bw.windows(own, 6, stride=2),
]
pytestmark = pytest.mark.filterwarnings("ignore:Dropped")


@cache
def datasets(plan):
    return {name: PLANS[plan](store(name)) for name in NAMES}


def draw_weights(draw, names):
    chosen = draw.sample(names, draw.randint(1, len(names)))
    return {name: draw.choice([draw.randint(1, 5), draw.random() + 0.01]) for name in chosen}


def draw_stages(draw, names):
    ramps = [False] + [draw.random() < 0.5 for _ in range(draw.randint(0, 5))]
    return [bw.Stage(draw_weights(draw, names), rows=draw.randint(1, 150), ramp=ramp) for ramp in ramps]


def planned_shares(stages, row):
    """The number of the stage that holds a row, and the shares in the middle of that row."""
    for number, stage in enumerate(stages):
        if row < stage.rows and stage.ramp:
            done = (row + 0.5) / stage.rows
            return number, done * shares(stage.weights) + (1 - done) * shares(stages[number - 1].weights)
        if row < stage.rows:
            return number, shares(stage.weights)
        row -= stage.rows
    return len(stages), shares(stages[-1].weights)


class Run:
    """It takes batches from all ranks, and notes each row with the shares that were due there."""

    def __init__(self, seed):
        self.draw = draw = random.Random(seed)
        self.datasets = datasets(seed % len(PLANS))
        self.order = {"seed": seed, "shuffle": draw.choice(SHUFFLES)}
        self.within = draw.random() < 0.3
        self.batches, self.due, self.era, self.state = [], [], 0, None
        self.change_mixture()

    def change_mixture(self):
        self.names = sorted(self.draw.sample(NAMES, self.draw.randint(1, len(NAMES))))
        self.stages, self.era = draw_stages(self.draw, self.names), self.era + 1
        self.mixture = bw.mix({name: self.datasets[name] for name in self.names}, stages=self.stages)

    def start(self, allow_changes):
        draw, world_size = self.draw, self.draw.randint(1, 3)
        sizes = {step: world_size * draw.randint(1, 4) for step in [0, *draw.sample(range(STEPS), draw.randint(0, 4))]}
        options = {"steps": STEPS, "prefetch": draw.choice([0, 2]), "shuffle_within_batch": self.within, **self.order}
        self.ranks = [
            bw.Loader(self.mixture, sizes, rank=r, world_size=world_size, **options) for r in range(world_size)
        ]
        for loader in self.ranks if self.state else ():
            loader.load_state_dict(self.state, allow_changes=allow_changes)
        self.sizes, self.together = sizes, draw.choice([None, None, 2])
        self.loops = [loader.accumulate(2) if self.together else ([b] for b in loader) for loader in self.ranks]

    def set_weights(self):
        weights = draw_weights(self.draw, self.names)
        for loader in self.ranks:
            loader.set_weights(weights)
        self.stages, self.era = [bw.Stage(weights, rows=10**6)], self.era + 1

    def take(self, count):
        for lists in islice(zip(*self.loops, strict=True), count):
            for slices in zip(*lists, strict=True):
                step = len(self.batches)
                self.batches.append(batch := rows(slices))
                assert len(batch) == self.sizes[max(first for first in self.sizes if first <= step)]
                assert rows(loader[step] for loader in self.ranks) == batch
                self.due += [(self.era, *planned_shares(self.stages, len(self.due) + n)) for n in range(len(batch))]
        self.state = saved(self.ranks[0])
        assert all(loader.state_dict() == self.state for loader in self.ranks)
        assert self.state["step"] == len(self.batches)

    def rows_of(self, name):
        return [row for batch in self.batches for row in batch if name_of(row) == name]

    def check_unseen(self, name):
        dataset, taken = self.datasets[name], len(self.rows_of(name))
        order = own_order(name, dataset, taken - taken % len(dataset) + len(dataset), **self.order)
        begun = set().union(*map(documents_in, order[taken - taken % len(dataset) : taken]))
        to_come = set().union(*map(documents_in, order[taken:]))
        unseen = self.ranks[-1].unseen(name)
        assert [int(own["input_ids"][0]) % 1000 for own in unseen] == sorted(set(range(len(dataset.store))) - begun)
        assert unseen.stats["partly_delivered_documents"] == len(begun & to_come)


@pytest.mark.parametrize("seed", range(16))
def test_nothing_is_repeated_or_lost_whatever_happens(seed):
    run = Run(seed)
    run.start(allow_changes=False)
    while len(run.batches) < STEPS:
        run.take(run.draw.randint(0, 8))
        run.check_unseen(run.draw.choice(run.names))
        event = run.draw.choice(["weights", "resume", "change"])
        if event == "weights":
            run.set_weights()
            continue
        before = run.mixture.fingerprint
        while event == "change" and run.mixture.fingerprint == before:
            run.change_mixture()
        run.start(allow_changes=event == "change")

    for name, dataset in run.datasets.items():
        delivered = run.rows_of(name)
        expected = own_order(name, dataset, len(delivered), **run.order)
        assert Counter(delivered) == Counter(expected) if run.within else delivered == expected

    if not run.within:
        errors = {}
        for row, (era, stage, due) in zip((row for batch in run.batches for row in batch), run.due, strict=True):
            errors[era, stage] = errors.get((era, stage), 0) + due - shares({name_of(row): 1})
            assert np.abs(errors[era, stage]).max() < 4

    loader, name = run.ranks[0], run.draw.choice(run.names)
    assert {own: entry["rows"] for own, entry in loader.report().items()} == {n: len(run.rows_of(n)) for n in run.names}
    held = [set().union(*(documents_in(row) for row in batch if name_of(row) == name)) for batch in run.batches]
    for document in run.draw.sample(range(len(run.datasets[name].store)), 5):
        assert loader.steps_of(document, name) == [step for step in range(STEPS) if document in held[step]]


@pytest.mark.parametrize("shuffle", SHUFFLES, ids=str)
@pytest.mark.parametrize("drop_last", [False, True])
def test_steps_of_and_unseen_follow_the_epochs_of_one_dataset(shuffle, drop_last):
    data = bw.pack(store("e", 61), 8)
    loader = bw.Loader(data, 7, shuffle=shuffle, drop_last=drop_last)
    loader.set_epoch(3)
    held = [set().union(*map(documents_in, rows([loader[step]]))) for step in range(len(loader))]
    for document in range(61):
        assert loader.steps_of(document) == [step for step, own in enumerate(held) if document in own]
    loader.seek(3)
    assert {int(own["input_ids"][0]) % 1000 for own in loader.unseen()} == set(range(61)) - set().union(*held[:3])


@pytest.mark.parametrize("plan", range(len(PLANS)))
def test_rows_holding_undoes_locate_across_the_groups_of_a_plan(plan, monkeypatch):
    for module in ("dataset", "best_fit"):
        monkeypatch.setattr(f"batchwright._engine.rows.{module}.GROUP_DOCUMENTS", 4)
    lengths = [0, 16, 8, 8, 1, 2, 0, 3, 0, 0, 0, 0, 30, 9, 1, 7, 17, 0]
    loader = bw.Loader(PLANS[plan](bw.from_tokens([[n] * length for n, length in enumerate(lengths)])), 1)
    held = rows(loader[step] for step in range(len(loader)))
    for document in range(len(lengths)):
        assert loader.steps_of(document) == [step for step, row in enumerate(held) if document in row]


def test_weights_that_are_set_after_a_look_hold_from_the_first_batch():
    sources = {name: bw.pad(bw.from_tokens([[token]] * 9)) for token, name in enumerate("ab")}
    loader = bw.Loader(bw.mix(sources, weights={"a": 1, "b": 1}), 4, steps=5)
    next(iter(loader))
    loader.set_weights({"b": 1})
    assert [batch["input_ids"].all() for batch in loader] == [True] * 5
