"""Score a sentiment classifier on the development split of SST-2.

python examples/evaluate_sst2.py glue_data
"""

import argparse

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification

from batchwright import glue


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="?", help="the folder that holds SST-2/; without it, the hub is used")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(arguments)

    dataset = glue.load_glue_split("sst2", "validation", args.model, base_path=args.data, strict=True)
    model = AutoModelForSequenceClassification.from_pretrained(args.model).to(args.device).eval()

    # Rows come padded to 128. Sorting by length and dropping unused columns saves most of the work.
    order = dataset[:]["attention_mask"].sum(1).argsort().tolist()
    right = 0
    with torch.inference_mode():
        for batch in DataLoader(dataset, args.batch_size, sampler=order):
            labels, used = batch.pop("labels"), batch["attention_mask"].any(0)
            logits = model(**{key: value[:, used].to(args.device) for key, value in batch.items()}).logits
            right += int((logits.argmax(-1).cpu() == labels).sum())
    print(f"{right} of {len(dataset)} right ({right / len(dataset):.2%})")


if __name__ == "__main__":
    main()
