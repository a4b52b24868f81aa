"""The loader inside a torch DataLoader, Lightning and JAX."""

import os
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import ROOT, free_port, run_python
from support.models import random_store, tiny_model, weights

import batchwright as bw

pytestmark = pytest.mark.slow

DATA = bw.pack(random_store(60), 16)


class Wrapper(torch.utils.data.IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_dataloader_is_refused_where_epochs_and_the_state_would_be_wrong():
    loader, expected = bw.Loader(DATA, 4), bw.Loader(DATA, 4)
    for wrapped, workers in ((loader, 0), (loader, 1), (Wrapper(loader), 1)):
        with pytest.raises(bw.BatchwrightError, match=r"Loader\(workers=n\)"):
            list(torch.utils.data.DataLoader(wrapped, batch_size=None, num_workers=workers))
    wrapped = torch.utils.data.DataLoader(Wrapper(loader), batch_size=None)
    for _ in range(2):
        assert [batch["input_ids"].tolist() for batch in wrapped] == [b["input_ids"].tolist() for b in expected]


def test_accelerate_steps_after_a_loops_last_batch_and_skipping_names_seek():
    from accelerate import Accelerator, skip_first_batches

    accelerator, loader, model = Accelerator(cpu=True, gradient_accumulation_steps=4), bw.Loader(DATA, 4), None
    stepped = []
    try:
        for _ in range(2):
            for _ in accelerator.prepare(loader):
                with accelerator.accumulate(model):
                    stepped.append(accelerator.sync_gradients)
    finally:
        accelerator.state._reset_state(True)
        accelerator.gradient_state._reset_state()
    assert stepped == [False, False, False, True, False, True] * 2
    with pytest.raises(bw.BatchwrightError, match=r"loader.seek\(n\)"):
        skip_first_batches(loader, 2)


def lightning_rows(train, held_out=None, **settings):
    """The first token of each row that training saw, and that validation saw."""
    import lightning

    seen = [], []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            seen[0].extend(batch["input_ids"][:, 0].tolist())
            return self.weight * 1

        def validation_step(self, batch):
            seen[1].extend(batch["input_ids"][:, 0].tolist())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    lightning.Trainer(accelerator="cpu", **quiet, **settings).fit(Module(), train, held_out)
    return seen


@pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning:lightning")
def test_lightning_replays_no_batch_and_its_sanity_check_costs_none():
    data = bw.pad(bw.from_tokens([[n] for n in range(1, 25)]))
    train, held_out = bw.Loader(data, 2, steps=12), bw.Loader(data, 2, steps=3, shuffle=False)
    trained, validated = lightning_rows(train, held_out, max_epochs=3, limit_train_batches=4)
    assert sorted(trained) == list(range(1, 25))
    assert validated == [1, 2, 3, 4] + [1, 2, 3, 4, 5, 6] * 3
    with pytest.raises(bw.BatchwrightError, match="12 steps are spent"):
        lightning_rows(bw.Loader(data, 2, steps=12), max_steps=12, accumulate_grad_batches=2)


@pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning:lightning")
@pytest.mark.parametrize(
    ("every", "stop", "steps"), [(2, 4, None), (2, 6, None), (2, 8, None), (None, 12, None), (2, 6, 18), (2, 8, 18)]
)
def test_lightning_resumes_in_any_epoch(every, stop, steps, tmp_path):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    limit = {"max_steps": steps} if steps else {"max_epochs": 3}

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.rows = tiny_model("llama").train(), []

        def training_step(self, batch):
            self.rows += batch["input_ids"].tolist()
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05)

    def fit(checkpoint=None):
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=every, save_top_k=-1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        module = Module()
        loader = bw.Loader(DATA, 4, steps=steps, model=module.model)
        assert len(loader) == (steps or 6)
        lightning.Trainer(accelerator="cpu", callbacks=[saver], **limit, **quiet).fit(
            module, loader, ckpt_path=checkpoint
        )
        return module

    unbroken = fit()
    passes = [bw.Loader(DATA, 4, steps=steps)] * (1 if steps else 3)
    assert unbroken.rows == [row for loader in passes for batch in loader for row in batch["input_ids"].tolist()]
    resumed = fit(tmp_path / f"step={stop}.ckpt")
    assert resumed.rows == unbroken.rows[4 * stop :]
    assert torch.equal(weights(resumed), weights(unbroken))


@pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning:lightning")
def test_micro_batches_give_the_same_weights_under_lightning_and_accelerate():
    import lightning
    from accelerate import Accelerator

    def start(micro):
        model = tiny_model("llama").train()
        loader = bw.Loader(DATA, {0: 2, 1: 6}, steps=3, model=model, micro_batch_size=micro)
        return model, torch.optim.SGD(model.parameters(), lr=0.05), loader

    def update(loader, model, optimizer, micro_batches, backward):
        for batch in micro_batches:
            backward(loader.loss(model, batch))
        optimizer.step()
        optimizer.zero_grad()

    expected, optimizer, loader = start(None)
    for batch in loader:
        update(loader, expected, optimizer, [batch], torch.Tensor.backward)

    accelerator = Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(*start(2))
    for micro_batches in loader:
        update(loader, model, optimizer, micro_batches, accelerator.backward)
    accelerator.state._reset_state(True)
    torch.testing.assert_close(weights(model), weights(expected))

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.optimizer, self.loader = start(2)
            self.automatic_optimization = False

        def training_step(self, micro_batches):
            update(self.loader, self.model, self.optimizers(), micro_batches, self.manual_backward)

        def configure_optimizers(self):
            return self.optimizer

    module, quiet = Module(), {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    lightning.Trainer(accelerator="cpu", max_steps=3, **quiet).fit(module, module.loader)
    torch.testing.assert_close(weights(module), weights(expected))


JAX_JOB = """
import sys
import jax, numpy as np, pytest
import batchwright as bw

if len(sys.argv) > 1:
    address = sys.argv[1]
    local = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
    jax.distributed.initialize(address, 2, int(sys.argv[2]), **local)
assert jax.device_count() == 4
sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "data"), jax.sharding.PartitionSpec("data"))
data = bw.pad(bw.from_tokens([[n] * (1 + n % 7) for n in range(1, 30)]))
loader = bw.Loader(data, 8, format="jax", device=sharding, shift=True, with_num_targets=True)
assert loader.world_size == jax.process_count()
for batch, expected in zip(loader, bw.Loader(data, 8, shift=True, with_num_targets=True, world_size=1), strict=True):
    assert batch.pop("num_targets") == expected.pop("num_targets")
    for key, array in batch.items():
        assert (array.sharding, array.shape, array.dtype) == (sharding, expected[key].shape, np.int32)
        for shard in array.addressable_shards:
            assert shard.data.shape[0] == 2 and np.array_equal(shard.data, expected[key][shard.index])
with pytest.raises(bw.BatchwrightError, match="does not fit 6 rows"):
    bw.Loader(data, 6, format="jax", device=sharding)
if jax.process_count() > 1:
    backwards = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[::-1]), "data"), sharding.spec)
    with pytest.raises(bw.BatchwrightError, match="Order the mesh"):
        bw.Loader(data, 8, format="jax", device=backwards)
    client, own = jax._src.distributed.global_state.client, bw.Loader(data, 2, seed=jax.process_index())
    if jax.process_index() == 0:
        list(own)
    client.wait_at_barrier("the first rank has begun", 60_000)
    if jax.process_index() == 1:
        with pytest.raises(bw.BatchwrightError, match="the same seed"):
            list(own)
"""


def test_jax_on_four_devices_gets_the_same_global_batches():
    run_python("-c", JAX_JOB, env=os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"})


def test_jax_on_two_processes_gets_the_same_global_batches():
    address = f"127.0.0.1:{free_port()}"
    # Gloo's collectives would listen on the host's own address, and this job needs none.
    script = "import jax; jax.config.update('jax_cpu_collectives_implementation', None)\n" + JAX_JOB
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    jobs = [subprocess.Popen([sys.executable, "-c", script, address, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [job.wait(240) for job in jobs] == [0, 0]
    finally:
        for job in jobs:
            job.kill()


def test_the_block_diagonal_mask_works_under_jit():
    import jax

    segments = bw.Loader(DATA, 4, format="jax")[0]["segment_ids"]
    assert np.array_equal(jax.jit(bw.block_diagonal_mask)(segments), bw.block_diagonal_mask(np.asarray(segments)))


@pytest.fixture
def run_example(monkeypatch, capsys, tmp_path):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *arguments, "--work", str(tmp_path)])
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("script", ["pretrain_torch.py", "pretrain_jax.py"])
def test_the_pretraining_examples_learn(script, run_example):
    output = run_example(script, str(ROOT / "LICENSE"), "--steps", "60")
    losses = [float(line.split()[-1]) for line in output.splitlines() if line.startswith("step")]
    assert losses[-1] < 3.3 < 5 < losses[0]


def test_the_demo_runs(run_example):
    assert "Resumed on 2 ranks with the same rows: True" in run_example("demo.py", "--tokenizer", "bytes")
