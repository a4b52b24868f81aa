"""Tune a language model on preference pairs, with TRL's DPOTrainer.

python examples/train_dpo.py pairs.jsonl
"""

import argparse
from pathlib import Path

import torch
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer

import batchwright as bw
from batchwright.trainer import LoaderMixin


class DPOTrainer(LoaderMixin, trl.DPOTrainer):
    pass


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pairs", help="a file with the columns prompt, chosen and rejected")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--work", type=Path, default="data/dpo", help="the folder for the data and the model")
    parser.add_argument("--held-out", type=int, default=64, help="pairs to evaluate on")
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    args = parser.parse_args(arguments)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    store = bw.prepare(args.pairs, args.work / "pairs", tokenizer=tokenizer, schema="preference")
    train, held_out = (bw.pad(part, args.length, overflow="drop") for part in store.split(args.held_out))

    policy, reference = (AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32) for _ in range(2))
    settings = {"learning_rate": args.learning_rate, "save_strategy": "no", "gradient_checkpointing": False}
    trainer = DPOTrainer(
        policy,
        reference,
        trl.DPOConfig(args.work, bf16=False, **settings),
        train_dataset=bw.Loader(train, args.batch_size, steps=args.steps, format="transformers"),
        eval_dataset=bw.Loader(held_out, args.batch_size, format="transformers"),
        processing_class=tokenizer,
    )
    before = trainer.evaluate()
    trainer.train()
    after = trainer.evaluate()
    trainer.save_model(args.work / "model")
    for name in ("loss", "rewards/accuracies"):
        print(f"{name}: {before[f'eval_{name}']:.3f} before, {after[f'eval_{name}']:.3f} after")


if __name__ == "__main__":
    main()
