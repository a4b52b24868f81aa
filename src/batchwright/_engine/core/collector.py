# ruff: noqa
# fmt: off
from batchwright._engine.core.jobs import collecting_rarely  # MOVED # noqa
