# ruff: noqa
# fmt: off
from batchwright._engine.objectives import objective_of  # MOVED # noqa


def task_of(features):  # type: ignore
    return objective_of(features).name
