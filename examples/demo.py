"""The main job without torch: prepare the standard library's source, pack it, load it, and resume on more ranks."""

import argparse
import sysconfig
import time
from itertools import islice
from pathlib import Path

import numpy as np

import batchwright as bw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokenizer", default="bytes", help="such as openai-community/gpt2; 'bytes' needs no download")
parser.add_argument("--work", type=Path, default=Path("data/demo"), help="where the store goes")
args = parser.parse_args()

library = Path(sysconfig.get_path("stdlib"))
files = [
    *library.glob("*.py"),
    *(file for name in ("asyncio", "email", "xml") for file in library.glob(f"{name}/**/*.py")),
]
store = bw.prepare(files, args.work, tokenizer=args.tokenizer, overwrite=True)

data = bw.pack(store, 2048)
print(f"Packed into {len(data):,} rows of 2,048, {data.stats['fill']:.2%} full")

loader = bw.Loader(data, 8, seed=0)
began = time.perf_counter()
tokens = sum(np.count_nonzero(batch["segment_ids"]) for batch in loader)
print(f"One epoch: {len(loader):,} batches and {tokens:,} tokens in {time.perf_counter() - began:.2f} s")
print("A batch:", {key: array.shape for key, array in loader[0].items()})
print("Its first row comes from", [Path(part["file"]).name for part in loader.explain(0) if part["row"] == 0])

list(islice(loader, 5))
ranks = [bw.Loader(data, 8, seed=0, rank=rank, world_size=2) for rank in range(2)]
for rank in ranks:
    rank.load_state_dict(loader.state_dict())
joined = np.concatenate([next(iter(rank))["input_ids"] for rank in ranks])
print("Resumed on 2 ranks with the same rows:", np.array_equal(joined, loader[5]["input_ids"]))
