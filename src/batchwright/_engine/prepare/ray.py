"""The Ray executor: the same tasks on a cluster whose nodes all reach the inputs and the output.

It joins a running cluster and never starts one, so it switches on no dashboard and no usage reports.
"""

import functools
import logging
import os
import pickle
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import NodeDiedError, RayError, TaskUnschedulableError, WorkerCrashedError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from batchwright._engine.core.errors import BatchwrightError, brief
from batchwright._engine.core.jobs import portable
from batchwright._engine.prepare.inputs import Part
from batchwright._engine.prepare.output import ShardResult
from batchwright._engine.prepare.pool import Advance, Results, thread_limits
from batchwright._engine.prepare.shard_task import Task
from batchwright._engine.readers.base import InputFile
from batchwright._engine.readers.files import current_stamp

_RETRIES = 3
_CHECKED_SOURCES = 16
_CONNECT_SECONDS = 10


def run_on_ray(
    task: Task,
    parts: Iterator[Part],
    advance: Advance,
    workers: int | None,
    address: str | None,
    sources: Sequence[InputFile],
) -> Results:
    """Yield each part with its result, in any order. Parts are drawn only as the cluster can take them."""
    if not (first := list(islice(parts, 1))):
        return
    parts = chain(first, parts)
    with _connected(address):
        pickled_task = ray.put(pickle.dumps(task))
        _check_nodes(pickled_task, sources)
        # Ray itself repeats a task whose process or node died. Our own errors come back as results.
        run = ray.remote(num_cpus=1, max_retries=_RETRIES)(_run_part)
        running: dict[Any, Part] = {}
        try:
            while True:
                # Twice the cores keeps all of them busy, and shows an autoscaler that there is more to do.
                limit = workers or 2 * max(int(ray.cluster_resources().get("CPU", 0)), 1)
                for part in islice(parts, max(limit - len(running), 0)):
                    running[run.remote(pickled_task, part)] = part
                if not running:
                    return
                for reference in ray.wait(list(running), timeout=5)[0]:
                    part = running.pop(reference)
                    yield part, _result(reference, part)
        finally:
            for reference in running:
                with suppress(RayError, ConnectionError):
                    ray.cancel(reference, force=True)


@contextmanager
def _connected(address: str | None) -> Iterator[None]:
    """Join the cluster. A connection that the user made is used as it is, and left open."""
    if ray.is_initialized():
        yield
        return
    address = address or os.environ.get("RAY_ADDRESS") or "auto"
    try:
        if address != "auto":
            # Ray keeps trying a wrong address for minutes.
            place = urlsplit(address if "://" in address else f"//{address}")
            if place.scheme in ("", "ray") and place.port:
                socket.create_connection((place.hostname, place.port), _CONNECT_SECONDS).close()
            elif not place.scheme:
                raise ValueError("it is not host:port")
        ray.init(address=address, logging_level=logging.WARNING)
    except (OSError, ValueError, RuntimeError, RayError) as error:
        raise BatchwrightError(
            f"Cannot join a Ray cluster at {brief(address)}: {str(error).rstrip('.')}. Give the address of a running "
            "cluster's head, or call ray.init() first. On one machine, use executor='local'."
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


def _check_nodes(pickled_task: Any, sources: Sequence[InputFile]) -> None:
    """Ask every node with a core whether it sees the output folder and a sample of the inputs."""
    sample = [*sources[:: len(sources) // _CHECKED_SOURCES + 1], *sources[-1:]]
    check = ray.remote(num_cpus=0, max_retries=0)(_find_problem)
    asked = {}
    for node in ray.nodes():
        if node["Alive"] and node["Resources"].get("CPU", 0) >= 1:
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            asked[check.options(scheduling_strategy=there).remote(pickled_task, sample)] = node["NodeManagerAddress"]
    for reference, name in asked.items():
        try:
            problem = ray.get(reference)
        except (NodeDiedError, TaskUnschedulableError, WorkerCrashedError):
            continue  # A node that is gone gets no tasks either.
        except RayError as error:
            raise BatchwrightError(
                f"The Ray node {name} cannot run Batchwright ({_last_line(error)}). "
                "Install the same release on every node."
            ) from error
        if problem:
            raise BatchwrightError(
                f"The Ray node {name} {problem}. Every node needs the inputs and the output folder under the same "
                "paths: put them on a shared file system, or give them as URLs."
            )


def _result(reference: Any, part: Part) -> ShardResult:
    try:
        result: ShardResult | Exception = ray.get(reference)
    except RayError as error:
        raise BatchwrightError(
            f"Ray gave up on the task for {part.first_file} ({_last_line(error)}). If memory ran out, use fewer "
            "workers. Run the same command again; finished parts are kept."
        ) from error
    if isinstance(result, Exception):
        raise result
    return result


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2].rstrip(".")


@functools.lru_cache(maxsize=1)
def _load(pickled_task: bytes) -> Task:
    """Unpickle the task once in each of Ray's processes, so that each builds the tokenizer once."""
    for name, limit in thread_limits(1).items():
        os.environ.setdefault(name, limit)
    task: Task = pickle.loads(pickled_task)
    return task


def _run_part(pickled_task: bytes, part: Part) -> ShardResult | Exception:
    try:
        return _load(pickled_task)(part)
    except Exception as error:
        return portable(error)


def _find_problem(pickled_task: bytes, sources: Sequence[InputFile]) -> str | None:
    task = _load(pickled_task)
    # The build's name is random, so only the driver's own output has it.
    try:
        task.build.directory.write("reached", b"")
        if task.build.job_file() is None:
            return f"sees another {task.build.directory}"
    except (BatchwrightError, OSError) as error:
        return f"cannot write to {task.build.directory} ({getattr(error, 'strerror', error)})"
    for source in sources:
        try:
            if current_stamp(source, task.recipe.read_options) != (source.size, source.stamp):
                return f"sees another version of {source.path}"
        except (BatchwrightError, OSError) as error:
            return f"cannot read an input ({str(error).rstrip('.')})"
    return None
