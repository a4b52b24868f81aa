# ruff: noqa
# fmt: off
from batchwright._engine.loader.steps import Place  # MOVED # noqa
