# ruff: noqa
# fmt: off
from batchwright._engine.store.token_files import MegatronDocuments  # MOVED # noqa
from batchwright._engine.store.token_files import pair_paths  # MOVED # noqa
