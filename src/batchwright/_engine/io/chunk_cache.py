# ruff: noqa
# fmt: off
from batchwright._engine.io.cache import Access  # MOVED # noqa
from batchwright._engine.io.cache import access  # MOVED # noqa
