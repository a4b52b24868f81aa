# ruff: noqa
# fmt: off
from batchwright._engine.objectives import objective_of  # MOVED # noqa
