"""Train an embedding model on pairs of sentences with a score for their similarity.

python examples/train_embeddings.py STS-B/train.tsv
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, TrainingArguments

import batchwright as bw
from batchwright.trainer import Trainer


def embed(model, inputs, name):
    mask = inputs[f"{name}_attention_mask"]
    states = model(inputs[f"{name}_input_ids"], attention_mask=mask).last_hidden_state
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class EmbeddingTrainer(Trainer):
    top_score = 1

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        similarities = torch.cosine_similarity(embed(model, inputs, "first"), embed(model, inputs, "second"))
        loss = torch.nn.functional.mse_loss(similarities, inputs["labels"] / self.top_score)
        return (loss, {"similarities": similarities}) if return_outputs else loss


def correlation(prediction):
    return {"correlation": np.corrcoef(prediction.predictions, prediction.label_ids)[0, 1]}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pairs", help="a file with two columns of texts and one of scores")
    parser.add_argument("--columns", nargs=3, default=["sentence1", "sentence2", "score"])
    parser.add_argument("--top-score", type=float, default=5, help="the score of two texts that mean the same")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--work", type=Path, default="data/embeddings", help="the folder for the data and the model")
    parser.add_argument("--held-out", type=int, default=150, help="pairs to evaluate on")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    args = parser.parse_args(arguments)

    columns = dict(zip(("first", "second", "label"), args.columns, strict=True))
    store = bw.prepare(args.pairs, args.work / "pairs", tokenizer=args.model, schema="texts", columns=columns)
    train, held_out = (bw.pad(part, 64, overflow="truncate") for part in store.split(args.held_out))

    trainer = EmbeddingTrainer(
        AutoModel.from_pretrained(args.model),
        TrainingArguments(args.work, learning_rate=args.learning_rate, save_strategy="no"),
        train_dataset=bw.Loader(train, args.batch_size, steps=args.steps, format="transformers"),
        eval_dataset=bw.Loader(held_out, args.batch_size, format="transformers"),
        compute_metrics=correlation,
    )
    trainer.top_score = args.top_score
    before = trainer.evaluate()
    trainer.train()
    after = trainer.evaluate()
    trainer.save_model(args.work / "model")
    for name in ("loss", "correlation"):
        print(f"{name}: {before[f'eval_{name}']:.3f} before, {after[f'eval_{name}']:.3f} after")


if __name__ == "__main__":
    main()
