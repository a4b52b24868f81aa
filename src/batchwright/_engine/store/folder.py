# ruff: noqa
# fmt: off
from batchwright._engine.store.shards import FolderDocuments  # MOVED # noqa
from batchwright._engine.store.shards import check_files  # MOVED # noqa
