"""`step`, `seek` and `accumulate`; peeks, replays and forks."""

import os
import pickle
import warnings
from itertools import islice

import numpy as np
import pytest
from loader.test_loader import numbered, rows, saved

import batchwright as bw


@pytest.mark.parametrize("steps", [None, 6])
def test_seek_moves_the_state_and_the_next_loop(steps):
    loader = bw.Loader(numbered(12), 2, steps=steps)
    expected = rows(loader[n] for n in range(6))
    for step in (4, 1):
        loader.seek(step)
        assert loader.step == saved(loader)["step"] == step
        assert rows(islice(loader, 2)) == expected[2 * step :][:4]
        assert loader.step == (0 if step == 4 and steps is None else step + 2)
        loader.set_epoch(0)
    with pytest.raises(bw.BatchwrightError, match="step is 7; use 6 or less"):
        loader.seek(7)


def test_seeking_to_an_epochs_end_begins_the_next():
    loader, other = bw.Loader(numbered(12), 2), bw.Loader(numbered(12), 2)
    loader.seek(len(loader))
    other.set_epoch(1)
    assert (loader.epoch, loader.step, rows(loader)) == (1, 0, rows(other))


def test_seek_goes_back_as_far_as_the_batch_size_has_held():
    small, large = bw.Loader(numbered(40), 2, steps=20), bw.Loader(numbered(40), 4, steps=9)
    small.seek(3)
    large.load_state_dict(saved(small))
    large.seek(6)
    large.seek(3)
    assert rows(large) == rows(small)[:24]
    with pytest.raises(bw.BatchwrightError, match="before the run changed"):
        large.seek(2)


def test_a_peek_after_a_break_leaves_the_state_and_seek_goes_on():
    loader = bw.Loader(numbered(10), 2, steps=1000)
    first = rows(islice(loader, 500))
    with warnings.catch_warnings(action="error"):
        next(iter(loader))
        assert loader.step == 500
        loader.seek(loader.step)
        assert first + rows(loader) == rows(bw.Loader(numbered(10), 2, steps=1000))


@pytest.mark.parametrize("steps", [None, 5])
def test_a_peek_does_not_lose_the_one_batch_that_a_resumed_loader_has_left(steps):
    loader, resumed = bw.Loader(numbered(10), 2, steps=steps), bw.Loader(numbered(10), 2, steps=steps)
    last = rows([loader[4]])
    list(islice(loader, 4))
    resumed.load_state_dict(saved(loader))
    next(iter(resumed))
    resumed.set_epoch(0)
    assert rows(resumed) == last
    assert resumed.epoch == (steps is None)


@pytest.mark.parametrize("change", [{"step": 0}, {"step": 2}, {"step": 4}, {"row": 7}, {"step": 0, "version": 1}])
def test_a_state_whose_step_does_not_belong_to_its_row_is_refused(change):
    loader = bw.Loader(numbered(10), 2, steps=100)
    loader.seek(3)
    with pytest.raises(bw.BatchwrightError, match=r"does not belong to its row.*seek"):
        loader.load_state_dict(saved(loader) | change)


@pytest.mark.parametrize("format", ["numpy", "transformers"])
@pytest.mark.parametrize("world_size", [1, 2])
def test_accumulate_advances_the_state_and_counts_each_list_together(world_size, format):
    data = bw.pad(bw.from_tokens([[n] * n for n in (2, 3, 1, 1, 5, 6, 7, 8, 9)]))
    loader = bw.Loader(data, 2, shuffle=False, rank=0, world_size=world_size, format=format, prefetch=2)
    key, seen = "num_targets" if format == "numpy" else "num_items_in_batch", []
    for batches in loader.accumulate(2):
        seen.append(([int(batch[key]) for batch in batches], loader.step))
    assert seen == [([3, 3], 2), ([22, 22], 4), ([8], 0)]
    assert loader.epoch == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_prefetching_iterator_refuses_to_go_on_after_a_fork():
    batches = iter(bw.Loader(numbered(10), 1, prefetch=2))
    next(batches)
    if (child := os.fork()) == 0:
        try:
            next(batches)
        except bw.BatchwrightError as error:
            os._exit(0 if "before a fork" in str(error) else 1)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert len(list(batches)) == 9


def test_ranks_that_are_not_known_yet_are_resolved_when_they_are_used(monkeypatch):
    before = bw.Loader(numbered(8), 4, shuffle=False)
    monkeypatch.setenv("WORLD_SIZE", "4")
    between = bw.Loader(numbered(8), 4, shuffle=False)
    assert "rank" not in repr(between)
    with pytest.raises(bw.BatchwrightError, match="RANK is ''"):
        between[0]
    monkeypatch.setenv("RANK", "2")
    assert rows(before) == rows(between) == [3, 7]
    pickled = pickle.dumps(before)
    monkeypatch.delenv("RANK")
    assert pickle.loads(pickled).rank == 2


def test_a_step_of_micro_batches_that_late_ranks_cannot_share_is_refused(monkeypatch):
    loader = bw.Loader(numbered(12), 6, micro_batch_size=1)
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("RANK", "2")
    with pytest.raises(bw.ArgumentError, match="multiple of the world size, 4"):
        loader[0]


@pytest.mark.parametrize(
    ("variable", "launcher"),
    [("SLURM_STEP_NUM_TASKS", "srun"), ("OMPI_COMM_WORLD_SIZE", "mpirun"), ("PMI_SIZE", "mpi")],
)
def test_tasks_that_no_job_joins_are_refused(variable, launcher, monkeypatch):
    monkeypatch.setenv(variable, "4")
    loader = bw.Loader(numbered(8), 4, shuffle=False)
    bw.show(loader)
    with pytest.raises(bw.BatchwrightError, match=f"{launcher}.* started 4 tasks"):
        list(loader)
    assert rows(bw.Loader(numbered(8), 4, shuffle=False, rank=1, world_size=4)) == [2, 6]
    assert len(rows(bw.Loader(numbered(8), 4, world_size=1))) == 8


def test_a_report_leaves_out_the_rows_that_earlier_epochs_dropped():
    loader = bw.Loader(bw.pad(bw.from_tokens([[n] * n for n in range(1, 12)])), 4, drop_last=True)
    batches = [batch for _ in range(3) for batch in loader] + list(islice(loader, 1))
    report = loader.report(1)[""]
    assert (report["rows"], report["tokens"]) == (28, sum(np.count_nonzero(own["segment_ids"]) for own in batches))


def test_a_column_named_like_the_count_of_targets_is_never_overwritten():
    data = bw.pad(bw.from_tokens([[1, 2]], columns={"num_targets": [[7, 8]]}))
    assert bw.Loader(data, 1)[0]["num_targets"].tolist() == [[7, 8]]
    with pytest.raises(bw.BatchwrightError, match="has a column 'num_targets'"):
        bw.Loader(data, 1, with_num_targets=True)


def test_lengths_take_a_range_as_a_slice_does():
    store = bw.from_tokens([[1] * n for n in range(1, 6)])
    for start, stop in ((-2, None), (1, -1), (-9, 2), (4, 2), (9, None)):
        assert store.lengths(start, stop).tolist() == [1, 2, 3, 4, 5][start:stop]
    with pytest.raises(bw.BatchwrightError, match="prefix is 'chosen_'"):
        store.lengths(prefix="chosen_")
