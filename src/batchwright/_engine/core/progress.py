# ruff: noqa
# fmt: off
from batchwright._engine.core.jobs import is_watched  # MOVED # noqa
from batchwright._engine.core.jobs import progress  # MOVED # noqa
