"""Data-parallel coordinates, given or taken from the running job."""

import os
import sys

from batchwright._engine.core.checks import check_integer
from batchwright._engine.core.errors import ArgumentError, brief


def resolve_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None or world_size is None:
        job_rank, job_size = _running_job()
        if rank is None and world_size not in (None, 1, job_size):
            raise ArgumentError(f"world_size is {brief(world_size)} in a job of {job_size}; give rank too.")
        if rank is None:
            rank = 0 if world_size == 1 else job_rank
        if world_size is None:
            world_size = job_size
    world_size, rank = check_integer("world_size", world_size), check_integer("rank", rank, 0)
    if rank >= world_size:
        raise ArgumentError(f"rank is {rank} and world_size is {world_size}; use a rank below the world size.")
    return rank, world_size


def _running_job() -> tuple[int, int]:
    # A framework that is not imported yet cannot be running a job.
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    if jax and jax.distributed.is_initialized():
        return jax.process_index(), jax.process_count()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank in ("", "0") and size in ("", "1"):
        return 0, 1
    if not (rank.isdecimal() and size.isdecimal()):
        raise ArgumentError(
            f"RANK is {brief(rank)} and WORLD_SIZE is {brief(size)} in the environment; "
            "set both to whole numbers, or give rank and world_size."
        )
    return int(rank), int(size)
