# ruff: noqa
# fmt: off
from batchwright._engine.prepare.job import REVISIONS  # MOVED # noqa
