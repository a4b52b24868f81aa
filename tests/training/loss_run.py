"""On two ranks, for each task, DDP's gradients from `loader.loss` against those of one process on all rows."""

import json
import sys
from functools import partial
from pathlib import Path

import torch
from support import tasks
from support.tasks import MASKED, SPANS, preference_store, sequences, task_store, tiny
from training.ranks import on_ranks

import batchwright as bw


class Pairs(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.policy = tiny("AutoModelForCausalLM", "llama")

    def forward(self, **batch):
        chosen, rejected = bw.pair_log_probs(self.policy(**batch).logits, batch)
        return -torch.nn.functional.logsigmoid(chosen - rejected).mean()


class Texts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = tiny("AutoModelForSequenceClassification")

    def forward(self, **batch):
        a, b = (self.encoder(batch[f"{name}_input_ids"], batch[f"{name}_attention_mask"]).logits for name in "ab")
        return (a - b).square().mean()


def reward_loss(model, batch):
    chosen, rejected = model(batch["input_ids"], batch["attention_mask"]).logits.chunk(2)
    return -torch.nn.functional.logsigmoid(chosen - rejected).mean()


def next_token_loss(model, batch):
    logits = model(**{key: batch[key] for key in batch if "labels" not in key}).logits
    targets = batch["shift_labels"].flatten()
    losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets, reduction="none")
    return (losses * targets / 16 if "loss_weights" in batch else losses)[targets != -100].mean()


def answer_loss(model, batch):
    """Row by row, since the model's own softmax would cover the padding."""
    rows = zip(
        *(batch[key] for key in ("input_ids", "attention_mask", "start_positions", "end_positions")), strict=True
    )
    outputs = (model(ids[mask > 0][None], start_positions=a[None], end_positions=b[None]) for ids, mask, a, b in rows)
    return torch.stack([output.loss for output in outputs]).mean()


def own_loss(model, batch):
    outputs = model(**{key: batch[key] for key in batch if not key.startswith("num_")})
    return getattr(outputs, "loss", outputs)


def cases():
    """Five rows in batches of four leave the second rank only filler in the second batch."""
    texts, pairs = sequences(5, shortest=4), preference_store(5)
    plain, padded = bw.from_tokens(texts), bw.pad(bw.from_tokens(texts))
    masked = bw.from_tokens(texts, loss_masks=[[0] * len(texts[0])] + [[1] * len(ids) for ids in texts[1:]])
    llama, classifier = (
        partial(tiny, "AutoModelForCausalLM", "llama"),
        partial(tiny, "AutoModelForSequenceClassification"),
    )

    def labelled(labels, **field):
        return bw.pad(task_store({"": texts}, labels, **field))

    yield "packed", bw.pack(masked, 12), llama(), {}, own_loss
    yield "shifted", bw.pack(plain, 9, method="concat"), llama(), {"shift": True}, next_token_loss
    yield "ignoring the count", padded, tiny("AutoModelForCausalLM", "mamba", state_size=4), {}, own_loss
    yield "a user's", bw.pack(plain, 12), llama(), {"objective": tasks.Typos()}, own_loss
    signals = bw.pack(tasks.signal_store(texts), 9, method="concat")
    yield "weights", signals, llama(), {"shift": True}, next_token_loss
    tags = bw.pack(tasks.tagged_store(texts), 12)
    yield "tags", tags, tiny("AutoModelForTokenClassification", num_labels=3), {}, own_loss
    yield "a decoder's tags", tags, tiny("AutoModelForTokenClassification", "llama", num_labels=3), {}, own_loss
    questions = bw.pad(tasks.question_store(5))
    yield "answers", questions, tiny("AutoModelForQuestionAnswering"), {}, answer_loss
    yield "masked", padded, tiny("AutoModelForMaskedLM"), {"objective": MASKED}, own_loss
    yield "spans", padded, tiny("AutoModelForSeq2SeqLM", "t5"), {"objective": SPANS}, own_loss
    translations = bw.pad(task_store({"source": texts, "target": sequences(5, 1)}))
    yield "seq2seq", translations, tiny("AutoModelForSeq2SeqLM", "t5"), {}, own_loss
    yield "classes", labelled([0, None, 1, 1, 0], kind="int"), classifier(), {}, own_loss
    yield "scores", labelled([0.5, 1.0, None, None, 2.0], kind="float"), classifier(num_labels=1), {}, own_loss
    vectors = labelled([[0], [0, 1], [1], [], [1]], kind="int", is_list=True, names=("a", "b"))
    yield "vectors", vectors, classifier(), {}, own_loss
    yield "texts", bw.pad(task_store({"a": texts, "b": sequences(5, 1)})), Texts(), {}, own_loss
    yield "padded pairs", bw.pad(pairs), Pairs(), {}, own_loss
    yield "packed pairs", bw.pack(pairs, 26), Pairs(), {}, own_loss
    yield "rewards", bw.pad(pairs), classifier(num_labels=1), {}, reward_loss


def take_gradients(model):
    gradients = torch.cat([weights.grad.flatten() for weights in model.parameters()])
    model.zero_grad()
    return gradients


def main(folder, all_cases):
    rank, errors = torch.distributed.get_rank(), {}
    for name, data, model, options, whole_loss in all_cases:
        options |= {"shuffle": False}
        whole_loss(model, bw.Loader(data, len(data), rank=0, world_size=1, model=model, **options)[0]).backward()
        expected = take_gradients(model)
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        loader = bw.Loader(data, 4, model=wrapped, **options)
        [batches] = loader.accumulate(2)
        # In one batch of twice the rows, all of the second rank's are filler.
        at_once = bw.Loader(data, 2 * len(data), model=wrapped, with_num_targets=True, **options)
        errors[name] = []
        for update in (batches, [at_once[0]]):
            for batch in update:
                loss = loader.loss(wrapped, batch)
                assert loss.isfinite(), name
                loss.backward()
            errors[name].append(float((take_gradients(model) - expected).norm() / expected.norm()))
        assert rank == 0 or loss == 0, name
    Path(folder, f"{rank}.json").write_text(json.dumps(errors))


if __name__ == "__main__":
    on_ranks(2, main, sys.argv[1], list(cases()))
