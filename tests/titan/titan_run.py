"""As a program under torchrun: resume from a distributed checkpoint if there is one, take some steps, and save."""

import sys
from itertools import islice
from pathlib import Path

import torch
import torch.distributed.checkpoint as checkpoints

from batchwright.torchtitan import DataLoader

CONTEXT, STEPS = 64, 4


def build(config, rank=0, ranks=1, rows=2, tokenizer=None):
    """As torchtitan's trainer does."""
    sizes = {"max_context_length": CONTEXT, "num_tokens_per_microbatch": int(rows * CONTEXT)}
    return config.build(dp_world_size=ranks, dp_rank=rank, tokenizer=tokenizer, **sizes)


def main(store, folder):
    torch.distributed.init_process_group("gloo")
    rank, saved = torch.distributed.get_rank(), folder / "checkpoint"
    loader = build(DataLoader.Config(data=store), rank, torch.distributed.get_world_size())
    if saved.exists():
        checkpoints.load({"dataloader": loader}, checkpoint_id=saved)
    torch.distributed.barrier()
    torch.save(torch.stack([microbatch.input for microbatch in islice(loader, STEPS)]), folder / f"rank-{rank}.pt")
    checkpoints.save({"dataloader": loader}, checkpoint_id=saved)
    loader.close()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
