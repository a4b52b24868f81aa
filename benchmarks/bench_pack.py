"""`pack` against TRL's `pack_dataset`, which also copies the tokens."""

from trl import pack_dataset

import batchwright as bw
from benchmarks import synthetic
from benchmarks.harness import SMOKE, Result, best_seconds

COUNT, LENGTH = 5000 if SMOKE else 1_000_000, 2048


def run():
    for mean in (700, 60):
        arrays = synthetic.documents(COUNT, mean)
        store, dataset = bw.from_tokens(arrays), synthetic.as_dataset(arrays)
        del arrays
        least, rows = -(-store.stats["tokens"] // LENGTH), {}

        def ours(store=store, rows=rows):
            rows["ours"] = len(bw.pack(store, LENGTH))

        def theirs(dataset=dataset, rows=rows):
            rows["peer"] = len(pack_dataset(dataset, LENGTH, strategy="bfd_split"))

        (seconds,), (peer_seconds,) = best_seconds(ours), best_seconds(theirs, repeats=1)
        shown = {side: f"{count / least - 1:.3%} extra rows" for side, count in rows.items()}
        yield Result(
            f"pack, {COUNT:,} documents of about {mean} tokens",
            f"{seconds:.3f} s, {shown['ours']}",
            "TRL pack_dataset",
            f"{peer_seconds:.1f} s, {shown['peer']}",
            peer_seconds / seconds,
            100,
        )
