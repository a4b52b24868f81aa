"""A `Trainer` for each task, and what it should reach. To run all on two ranks: task_runs.py FOLDER

The references use no loader's batches, save for the noise: they run the model on one document at a time.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import transformers
from support import tasks
from support.models import weights
from support.tasks import MASKED, SPANS, preference_store, sequences, task_store, tiny
from torch.nn import functional
from training.ranks import on_ranks

import batchwright as bw
from batchwright.trainer import LoaderMixin, Trainer

# At a global batch of 4 on two ranks, the last batch of 13 rows leaves a rank with filler alone.
ROWS, BATCH, RATE, BETA = 13, 4, 0.1, 0.1
SETTINGS = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "optim": "sgd", "learning_rate": RATE}
SETTINGS |= {
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "num_train_epochs": 1,
    "logging_nan_inf_filter": False,
}
SETTINGS |= {"gradient_accumulation_steps": 2, "save_strategy": "no", "ddp_find_unused_parameters": True}
TEXTS = sequences(ROWS, shortest=3)
TENTHS = [row / 10 for row in range(ROWS)]
UNLABELLED = (1, 2, 3, 9)  # Rows 2 and 3 are all that the second rank has of the first batch.


def labelled(label_of):
    return [None if row in UNLABELLED else label_of(row) for row in range(ROWS)]


def bert(head, **settings):
    return tiny(head, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **settings)


def classifier(outputs):
    return bert("AutoModelForSequenceClassification", num_labels=outputs)


def encoder():
    return bert("AutoModelForMaskedLM")


def t5():
    return tiny("AutoModelForSeq2SeqLM", "t5", dropout_rate=0)


def llama(**settings):
    return tiny("AutoModelForCausalLM", "llama", **settings)


@cache
def reference_model():
    return llama(initializer_range=0.2)


def ids(values):
    return torch.as_tensor(np.asarray(values, np.int64))[None]


class Embedder(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        first, second = (
            model(inputs[f"{name}_input_ids"], inputs[f"{name}_attention_mask"]).last_hidden_state[:, 0]
            for name in ("anchor", "positive")
        )
        similarities = torch.cosine_similarity(first, second)
        loss = (similarities - inputs.get("labels", 1)).square().mean()
        return (loss, {"similarities": similarities}) if return_outputs else loss


class PairTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        chosen, rejected = bw.pair_log_probs(model(**inputs).logits, inputs)
        loss = -functional.logsigmoid(BETA * (chosen - rejected)).mean()
        return (loss, {"margins": chosen - rejected}) if return_outputs else loss


class Generator(LoaderMixin, transformers.Seq2SeqTrainer):
    pass


def generator(model, args, **data):
    args.predict_with_generate, args.generation_max_length = True, 16
    return Generator(model, args, **data)


def dpo_trainer(model, args, *, settings=(), **data):
    import trl

    class DPOTrainer(LoaderMixin, trl.DPOTrainer):
        pass

    own = {"save_strategy": args.save_strategy, "save_steps": args.save_steps, **dict(settings)}
    config = trl.DPOConfig(args.output_dir, **SETTINGS | own, bf16=False, gradient_checkpointing=False, beta=BETA)
    tokenizer = transformers.BertTokenizer()
    return DPOTrainer(model, llama(initializer_range=0.2), config, processing_class=tokenizer, **data)


def kto_trainer(model, args, **data):
    import trl

    class KTOTrainer(LoaderMixin, trl.KTOTrainer):
        pass

    config = trl.KTOConfig(args.output_dir, **SETTINGS, bf16=False, gradient_checkpointing=False, beta=BETA)
    return KTOTrainer(
        model, llama(initializer_range=0.2), config, processing_class=transformers.BertTokenizer(), **data
    )


def reward_trainer(model, args, **data):
    import trl

    class RewardTrainer(LoaderMixin, trl.RewardTrainer):
        pass

    config = trl.RewardConfig(args.output_dir, **SETTINGS, bf16=False, gradient_checkpointing=False)
    return RewardTrainer(model, config, processing_class=transformers.BertTokenizer(eos_token="[SEP]"), **data)


def documents_by_row(task):
    loader = bw.Loader(task.data, 1, shuffle=False, rank=0, world_size=1)
    for row in range(len(loader)):
        yield from ((row, task.data.store[number]) for number in {place["document"] for place in loader.explain(row)})


def token_losses(model, tokens):
    return functional.cross_entropy(model(ids(tokens)).logits[0, :-1], ids(tokens)[0, 1:], reduction="none")


def weighted_losses(model, task):
    for row, document in documents_by_row(task):
        yield row, token_losses(model, document["input_ids"]) * ids(document["input_ids"])[0, 1:] / 16


class Squares(bw.Objective):
    """A user's loss, from a stored column."""

    causal = True

    def transform(self, segments):
        return {"labels": segments.ids}

    def loss(self, outputs, batch):
        return (outputs.logits[..., :2] - batch["top"] / 50)[batch["shift_labels"] != -100].square().mean()


def squared_losses(model, task):
    for row, document in documents_by_row(task):
        tokens = ids(document["input_ids"])
        yield row, (model(tokens).logits[0, :-1, :2] - (torch.tensor(document["top"][1:]) / 50)).square().mean(1)


def tag_losses(model, task):
    for row, document in documents_by_row(task):
        tokens = ids(document["input_ids"])
        yield row, functional.cross_entropy(model(tokens).logits[0, ::2], tokens[0, ::2] % 3, reduction="none")


def answer_losses(model, task):
    """The model's own, for one window at a time."""
    for row, batch in enumerate(bw.Loader(task.data, 1, shuffle=False, rank=0, world_size=1, format="transformers")):
        yield row, model(**batch).loss[None]


def kto_losses(model, task):
    """The divergence is estimated in each global batch, from each prompt with the answer of the row before."""

    def log_ratio(tokens):
        return (token_losses(reference_model(), tokens).detach() - token_losses(model, tokens))[1:].sum()

    for first in range(0, ROWS, BATCH):
        documents = list(task.data.store[first : first + BATCH])
        rows = [document["input_ids"].tolist() for document in documents]
        mismatched = [tokens[:2] + rows[number - 1][2:] for number, tokens in enumerate(rows)]
        divergence = torch.stack(list(map(log_ratio, mismatched))).mean().detach().clamp(min=0)
        for row, (document, tokens) in enumerate(zip(documents, rows, strict=True), first):
            sign = 1 if document["desirable"] else -1
            yield row, 1 - torch.sigmoid(sign * BETA * (log_ratio(tokens) - divergence))[None]


def reward_losses(model, task):
    for row, pair in documents_by_row(task):
        chosen, rejected = (model(ids(pair[f"{side}_input_ids"])).logits[0] for side in ("chosen", "rejected"))
        yield row, -functional.logsigmoid(chosen - rejected - pair["margin"])


def label_losses(loss_of):
    def losses(model, task):
        for row, document in enumerate(task.data.store):
            if row not in UNLABELLED:
                logits = model(ids(document["input_ids"])).logits[0]
                yield row, loss_of(logits, torch.tensor(document["label"]))[None] * document.get("loss_weights", 1)

    return losses


def translation_losses(model, task):
    for row, document in enumerate(task.data.store):
        labels = ids(document["target_input_ids"])
        logits = model(ids(document["source_input_ids"]), labels=labels).logits
        weights = torch.tensor(document.get("target_loss_weights", 1))
        yield row, functional.cross_entropy(logits[0], labels[0], reduction="none") * weights


def noise_losses(model, task):
    for row, batch in enumerate(bw.Loader(task.data, 1, shuffle=False, rank=0, world_size=1, **task.options)):
        segments, labels = batch["segment_ids"][0], batch["labels"][0]
        for number in range(1, segments.max() + 1):
            inputs = ids(batch["input_ids"][0][segments == number])
            own = ids(labels[labels != -100] if model.config.is_encoder_decoder else labels[segments == number])
            losses = functional.cross_entropy(model(inputs, labels=own).logits[0], own[0], reduction="none")
            yield row, losses[own[0] != -100]


def similarity_losses(model, task):
    for row, document in enumerate(task.data.store):
        if "label" not in document or row not in UNLABELLED:
            vectors = (model(ids(document[f"{name}_input_ids"]))[0][:, 0] for name in ("anchor", "positive"))
            yield row, (torch.cosine_similarity(*vectors) - document.get("label", 1)).square()


def margin(model, pair):
    def log_prob(side):
        tokens = ids(pair[f"{side}_input_ids"])
        losses = functional.cross_entropy(model(tokens).logits[0, :-1], tokens[0, 1:], reduction="none")
        return -losses[torch.from_numpy(pair[f"{side}_loss_mask"][1:])].sum()

    return log_prob("chosen") - log_prob("rejected")


def pair_losses(model, task):
    for row, pair in documents_by_row(task):
        before = margin(reference_model(), pair).detach() if task.trainer is dpo_trainer else 0
        yield row, -functional.logsigmoid(BETA * (margin(model, pair) - before))[None]


@dataclass
class Task:
    """`losses(model, task)` gives a row's number and the losses of some of its targets, until all are given."""

    data: bw.Dataset
    model: Callable
    losses: Callable
    trainer: Callable = Trainer
    options: dict = field(default_factory=dict)

    def loader(self, **options):
        return bw.Loader(self.data, BATCH, format="transformers", **{"shuffle": False} | self.options | options)

    def job(self, folder, settings=(), **given):
        args = transformers.Seq2SeqTrainingArguments(folder, **SETTINGS | dict(settings))
        return self.trainer(self.model(), args, **{"train_dataset": self.loader()} | given)

    def expected(self):
        """The loss before training, and the weights after an epoch."""
        model, size = self.model(), 2 * BATCH
        before = torch.cat([losses for _, losses in self.losses(model, self)]).mean().item()
        optimizer = torch.optim.SGD(model.parameters(), RATE)
        for first in range(0, len(self.data), size):
            torch.cat([own for row, own in self.losses(model, self) if first <= row < first + size]).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return before, weights(model)


def labels_task(label_of, outputs, loss_of, is_weighted=False, **label_field):
    store = task_store({"": TEXTS}, labelled(label_of), **label_field)
    if is_weighted:
        store = tasks.with_signals(store, values={tasks.extra_value("loss_weights", "float"): TENTHS})
    return Task(bw.pad(store), lambda: classifier(outputs), label_losses(loss_of))


def texts_task(*labels, **label_field):
    store = task_store({"anchor": TEXTS, "positive": sequences(ROWS, 1)}, *labels, **label_field)
    return Task(bw.pad(store), lambda: bert("AutoModel"), similarity_losses, Embedder)


def noise_task(data, model, objective):
    return Task(data, model, noise_losses, options={"objective": objective})


TRANSLATIONS = task_store({"source": TEXTS, "target": sequences(ROWS, 1)})
SIGNALS = bw.pack(tasks.signal_store(TEXTS + TEXTS[:6]), 16)
TAGS = tasks.tagged_store(TEXTS + TEXTS[:6])
MARGINS = tasks.with_signals(preference_store(ROWS), values={tasks.extra_value("margin", "float"): TENTHS})
QUESTIONS = bw.windows(tasks.question_store(7), 10, stride=8)
TASKS = {
    "weights": Task(SIGNALS, llama, weighted_losses),
    "a user's loss": Task(SIGNALS, llama, squared_losses, options={"objective": Squares(), "shift": True}),
    "weighted classes": labels_task(lambda row: row % 3, 3, functional.cross_entropy, True, kind="int"),
    "weighted seq2seq": Task(bw.pad(tasks.weighted(TRANSLATIONS, "target_loss_weights")), t5, translation_losses),
    "packed tags": Task(bw.pack(TAGS, 16), lambda: bert("AutoModelForTokenClassification", num_labels=3), tag_losses),
    "answers": Task(QUESTIONS, lambda: bert("AutoModelForQuestionAnswering"), answer_losses),
    "kto": Task(bw.pad(tasks.unpaired_store(ROWS)), llama, kto_losses, kto_trainer),
    "margins": Task(bw.pad(MARGINS), lambda: classifier(1), reward_losses, reward_trainer),
    "classes": labels_task(lambda row: row % 3, 3, functional.cross_entropy, kind="int"),
    "scores": labels_task(lambda row: row / 10, 1, lambda logits, score: (logits[0] - score) ** 2, kind="float"),
    "vectors": labels_task(
        lambda row: [row % 2 * 1.0, 1.0], 2, functional.binary_cross_entropy_with_logits, kind="float", is_list=True
    ),
    "seq2seq": Task(bw.pad(TRANSLATIONS), t5, translation_losses, generator),
    "masked": noise_task(bw.pad(bw.from_tokens(TEXTS)), encoder, MASKED),
    "packed masked": noise_task(bw.pack(bw.from_tokens(TEXTS + TEXTS[:1]), 12), encoder, MASKED),
    "spans": noise_task(bw.pad(bw.from_tokens(TEXTS)), t5, SPANS),
    "texts": texts_task(),
    "scored texts": texts_task(labelled(lambda row: row / 20), kind="float"),
    "pairs": Task(bw.pad(preference_store(ROWS)), llama, pair_losses, PairTrainer),
    "packed pairs": Task(bw.pack(preference_store(ROWS + 6), 30), llama, pair_losses, PairTrainer),
    "dpo": Task(bw.pad(preference_store(ROWS)), llama, pair_losses, dpo_trainer),
}
SOLUTIONS = {tasks.extra_value("solution", "text"): list(map(str, TEXTS))}
PROMPTS = Task(bw.pad(tasks.with_signals(task_store({"prompt": TEXTS}), values=SOLUTIONS)), llama, None, generator)


def first_output(outputs, labels):
    return outputs[0] if isinstance(outputs, tuple) else outputs


def count_rows(prediction):
    return {"rows": len(prediction.predictions)}


def run(task, folder):
    job = task.job(folder, preprocess_logits_for_metrics=first_output) if task.trainer is Trainer else task.job(folder)
    evaluated = job.evaluate(task.loader())
    job.compute_metrics = count_rows
    predicted = job.predict(task.loader())
    result = {"evaluated": evaluated, "predicted": predicted}
    if task is not PROMPTS:
        result |= {"training_loss": job.train().training_loss, "weights": weights(job.model)}
    return result


def run_all(folder):
    results = {name: run(task, folder) for name, task in (TASKS | {"prompts": PROMPTS}).items()}
    torch.save(results, Path(folder, f"{dist.get_rank()}.pt"))


if __name__ == "__main__":
    from trl import DPOTrainer, KTOTrainer, RewardTrainer  # noqa: F401

    llama(), t5(), encoder()  # So that the ranks need not import all these.
    on_ranks(2, run_all, sys.argv[1])
