# ruff: noqa
# fmt: off
from batchwright._engine.core.jobs import Worker  # MOVED # noqa
from batchwright._engine.core.jobs import portable  # MOVED # noqa
