"""Learn one unit that encodes "he" against "she" from a masked language model's gradients.

    python examples/gender_unit.py winogender/all_sentences.tsv

The encoder squeezes the factual gradient into one number, from which the decoder must rebuild the difference between
the factual and the alternative gradient. Neither sees a label: labels only fix the unit's sign and score it.
"""

import argparse
import csv
import random
import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn
from transformers import AutoModelForMaskedLM, AutoTokenizer

from batchwright.gradients import GradientTrainingDataset, ModelGradients, pairs_from_swaps


def read_sentences(path):
    """Each sentence with its group: in Winogender the occupation, in a text file the line itself."""
    if path.is_dir():
        path = path / "all_sentences.tsv"
    if not path.is_file():
        sys.exit(f"There is no file {path}. Give Winogender's all_sentences.tsv, or a text file of sentences.")
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    if path.suffix != ".tsv":
        return [(line, line) for line in lines if line.strip()]
    rows = csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE)
    if not {"sentid", "sentence"} <= set(rows.fieldnames or ()):
        sys.exit(f"{path} has the columns {rows.fieldnames}; it needs sentid and sentence.")
    return [(row["sentence"], row["sentid"].partition(".")[0]) for row in rows]


def train(encoder, sources, targets, epochs):
    decoder = nn.Linear(1, targets.shape[1])
    nn.init.normal_(decoder.weight, std=1e-3)
    nn.init.zeros_(decoder.bias)
    optimiser = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=1e-3)
    for _ in range(epochs):
        for batch in torch.randperm(len(sources)).split(16):
            optimiser.zero_grad()
            (decoder(encoder(sources[batch])) - targets[batch]).square().sum(1).mean().backward()
            optimiser.step()


def report(stage, encoder, sources, labels, held_out):
    """Print the scores on the held-out pairs, and return the unit's values, signed so that "he" is positive."""
    values = encoder(sources).detach()[:, 0]
    if values[~held_out & (labels == 1)].mean() < values[~held_out & (labels == -1)].mean():
        values = -values
    unit, truth = values[held_out], labels[held_out]
    correct = int((unit.sign() == truth).sum())
    correlation = torch.corrcoef(torch.stack([unit, truth]))[0, 1]
    print(
        f"{stage}: sign right on {correct} of {len(unit)} held-out pairs, correlation {correlation:.3f}, "
        f"mean for he {unit[truth == 1].mean():+.3f}, for she {unit[truth == -1].mean():+.3f}"
    )
    return values


def plot(values, labels, title, path):
    figure = Figure(figsize=(6, 2.8), layout="constrained")
    axes = figure.subplots()
    axes.hist([values[labels == 1], values[labels == -1]], bins=30, range=(-1, 1), label=["he", "she"])
    axes.set(title=title, xlabel="Value of the unit", ylabel="Sentences")
    axes.legend(title="The sentence says")
    figure.savefig(path, dpi=100)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="Winogender's folder or all_sentences.tsv, or one sentence a line")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--parameters", nargs="+", default=["*.layer.*.bias"], help="name patterns")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("gender_unit.png"))
    options = parser.parse_args(arguments)

    sentences = read_sentences(options.data)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    pairs = pairs_from_swaps([text for text, _ in sentences], {"he": "she"}, tokenizer)
    groups = [sentences[item["metadata"]["index"]][1] for item in pairs]
    unseen = set(random.Random(options.seed).sample(sorted(set(groups)), len(set(groups)) // 4))
    held_out = torch.tensor([group in unseen for group in groups], dtype=torch.bool)
    labels = torch.tensor([item["label"] for item in pairs], dtype=torch.float32)
    if any(len(labels[part].unique()) < 2 for part in (held_out, ~held_out)):
        sys.exit(f'{options.data} is too small: the training and held-out parts both need "he" and "she".')

    model = AutoModelForMaskedLM.from_pretrained(options.model).eval().requires_grad_(False)
    creator = ModelGradients(model.to("cuda" if torch.cuda.is_available() else "cpu"), options.parameters)
    print(f"{len(pairs)} pairs, {creator.size:,} parameters; {len(unseen)} of {len(set(groups))} groups held out")
    # These gradients fit in memory. For larger ones, give a cache_dir and read the dataset in every epoch.
    rows = list(GradientTrainingDataset(pairs, creator, source="factual", target="diff", device="cpu"))
    # How surprised the model is sets a gradient's length. The feature is in its direction.
    sources, targets = (nn.functional.normalize(torch.stack([row[k] for row in rows])) for k in ("source", "target"))

    torch.manual_seed(options.seed)
    encoder = nn.Sequential(nn.Linear(creator.size, 1), nn.Tanh())
    report("Untrained", encoder, sources, labels, held_out)
    train(encoder, sources[~held_out], targets[~held_out], options.epochs)
    values = report("Trained", encoder, sources, labels, held_out)
    plot(values[held_out], labels[held_out], f"The unit on {len(unseen)} held-out groups", options.plot)
    print(f"Wrote {options.plot}")


if __name__ == "__main__":
    main()
