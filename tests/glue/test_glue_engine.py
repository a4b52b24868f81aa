"""Classification stores, metrics, the cache of tokenised splits, and cutting as the tokenizer does."""

import os
import warnings
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers
from support import BERT, ROBERTA

import batchwright as bw
from batchwright import glue
from batchwright._engine.tokenizer import truncate as fitting
from batchwright.glue import _loaders
from batchwright.trainer import Trainer

pytestmark = pytest.mark.filterwarnings("ignore::batchwright.BatchwrightWarning")

FIRST, SECOND = ["the cat sat on the mat", "a dog", "bird", "a good film", "not"], ["a", "ran on", "", "is bad", "very"]
LABELS = {"mrpc": [1, 0, 1, 1, 0], "stsb": [0.5, 5, 2, 0, 3.25]}


def save(task, split="train", **changes):
    columns = {"sentence1": FIRST, "sentence2": SECOND, "label": LABELS[task], "idx": [9, 8, 7, 6, 5]} | changes
    datasets.DatasetDict({split: datasets.Dataset.from_dict(columns)}).save_to_disk(f"local/{task}")


def prepared(task, words, split="train"):
    return glue.prepare_glue(task, f"{task}-{split}", tokenizer=words, split=split, workers=1)


@pytest.mark.parametrize(("task", "names"), [("mrpc", ("not_equivalent", "equivalent")), ("stsb", None)])
def test_a_store_gives_the_batches_of_load_glue_split(task, names, words):
    save(task)
    store, split = prepared(task, words), glue.load_glue_split(task, "train", words, 8, strict=True)
    assert (store.label_names, store.metadata("idx").tolist()) == (names, [9, 8, 7, 6, 5])
    assert split.features["labels"] == (datasets.ClassLabel(names=list(names)) if names else datasets.Value("float32"))
    data = bw.pad(store, 8, overflow="truncate", fixed_width=True)
    torch.testing.assert_close(bw.Loader(data, 5, shuffle=False, format="transformers")[0], split[:])
    written = (store.path / "manifest.json").stat().st_mtime_ns
    assert (prepared(task, words).path / "manifest.json").stat().st_mtime_ns == written


def test_stores_work_with_views_mixtures_ranks_and_resume(words):
    save("mrpc")
    store = prepared("mrpc", words)
    data = bw.mix({"a": bw.pad(store[:2]), "b": bw.pad(store[2:])}, weights={"a": 1, "b": 1})
    whole = bw.Loader(data, 4, steps=3, with_ids=True)
    whole.seek(1)
    for rank in range(2):
        loader = bw.Loader(data, 4, steps=3, rank=rank, world_size=2)
        loader.load_state_dict(whole.state_dict())
        rows = 2 * whole[1]["source_ids"] + whole[1]["document_ids"][:, 0]
        assert next(iter(loader))["labels"].tolist() == [LABELS["mrpc"][row] for row in rows[2 * rank :][:2]]


def test_a_test_split_has_no_labels(words):
    save("mrpc", "test", label=[-1] * 5)
    assert "labels" not in bw.Loader(bw.pad(prepared("mrpc", words, "test")), 5, format="transformers")[0]
    with pytest.raises(ValueError, match="no split 'train'"):
        prepared("mrpc", words)


@pytest.mark.parametrize("task", LABELS)
def test_trainer_trains_and_reports_the_tasks_metrics(task, words):
    save(task)
    data, metric = bw.pad(prepared(task, words)), glue.GlueMetric(task)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    classes = glue.get_num_labels_and_is_regression(task)[0]
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=22, num_labels=classes, initializer_range=0.5, **sizes)
    model = transformers.BertForSequenceClassification(config)
    trainer = Trainer(
        model,
        transformers.TrainingArguments("run", num_train_epochs=1, save_strategy="no", report_to=[], use_cpu=True),
        train_dataset=bw.Loader(data, 2, format="transformers"),
        eval_dataset=bw.Loader(data, 4, shuffle=False, format="transformers"),
        compute_metrics=metric,
    )
    trainer.train()
    reported, batch = trainer.evaluate(), bw.Loader(data, 5, format="transformers")[0]
    expected = metric(model.eval()(**batch).logits, batch["labels"])
    assert {name: reported[f"eval_{name}"] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_metrics():
    # Three true positives, one false positive, two false negatives and two true negatives, and two unlabelled rows.
    predicted, labels = [1, 1, 1, 1, 0, 0, 0, 0, 1, 0], [1, 1, 1, 0, 1, 1, 0, 0, -1, -100]
    assert glue.GlueMetric("QQP")(np.eye(2)[predicted], labels) == pytest.approx({"accuracy": 5 / 8, "f1": 6 / 9})
    assert glue.GlueMetric("cola")(predicted, labels) == pytest.approx({"matthews_correlation": 4 / 240**0.5})
    assert glue.GlueMetric("cola")([1, 1], [0, 1]) == {"matthews_correlation": 0}
    assert glue.GlueMetric("mnli-mm")(torch.eye(3), [0, 2, 2]) == pytest.approx({"accuracy": 2 / 3})
    stats, (scores, right) = pytest.importorskip("scipy.stats"), np.random.default_rng(0).integers(0, 6, (2, 50))
    expected = {"pearson": stats.pearsonr(scores, right)[0], "spearmanr": stats.spearmanr(scores, right)[0]}
    assert glue.GlueMetric("sts-b")(scores[:, None], right) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("task", "arguments", "message"),
    [
        ("nope", (), "not a GLUE task"),
        ("rte", ([1],), "without labels"),
        ("rte", ([1], [-1]), "No row has a label"),
        ("rte", ([0.7], [1]), "predictions hold 0.7"),
        ("mnli", ([[0.1, 0.9]], [1]), "3 logits"),
    ],
)
def test_a_metric_explains_bad_input(task, arguments, message):
    with pytest.raises(ValueError, match=message):
        glue.GlueMetric(task)(*arguments)


def test_a_split_is_tokenised_again_only_after_a_change(words, monkeypatch):
    calls, encode = [], _loaders._encode_padded
    monkeypatch.setattr(_loaders, "_encode_padded", lambda *arguments: calls.append(1) or encode(*arguments))

    def load(length=8):
        with warnings.catch_warnings(record=True, action="always", category=bw.BatchwrightWarning) as caught:
            split = glue.load_glue_split("mrpc", "train", words, length, strict=True)
        return split.to_dict(), split.features, [str(own.message) for own in caught if "Cut" in str(own.message)]

    save("mrpc")
    first = load()
    assert (load(), len(calls), len(first[2])) == (first, 1, 1)
    (entry,) = Path(os.environ["BATCHWRIGHT_CACHE"], "glue").iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert (load(), len(calls)) == (first, 2)
    assert len(load(9)[0]["input_ids"][0]) == 9
    transformers.AutoTokenizer.from_pretrained(words, padding_side="left").save_pretrained(words)
    assert load()[0]["attention_mask"][2][0] == 0
    save("mrpc", label=[0] * 5)
    assert load()[0]["labels"] == [0] * 5
    monkeypatch.setenv("BATCHWRIGHT_CACHE", str(entry / "not a folder"))
    assert load()[0]["labels"] == [0] * 5


def test_a_cached_split_follows_the_hubs_files_and_the_tasks_columns(words, hub, monkeypatch):
    def load():
        return glue.load_glue_split("mrpc", "train", words, 8, strict=True).to_dict()

    for name, labels in (("old", LABELS["mrpc"]), ("new", [0] * 5)):
        save("mrpc", label=labels)
        hub.data["glue", "mrpc"] = datasets.load_from_disk(str(Path("local/mrpc").rename(name)))
        assert load() == (last := load()) and last["labels"] == labels
    assert len(list(Path(os.environ["BATCHWRIGHT_CACHE"], "glue").iterdir())) == 2
    monkeypatch.setitem(glue.GLUE_TASK_KEYS, "mrpc", ("sentence2", None))
    assert load()["input_ids"] != last["input_ids"]


@pytest.mark.parametrize("fault", ["warning", "tokenizer"])
def test_a_split_that_can_be_read_is_never_passed_over(fault, words, hub, monkeypatch):
    save("mrpc")
    if fault == "warning":
        glue.load_glue_split("mrpc", "train", words, 8)  # The cache repeats its warning of cut rows.
    else:
        monkeypatch.setattr(_loaders, "fit", lambda *_, **__: 1 / 0)
    with warnings.catch_warnings(action="error", category=bw.BatchwrightWarning):
        assert glue.load_glue_split("mrpc", "train", words, 8) is None
    assert not hub.calls


def test_a_split_that_cannot_be_read_is_passed_over(words):
    save("mrpc")
    Path("local").rename("given")
    next(Path("given").rglob("*.arrow")).write_bytes(b"damaged")
    save("mrpc", label=[0] * 5)
    assert glue.load_glue_split("mrpc", "train", words, base_path="given")[:]["labels"].tolist() == [0] * 5


@pytest.mark.parametrize(("name", "fast"), [(BERT, True), (ROBERTA, False), ("python", False)])
@pytest.mark.parametrize("side", ["left", "right"])
def test_pairs_are_cut_as_the_tokenizer_cuts_them(name, fast, side, hub_tokenizer, monkeypatch):
    tokenizer = transformers.ByT5Tokenizer() if name == "python" else hub_tokenizer(name)
    monkeypatch.setattr(tokenizer, "truncation_side", side)
    texts = [" ".join("abcdefg"[:count]) for count in range(1, 8)]
    pairs = [list(column) for column in zip(*((first, second) for first in texts for second in texts), strict=True)]
    for limit in (9, 10):
        expected = tokenizer(*pairs, truncation=True, max_length=limit, return_attention_mask=False)
        found = fitting.fit(tokenizer, pairs, limit, fast=fast).columns
        assert {key: [rows[row].tolist() for row in range(49)] for key, rows in found.items()} == dict(expected)


@pytest.mark.parametrize("name", ["format", "columns", "inputs", "max_length"])
def test_an_option_that_prepare_glue_cannot_take_is_named(name, words):
    with pytest.raises(bw.ArgumentError, match=f"{name}.*leave it out"):
        glue.prepare_glue("mrpc", "out", tokenizer=words, **{name: "text"})
