"""Train a classifier on a CSV or TSV file of texts and labels.

python examples/train_classifier.py SST-2/train.tsv SST-2/dev.tsv
"""

import argparse
from pathlib import Path

from transformers import AutoModelForSequenceClassification, TrainingArguments, set_seed

import batchwright as bw
from batchwright.trainer import Trainer


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train", help="a file with columns such as text and label")
    parser.add_argument("test", help="another such file")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--work", type=Path, default="data/classifier", help="the folder for the data and the model")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    args = parser.parse_args(arguments)

    options = {"tokenizer": args.model, "schema": "classification"}
    train = bw.prepare(args.train, args.work / "train", **options)
    test = bw.prepare(args.test, args.work / "test", label_names=train.label_names or None, **options)
    train_rows, test_rows = (bw.pad(store, 128, overflow="truncate", group_by_length=True) for store in (train, test))

    set_seed(0)
    classes = len(train.label_names or ()) or 1 + max(document["label"] or 0 for document in train)
    trainer = Trainer(
        AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=classes),
        TrainingArguments(args.work, learning_rate=args.learning_rate, save_strategy="no"),
        train_dataset=bw.Loader(train_rows, args.batch_size, steps=args.steps, format="transformers"),
        eval_dataset=bw.Loader(test_rows, args.batch_size, format="transformers"),
        compute_metrics=accuracy,
    )
    before = trainer.evaluate()
    trainer.train()
    after = trainer.evaluate()
    trainer.save_model(args.work / "model")
    for name in ("loss", "accuracy"):
        print(f"{name}: {before[f'eval_{name}']:.3f} before, {after[f'eval_{name}']:.3f} after")


if __name__ == "__main__":
    main()
