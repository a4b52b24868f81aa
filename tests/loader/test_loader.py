"""Passes, state and prefetch."""

import gc
import json
import pickle
import threading
import warnings
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import run_python, write_jsonl
from support.faults import data_files

import batchwright as bw


def numbered(count, first=1):
    """Rows that hold their own number."""
    return bw.pad(bw.from_tokens([[n, n] for n in range(first, first + count)]))


def rows(batches):
    return [row for batch in batches for row in batch["input_ids"][:, 0].tolist() if row]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def prefetch_threads():
    return [thread for thread in threading.enumerate() if thread.name == "batchwright-prefetch"]


def test_packed_order_and_identity_are_pinned():
    store = bw.from_tokens([[n] * (1 + n * 7 % 11) for n in range(1, 21)])
    data = bw.pack(store, 8)
    assert rows(bw.Loader(data, 4, shuffle=False)) == [15, 6, 18, 12, 2, 17, 16, 4, 3, 7, 9, 10, 14, 5, 20, 1]
    assert rows(bw.Loader(data, 4, seed=1)) == [15, 14, 20, 7, 1, 6, 18, 4, 16, 2, 3, 10, 9, 12, 5, 17]
    assert data.fingerprint == "3b261815873fd55eb4de83af2d7ba5d97b31d6efc65a49cd99a469612025eddb"


def test_planned_rows_are_not_sorted_by_length_without_shuffle():
    lengths = np.random.default_rng(0).integers(1, 64, 2000)
    batches = bw.Loader(bw.pack(bw.from_tokens([[1] * n for n in lengths]), 64), 1, shuffle=False)
    leading = [int((batch["segment_ids"] == 1).sum()) for batch in batches]
    assert abs(np.corrcoef(leading, np.arange(len(leading)))[0, 1]) < 0.1


def test_each_epoch_is_shuffled_anew_and_set_epoch_returns_to_one():
    loader = bw.Loader(numbered(10), 4)
    first, second = rows(loader), rows(loader)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(1, 11))
    assert loader.epoch == 2
    loader.set_epoch(0)
    assert rows(loader) == first
    run = bw.Loader(numbered(10), 4, steps=5)
    assert rows(run) == first + second
    run.seek(0)
    assert rows(run) == first + second


def test_peeking_and_indexing_lose_nothing_even_after_a_resume():
    loader = bw.Loader(numbered(12), 2)
    expected = rows(loader[n] for n in range(6))
    assert rows(islice(loader, 4)) == expected[:8]
    resumed = bw.Loader(numbered(12), 2)
    resumed.load_state_dict(saved(loader))
    next(iter(resumed))
    resumed.set_epoch(0)
    assert rows([resumed[0], resumed[-1]]) == expected[:2] + expected[-2:]
    assert len(resumed) == 6
    assert rows(resumed) == expected[8:]
    assert [len(list(resumed)) for _ in range(2)] == [6, 6]


def test_a_state_from_the_last_batch_starts_the_next_epoch():
    loader, resumed = bw.Loader(numbered(6), 4), bw.Loader(numbered(6), 4)
    for _ in loader:
        resumed.load_state_dict(saved(loader))
    assert resumed.epoch == 1
    assert rows(resumed) == rows(loader)


LEGS = st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(0, 5), st.sampled_from([0, 2])), max_size=6)


@settings(max_examples=50)
@given(LEGS, st.sampled_from(["epochs", "steps", "mixture"]), st.sampled_from([True, False, bw.WindowedShuffle(2, 2)]))
def test_resuming_on_any_world_and_batch_size_continues_one_sequence(legs, kind, shuffle):
    def packed(first):
        return bw.pack(bw.from_tokens([[n] * (1 + n % 5) for n in range(first, first + 13)]), 4)

    data = bw.mix({"a": packed(1), "b": packed(50)}, weights={"a": 2, "b": 1}) if kind == "mixture" else packed(1)
    seen, state = [], None
    for leg, (world_size, per_rank, batches, prefetch) in enumerate(legs):
        options = {"shuffle": shuffle, "prefetch": prefetch, "steps": None if kind == "epochs" else 40 + leg}
        ranks = [
            bw.Loader(data, world_size * per_rank, rank=r, world_size=world_size, **options) for r in range(world_size)
        ]
        for loader in ranks if state else ():
            loader.load_state_dict(state)
        for slices in islice(zip(*ranks, strict=True), batches):
            seen += rows(slices)
            state = saved(ranks[0])
            assert all(loader.state_dict() == state for loader in ranks)
    assert seen == rows(bw.Loader(data, 300, steps=1, shuffle=shuffle))[: len(seen)]


def test_length_stays_exact_after_the_batch_size_changes():
    loader, resumed = bw.Loader(numbered(20), 2), bw.Loader(numbered(20), 8)
    list(islice(loader, 3))
    resumed.load_state_dict(saved(loader))
    assert len(resumed) == 3 + 2
    with pytest.raises(bw.BatchwrightError, match="before the run changed its global batch size"):
        resumed[0]
    assert rows([resumed[3], resumed[4]]) == rows(resumed) == rows(bw.Loader(numbered(20), 2))[6:]


def test_resuming_builds_no_earlier_batch():
    loader = bw.Loader(numbered(7), 2, steps=10**15 + 2)
    loader.load_state_dict(loader.state_dict() | {"step": 10**15, "row": 2 * 10**15})
    assert rows(loader) == rows([loader[-2], loader[-1]])


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"data": numbered(9)}, "its data is"),
        ({"seed": 1}, "its seed is 0"),
        ({"shuffle": False}, "its shuffle is True"),
        ({"steps": None}, "steps"),
        ({"steps": 2}, "step 3, past steps=2"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_by_name(change, field):
    arguments = {"data": numbered(8), "global_batch_size": 2, "steps": 4}
    loader = bw.Loader(**arguments)
    list(islice(loader, 3))
    with pytest.raises(bw.BatchwrightError, match=field):
        bw.Loader(**arguments | change).load_state_dict(loader.state_dict())


def test_drop_last_counts_what_it_drops():
    loader = bw.Loader(numbered(11), 4, drop_last=True)
    assert (len(loader), loader.dropped_rows, len(rows(loader))) == (2, 3, 8)


def test_batches_are_fresh_and_writable():
    loader = bw.Loader(bw.pack(bw.from_tokens([[1, 2]], columns={"extra": [[3, 4]]}), 2), 1, steps=2)
    first, second = loader
    for array in first.values():
        array[:] = -7
    assert second["input_ids"].tolist() == loader[0]["input_ids"].tolist() == [[1, 2]]


def test_a_real_eos_keeps_its_label_when_it_also_pads():
    batch = bw.Loader(bw.pad(bw.from_tokens([[11, 12, 9], [13, 9]], pad_id=9)), 2, shuffle=False)[0]
    assert batch["labels"].tolist() == [[-100, 12, 9], [-100, 9, -100]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1], [1, 1, 0]]


def test_every_field_gets_the_rounded_or_fixed_width():
    store = bw.from_tokens([[1] * 5, [2]], columns={"noise_mask": [[True] * 5, [False]]})
    for options, width in (
        ({"multiple_of": 8}, 8),
        ({"max_length": 12, "fixed_width": True}, 12),
        ({"max_length": 12}, 5),
    ):
        assert {array.shape for array in bw.Loader(bw.pad(store, **options), 2)[0].values()} == {(2, width)}


def test_long_documents_are_split_unless_they_have_a_mask():
    assert sorted(rows(bw.Loader(bw.pack(bw.from_tokens([[1, 2, 3, 4, 5, 6], [7, 8]]), 4), 2))) == [1, 5]
    store = bw.from_tokens([[1] * 11, [2, 3]], loss_masks=[[0] * 10 + [1], [0, 1]])
    for plan in (bw.pack, bw.pad):
        with pytest.raises(bw.BatchwrightError, match=r"1 of 2 documents exceed .* 4.* 11 tokens.*'drop'.*'truncate'"):
            plan(store, 4)
        with pytest.warns(bw.BatchwrightWarning, match="Truncated 1 document .* 7 tokens.* leaves 1 with no target"):
            assert plan(store, 4, overflow="truncate").stats["truncated_without_targets"] == 1
        with pytest.warns(bw.BatchwrightWarning):
            assert plan(store, 4, overflow="truncate", keep="end").stats["truncated_without_targets"] == 0
        with pytest.warns(bw.BatchwrightWarning, match="Dropped 1 document .* 11 tokens"):
            assert len(plan(store, 4, overflow="drop")) == 1


def test_explain_names_files_and_records(tmp_path):
    files = [write_jsonl(tmp_path / f"{name}.jsonl", [{"text": name * n} for n in range(1, 6)]) for name in "ab"]
    store = bw.prepare(files, tmp_path / "out", tokenizer="bytes", quiet=True)
    loader = bw.Loader(bw.pack(store, 10), 4, rank=1, world_size=2)
    batch, segments = loader[0], loader.explain(0)
    assert len(segments) == batch["segment_ids"].max(axis=1).sum() > 2
    spelled = "".join(segment["file"][-7] * segment["record"] for segment in segments)
    assert bytes(batch["input_ids"][batch["input_ids"] < 256].tolist()).decode() == spelled
    assert {segment["row"] for segment in segments} == {0, 1}


def test_targets_are_counted_over_ranks_and_accumulation():
    store = bw.from_tokens([[1] * 10, [2, 2], [3]])
    loader = bw.Loader(bw.pad(store), 1, shuffle=False)
    assert [loader.num_targets(0), loader.num_targets(0, count=2), loader.num_targets(2)] == [9, 10, 1]
    assert bw.Loader(bw.pad(store), 4, rank=3, world_size=4).num_targets(0, count=5) == 10


def test_prefetch_passes_errors_on_in_their_place(tmp_path):
    records = [{"input_ids": [number] * 100} for number in range(10)]
    store = bw.prepare(records, tmp_path, tokenizer=None, part_bytes=1, workers=1, quiet=True)
    (tmp_path / next(name for name in data_files(store)[::-1] if name.endswith(".bin"))).unlink()
    loader, delivered = bw.Loader(bw.pad(store), 1, shuffle=False, prefetch=4), []
    with pytest.raises(bw.BatchwrightError, match="Cannot map"):
        delivered.extend(loader)
    assert len(delivered) == loader.state_dict()["step"] == 9
    assert not prefetch_threads()


def test_prefetch_stops_when_its_iterator_is_dropped():
    loader = bw.Loader(numbered(10), 1, steps=10**6, prefetch=2)
    batches = iter(loader)
    next(batches)
    assert len(prefetch_threads()) == loader.state_dict()["step"] == 1
    del batches
    gc.collect()
    assert not prefetch_threads()


def test_a_pickled_loader_keeps_its_place():
    loader = bw.Loader(numbered(10), 2)
    loader.set_epoch(3)
    assert rows(pickle.loads(pickle.dumps(loader))) == rows(loader)


def test_ranks_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("RANK", "2")
    with pytest.raises(bw.BatchwrightError, match="WORLD_SIZE"):
        bw.Loader(numbered(8), 4)
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert rows(bw.Loader(numbered(8), 4, shuffle=False)) == [3, 7]
    assert len(rows(bw.Loader(numbered(8), 4, world_size=1))) == 8


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bw.Loader(numbered(8), 6, rank=0, world_size=4), "multiple of the world size, 4"),
        (lambda: bw.Loader(numbered(8), 4, rank=2, world_size=2), "rank is 2"),
        (lambda: bw.Loader(numbered(8), 4, world_size=2), "give rank too"),
        (lambda: bw.Loader(numbered(8), 0), "global_batch_size is 0"),
        (lambda: bw.Loader(numbered(8), 2.5), "whole number"),
        (lambda: bw.Loader(numbered(8), 9, drop_last=True), "drop all 8 rows"),
        (lambda: bw.Loader(numbered(8), 2, format="tf"), "format is 'tf'"),
        (lambda: bw.Loader(numbered(8), 2, device="cpu"), "NumPy has no devices"),
        (lambda: bw.Loader(numbered(8), 2, shuffle="no"), "shuffle is 'no'"),
        (lambda: bw.Loader(numbered(8), 2)[4], "no batch 4"),
        (lambda: bw.Loader(bw.from_tokens([[1]]), 1), r"give pack\(store"),
        (lambda: bw.Loader(bw.pad(bw.from_tokens([[]])), 1), "no rows"),
        (lambda: bw.pack(bw.from_tokens([[1]]), 0), "length is 0"),
        (lambda: bw.pack(bw.from_tokens([[1]]), 4, method="bfd"), "'best_fit', 'concat'"),
        (lambda: bw.pack(bw.from_tokens([[1]]), 4, overflow="cut"), "overflow is 'cut'"),
        (lambda: bw.pack([[1]], 4), "store is"),
        (lambda: bw.pad(bw.from_tokens([[1]]), 10, multiple_of=8), "multiple"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(bw.BatchwrightError, match=message):
        call()


def test_batch_numbers_mean_this_epoch_until_its_last_batch_is_done_with():
    loader = bw.Loader(bw.pad(bw.from_tokens([[n] * n for n in range(1, 12)])), 4)
    for _ in range(3):
        for step, batch in enumerate(loader):
            assert loader.num_targets(step) == (batch["labels"] != -100).sum()
            assert [segment["document"] + 1 for segment in loader.explain(step)] == rows([batch])
            assert rows([loader[step]]) == rows([batch])
        assert rows([loader[0]]) == rows(islice(loader, 1))
    assert loader.epoch == 3


def test_concat_warns_when_it_cuts_documents_that_have_a_mask():
    store = bw.from_tokens([[1, 2, 3]] * 4, loss_masks=[[0, 1, 1]] * 4)
    with pytest.warns(bw.BatchwrightWarning, match="cuts 2 documents"):
        bw.pack(store, 4, method="concat")
    with warnings.catch_warnings(action="error"):
        bw.pack(store, 4, method="concat", overflow="split")


LEFT_OPEN = """
import atexit, threading, batchwright as bw
atexit.register(lambda: print([thread.name for thread in threading.enumerate()]))  # This one runs last.
batches = iter(bw.Loader(bw.pad(bw.from_tokens([[1]] * 99)), 1, prefetch=2))
next(batches)
"""


def test_an_open_loops_thread_ends_before_python_does():
    assert run_python("-c", LEFT_OPEN).stdout.strip() == "['MainThread']"
