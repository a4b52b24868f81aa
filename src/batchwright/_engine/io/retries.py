# ruff: noqa
# fmt: off
from batchwright._engine.io.http import retried  # MOVED # noqa
from batchwright._engine.io.http import silence_seconds  # MOVED # noqa
