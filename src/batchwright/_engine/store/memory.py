# ruff: noqa
# fmt: off
from batchwright._engine.store.shards import MemoryDocuments  # MOVED # noqa
from batchwright._engine.store.store import from_tokens  # MOVED # noqa
