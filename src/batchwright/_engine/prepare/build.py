# ruff: noqa
# fmt: off
from batchwright._engine.prepare.output import Build  # MOVED # noqa
from batchwright._engine.prepare.output import MediaFiles  # MOVED # noqa
from batchwright._engine.prepare.output import files_of  # MOVED # noqa
