# ruff: noqa
# fmt: off
from batchwright._engine.readers.files import explained  # MOVED # noqa
