"""Pretrain a small BERT from scratch on text files, with packed rows.

python examples/pretrain_masked_lm.py wikitext-2/valid.txt
"""

import argparse
from pathlib import Path

from transformers import AutoTokenizer, BertConfig, BertForMaskedLM, TrainingArguments, set_seed

import batchwright as bw
from batchwright.trainer import Trainer


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", nargs="+", help="text files with a document on each line")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
    parser.add_argument("--work", type=Path, default="data/masked-lm", help="the folder for the data and the model")
    parser.add_argument("--held-out", type=int, default=60, help="documents to evaluate on")
    parser.add_argument("--width", type=int, default=128, help="the model's hidden size")
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    args = parser.parse_args(arguments)

    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    train, held_out = bw.prepare(args.texts, args.work / "texts", tokenizer=tokenizer, split="line").split(
        args.held_out
    )
    options = {"objective": bw.MaskedLM(rate=0.15), "format": "transformers"}

    set_seed(0)
    sizes = {"hidden_size": args.width, "intermediate_size": 4 * args.width, "max_position_embeddings": args.length}
    trainer = Trainer(
        BertForMaskedLM(BertConfig(vocab_size=len(tokenizer), num_hidden_layers=2, num_attention_heads=2, **sizes)),
        TrainingArguments(args.work, learning_rate=args.learning_rate, save_strategy="no"),
        train_dataset=bw.Loader(bw.pack(train, args.length), args.batch_size, steps=args.steps, **options),
        eval_dataset=bw.Loader(bw.pack(held_out, args.length), args.batch_size, **options),
        processing_class=tokenizer,
    )
    before = trainer.evaluate()
    trainer.train()
    after = trainer.evaluate()
    trainer.save_model(args.work / "model")
    print(f"loss: {before['eval_loss']:.3f} before, {after['eval_loss']:.3f} after")


if __name__ == "__main__":
    main()
