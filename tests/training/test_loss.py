"""`Loader.loss`."""

import json

import pytest
import torch
from support.tasks import MASKED, preference_store, sequences, task_store, tiny
from training import loss_run
from training.ranks import run_script

import batchwright as bw


@pytest.mark.slow
def test_two_ranks_get_the_gradients_of_one_process_for_every_task(tmp_path):
    run_script(loss_run, tmp_path)
    for rank in "01":
        errors = json.loads((tmp_path / f"{rank}.json").read_text())
        assert len(errors) == 18
        assert {task: found for task, found in errors.items() if not all(error < 1e-4 for error in found)} == {}


@pytest.mark.filterwarnings("ignore:Truncated")
@pytest.mark.parametrize("task", ["masked", "truncated"])
def test_a_batch_without_targets_has_a_loss_of_zero(task):
    if task == "masked":
        model, data = tiny("AutoModelForMaskedLM"), bw.pad(bw.from_tokens([[1, 2]]))
    else:
        model = tiny("AutoModelForCausalLM", "mamba", state_size=4)
        data = bw.pad(bw.from_tokens([[5, 6, 7]], loss_masks=[[0, 0, 1]]), 2, overflow="truncate")
        assert data.stats["truncated_without_targets"] == 1
    loader = bw.Loader(data, 1, model=model, objective=MASKED if task == "masked" else None)
    loss = loader.loss(model, loader[0])
    loss.backward()
    assert loss == 0
    assert not any(weights.grad.any() for weights in model.parameters())


def test_the_keys_of_with_ids_do_not_change_the_loss():
    model, data = tiny("AutoModelForMaskedLM"), bw.pad(bw.from_tokens(sequences(4, shortest=9)))
    loader = bw.Loader(data, 4, objective=MASKED, model=model, with_ids=True)
    expected = model(**bw.Loader(data, 4, objective=MASKED, format="transformers")[0]).loss
    torch.testing.assert_close(loader.loss(model, loader[0]), expected)


def test_what_has_no_loss_is_refused():
    model, texts = tiny("AutoModelForCausalLM", "llama"), bw.pad(bw.from_tokens(sequences(4)))
    for loader, message in (
        (bw.Loader(texts, 2), "Give the loader model="),
        (bw.Loader(bw.pad(task_store({"prompt": [[5]]})), 1, model=model), "Prompts have no targets"),
        (bw.Loader(bw.pad(preference_store(2)), 2, model=model), "pair_log_probs"),
        (bw.Loader(texts, 2, objective=MASKED, format="transformers", rank=0, world_size=2), "with_num_targets=True"),
    ):
        with pytest.raises(bw.BatchwrightError, match=message):
            loader.loss(model, loader[0])
