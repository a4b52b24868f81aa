# ruff: noqa
# fmt: off
from batchwright._engine.store.search import Hit  # MOVED # noqa
from batchwright._engine.store.search import hit_at  # MOVED # noqa
from batchwright._engine.store.search import numbers_of_hit  # MOVED # noqa
