"""Jobs on several ranks, over loopback. The ranks are forks of one script, so they share the cost of its imports."""

import multiprocessing
import os
from multiprocessing.connection import wait

import torch.distributed as dist
from support import PATH_WITH_TESTS, free_port, run_python


def run_script(module, *arguments):
    job = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    run_python(module.__file__, *arguments, env=os.environ | job | {"PYTHONPATH": PATH_WITH_TESTS}, timeout=900)


def in_forks(environments, function):
    """Returns the exit codes. Once a fork has failed the others are killed, as a launcher would do it."""

    def run(environment):
        os.environ.update(environment)
        function()

    forks = [multiprocessing.get_context("fork").Process(target=run, args=[each]) for each in environments]
    for fork in forks:
        fork.start()
    while not any(fork.exitcode for fork in forks) and (running := [f.sentinel for f in forks if f.is_alive()]):
        wait(running)
    for fork in forks:
        fork.kill()
        fork.join()
    return [fork.exitcode for fork in forks]


def on_ranks(count, function, *arguments, exit_code=0):
    """Call a function in a process group, with the environment that torchrun gives."""

    def run():
        dist.init_process_group("gloo")
        function(*arguments)
        dist.destroy_process_group()

    job = {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), "MASTER_PORT": str(free_port())}
    codes = in_forks([job | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)], run)
    assert exit_code in codes if exit_code else not any(codes), codes
