"""What the loader learns from the running job, and what it tells torch and accelerate."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from batchwright._engine.core.errors import ArgumentError, brief, caller, check_integer
from batchwright._engine.core.hashing import hash_json
from batchwright._engine.loader.steps import Place

# The variable in which each launcher gives its number of tasks.
_LAUNCHERS = {
    "SLURM_STEP_NUM_TASKS": "srun",
    "OMPI_COMM_WORLD_SIZE": "mpirun",
    "MV2_COMM_WORLD_SIZE": "mpirun",
    "PMI_SIZE": "mpiexec",
    "PALS_LOCAL_SIZE": "mpiexec",
    "JSM_NAMESPACE_SIZE": "jsrun",
    "FLUX_JOB_SIZE": "flux",
}
# For each run that this process has looped over, its different orders so far.
_orders: dict[str, list[str]] = {}


class Ranks:
    """The rank and the world size. What was not given is looked up at each use, since a job may be joined later."""

    def __init__(self, rank: int | None, world_size: int | None, mesh: Any = None) -> None:
        if mesh is not None:
            if not hasattr(mesh, "get_local_rank") or mesh.ndim != 1 or (rank, world_size) != (None, None):
                raise ArgumentError(
                    f"mesh is {brief(mesh)}; give the data-parallel dimension of a DeviceMesh, such as mesh['dp'], "
                    "and neither rank nor world_size."
                )
            rank, world_size = mesh.get_local_rank(), mesh.size()
        self._rank = None if rank is None else check_integer("rank", rank, 0)
        self._world_size = None if world_size is None else check_integer("world_size", world_size)
        # The last job that was seen. A DataLoader's worker, or the code after a run, sees none.
        self._job: tuple[int, int] | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_job": _job_of_a_framework() or self._job}

    @property
    def are_pending(self) -> bool:
        """Whether the rank is not known yet: Lightning's launcher sets WORLD_SIZE alone, until `fit` begins."""
        is_half_set = os.environ.get("WORLD_SIZE", "1") not in ("", "1") and not os.environ.get("RANK")
        return self._need_job and is_half_set and not (_job_of_a_framework() or self._job)

    def resolve(self) -> tuple[int, int]:
        """The rank and the world size."""
        if self._need_job:
            self._job = _job_of_a_framework() or self._job or _job_in_environment()
        job_rank, job_size = self._job or (0, 1)
        if self._rank is None and self._world_size not in (None, 1, job_size):
            raise ArgumentError(f"world_size is {self._world_size} in a job of {job_size}; give rank too.")
        world_size = self._world_size or job_size
        rank = self._rank if self._rank is not None else job_rank if world_size > 1 else 0
        if rank >= world_size:
            raise ArgumentError(f"rank is {rank} and world_size is {world_size}; use a rank below the world size.")
        return rank, world_size

    def slots(self, size: int) -> range:
        """This rank's places in a global batch of `size`."""
        rank, world_size = self.resolve()
        if size % world_size:
            raise ArgumentError(f"global_batch_size is {size}; use a multiple of the world size, {world_size}.")
        return range(rank * size // world_size, (rank + 1) * size // world_size)

    def check_tasks_are_joined(self) -> None:
        """Refuse a launcher's tasks without a job. Only the user knows whether they are ranks, or runs of a sweep."""
        if not self._need_job or self._job:
            return
        for variable, launcher in _LAUNCHERS.items():
            if (tasks := os.environ.get(variable, "1")) not in ("", "1"):
                raise ArgumentError(
                    f"{launcher} started {tasks} tasks, but no torch or JAX job joins them, so each would get every "
                    "row. If they are ranks, start the process group before the first batch, or give rank and "
                    "world_size. If they are jobs of their own, give world_size=1."
                )

    @property
    def _need_job(self) -> bool:
        return self._world_size is None or (self._rank is None and self._world_size > 1)


def check_ranks_agree(ranks: Ranks, place: Place) -> None:
    """Refuse ranks that shuffle differently. The first leaves its order in the job's store, so nobody has to wait."""
    stream, current, _ = place
    if stream.shuffle is False or ranks.resolve()[1] == 1 or is_in_a_dataloaders_worker() or not _job_of_a_framework():
        return
    documents = [len(rows.documents) for rows in stream.sources]
    run = hash_json([stream.names, documents, current.planned.at(0).size, current.steps])
    order, orders = f"seed={stream.seed} and shuffle={stream.shuffle!r}", _orders.setdefault(run, [])
    if order not in orders:
        first = _first_value(f"batchwright/{run}/{len(orders)}", order)
        if first != order:
            raise ArgumentError(
                f"This rank's loader has {order}, and another rank's has {first}, so rows would be repeated and lost. "
                "Give all ranks the same seed and shuffle: the loader shares out each batch itself."
            )
        orders.append(order)


def _torch_job() -> Any:
    """`torch.distributed`, if it runs a job. A framework that is not imported yet cannot be running one."""
    torch = sys.modules.get("torch")
    is_running = torch and torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed if torch and is_running else None


def _job_of_a_framework() -> tuple[int, int] | None:
    if job := _torch_job():
        return job.get_rank(), job.get_world_size()
    if (jax := sys.modules.get("jax")) and _jax_has_a_job(jax):
        return jax.process_index(), jax.process_count()
    return None


def _jax_has_a_job(jax: ModuleType) -> bool:
    """Ask without starting JAX's backend, after which no job could be joined."""
    if hasattr(jax.distributed, "is_initialized"):
        return bool(jax.distributed.is_initialized())
    return jax._src.distributed.global_state.client is not None  # JAX 0.4 has no public way to ask.


def _job_in_environment() -> tuple[int, int] | None:
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank in ("", "0") and size in ("", "1"):
        return None
    if not (rank.isdecimal() and size.isdecimal()):
        raise ArgumentError(
            f"RANK is {brief(rank)} and WORLD_SIZE is {brief(size)} in the environment; set both to whole numbers, "
            "start the process group before using the loader, or give rank and world_size."
        )
    return int(rank), int(size)


def _first_value(key: str, value: str) -> str:
    """Set `key` in the job's store unless another process has, and return what it holds."""
    if job := _torch_job():
        if job.get_backend() == "fake":  # It only pretends to have other ranks.
            return value
        return str(job.distributed_c10d._get_default_store().compare_set(key, "", value).decode())
    client = sys.modules["jax"]._src.distributed.global_state.client
    with suppress(RuntimeError):  # The key is there.
        client.key_value_set(key, value)
    return str(client.blocking_key_value_get(key, 60_000))


class NoDataLoaderError(ArgumentError, AttributeError):
    """The refusal of an attribute that frameworks also probe with `hasattr`."""


def refuse_a_dataloader(made_in: int) -> None:
    """Refuse a DataLoader that indexes the loader or loops over copies. `made_in` is the process that made it."""
    is_indexed = caller()[0].startswith("torch.utils.data")
    if is_indexed or (os.getpid() != made_in and is_in_a_dataloaders_worker()):
        raise ArgumentError(
            "This loader is inside a torch DataLoader, which would repeat one order in every epoch and never move the "
            "loader's state. Loop over the loader itself; Loader(workers=n) builds batches in other processes."
        )


def is_in_a_dataloaders_worker() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and torch.utils.data.get_worker_info())


@dataclass(eq=False)
class LoopEnd:
    """What accelerate asks of the data loader whose loop is running."""

    end_of_dataloader: bool = False
    remainder: int = -1


@contextmanager
def known_to_accelerate() -> Iterator[LoopEnd]:
    """Register a loop with accelerate, whose `accumulate` then steps the optimizer on the loop's last batch."""
    module, end = sys.modules.get("accelerate.state"), LoopEnd()
    state = module.GradientState() if module and module.GradientState._shared_state else None
    if state is None or state.in_dataloader:
        yield end
        return
    state._add_dataloader(end)
    try:
        yield end
    finally:
        if state.initialized:
            state._remove_dataloader(end)
