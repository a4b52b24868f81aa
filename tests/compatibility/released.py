"""Calls whose results release 0.1 fixed for good. They use the public API alone, so that any release can run them.

`release-0.1/` is what this file wrote, as a program, under commit 025ecc5. It refuses to write that folder again.
"""

import hashlib
import json
import math
import os
import shutil
import struct
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import batchwright as bw

FOLDER = Path(__file__).with_name("release-0.1")
MODIFIED_NS = 1_700_000_000 * 10**9


def large_store(folder):
    """More than one planning group of documents, and more tokens than one default shuffle window has rows."""
    count = 2**20 + 2**17
    lengths = np.arange(count) * 7919 % 1009 % 7 + 1
    starts = lengths.cumsum() - lengths
    np.arange(lengths.sum(), dtype="<i4").tofile(folder / "large.bin")
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 4, count, count + 1)
    tables = (lengths.astype("<i4"), (4 * starts).astype("<i8"), np.arange(count + 1, dtype="<i8"))
    (folder / "large.idx").write_bytes(header + b"".join(table.tobytes() for table in tables))
    return bw.open(folder / "large")


def _mixture(weights):
    stores = [bw.from_tokens([[1000 * source + row] * 2 for row in range(97)]) for source in range(len(weights))]
    names = [f"source {number}" for number in range(len(weights))]
    return bw.mix(dict(zip(names, map(bw.pad, stores), strict=True)), weights=dict(zip(names, weights, strict=True)))


def _far(data):
    return bw.Loader(data, 512, seed=3, steps=10**12)


ORDERS = {
    "best fit, in order": lambda large: bw.Loader(bw.pack(large, 16), 512, shuffle=False),
    "best fit, shuffled": lambda large: bw.Loader(bw.pack(large, 16), 512, seed=11),
    "best fit, split documents": lambda large: bw.Loader(bw.pack(large, 5), 512, seed=11, shift=True),
    "concat": lambda large: bw.Loader(bw.pack(large, 16, method="concat"), 512, seed=11),
    "default windows": lambda large: bw.Loader(bw.pack(large, 1, method="concat"), 4096, shuffle=bw.WindowedShuffle()),
    "irrational weights": lambda large: _far(_mixture([math.pi, math.e, math.sqrt(2), math.log(2), math.sin(1)])),
    "a tiny weight": lambda large: _far(_mixture([1, 1e-7, 3e-12])),
    "weights with large denominators": lambda large: _far(_mixture([1, 1 / 999_983, 1 / 999_979, 0.123456])),
    "weights that are nearly simple": lambda large: _far(_mixture([0.1 + 0.2, 0.7, 1 / 3])),
}


def order_of(loader):
    """The data's fingerprint, and a hash of each of nine batches that are spread over the pass."""
    steps = [(len(loader) - 1) * eighth // 8 for eighth in range(9)]
    batches = [{key: values.tolist() for key, values in sorted(loader[step].items())} for step in steps]
    hashes = [hashlib.sha256(json.dumps(batch).encode()).hexdigest()[:16] for batch in batches]
    return {"fingerprint": loader.data.fingerprint, "length": len(loader), "batches": hashes}


def unigram_tokenizer():
    from tokenizers import Tokenizer, models

    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((letter, -2.0) for letter in "abc "), ("ab", -3.1), ("bc", -3.3)]
    tokenizer = Tokenizer(models.Unigram(pieces, 0))
    tokenizer.add_special_tokens(["</s>"])
    return tokenizer


_TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
_CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
_JOBS = {
    "text": ([{"text": "One."}, {"text": "Two."}], {}),
    "tokens": (
        [{"input_ids": [5, 6], "labels": [-100, 6], "w": [1.5, 2]}],
        {"columns": {"input_ids": "input_ids", "weight": "w"}},
    ),
    "completion": ([{"prompt": "2 + 2 =", "completion": " 4"}], {}),
    "alpaca": ([{"instruction": "Add.", "input": "2, 2", "output": "4"}], {}),
    "chat": ([{"messages": _CHAT}], {"chat_template": _TEMPLATE, "supervise": "last_turn"}),
    "preference": ([{"prompt": "2 + 2 =", "chosen": " 4", "rejected": " 5"}], {}),
    "unigram": ([{"text": "abc cab"}], {"tokenizer": unigram_tokenizer, "eos_token": "</s>"}),
    "file": ("notes.csv", {"delimiter": ";"}),
}
JOBS = list(_JOBS)


def prepare(name, folder, **options):
    """Run a job into `folder / name`."""
    inputs, own = _JOBS[name]
    if isinstance(inputs, str):
        inputs = folder / inputs
        inputs.write_text("id;text\n1;One.\n2;Two.\n")
        os.utime(inputs, ns=(MODIFIED_NS, MODIFIED_NS))
    settings = {"tokenizer": "bytes", "quiet": True} | own | options
    if callable(settings["tokenizer"]):
        settings["tokenizer"] = settings["tokenizer"]()
    return bw.prepare(inputs, folder / name, **settings)


def edit_manifest(store_folder, change):
    """`change` edits the manifest's tree in place."""
    path = store_folder / "manifest.json"
    tree = json.loads(path.read_bytes())
    del tree["checksum"]
    change(tree)
    path.write_text(json.dumps(tree | {"checksum": _hash_json(tree)}))


def move_input(store_folder, path):
    """Make the store of the "file" job what release 0.1 writes for an input at `path`."""

    def change(tree):
        tree["job"] |= {"inputs": _hash_json([[str(path), 22, str(MODIFIED_NS), "csv", None]]), "changes": ""}
        tree["shards"][0]["runs"][0]["file"] = str(path)

    edit_manifest(store_folder, change)


def _hash_json(tree):
    return hashlib.sha256(json.dumps(tree, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def train(folder, checkpoint=None):
    """Two epochs of three updates. Returns the batches that the model saw, and its weights at the end."""
    import torch
    import transformers

    from batchwright.trainer import Trainer

    torch.manual_seed(0)
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, seen = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)), []
    model.register_forward_pre_hook(lambda _, args, batch: seen.append(batch["input_ids"].tolist()), with_kwargs=True)
    data = bw.pack(bw.from_tokens([[number] * (2 + number % 5) for number in range(1, 23)]), 8)
    settings = {"optim": "sgd", "learning_rate": 0.1, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_steps": 4}
    loader = bw.Loader(data, 2, seed=5, format="transformers")
    Trainer(model, transformers.TrainingArguments(folder, **settings, **quiet), train_dataset=loader).train(checkpoint)
    return seen, torch.cat([weight.detach().flatten() for weight in model.parameters()]).tolist()


def _record(work):
    large = large_store(work)
    expected = {"orders": {name: order_of(make(large)) for name, make in ORDERS.items()}, "stores": {}}
    for name in JOBS:
        expected["stores"][name] = prepare(name, work).fingerprint
        shutil.copytree(work / name, FOLDER / name, ignore=shutil.ignore_patterns(".*"))
    move_input(FOLDER / "file", "notes.csv")
    train(work / "run")
    unneeded = shutil.ignore_patterns("training_args.bin", "rng_state.pth")
    shutil.copytree(work / "run" / "checkpoint-4", FOLDER / "checkpoint-4", ignore=unneeded)
    batches, weights = train(work / "resumed", str(FOLDER / "checkpoint-4"))
    (FOLDER / "expected.json").write_text(json.dumps(expected | {"trainer": {"batches": batches, "weights": weights}}))


if __name__ == "__main__":
    if (FOLDER / "expected.json").exists():
        sys.exit(f"{FOLDER} is released, and may not change.")
    with tempfile.TemporaryDirectory() as temporary, warnings.catch_warnings(action="ignore"):
        os.environ["BATCHWRIGHT_CACHE"] = temporary
        _record(Path(temporary))
