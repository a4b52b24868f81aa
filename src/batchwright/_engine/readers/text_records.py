# ruff: noqa
# fmt: off
from batchwright._engine.readers.base import TextRecords  # MOVED # noqa
from batchwright._engine.readers.base import without_texts  # MOVED # noqa
from batchwright._engine.readers.json import from_json_lines  # MOVED # noqa
