"""Compress a sentiment classifier by plain and by activation-aware SVD, and score both on SST-2.

python examples/compress_svd.py glue_data --ranks 256 128

Plain SVD keeps a weight W close to what it was. The activation-aware kind keeps the layer's outputs W x close, over
the inputs x of a calibration set: it projects onto the top eigenvectors of W E[x x^T] W^T.
"""

import argparse
import copy

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification

from batchwright import calibration, glue


def directions(weight, second_moment=None):
    """The left singular vectors of W, or of W times the root of the second moment, strongest first."""
    gram = weight @ weight.T if second_moment is None else weight @ second_moment @ weight.T
    return torch.linalg.eigh(gram).eigenvectors.flip(1)


def compress(model, bases, rank):
    """A copy in which each layer of `bases` is two thin ones."""
    model = copy.deepcopy(model)
    for name, basis in bases.items():
        layer, kept = model.get_submodule(name), basis[:, :rank]
        down = nn.Linear(layer.in_features, kept.shape[1], bias=False)
        up = nn.Linear(kept.shape[1], layer.out_features)
        down.weight, up.weight, up.bias = nn.Parameter(kept.T @ layer.weight), nn.Parameter(kept.clone()), layer.bias
        model.set_submodule(name, nn.Sequential(down, up))
    return model


def accuracy(model, batches):
    right = total = 0
    for batch in batches:
        inputs = {key: value.to(model.device) for key, value in batch.items() if key != "labels"}
        right += int((model(**inputs).logits.argmax(-1).cpu() == batch["labels"]).sum())
        total += len(batch["labels"])
    return f"{right} of {total} ({right / total:.1%})"


@torch.no_grad()
def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="?", help="the folder that holds SST-2/; without it, the hub is used")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    parser.add_argument("--layers", default="*.layer.*", help="a glob pattern over the linear layers' names")
    parser.add_argument("--ranks", type=int, nargs="+", default=[256, 128])
    parser.add_argument("--samples", type=int, default=512, help="training sentences to calibrate on")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(arguments)

    model = AutoModelForSequenceClassification.from_pretrained(args.model).to(args.device).eval()
    train = glue.load_glue_store("sst2", args.model, "train", base_path=args.data)
    dev = glue.load_glue_store("sst2", args.model, "validation", base_path=args.data)
    rows = calibration.sample_documents(train, args.samples, seed=args.seed)
    statistics = calibration.collect_covariance(model, rows.batches(32), layers=args.layers)
    batches = calibration.sample_documents(dev, None).batches(32, labels=True)

    weights = {name: model.get_submodule(name).weight for name in statistics}
    plain = {name: directions(weight) for name, weight in weights.items()}
    aware = {name: directions(weight, statistics[name].second_moment) for name, weight in weights.items()}
    size = sum(weight.numel() for weight in weights.values())
    print(f"Calibrated {len(weights)} layers on {len(rows)} sentences, {rows.stats['tokens']} tokens")
    print(f"uncompressed: {accuracy(model, batches)}")
    for rank in args.ranks:
        share = sum(min(rank, len(weight)) * sum(weight.shape) for weight in weights.values()) / size
        scores = [accuracy(compress(model, bases, rank), batches) for bases in (plain, aware)]
        print(f"rank {rank}, {share:.0%} of their weights: plain SVD {scores[0]}, activation-aware {scores[1]}")


if __name__ == "__main__":
    main()
