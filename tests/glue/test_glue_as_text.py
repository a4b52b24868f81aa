"""GLUE as prompts with answers in words, several tasks at once, and the diagnostic set."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support import BERT

import batchwright as bw
from batchwright import calibration, glue

FILES = {
    "SST-2/train.tsv": "sentence\tlabel\nfine\t1\ndull\t0\ngood\t1\n",
    "SST-2/test.tsv": "index\tsentence\n0\tnew\n",
    "STS-B/train.tsv": "sentence1\tsentence2\tscore\na\tb\t3.75\nc\td\t0.25\n",
    "MNLI/train.tsv": "sentence1\tsentence2\tgold_label\np\th\tneutral\nq\ti\t-\nr\tj\tentailment\n",
    "diagnostic/diagnostic.tsv": "index\tsentence1\tsentence2\n0\tp\th\n",
}


@pytest.fixture(autouse=True)
def files(hub):
    for name, text in FILES.items():
        Path("local", name).parent.mkdir(parents=True, exist_ok=True)
        Path("local", name).write_text(text)


def prepared(task, schema, tokenizer="bytes", **options):
    return glue.prepare_glue(task, f"{task}-{schema}", tokenizer=tokenizer, schema=schema, workers=1, **options)


def texts(store, key="input_ids"):
    return [bytes(document[key][document[key] < 256].tolist()).decode() for document in store]


def tiny_bert(classes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(num_labels=classes, initializer_range=0.5, **sizes)
    return transformers.BertForSequenceClassification(config).double()


def test_tasks_become_text_and_mix():
    with pytest.warns(bw.BatchwrightWarning, match="Left out 1 row"):
        stores = {task: prepared(task, "seq2seq") for task in ("sst2", "stsb", "mnli")}
    assert [texts(store, "source_input_ids")[0] for store in stores.values()] == [
        "sst2 sentence: fine",
        "stsb sentence1: a sentence2: b",
        "mnli hypothesis: h premise: p",
    ]
    targets = [texts(store, "target_input_ids") for store in stores.values()]
    assert targets == [["positive", "negative", "positive"], ["3.8", "0.2"], ["neutral", "entailment"]]
    assert stores["mnli"].metadata("idx").tolist() == [0, 2]
    mixture = bw.mix({task: bw.pad(store) for task, store in stores.items()}, weights=dict.fromkeys(stores, 1))
    assert set(bw.Loader(mixture, 3, steps=1, with_ids=True)[0]["source_ids"].tolist()) == {0, 1, 2}


def test_a_completion_trains_on_what_the_requests_score():
    store = prepared("sst2", "completion")
    requests, labels = glue.load_glue_requests("sst2", "train")
    assert texts(store) == ["".join(requests[2 * row + label]) for row, label in enumerate(labels)]
    assert texts(store)[0] == "sst2 sentence: fine\nanswer: positive"
    assert store[0]["loss_mask"].sum() == len(" positive") + 1
    likes_p = torch.nn.Embedding.from_pretrained(torch.eye(258)[[ord("p")] * 258])
    scores = bw.log_likelihoods(likes_p, requests, tokenizer="bytes").log_probs
    assert glue.GlueMetric("sst2")(scores.reshape(len(labels), -1), labels) == {"accuracy": 2 / 3}
    renamed = prepared("sst2", "completion", label_names=["no", "yes"], overwrite=True)
    assert texts(renamed)[0].endswith(": yes")
    unlabelled = prepared("sst2", "completion", split="test", overwrite=True)
    assert texts(unlabelled, "prompt_input_ids") == ["sst2 sentence: new\nanswer:"]
    with pytest.raises(bw.ArgumentError, match="no classes"):
        glue.load_glue_requests("stsb", "train")
    with pytest.raises(bw.ArgumentError, match="'completion'"):
        prepared("sst2", "chat")


def test_generated_words_are_scored():
    assert glue.GlueMetric("mrpc")([" equivalent", "maybe", "maybe"], [1, 0, 1]) == {"accuracy": 1 / 3, "f1": 0.5}
    assert glue.GlueMetric("stsb")(np.array(["1.0", "x", "3"]), [1, -1, 3])["pearson"] == pytest.approx(1)


def test_the_diagnostic_set():
    assert glue.load_glue_local("ax")["test"][0] == {"premise": "p", "hypothesis": "h", "label": -1, "idx": 0}
    Path("local/diagnostic/diagnostic-full.tsv").write_text("Logic\tPremise\tHypothesis\tLabel\n\tp\th\tneutral\n")
    requests, labels = glue.load_glue_requests("AX", "test")
    assert (requests[1], labels.tolist()) == (("mnli hypothesis: h premise: p\nanswer:", " neutral"), [1])
    assert glue.get_num_labels_and_is_regression("ax") == (3, False) and "ax" not in glue.GLUE_TASK_KEYS
    # 5 of 6 are right; 12, 14 and 12 are the sums of the products of the classes' counts.
    found = glue.GlueMetric("ax")([0, 0, 0, 1, 2, 2], [0, 0, 1, 1, 2, 2])
    assert found == {"matthews_correlation": pytest.approx((5 * 6 - 12) / np.sqrt((36 - 14) * (36 - 12)))}


@pytest.mark.slow
@pytest.mark.parametrize("tasks", [("sst2", "stsb", "mnli"), ("sst2", "mnli")])
def test_a_calibration_set_draws_from_tasks_with_other_labels(tasks):
    stores = {task: prepared(task, "classification", BERT) for task in tasks}
    rows = calibration.sample_documents(stores, 2 * len(tasks))
    assert rows.stats["rows_without_labels"] == len(rows) and rows.label_names is None
    for row, source, number in zip(rows, rows.sources, rows.documents, strict=True):
        assert row["input_ids"].tolist() == stores[source][number]["input_ids"].tolist()
    assert calibration.collect_fisher(tiny_bert(2), rows, layers="classifier")["classifier.bias"].min() > 0
    in_memory = {task: glue.load_glue_store(task, BERT) for task in ("sst2", "stsb")}
    assert len(calibration.sample_documents(in_memory, 4).batches(4)[0]["input_ids"]) == 4


@pytest.mark.slow
def test_the_calibration_loader_lets_tasks_take_turns(hub_tokenizer):
    def ids(tasks, count):
        return [
            row
            for batch in glue.get_calibration_dataloader(tasks, hub_tokenizer(BERT), 2, count, 8)
            for row in batch["input_ids"].tolist()
        ]

    single, pairs = ids("sst2", 0), ids("stsb", 0)
    assert ids(["stsb", "sst2"], 0) == [pairs[0], single[0], pairs[1], single[1], single[2]]
    assert (ids(["stsb", "sst2"], 3), ids(["stsb", "sst2"], 1)) == ([pairs[0], single[0], pairs[1]], pairs[:1])
    with pytest.raises(bw.ArgumentError, match="several and a tokenizer"):
        glue.get_calibration_dataloader(["stsb", "sst2"])


@pytest.mark.slow
def test_fisher_draws_its_labels_from_the_model(hub_tokenizer):
    def bias(model, batches, **options):
        return calibration.collect_fisher(model, batches, layers="classifier", **options)["classifier.bias"]

    model, loaders = (
        tiny_bert(3),
        [glue.get_calibration_dataloader("sst2", hub_tokenizer(BERT), size, 3, 8) for size in (1, 3)],
    )
    torch.testing.assert_close(bias(model, loaders[0]), bias(model, loaders[1]))
    many = [{key: value.repeat(2000, 1) for key, value in next(iter(loaders[0])).items()}]
    chances = model.eval()(**many[0]).logits[0].softmax(0).detach()
    torch.testing.assert_close(bias(model, many), (chances * (1 - chances)).float(), atol=0.02, rtol=0)
    assert not torch.equal(bias(model, many), bias(model, many, seed=1))
    assert bias(tiny_bert(1), loaders[1]).item() == pytest.approx(2)
