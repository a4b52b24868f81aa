"""Fine-tune T5 on two text files whose lines translate each other.

python examples/train_translation.py newstest2019-src.eng.txt newstest2019-ref.deu.txt
"""

import argparse
from pathlib import Path

import transformers

import batchwright as bw
from batchwright.trainer import LoaderMixin


class Seq2SeqTrainer(LoaderMixin, transformers.Seq2SeqTrainer):
    pass


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sources", type=Path)
    parser.add_argument("targets", type=Path)
    parser.add_argument("--prefix", default="translate English to German: ")
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--work", type=Path, default="data/translation", help="the folder for the data and the model")
    parser.add_argument("--held-out", type=int, default=64, help="sentences to evaluate on")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    args = parser.parse_args(arguments)

    sources, targets = (path.read_text("utf-8").rstrip("\n").split("\n") for path in (args.sources, args.targets))
    records = [{"source": args.prefix + one, "target": other} for one, other in zip(sources, targets, strict=True)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    train, held_out = bw.prepare(records, args.work / "pairs", tokenizer=tokenizer, schema="seq2seq").split(
        args.held_out
    )

    def loader(store, **options):
        return bw.Loader(bw.pad(store, 128, overflow="truncate"), args.batch_size, format="transformers", **options)

    trainer = Seq2SeqTrainer(
        transformers.AutoModelForSeq2SeqLM.from_pretrained(args.model),
        transformers.Seq2SeqTrainingArguments(
            args.work, learning_rate=args.learning_rate, save_strategy="no", predict_with_generate=True
        ),
        train_dataset=loader(train, steps=args.steps),
        eval_dataset=loader(held_out),
        processing_class=tokenizer,
    )
    before = trainer.evaluate()
    trainer.train()
    after = trainer.evaluate()
    trainer.save_model(args.work / "model")
    samples = held_out[:3]
    translations = trainer.predict(loader(samples, shuffle=False), max_new_tokens=64).predictions
    for sample, translation in zip(samples, translations, strict=True):
        for ids in (sample["source_input_ids"], translation[translation != -100]):
            print(tokenizer.decode(ids, skip_special_tokens=True))
    print(f"loss: {before['eval_loss']:.3f} before, {after['eval_loss']:.3f} after")


if __name__ == "__main__":
    main()
