# ruff: noqa
# fmt: off
from batchwright._engine.readers.discover import find_sources  # MOVED # noqa
from batchwright._engine.readers.files import current_stamp  # MOVED # noqa
from batchwright._engine.readers.files import change_times  # MOVED # noqa
