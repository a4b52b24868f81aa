"""Real processes, over loopback."""

import json

import pytest
import torch
from support.models import loss_alone, tiny_model
from training import distributed_run, lightning_run
from training.ranks import run_script

import batchwright as bw

pytestmark = pytest.mark.slow


def assert_same_weights(result, expected):
    torch.testing.assert_close(torch.tensor(result["weights"]), torch.tensor(expected["weights"]), atol=1e-5, rtol=0)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    run_script(distributed_run, folder := tmp_path_factory.mktemp("run"))
    return {"folder": folder} | {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return distributed_run.plain_loop(tmp_path_factory.mktemp("unbroken"))


def test_a_run_killed_on_two_ranks_and_resumed_on_one_and_four_equals_an_unbroken_run(results, unbroken):
    assert len(unbroken["rows"]) == 4 * distributed_run.STEPS
    assert results["finish-4"]["rows"] == unbroken["rows"]
    assert_same_weights(results["finish-4"], unbroken)


def test_accelerate_neither_shards_again_nor_loses_the_state(results, unbroken):
    assert results["accelerate-2"]["rows"] == unbroken["rows"]
    assert results["accelerate-2"]["step"] == distributed_run.STEPS
    assert_same_weights(results["accelerate-2"], unbroken)


def test_a_scheduler_under_accelerate_ends_with_the_run(results):
    steps = distributed_run.STEPS
    assert results["accelerate-2"]["rates"] == pytest.approx([1 - step / steps for step in range(1, steps + 1)])


@pytest.mark.parametrize("launch", ["ddp", "ddp_fork", "srun"])
def test_lightning_gives_each_of_two_devices_its_own_rows(launch, tmp_path):
    run_script(lightning_run, tmp_path, launch)
    first, second = (lightning_run.read(tmp_path, rank) for rank in range(2))
    whole = bw.Loader(bw.pad(bw.from_tokens([[n] for n in range(1, 17)])), 4)
    expected = [batch["input_ids"][:, 0].tolist() for _ in range(2) for batch in whole]
    seen = {stage: [ours + theirs for ours, theirs in zip(first[stage], second[stage], strict=True)] for stage in first}
    in_order = [list(range(start, start + 4)) for start in range(1, 17, 4)]
    assert seen == {
        "fit": expected,
        "validate": in_order[:2] + in_order * 3,  # The sanity check, each epoch's, and validate's.
        "test": in_order,
        "predict": in_order,
    }


def test_ranks_with_seeds_of_their_own_are_refused(results):
    [error] = filter(None, results["seeds-2"])
    assert "seed=42" in error and "seed=43" in error


def test_trainer_resumes_from_two_ranks_on_one(results, tmp_path):
    assert [path.name for path in (results["folder"] / "trainer").iterdir()] == ["checkpoint-2"]
    assert_same_weights(distributed_run.trainer(results["folder"]), distributed_run.trainer(tmp_path))


def test_evaluation_counts_each_row_once_on_any_world_size(results):
    store = distributed_run.evaluation_data().store
    expected = pytest.approx(loss_alone(tiny_model("llama"), store).item(), rel=1e-5)
    for name in ("evaluation-2", "evaluation-4"):
        assert results[name] == {"loss": expected, "targets": store.stats["tokens"] - len(store)}
    assert (results["trainer_stop-2"]["loss"], results["trainer_stop-2"]["rows"]) == (expected, len(store))
