"""A `Trainer` for each task, and what it should reach. For `torchrun`: task_runs.py FOLDER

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
from support.models import weights
from support.tasks import MASKED, SPANS, preference_store, sequences, task_store, tiny
from torch.nn import functional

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


def label_losses(loss_of):
    def losses(model, task):
        for row, document in enumerate(task.data.store):
            if row not in UNLABELLED:
                logits = model(ids(document["input_ids"])).logits[0]
                yield row, loss_of(logits, torch.tensor(document["label"]))[None]

    return losses


def translation_losses(model, task):
    for row, document in enumerate(task.data.store):
        labels = ids(document["target_input_ids"])
        logits = model(ids(document["source_input_ids"]), labels=labels).logits
        yield row, functional.cross_entropy(logits[0], labels[0], reduction="none")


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
    loader = bw.Loader(task.data, 1, shuffle=False, rank=0, world_size=1)
    for row in range(len(loader)):
        for number in {place["document"] for place in loader.explain(row)}:
            pair = task.data.store[number]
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


def labels_task(label_of, outputs, loss_of, **label_field):
    store = task_store({"": TEXTS}, labelled(label_of), **label_field)
    return Task(bw.pad(store), lambda: classifier(outputs), label_losses(loss_of))


def texts_task(*labels, **label_field):
    store = task_store({"anchor": TEXTS, "positive": sequences(ROWS, 1)}, *labels, **label_field)
    return Task(bw.pad(store), lambda: bert("AutoModel"), similarity_losses, Embedder)


def noise_task(data, model, objective):
    return Task(data, model, noise_losses, options={"objective": objective})


TRANSLATIONS = task_store({"source": TEXTS, "target": sequences(ROWS, 1)})
TASKS = {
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
PROMPTS = Task(bw.pad(task_store({"prompt": TEXTS})), llama, None, generator)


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


if __name__ == "__main__":
    dist.init_process_group("gloo")
    results = {name: run(task, sys.argv[1]) for name, task in (TASKS | {"prompts": PROMPTS}).items()}
    torch.save(results, Path(sys.argv[1], f"{dist.get_rank()}.pt"))
    dist.destroy_process_group()
