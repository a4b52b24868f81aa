# ruff: noqa
# fmt: off
from batchwright._engine.prepare.job import types_in  # MOVED # noqa
