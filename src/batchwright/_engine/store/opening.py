"""`open`: from a path to a store."""

import os
from pathlib import Path

from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.store.folder import FolderStore
from batchwright._engine.store.store import Store


def open_store(path: str | os.PathLike[str]) -> Store:
    """Map the store that `prepare` wrote to `path`. A missing, unfinished or damaged one raises."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"path is {brief(path)}; give the folder of a store.")
    return FolderStore(Path(path).expanduser())
