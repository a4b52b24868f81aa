"""`export(format="datasets")`, read by the datasets library and trained on by TRL."""

import datasets
import numpy as np
import pytest
import torch
import trl
from support import GPT2
from support.models import tiny_model

import batchwright as bw
from batchwright._engine import export


def exported(data, path, **options):
    [folder] = bw.export(data, path, format="datasets", **options)
    return datasets.load_from_disk(str(folder))


def test_documents_and_packed_rows_have_the_columns_that_trainers_take(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_FILE_BYTES", 1)
    monkeypatch.setattr(export, "_ROWS_AT_ONCE", 2)
    store = bw.from_tokens([[1, 2, 3], [4, 5], [6, 7, 8, 9]], loss_masks=[[1, 0, 1], [1, 1], [0, 0, 1, 1]])
    assert exported(store, tmp_path / "out").to_dict() == {
        "input_ids": [[1, 2, 3], [4, 5], [6, 7, 8, 9]],
        "labels": [[-100, -100, 3], [-100, 5], [-100, -100, 8, 9]],
        "attention_mask": [[1] * 3, [1] * 2, [1] * 4],
    }
    rows = sorted(exported(bw.pack(store, 5), tmp_path / "out", overwrite=True), key=lambda row: row["input_ids"])
    assert [row["seq_lengths"] for row in rows] == [[3, 2], [4]]
    assert (rows[0]["attention_mask"], rows[0]["position_ids"]) == ([1, 1, 1, 2, 2], [0, 1, 2, 0, 1])
    assert rows[0]["labels"] == [-100, -100, 3, -100, 5]


@pytest.mark.parametrize(
    ("schema", "records", "labels"),
    [
        ("classification", [{"text": "a", "label": 1}, {"text": "bb", "label": None}], [1, None]),
        ("seq2seq", [{"source": "a", "target": "bc"}, {"source": "long", "target": "d"}], [[98, 99, 256], [100, 256]]),
    ],
)
def test_other_tasks_keep_their_labels(schema, records, labels, tmp_path):
    store = bw.prepare(records, tmp_path / "store", tokenizer="bytes", schema=schema, quiet=True)
    table = exported(store, tmp_path / "out").to_dict()
    assert (sorted(table), table["labels"]) == (["attention_mask", "input_ids", "labels"], labels)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.slow
def test_plain_sft_trainer_has_the_loaders_loss(packed, hub_tokenizer, tmp_path):
    random = np.random.default_rng(0)
    ids = [random.integers(1, 90, random.integers(3, 12)) for _ in range(9)]
    store = bw.from_tokens(ids, loss_masks=[np.arange(len(own)) >= 2 for own in ids])
    data = bw.pack(store, 24) if packed else bw.pad(store)
    model = tiny_model("llama", "sdpa")
    with torch.no_grad():
        expected = model(**bw.Loader(data, len(data), model=model)[0]).loss.item()
    settings = {"per_device_train_batch_size": len(data), "max_steps": 1, "max_length": None, "report_to": []}
    config = trl.SFTConfig(str(tmp_path / "run"), use_cpu=True, bf16=False, save_strategy="no", **settings)
    tokenizer = hub_tokenizer(GPT2).__class__.from_pretrained(GPT2, pad_token="!")
    table = exported(data if packed else store, tmp_path / "out")
    trainer = trl.SFTTrainer(model, config, train_dataset=table, processing_class=tokenizer)
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)


def test_other_files_are_never_replaced_and_an_unknown_extension_is_refused(tmp_path):
    store = bw.from_tokens([[1, 2]])
    (tmp_path / "notes.txt").touch()
    with pytest.raises(bw.StoreError, match="holds other files"):
        bw.export(store, tmp_path, format="datasets", overwrite=True)
    with pytest.raises(bw.ArgumentError, match="format='datasets'"):
        bw.export(bw.pack(store, 4), tmp_path / "rows")
    with pytest.raises(bw.ArgumentError, match=r"'\.jsonl'.*'megatron', 'parquet', 'datasets'"):
        bw.export(store, tmp_path / "out.jsonl")
