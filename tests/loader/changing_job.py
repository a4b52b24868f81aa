"""A small training job from a config, on four ranks and then on two: changing_job.py FOLDER

The "first" phase is killed one step after its checkpoint. The "second" goes on with more files and a new source.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from support import write_jsonl
from support.models import tiny_model, weights
from training.ranks import on_ranks

import batchwright as bw

CHANGE = 4
SOURCE = "  {0}: {{prepare: {{inputs: {0}*.jsonl, out: {0}, update: true, quiet: true}}, pack: {{length: 16}}}}\n"
LOADER = "loader: {global_batch_size: {0: 4, 2: 8, 6: 12}, tokens: 1.4e3, micro_batch_size: 2, allow_changes: true}"


def write_config(folder, phase):
    shares = {"web": 0.7, "code": 0.3} if phase == "first" else {"web": 0.2, "code": 0.3, "math": 0.5}
    for name in (*shares, *(["web 2"] if phase == "second" else [])):
        write_jsonl(folder / f"{name}.jsonl", [{"text": f"{name} {n**3}"} for n in range(40)])
    sources = "".join(map(SOURCE.format, shares))
    mix = f"mix: {{by: tokens, weights: {json.dumps(shares)}}}"
    (folder / "run.yaml").write_text(f"tokenizer: bytes\nsources:\n{sources}{mix}\n{LOADER}")


def train(folder, phase, stop=lambda: None):
    model, checkpoint = tiny_model("llama"), folder / "checkpoint.pt"
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    loader = bw.from_config(folder / "run.yaml", model=model, prefetch=3)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if phase == "second":
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    for micro_batches in loader:
        for batch in micro_batches:
            loader.loss(wrapped, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        if phase == "first" and loader.step > CHANGE:
            return stop()
        if phase == "first" and loader.rank == 0:
            torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
    return weights(model)


def note_rows_on_a_mesh(folder):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    [batch] = bw.from_config(folder / "run.yaml", mesh=mesh["dp"])[0]
    (folder / f"rows-{dist.get_rank()}.json").write_text(json.dumps(batch["input_ids"].tolist()))


def run_phase(folder, phase):
    if phase == "first":
        note_rows_on_a_mesh(folder)
    trained = train(folder, phase, stop=lambda: os.kill(os.getpid(), signal.SIGKILL))
    torch.save(trained, folder / f"weights-{dist.get_rank()}.pt")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    tiny_model("llama")  # So that the ranks need not import it.
    for phase, ranks, exit_code in (("first", 4, -signal.SIGKILL), ("second", 2, 0)):
        write_config(folder, phase)
        on_ranks(ranks, run_phase, folder, phase, exit_code=exit_code)
