"""Fit, validate, test and predict on two devices, with loaders made first: lightning_run.py FOLDER LAUNCH"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import lightning
import torch
from training.ranks import in_forks

import batchwright as bw


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(17, 1)

    def note(self, stage, batch):
        with Path(sys.argv[1], f"{self.global_rank}.jsonl").open("a") as file:
            print(json.dumps([stage, batch["input_ids"][:, 0].tolist()]), file=file)
        return self.embedding(batch["input_ids"]).sum()

    def training_step(self, batch):
        return self.note("fit", batch)

    def validation_step(self, batch):
        self.note("validate", batch)

    def test_step(self, batch):
        self.note("test", batch)

    def predict_step(self, batch):
        self.note("predict", batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def read(folder, rank):
    """The rows of each batch that a rank saw, by stage."""
    seen = defaultdict(list)
    for stage, rows in map(json.loads, (folder / f"{rank}.jsonl").read_text().splitlines()):
        seen[stage].append(rows)
    return seen


def main(strategy):
    data = bw.pad(bw.from_tokens([[n] for n in range(1, 17)]))
    loader, held_out = bw.Loader(data, 4, format="torch", prefetch=2), bw.Loader(data, 4, format="torch", shuffle=False)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=2, **quiet)
    module = Module()
    trainer.fit(module, loader, held_out)
    trainer.validate(module, held_out)
    trainer.test(module, held_out)
    trainer.predict(module, held_out, return_predictions=False)


if __name__ == "__main__":
    if sys.argv[2] == "srun":
        job = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_NODEID": "0"}
        tasks = [job | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
        assert in_forks(tasks, lambda: main("ddp")) == [0, 0]
    else:
        main(sys.argv[2])
