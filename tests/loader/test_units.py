"""Runs that are planned in tokens and optimizer updates."""

import numpy as np
import pytest
import torch
from loader.sources import rows, saved, sources, store
from support.models import random_store, tiny_model

import batchwright as bw

PACKED = bw.pack(store("e"), 8)


def flat(steps):
    return [batch for micro_batches in steps for batch in micro_batches]


@pytest.mark.parametrize("micro", [1, 2, 4, 99])
@pytest.mark.parametrize("options", [{}, {"steps": 5, "shuffle_within_batch": True, "prefetch": 2}])
@pytest.mark.parametrize(("rank", "world_size"), [(0, 1), (1, 2)])
def test_micro_batches_are_a_ranks_rows_in_order(micro, options, rank, world_size):
    size = {0: 4, 2: 12} if options else 12
    options = options | {"rank": rank, "world_size": world_size}
    whole = bw.Loader(PACKED, size, with_num_targets=True, **options)
    cut = bw.Loader(PACKED, size, micro_batch_size=micro, **options)
    assert len(cut) == len(whole) and rows(cut[1]) == rows([whole[1]])
    for batch, micro_batches in zip(whole, cut, strict=True):
        count = len(batch["input_ids"])
        assert [len(part["input_ids"]) for part in micro_batches] == [min(micro, count)] * -(-count // micro)
        assert rows(micro_batches) == rows([batch])
        assert {int(part["num_targets"]) for part in micro_batches} == {int(batch["num_targets"])}
        assert saved(cut) == saved(whole)


def test_shuffled_micro_batches_are_as_wide_as_the_longest_of_their_rows_on_any_rank():
    data, options = bw.pad(store("e")), {"micro_batch_size": 1, "shuffle_within_batch": True, "world_size": 2}
    ranks = [flat(bw.Loader(data, 6, steps=5, rank=rank, **options)) for rank in range(2)]
    for batches in zip(*ranks, strict=True):
        assert {batch["input_ids"].shape[1] for batch in batches} == {max(map(len, rows(batches)))}


@pytest.mark.slow
def test_workers_and_jax_take_micro_batches():
    options = {"steps": 6, "micro_batch_size": 2}
    expected = rows(flat(bw.Loader(PACKED, {0: 4, 2: 6}, **options)))
    assert rows(flat(bw.Loader(PACKED, {0: 4, 2: 6}, workers=2, format="jax", **options))) == expected


def test_the_loss_over_a_steps_micro_batches_is_that_of_its_whole_batch(capsys):
    model, data = tiny_model("llama"), bw.pack(random_store(30, masked=True), 16)
    whole, cut = (bw.Loader(data, 7, model=model, micro_batch_size=micro) for micro in (None, 3))
    for batch, micro_batches in zip(whole, cut, strict=True):
        expected = whole.loss(model, batch)
        torch.testing.assert_close(sum(cut.loss(model, part) for part in micro_batches), expected)
        torch.testing.assert_close(cut.loss(model, micro_batches), expected)
    bw.show(whole)
    shown = capsys.readouterr().out
    bw.show(cut)
    assert capsys.readouterr().out == shown
    with pytest.raises(bw.ArgumentError, match="a list already"):
        cut.accumulate(2)


@pytest.mark.parametrize(
    ("size", "tokens", "steps"), [(4, 320, 10), (4, 321, 11), (4, 1e3, 32), ({0: 2, 5: 10}, 161, 7)]
)
def test_tokens_are_rounded_up_to_whole_steps(size, tokens, steps):
    assert len(bw.Loader(PACKED, size, tokens=tokens)) == steps


def test_a_run_in_tokens_keeps_its_length_when_its_batch_size_changes():
    first, second = bw.Loader(PACKED, 3, tokens=800), bw.Loader(PACKED, 8, tokens=800)
    first.seek(7)
    second.load_state_dict(saved(first))
    assert rows(second) == rows([bw.Loader(PACKED, 104, steps=1)[0]])[21:]


def test_a_stage_may_be_given_in_tokens_and_any_count_as_a_whole_float():
    def mixed(**length):
        return bw.mix(sources("ab"), stages=[bw.Stage({"a": 1}, **length), bw.Stage({"b": 1}, ramp=True, **length)])

    assert mixed(tokens=9.7e1).fingerprint == mixed(rows=13).fingerprint == mixed(rows=1.3e1).fingerprint
    assert len(bw.Loader(PACKED, 4.0, steps=1e3)) == 1000


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bw.Loader(bw.pad(store("a")), 2, tokens=99), "these rows are padded"),
        (lambda: bw.Loader(PACKED, 2, tokens=99, steps=2), "give one of them"),
        (lambda: bw.Loader(PACKED, 2, tokens=9.5), "whole number"),
        (lambda: bw.Stage({"a": 1}, rows=1, tokens=8), "give one of them"),
        (lambda: bw.Loader(PACKED, 2, mesh="dp"), "DeviceMesh"),
    ],
)
def test_counts_that_cannot_work_are_refused(make, message):
    with pytest.raises(bw.ArgumentError, match=message):
        make()


@pytest.mark.parametrize("plan", [bw.pack, bw.pad])
def test_weights_by_tokens_hold_however_full_the_rows_are(plan):
    data = {"full": plan(bw.from_tokens([[1] * 8] * 9), 8), "sparse": plan(bw.from_tokens([[2] * 5] * 9), 8)}
    loader = bw.Loader(bw.mix(data, weights={"full": 1, "sparse": 1}, by="tokens"), 13, steps=20)

    def tokens(steps):
        return np.bincount(np.concatenate([loader[step]["input_ids"].ravel() for step in steps]))[1:].tolist()

    assert tokens(range(20)) == [800, 800]
    loader.set_weights({"full": 8, "sparse": 5})
    assert tokens(range(20)) == [1040, 650]


def test_a_loader_may_allow_changes_for_a_framework_that_loads_its_state():
    first = bw.Loader(bw.mix(sources("ab"), temperature=1), 4, steps=9)
    first.seek(3)
    changed = bw.Loader(bw.mix(sources("ac"), temperature=1), 4, steps=9, allow_changes=True)
    changed.load_state_dict(saved(first))
    assert changed.step == 3
