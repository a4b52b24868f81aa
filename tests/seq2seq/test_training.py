"""The collator with real tokenizers, models, workers and the Trainer."""

import pickle

import pytest
import torch
import transformers
from contracts import replay
from support import T5

from batchwright.seq2seq import DataCollatorForStainedGlassSeq2Seq, MaskingTokenizer

pytestmark = pytest.mark.slow

PAIRS = [("Repeat: " + "one " * count + "two", "two " * count) for count in range(1, 5)]


@pytest.fixture(scope="module")
def examples(hub_tokenizer):
    builder = MaskingTokenizer(hub_tokenizer(T5))
    return [builder.test_input(prompt, response, ["one"]) for prompt, response in PAIRS]


def test_batches_equal_those_of_transformers(hub_tokenizer, examples):
    features = [{key: example[key].tolist() for key in ("input_ids", "labels")} for example in examples]
    ours = DataCollatorForStainedGlassSeq2Seq(hub_tokenizer(T5), pad_to_multiple_of=8)(features)
    theirs = transformers.DataCollatorForSeq2Seq(hub_tokenizer(T5), pad_to_multiple_of=8)(features)
    torch.testing.assert_close(ours, dict(theirs))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_pickled_collator_is_a_workers_collate_fn(examples):
    # A tokenizer that is quick to pickle, with a pad id that is also its EOS.
    collate = DataCollatorForStainedGlassSeq2Seq(replay.tokenizer({"eos_token": "</s>", "pad_token": "</s>"}))
    copied = pickle.loads(pickle.dumps(collate))
    loader = torch.utils.data.DataLoader(examples, 2, collate_fn=copied, num_workers=1, multiprocessing_context="fork")
    torch.testing.assert_close(list(loader), [collate(examples[:2]), collate(examples[2:])])


def test_seq2seq_trainer_lowers_the_loss(hub_tokenizer, examples, tmp_path):
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    )
    arguments = transformers.Seq2SeqTrainingArguments(
        tmp_path,
        max_steps=3,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    collate = DataCollatorForStainedGlassSeq2Seq(hub_tokenizer(T5), pad_to_multiple_of=8)
    trainer = transformers.Seq2SeqTrainer(model, arguments, data_collator=collate, train_dataset=examples)
    trainer.train()
    first, second, third = (entry["loss"] for entry in trainer.state.log_history if "loss" in entry)
    assert first > second > third


@pytest.mark.parametrize("side", ["left", "right"])
def test_causal_batches_give_the_logits_and_loss_of_unpadded_rows(side):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=22, n_embd=32, n_layer=2, n_head=2, initializer_range=0.2)
    model = transformers.GPT2LMHeadModel(config).eval()
    row = torch.tensor([5, 6, 7, 8, 3])
    tokenizer = replay.tokenizer({"eos_token": "</s>", "pad_token": "</s>", "padding_side": side})
    collate = DataCollatorForStainedGlassSeq2Seq(tokenizer, pad_to_multiple_of=8, causal=True)
    batch = collate([{"input_ids": row, "labels": row}])
    padded, alone = model(**batch), model(row[None], labels=row[None])
    torch.testing.assert_close(padded.logits[batch["attention_mask"] == 1], alone.logits[0])
    torch.testing.assert_close(padded.loss, alone.loss)
