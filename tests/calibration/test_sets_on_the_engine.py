"""Sets from several stores, sets as stores, and collectors over a loader."""

import io
import pickle
import struct
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from calibration.test_collectors import LENGTHS, build
from support import BERT, documents

import batchwright as bw
from batchwright.calibration import collect_covariance, collect_fisher, sample_documents, sample_windows


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    records = [{"text": f"text {n} " * (n % 3 + 1), "n": n} for n in range(12)]
    return bw.prepare(records, tmp_path_factory.mktemp("texts") / "s", tokenizer="bytes", metadata=["n"], workers=1)


SAMPLERS = {
    "documents": lambda store, count, **options: sample_documents(store, count, **options),
    "cut": lambda store, count, **options: sample_documents(store, count, max_length=6, overflow="truncate", **options),
    "windows": lambda store, count, **options: sample_windows(store, count, 5, **options),
}


@pytest.mark.parametrize("kind", SAMPLERS)
def test_stores_give_their_shares(kind):
    stores = {
        "b": bw.from_tokens(np.arange(1000, 1160).reshape(20, 8)),
        "a": bw.from_tokens(np.arange(100).reshape(20, 5), loss_masks=[[0, 0, 1, 1, 1]] * 20),
    }
    rows = SAMPLERS[kind](stores, 12, weights={"a": 1, "b": 3})
    assert Counter(rows.sources.tolist()) == {"a": 3, "b": 9}
    assert len({ids[0] for ids in documents(rows)}) == 12
    for row, name, document, start in zip(rows, rows.sources, rows.documents, rows.starts, strict=True):
        assert row["input_ids"][0] == stores[name][document]["input_ids"][start]
        assert row["loss_mask"].all() == (name == "b")
    fewer = SAMPLERS[kind](dict(reversed(stores.items())), 5, weights={"b": 3, "a": 1})
    assert documents(fewer) == documents(rows)[:5]
    [batch] = rows.batches(12, sort=False, supervised_only=True)
    assert batch["token_mask"][:, 0].tolist() == (rows.sources == "b").tolist()
    assert len(SAMPLERS[kind](stores, 1)) == 1
    with pytest.raises(bw.ArgumentError, match="count is 44, of which 'a' must give 22"):
        SAMPLERS[kind](stores, 44)
    with pytest.raises(bw.ArgumentError, match="exactly the keys"):
        SAMPLERS[kind](stores, 4, weights={"a": 1})


@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_set_is_a_store(kind, texts, tmp_path):
    rows = SAMPLERS[kind](texts, 4)
    assert [rows.origin(n) for n in range(4)] == [texts.origin(n) for n in rows.documents]
    bw.copy(rows, tmp_path / "copy")
    bw.export(rows, tmp_path / "pair")
    copied = bw.open(tmp_path / "copy")
    assert (copied.fingerprint, copied.tokenizer) == (rows.fingerprint, texts.tokenizer)
    assert documents(copied) == documents(bw.open(tmp_path / "pair")) == documents(rows)
    assert pickle.loads(pickle.dumps(rows)).stats == rows.stats
    bw.show(rows, file=(shown := io.StringIO()))
    assert "t" in shown.getvalue().split("│")[1]
    assert bw.Loader(bw.pad(rows), 4)[0]["attention_mask"].sum() == rows.stats["tokens"]
    if kind != "windows":
        assert rows.metadata("n").tolist() == rows.documents.tolist()
    if kind == "documents":
        assert len(list(rows.left_out())) == 8  # Only a view knows these.


@pytest.mark.parametrize(("keep", "kept", "bare"), [("start", [1, 2, 3], 1), ("end", [3, 4, 5], 0)])
def test_long_documents_can_be_cut(keep, kept, bare):
    store = bw.from_tokens([[1, 2, 3, 4, 5], [6, 7]], loss_masks=[[0, 0, 0, 1, 1], [0, 1]])
    with pytest.warns(bw.BatchwrightWarning, match="1 of the 2 documents no target") if bare else nullcontext():
        rows = sample_documents(store, None, max_length=3, keep=keep)
    assert (rows.stats["truncated_documents"], rows.stats["truncated_tokens"]) == (1, 2)
    assert sorted(documents(rows)) == [kept, [6, 7]]
    assert (rows.stats["too_long_documents"], rows.stats["truncated_without_targets"]) == (0, bare)
    assert rows.starts.max() == kept[0] - 1


def test_classified_pairs_are_cut_as_their_tokenizer_does(hub_tokenizer, tmp_path):
    tokenizer = hub_tokenizer("google-bert/bert-base-uncased")
    records = [{"text": "a b c d e f", "text_pair": "g h", "label": 1}, {"text": "a", "text_pair": "b", "label": 0}]
    store = bw.prepare(records, tmp_path / "store", tokenizer=tokenizer, schema="classification", workers=1)
    [batch] = sample_documents(store, 2, max_length=8, overflow="truncate").batches(labels=True)
    expected = tokenizer(["a b c d e f", "a"], ["g h", "b"], truncation=True, max_length=8, padding=True)
    assert {key: value.tolist() for key, value in batch.items()} == {**expected, "labels": [1, 0]}


def test_a_dataloader_gives_the_batches_and_draws_no_random_number(texts):
    rows, state = sample_documents(texts, 5), torch.get_rng_state()
    loader = rows.dataloader(sort=False)
    assert isinstance(loader, torch.utils.data.DataLoader)
    assert (len(loader), loader.batch_size) == (5, 1)
    assert [batch["input_ids"][0].tolist() for batch in loader] == documents(rows)
    assert torch.equal(torch.get_rng_state(), state)


def assert_same_statistics(model, got, expected):
    for collect in (collect_covariance, collect_fisher):
        ours, wanted = (collect(model, data, dtype=torch.float64) for data in (got, expected))
        assert ours.keys() == wanted.keys()
        for name, value in ours.items():
            torch.testing.assert_close(*(getattr(own, "__dict__", None) or own for own in (value, wanted[name])))


@pytest.mark.parametrize(
    "make",
    [
        lambda store: bw.Loader(bw.pack(store, 16), 2, format="transformers"),
        lambda store: list(bw.Loader(bw.pack(store, 32, segment_multiple=4), 3, format="torch", with_num_targets=True)),
        lambda store: list(bw.Loader(bw.pack(store, 16), 2, shift=True)),
        lambda store: bw.Loader(bw.pad(store, side="left"), 4),
    ],
)
def test_a_loaders_batches_give_the_same_statistics(make):
    ids = [np.arange(length) * (row + 3) % 39 + 1 for row, length in enumerate(LENGTHS)]
    store = bw.from_tokens(ids, loss_masks=[np.arange(length) >= length // 2 for length in LENGTHS])
    assert_same_statistics(build("gpt2"), given := make(store), sample_documents(store, None))
    assert getattr(given, "epoch", 0) == 0


def test_a_classifiers_loader_gives_the_same_statistics(tmp_path):
    records = [{"text": "!" * length, "label": length % 3} for length in LENGTHS]
    store = bw.prepare(records, tmp_path / "store", tokenizer="bytes", schema="classification", workers=1)
    model = build("bert")
    model.resize_token_embeddings(258, mean_resizing=False)
    assert_same_statistics(model, bw.Loader(bw.pad(store), 4, format="transformers"), sample_documents(store, None))


@pytest.mark.parametrize("kind", SAMPLERS)
def test_signed_ids_of_a_megatron_pair_are_read(kind, tmp_path):
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 5, 1, 2)  # Version 1, int64, one sequence, two borders.
    (tmp_path / "pair.idx").write_bytes(header + struct.pack("<iqqq", 8, 0, 0, 1))
    np.arange(8, dtype="<i8").tofile(tmp_path / "pair.bin")
    store = bw.open(tmp_path / "pair")
    rows = SAMPLERS[kind](store, 1)
    assert store[0]["input_ids"].dtype == rows[0]["input_ids"].dtype == np.int32
    assert rows.batches()[0]["input_ids"][0, :5].tolist() == [0, 1, 2, 3, 4]


@pytest.fixture(scope="module")
def labelled(hub_tokenizer, tmp_path_factory):
    answer = {"question": "who", "context": "a big dog ran far away", "answers": {"text": ["dog"], "answer_start": [6]}}
    records = {
        "token_classification": {"words": ["a", "big", "dog", "ran", "far"], "tags": ["O", "O", "B-X", "O", "B-X"]},
        "question_answering": answer,
    }
    folder, options = tmp_path_factory.mktemp("labelled"), {"tokenizer": hub_tokenizer(BERT), "workers": 1}
    return {name: bw.prepare([record], folder / name, schema=name, **options) for name, record in records.items()}


@pytest.mark.filterwarnings("ignore::batchwright.BatchwrightWarning")
@pytest.mark.parametrize(
    ("schema", "length", "keep"),
    [("question_answering", 10, "start"), *(("token_classification", n, k) for n in (7, 5) for k in ("start", "end"))],
)
def test_tags_and_answers_are_the_labels_of_their_rows(labelled, schema, length, keep):
    store = labelled[schema]
    [batch] = sample_documents(store, 1, max_length=length, keep=keep).batches(labels=True)
    expected = bw.Loader(bw.pad(store, length, overflow="truncate", keep=keep), 1, format="transformers")[0]
    torch.testing.assert_close(batch, expected)


def test_unlabelled_texts_give_their_ids_as_labels(tmp_path):
    options = {"tokenizer": "bytes", "schema": "classification", "columns": {"label": None}}
    [batch] = sample_documents(bw.prepare([{"text": "abc"}], tmp_path, **options), 1).batches(labels=True)
    assert batch["labels"].tolist() == [list(b"abc")]


def test_cut_rows_keep_no_answer_that_may_have_moved(labelled):
    rows = sample_documents(labelled["question_answering"], 1, max_length=9, keep="end")
    assert rows.stats["rows_without_labels"] == 1 and "start_positions" not in rows.batches(labels=True)[0]


def test_a_language_model_predicts_the_tokens_of_tagged_rows(labelled):
    store, model = labelled["token_classification"], build("gpt2")
    model.resize_token_embeddings(30522, mean_resizing=False)
    plain = sample_documents(bw.from_tokens(documents(store)), 1)
    expected = collect_fisher(model, plain, layers="*.c_fc")
    for rows in (sample_documents(store, 1), bw.Loader(bw.pad(store), 1), sample_windows(store, 1, 7)):
        torch.testing.assert_close(collect_fisher(model, rows, layers="*.c_fc"), expected)


def test_extra_columns_are_passed_over_and_keep_their_form():
    columns = {"note": ["a", "b"], "top": [[[0.5, 1.0]] * 3, [[2.0, 3.0]]]}
    described = {"top": bw.Column(pad_value=-1, aligns_with="target")}
    store = bw.from_tokens([[5, 6, 7], [8]], columns=columns, extra_columns=described)
    assert collect_covariance(build("gpt2"), bw.Loader(bw.pad(store), 2))["lm_head"].count == 4
    cut = sample_documents(store, 2, max_length=2)
    got, expected = (
        bw.Loader(bw.pad(rows, 2, overflow="truncate"), 2, shuffle=False)[0]["top"].tolist()
        for rows in (cut, store.select(cut.documents))
    )
    assert got == expected
