"""From files to the collator's batches, through `prepare(masks=...)` and `Loader`."""

import pytest
import torch
from support import SMOL, T5, write_jsonl

import batchwright as bw
from batchwright.seq2seq import DataCollatorForStainedGlassSeq2Seq as Collator
from batchwright.seq2seq import MaskingTokenizer

pytestmark = pytest.mark.filterwarnings("ignore::batchwright.BatchwrightWarning")

NAMES = ["Ann", "Björn", "猫田", "Mrs Dalloway", "Eve", "Li"]
RECORDS = [
    {"prompt": f"{name} owes {'a lot, ' * number}$40. Who pays?", "completion": f" {name}.", "private": [name]}
    for number, name in enumerate(NAMES)
]
KEYS = ["input_ids", "attention_mask", "noise_mask", "loss_mask", "position_ids"]
OPTIONS = {"format": "torch", "with_loss_mask": True}


@pytest.fixture(scope="module")
def stores(tmp_path_factory, hub_tokenizer):
    folder = tmp_path_factory.mktemp("masked")
    chats = [
        [
            {"role": "user", "content": record["prompt"], "private": record["private"]},
            {"role": "assistant", "content": record["completion"].strip()},
        ]
        for record in RECORDS
    ]
    files = {"plain": RECORDS, "chat": [{"messages": chat} for chat in chats]}
    options = {"tokenizer": hub_tokenizer(SMOL), "masks": {"noise_mask": "private"}, "workers": 1}
    return {
        name: bw.prepare(write_jsonl(folder / f"{name}.jsonl", records), folder / name, **options)
        for name, records in files.items()
    }


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("limit", [None, 16])
def test_padded_batches_equal_the_collators(stores, hub_tokenizer, monkeypatch, side, limit):
    tokenizer = hub_tokenizer(SMOL)
    monkeypatch.setattr(tokenizer, "padding_side", side)
    monkeypatch.setattr(tokenizer, "truncation_side", side)
    masking = MaskingTokenizer(tokenizer)
    examples = {"plain": [masking.train_input(*record.values()) for record in RECORDS], "chat": list(stores["chat"])}
    keep = "start" if side == "right" else "end"
    for name, store in stores.items():
        data = bw.pad(store, limit, multiple_of=8, side=side, overflow="truncate", keep=keep)
        for step, batch in enumerate(bw.Loader(data, 3, shuffle=False, **OPTIONS)):
            expected = Collator(tokenizer, limit, 8, causal=True)(examples[name][3 * step : 3 * step + 3])
            torch.testing.assert_close({key: batch[key] for key in KEYS}, expected)


def test_an_encoder_decoders_batch_equals_the_collators(hub_tokenizer, tmp_path):
    tokenizer, columns = hub_tokenizer(T5), {"source": "prompt", "target": "completion"}
    # A column that names the prompt itself marks all of it.
    options = {"schema": "seq2seq", "columns": columns, "masks": {"noise_mask": "prompt"}, "workers": 1}
    batch = bw.Loader(bw.pad(bw.prepare(RECORDS, tmp_path / "s", tokenizer=tokenizer, **options)), 6, shuffle=False)[0]
    masking = MaskingTokenizer(tokenizer)
    expected = Collator(tokenizer)([masking.test_input(record["prompt"], record["completion"]) for record in RECORDS])
    assert {key: batch[key].tolist() for key in expected} == {key: own.tolist() for key, own in expected.items()}


def test_masks_follow_their_documents_through_views_packing_mixing_ranks_and_resume(stores, hub_tokenizer):
    data = bw.mix({name: bw.pack(store[1:], 128) for name, store in stores.items()}, weights={"plain": 1, "chat": 1})
    first = bw.Loader(data, 4, steps=3, **OPTIONS)
    next(iter(first))
    decode, seen = hub_tokenizer(SMOL).decode, set()
    for rank in range(2):
        loader = bw.Loader(data, 4, steps=3, rank=rank, world_size=2, with_ids=True, **OPTIONS)
        loader.load_state_dict(first.state_dict())
        for batch in loader:
            assert not (batch["noise_mask"] | batch["loss_mask"])[batch["segment_ids"] == 0].any()
            for row, ids in enumerate(batch["input_ids"]):
                for document in set(batch["document_ids"][row].tolist()) - {-1}:
                    own, name = batch["document_ids"][row] == document, NAMES[1 + document]
                    assert decode(ids[own & batch["noise_mask"][row]]) == name
                    assert decode(ids[own & batch["loss_mask"][row]]).strip() == f"{name}.<|im_end|>"
                    seen.add((int(batch["source_ids"][row]), document))
    assert len(seen) == 10


def test_the_loss_mask_follows_shifted_targets_and_is_refused_where_it_would_be_lost():
    data = bw.pad(bw.from_tokens([[1, 2, 3]], loss_masks=[[0, 0, 1]]))
    assert bw.Loader(data, 1, shift=True, with_loss_mask=True)[0]["loss_mask"].tolist() == [[False, True, False]]
    with pytest.raises(ValueError, match="with_loss_mask is for"):
        bw.Loader(data, 1, format="transformers", with_loss_mask=True)
