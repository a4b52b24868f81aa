"""`batchwright.trainer` on the tasks other than causal language modelling, in one process and in two."""

import warnings
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from support.models import weights
from torch.nn import functional
from training import task_runs
from training.ranks import run_script
from training.task_runs import PROMPTS, ROWS, SETTINGS, TASKS, TEXTS, UNLABELLED, bert, classifier, ids, llama, t5

import batchwright as bw
from batchwright.trainer import Trainer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:`return_outputs=True`:FutureWarning")]


@cache
def expected(name):
    return TASKS[name].expected()


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return cache(lambda name: task_runs.run(TASKS.get(name, PROMPTS), tmp_path_factory.mktemp("alone")))


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    run_script(task_runs, folder := tmp_path_factory.mktemp("ranks"))
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(2)]


def plain_trainer(folder, model, loader, settings=(), **given):
    args = transformers.TrainingArguments(folder, **SETTINGS | dict(settings))
    return Trainer(model, args, train_dataset=loader, **given)


def figures(result):
    metrics = result["evaluated"] | result["predicted"].metrics
    return {key: value for key, value in metrics.items() if key.endswith(("_loss", "_rows"))}


def assert_near(found, wanted):
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", TASKS)
def test_losses_and_updates_are_means_over_all_targets(name, alone):
    loss, trained = expected(name)
    assert alone(name)["evaluated"]["eval_loss"] == pytest.approx(loss, rel=1e-4)
    assert alone(name)["predicted"].metrics["test_loss"] == pytest.approx(loss, rel=1e-4)
    assert (trained - weights(TASKS[name].model())).abs().max() > 1e-3
    assert_near(alone(name)["weights"], trained)


@pytest.mark.parametrize("name", [*TASKS, "prompts"])
def test_two_ranks_give_what_one_gives(name, alone, on_two_ranks):
    """A rank ends with filler alone, and a NaN from it would reach the losses or the weights."""
    one = alone(name)
    for results in on_two_ranks:
        two = results[name]
        assert figures(two) == pytest.approx(figures(one), rel=1e-4)
        for ours, theirs in zip(one["predicted"][:2], two["predicted"][:2], strict=True):
            if name in ("seq2seq", "prompts") and ours is not None:
                # Both are padding, and which of them follows a row's end depends on the other rows of its rank.
                ours, theirs = ours.clip(min=0), theirs.clip(min=0)
            torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4, equal_nan=True)
        if name in TASKS:
            assert_near(two["weights"], one["weights"])
    if name in TASKS:
        # Trainer returns each rank's own, and logs their mean.
        mean = np.mean([results[name]["training_loss"] for results in on_two_ranks])
        assert mean == pytest.approx(one["training_loss"], rel=1e-4)


def test_filler_reaches_none_of_trls_figures(alone, on_two_ranks):
    for key in ("eval_rewards/chosen", "eval_rewards/accuracies", "eval_logps/rejected"):
        assert on_two_ranks[0]["dpo"]["evaluated"][key] == pytest.approx(alone("dpo")["evaluated"][key], rel=1e-4)


@pytest.mark.parametrize("name", ["classes", "scores", "vectors"])
def test_a_row_without_a_label_has_a_prediction_and_reaches_no_metric(name, alone):
    model, (predictions, labels, metrics) = TASKS[name].model(), alone(name)["predicted"]
    assert_near(torch.from_numpy(predictions), torch.cat([model(ids(text)).logits for text in TEXTS]))
    is_missing = labels == -100 if name == "classes" else np.isnan(labels.reshape(ROWS, -1)).all(1)
    assert tuple(np.flatnonzero(is_missing)) == UNLABELLED
    assert metrics["test_rows"] == ROWS - len(UNLABELLED)


def test_metrics_get_labelled_rows_in_lists_of_batches_too(tmp_path):
    def sizes(prediction):
        parts = (prediction.predictions, prediction.label_ids, prediction.inputs, prediction.losses)
        return {"sizes": [[len(batch) for batch in part] for part in parts]}

    settings = {"eval_do_concat_batches": False, "include_for_metrics": ["inputs", "loss"]}
    job = TASKS["scores"].job(tmp_path, settings, compute_metrics=sizes)
    assert job.evaluate(TASKS["scores"].loader())["eval_sizes"] == [[1, 4, 3, 1]] * 4


def test_outputs_are_one_for_each_row_or_pair(alone):
    rows = {name: len(alone(name)["predicted"].predictions) for name in TASKS}
    others = {"packed pairs": ROWS + 6, "dpo": 2 * ROWS, "margins": 2 * ROWS}
    assert rows == {name: len(task.data) for name, task in TASKS.items()} | others
    assert len(TASKS["packed masked"].data) % 4 and len(TASKS["packed pairs"].data) % 4
    first, last = TASKS["dpo"].data.store[0], TASKS["dpo"].data.store[-1]
    for row, tokens in (
        (0, first["chosen_input_ids"]),
        (1, first["rejected_input_ids"]),
        (-2, last["chosen_input_ids"]),
    ):
        assert alone("dpo")["predicted"].label_ids[row, : len(tokens)].tolist() == tokens.tolist()


@pytest.mark.parametrize("name", ["seq2seq", "prompts"])
def test_generation_gives_what_each_row_gives_alone(name, alone):
    model, predicted = TASKS.get(name, PROMPTS).model(), alone(name)["predicted"]
    for text, row in zip(TEXTS, predicted.predictions, strict=True):
        found = row[row > 0].tolist()
        [wanted] = model.generate(ids(text), max_new_tokens=4).tolist()
        wanted = [token for token in wanted if token]
        assert found[: len(wanted)] == wanted
    assert ("test_loss" in predicted.metrics) == (name == "seq2seq")


@pytest.mark.parametrize("name", ["scores", "packed masked", "a user's loss", "dpo"])
def test_a_resumed_run_ends_with_the_same_weights(name, tmp_path):
    task, jobs = TASKS[name], []
    for checkpoint in (None, str(tmp_path / "checkpoint-3")):
        job = task.job(tmp_path, {"save_strategy": "steps", "save_steps": 3}, train_dataset=task.loader(shuffle=True))
        job.args.num_train_epochs = 2
        assert job.train(checkpoint).global_step == 4
        jobs.append(job)
    assert torch.equal(weights(jobs[0].model), weights(jobs[1].model))


@pytest.mark.parametrize("uses_count", [False, True])
def test_a_loss_function_may_use_the_count_or_take_the_mean(uses_count, tmp_path):
    def loss(outputs, labels, num_items_in_batch):
        if uses_count:
            return functional.cross_entropy(outputs.logits, labels, reduction="sum") / num_items_in_batch
        return functional.cross_entropy(outputs.logits, labels)

    job = TASKS["classes"].job(tmp_path, compute_loss_func=loss)
    assert job.evaluate(TASKS["classes"].loader())["eval_loss"] == pytest.approx(expected("classes")[0], rel=1e-4)
    job.train()
    assert_near(weights(job.model), expected("classes")[1])


def test_a_file_without_labels_is_predicted_and_not_trained_on(tmp_path):
    records = [{"text": text} for text in ("!", "#$", "%&'")]
    options = {"tokenizer": "bytes", "schema": "classification", "columns": {"label": None}}
    loader = bw.Loader(bw.pad(bw.prepare(records, tmp_path / "store", **options)), 2, format="transformers")
    model = classifier(2)
    model.resize_token_embeddings(258, mean_resizing=False)
    job = plain_trainer(tmp_path, model, loader)
    predictions, labels, metrics = job.predict(loader)
    assert predictions.shape == (3, 2) and labels is None and "test_loss" not in metrics
    with pytest.raises(bw.BatchwrightError, match="has a label"):
        job.train()


@pytest.mark.parametrize(
    ("name", "model", "message"),
    [
        ("classes", llama, "one label for each row"),
        ("classes", lambda: classifier(1), "num_labels=1, but the labels are classes"),
        ("scores", lambda: classifier(2), "Give it num_labels=1"),
        ("vectors", lambda: classifier(3), "Give it num_labels=2"),
        ("seq2seq", llama, "no decoder of its own"),
        ("spans", lambda: bert("AutoModelForMaskedLM"), "no decoder of its own"),
        ("masked", t5, "AutoModelForMaskedLM"),
        ("texts", lambda: bert("AutoModel"), "Override compute_loss"),
        ("pairs", llama, "no loss for preference pairs"),
    ],
)
def test_a_model_that_does_not_fit_the_task_is_refused(name, model, message, tmp_path):
    with pytest.raises(bw.BatchwrightError, match=message):
        plain_trainer(tmp_path, model(), TASKS[name].loader()).train()


def test_what_a_trainer_cannot_do_with_a_task_is_refused(tmp_path):
    def masked(settings=(), **given):
        return TASKS["packed masked"].job(tmp_path, settings, **given).train()

    dpo = TASKS["dpo"].job(tmp_path)
    collator = transformers.DataCollatorForLanguageModeling(transformers.BertTokenizer())
    precomputing = {"settings": {"precompute_ref_log_probs": True}, "train_dataset": TASKS["dpo"].loader()}
    refusals = {
        "no targets to train on": PROMPTS.job(tmp_path).train,
        "predict_with_generate": lambda: plain_trainer(tmp_path, llama(), None).predict(PROMPTS.loader()),
        "Use pad": lambda: dpo.evaluate(TASKS["packed pairs"].loader()),
        "needs preference pairs": lambda: dpo.evaluate(TASKS["seq2seq"].loader()),
        "precompute_ref_log_probs": lambda: task_runs.dpo_trainer(llama(), dpo.args, **precomputing),
        "objective=MaskedLM": lambda: masked(data_collator=collator),
        "Set it to 'all'": lambda: masked({"include_num_input_tokens_seen": "non_padding"}),
    }
    for message, attempt in refusals.items():
        with pytest.raises(bw.BatchwrightError, match=message):
            attempt()


def test_kto_has_the_loss_of_trl_on_its_own_batches(tmp_path, alone):
    import trl

    records = [
        {
            "prompt_ids": row["input_ids"][:2].tolist(),
            "completion_ids": row["input_ids"][2:].tolist(),
            "label": row["desirable"],
        }
        for row in TASKS["kto"].data.store
    ]
    job, total = TASKS["kto"].job(tmp_path), 0
    for first in range(0, ROWS, task_runs.BATCH):
        some = records[first : first + task_runs.BATCH]
        some = [record | {"KL_completion_ids": some[at - 1]["completion_ids"]} for at, record in enumerate(some)]
        total += len(some) * trl.KTOTrainer.compute_loss(job, job.model, job.data_collator(some)).item()
    assert alone("kto")["evaluated"]["eval_loss"] == pytest.approx(total / ROWS, rel=1e-4)


def test_a_loss_that_would_ignore_weights_or_an_objectives_own_is_refused(tmp_path):
    for name, message in (("weights", "would ignore"), ("a user's loss", "would ignore|a loss of its own")):
        with pytest.raises(bw.BatchwrightError, match=message):
            TASKS[name].job(tmp_path, {"label_smoothing_factor": 0.1}).train()


@pytest.mark.parametrize("name", [name for name, task in TASKS.items() if task.trainer is Trainer] + ["margins"])
def test_the_loader_computes_the_trainers_loss(name):
    model = TASKS[name].model()
    loader = TASKS[name].loader(model=model, with_num_targets=True)
    with warnings.catch_warnings(action="ignore", category=bw.BatchwrightWarning):
        [batches] = loader.accumulate(len(loader))
    assert sum(loader.loss(model, batch).item() for batch in batches) == pytest.approx(expected(name)[0], rel=1e-4)
