"""Whole jobs that use many parts at once, against references that run one document at a time."""

import pytest
import torch
from support import write_jsonl
from support.models import tiny_model, weights
from support.tasks import preference_store
from support.vision import model_of, picture, processor_of, tokenizer_of
from training import pretraining_run, task_runs
from training.ranks import run_script
from transformers import TrainingArguments

import batchwright as bw
from batchwright.trainer import Trainer

pytestmark = pytest.mark.slow

CONFIG = """
sources:
  web:
    open: {path: WEB, stream: true}
    pack: {length: 32, block_tokens: 256}
  notes:
    prepare: {inputs: notes.jsonl, out: notes, tokenizer: bytes}
    pack: {length: 32}
mix:
  by: tokens
  stages:
    - {weights: {web: 1}, tokens: 400}
    - {weights: {web: 0.5, notes: 0.5}, tokens: 600, ramp: true}
loader:
  global_batch_size: {0: 6, 4: 8}
  micro_batch_size: 2
  steps: 7
  shuffle: {BlockShuffle: {window_blocks: 2}}
"""


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_a_streamed_config_that_lightning_resumes_on_fewer_ranks_trains_as_a_plain_loop(s3, tmp_path):
    web = bw.prepare(({"text": f"Page {n}." * (1 + n % 3)} for n in range(150)), tmp_path / "web", tokenizer="bytes")
    write_jsonl(tmp_path / "notes.jsonl", ({"text": f"Note {n}"} for n in range(40)))
    s3.mkdir("combined")
    bw.copy(web, "s3://combined/web")
    (tmp_path / "run.yaml").write_text(CONFIG.replace("WEB", "s3://combined/web"))
    (tmp_path / "local.yaml").write_text(CONFIG.replace("WEB", "web"))

    expected = tiny_model("llama")
    optimizer = torch.optim.SGD(expected.parameters(), lr=pretraining_run.RATE)
    for batch in bw.from_config(tmp_path / "local.yaml", micro_batch_size=None, format="torch"):
        rows = zip(batch["input_ids"], batch["segment_ids"], strict=True)
        documents = [ids[segments == n] for ids, segments in rows for n in range(1, segments.max() + 1)]
        logits = torch.cat([expected(ids[None]).logits[0, :-1] for ids in documents])
        torch.nn.functional.cross_entropy(logits, torch.cat([ids[1:] for ids in documents])).backward()
        optimizer.step()
        optimizer.zero_grad()

    run_script(pretraining_run, tmp_path, 2, 3)
    torch.testing.assert_close(weights(pretraining_run.fit(tmp_path, 1, 7)), weights(expected), atol=1e-5, rtol=0)


def image_and_text_chats(family, folder):
    """The text chats weigh 0.5, 1, 1.5 and so on."""

    def chat(number, *parts):
        question = {"role": "user", "content": [*parts, {"type": "text", "text": "What" + "?" * number}]}
        return [question, {"role": "assistant", "content": [{"type": "text", "text": "Yes. " * (1 + number % 3)}]}]

    pictured = [{"messages": chat(n, {"type": "image", "image": picture(n, 32, 16 + 8 * n)})} for n in range(6)]
    weighted = [{"messages": chat(n), "weight": n / 2} for n in range(1, 9)]
    processor = processor_of(family)
    for_texts = {"tokenizer": tokenizer_of(family), "chat_template": getattr(processor, "chat_template", None)}
    return {
        "images": bw.prepare(pictured, folder / "images", processor=processor, workers=1),
        "texts": bw.prepare(weighted, folder / "texts", workers=1, **for_texts),
    }


@pytest.mark.parametrize("family", ["qwen2_vl", "gemma3"])
def test_trainer_learns_from_packed_image_chats_and_weighted_text_chats_as_from_each_alone(family, tmp_path):
    stores = image_and_text_chats(family, tmp_path)
    data = bw.mix({name: bw.pack(store, 160) for name, store in stores.items()}, weights={"images": 1, "texts": 1})
    model, expected = model_of(family), model_of(family)

    optimizer, plan = torch.optim.SGD(expected.parameters(), lr=0.05), bw.Loader(data, 4, steps=2, with_ids=True)
    for batch in plan:
        total = count = 0
        for source, row in zip(batch["source_ids"], batch["document_ids"], strict=True):
            name = plan.source_names[source]
            for number in sorted(set(row.tolist()) - {-1}):
                alone = bw.Loader(bw.pad(stores[name].select([number])), 1, model=expected)[0]
                labels = alone["labels"][0, 1:]
                inputs = {key: alone[key] for key in alone.keys() - {"labels", "loss_weights", "num_items_in_batch"}}
                loss = torch.nn.functional.cross_entropy(expected(**inputs).logits[0, :-1], labels, reduction="sum")
                total += loss * ((number + 1) / 2 if name == "texts" else 1)
                count += (labels != -100).sum()
        (total / count).backward()
        optimizer.step()
        optimizer.zero_grad()

    settings = {"optim": "sgd", "learning_rate": 0.05, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    arguments = TrainingArguments(tmp_path, save_strategy="no", use_cpu=True, disable_tqdm=True, **settings)
    loader = bw.Loader(data, 4, steps=2, micro_batch_size=1, model=model, seed=0)
    Trainer(model, arguments, train_dataset=loader, log_source_losses=True).train()
    torch.testing.assert_close(weights(model), weights(expected), atol=1e-5, rtol=0)


def test_a_reward_model_trains_on_micro_batches_that_an_epochs_end_leaves_empty(tmp_path):
    def trained(micro):
        model = task_runs.classifier(1)
        loader = bw.Loader(bw.pad(preference_store(7)), 6, micro_batch_size=micro, format="transformers")
        trainer = task_runs.reward_trainer(model, TrainingArguments(tmp_path, use_cpu=True), train_dataset=loader)
        trainer.args.gradient_accumulation_steps = 1
        trainer.train()
        return weights(model)

    torch.testing.assert_close(trained(2), trained(None), atol=1e-5, rtol=0)
