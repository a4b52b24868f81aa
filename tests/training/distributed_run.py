"""Small training jobs on several ranks: distributed_run.py FOLDER

One run is killed on 2 ranks, killed again on 1, and finished on 4. Each job writes what it saw into the folder.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from support.models import random_store, tiny_model, weights
from training.ranks import on_ranks

import batchwright as bw
from batchwright.trainer import Trainer

STEPS = 9


def mixture():
    sources = {"web": bw.pack(random_store(30), 16), "chat": bw.pack(random_store(12, seed=1, masked=True), 16)}
    return bw.mix(sources, weights={"web": 0.7, "chat": 0.3})


def evaluation_data():
    """Five rows: at a global batch of 4, most ranks end on filler alone."""
    return bw.pad(random_store(5, seed=2))


def gathered(value):
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def plain_loop(folder, crash_after=None):
    model = tiny_model("llama")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    loader = bw.Loader(mixture(), 4, steps=STEPS, seed=5, model=model, prefetch=3)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    checkpoint, rows = folder / "checkpoint.pt", []
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        rows = saved["rows"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    for done, batch in enumerate(loader, 1):
        loader.loss(wrapped, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        rows += [row for ranks_rows in gathered(batch["input_ids"].tolist()) for row in ranks_rows]
        if crash_after is not None and done > crash_after:
            os.kill(os.getpid(), signal.SIGKILL)
        if loader.rank == 0:
            torch.save({"rows": rows, **{name: part.state_dict() for name, part in parts.items()}}, checkpoint)
    return {"rows": rows, "weights": weights(model).tolist()}


def evaluation(folder):
    model, loader = tiny_model("llama"), bw.Loader(evaluation_data(), 4, format="transformers")
    with torch.no_grad():
        sums = [
            (model(**b).loss.item() * b["num_items_in_batch"].item(), b["labels"].ne(-100).sum().item()) for b in loader
        ]
    loss, targets = torch.tensor(gathered(sums)).sum(dim=(0, 1)).tolist()
    return {"loss": loss / targets, "targets": targets}


def trainer(folder, stop_at=None):
    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop |= state.global_step == stop_at

    settings = {"optim": "sgd", "learning_rate": 0.05, "gradient_accumulation_steps": 2, "save_steps": 2}
    arguments = transformers.TrainingArguments(folder / "trainer", use_cpu=True, disable_tqdm=True, **settings)
    job = Trainer(
        tiny_model("llama"),
        arguments,
        train_dataset=bw.Loader(mixture(), 4, steps=12, format="transformers"),
        eval_dataset=bw.Loader(evaluation_data(), 4, format="transformers"),
        compute_metrics=lambda prediction: {"rows": len(prediction.label_ids)},
        callbacks=[Stop()],
    )
    before = job.evaluate()
    job.train(resume_from_checkpoint=stop_at is None and (folder / "trainer" / "checkpoint-2").exists())
    return {"loss": before["eval_loss"], "rows": before["eval_rows"], "weights": weights(job.model).tolist()}


def accelerate(folder):
    accelerator, model = Accelerator(cpu=True, step_scheduler_with_optimizer=False), tiny_model("llama")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    loader = bw.Loader(mixture(), 4, steps=STEPS, seed=5, model=model, device=accelerator.device)
    # By default accelerate steps a scheduler once for each rank, as if it had shared out the batches itself.
    watched = torch.optim.SGD(model.parameters(), lr=1)
    scheduler = torch.optim.lr_scheduler.LinearLR(watched, 1, 0, len(loader))
    wrapped, optimizer, loader, watched, scheduler = accelerator.prepare(model, optimizer, loader, watched, scheduler)
    rates = []
    accelerator.register_for_checkpointing(loader)
    rows = []
    for batch in loader:
        accelerator.backward(loader.loss(wrapped, batch))
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        rates += scheduler.get_last_lr()
        rows += accelerator.gather(batch["input_ids"]).tolist()
    accelerator.save_state(folder / "accelerate")
    accelerator.wait_for_everyone()
    loader.seek(0)
    accelerator.load_state(folder / "accelerate")
    return {"rows": rows, "weights": weights(model).tolist(), "step": loader.step, "rates": rates}


def seeds(folder):
    """The errors of all ranks, each of which has a seed of its own. Before that, one rank looks alone."""
    rank, data = dist.get_rank(), bw.pad(random_store(30))
    if rank == 0:
        next(iter(bw.Loader(data, 4, seed=9)))
    for shared_seed in (1, 2):
        list(bw.Loader(data, 4, seed=shared_seed))
    try:
        list(bw.Loader(data, 4, seed=42 + rank))
    except bw.BatchwrightError as error:
        return gathered(str(error))
    return gathered(None)


JOBS = {
    "seeds": seeds,
    "crash": lambda folder: plain_loop(folder, crash_after=3),
    "finish": plain_loop,
    "evaluation": evaluation,
    "trainer_stop": lambda folder: trainer(folder, stop_at=2),
    "accelerate": accelerate,
}


def run_jobs(folder, *names):
    for name in names:
        result = JOBS[name](folder)
        if dist.get_rank() == 0:
            (folder / f"{name}-{dist.get_world_size()}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    tiny_model("llama")  # So that the ranks need not import it.
    for ranks, jobs, step in ((2, ["seeds", "evaluation", "accelerate", "trainer_stop"], 3), (1, [], 6)):
        on_ranks(ranks, run_jobs, folder, *jobs, "crash", exit_code=-signal.SIGKILL)
        assert torch.load(folder / "checkpoint.pt")["loader"]["step"] == step
    on_ranks(4, run_jobs, folder, "evaluation", "finish")
