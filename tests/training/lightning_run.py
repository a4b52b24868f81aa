"""Two epochs on two devices, with a loader that is built before `fit`: lightning_run.py FOLDER STRATEGY"""

import json
import sys
from pathlib import Path

import lightning
import torch

import batchwright as bw


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.embedding, self.rows = torch.nn.Embedding(17, 1), []

    def training_step(self, batch):
        self.rows.append(batch["input_ids"][:, 0].tolist())
        return self.embedding(batch["input_ids"]).sum()

    def on_train_end(self):
        Path(sys.argv[1], f"{self.global_rank}.json").write_text(json.dumps(self.rows))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    loader = bw.Loader(bw.pad(bw.from_tokens([[n] for n in range(1, 17)])), 4, format="torch", prefetch=2)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(accelerator="cpu", devices=2, strategy=sys.argv[2], max_epochs=2, **quiet).fit(Module(), loader)
