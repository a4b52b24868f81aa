"""Data-parallel coordinates, given or taken from the running job."""

import os
import sys
from types import ModuleType

from batchwright._engine.core.checks import check_integer
from batchwright._engine.core.errors import ArgumentError, brief, warn


class Ranks:
    """What was not given is looked up at each use, since a loader is often built before its job's processes join."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._rank = None if rank is None else check_integer("rank", rank, 0)
        self._world_size = None if world_size is None else check_integer("world_size", world_size)
        # The last job that was seen. A DataLoader's worker, or the code after a run, sees none.
        self._job: tuple[int, int] | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_job": _job_of_a_framework() or self._job}

    @property
    def are_pending(self) -> bool:
        """Lightning's launcher sets WORLD_SIZE alone, and the rank is known only once `fit` has begun."""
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

    def slots(self, size: int, when: str = "") -> range:
        """This rank's places in a global batch of `size`. `when` tells an error's reader where that size holds."""
        rank, world_size = self.resolve()
        if size % world_size:
            raise ArgumentError(f"global_batch_size is {size}{when}; use a multiple of the world size, {world_size}.")
        return range(rank * size // world_size, (rank + 1) * size // world_size)

    def warn_of_unjoined_tasks(self) -> None:
        """The tasks of `srun` may be ranks of one job, or jobs of their own as in a sweep. Only the user knows."""
        tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "1")
        if self._need_job and self._job is None and tasks != "1":
            warn(
                f"srun started {tasks} tasks, but no torch or JAX job joins them, so each gets every row. If they are "
                "ranks, start the process group before the first batch, or give rank and world_size. "
                "If not, give world_size=1."
            )

    @property
    def _need_job(self) -> bool:
        return self._world_size is None or (self._rank is None and self._world_size > 1)


def _job_of_a_framework() -> tuple[int, int] | None:
    # A framework that is not imported yet cannot be running a job.
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    if jax and _jax_has_a_job(jax):
        return jax.process_index(), jax.process_count()
    return None


def _jax_has_a_job(jax: ModuleType) -> bool:
    """Asking for the number of processes would start JAX's backend, after which no job can be joined."""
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
