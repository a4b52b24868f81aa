"""Derived int64 arrays, such as packing plans, saved in a folder and memory-mapped."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
import numpy as np

from batchwright._engine.core.errors import StoreError
from batchwright._engine.core.hashing import checksum_file
from batchwright._engine.core.ragged import Array
from batchwright._engine.io.files import atomic_path, map_file, remove_leftovers, remove_path
from batchwright._engine.io.locks import file_lock
from batchwright._engine.store.manifest import FileEntry, Name

_INDEX = "index.json"


def saved_or_made(
    folders: Sequence[Path], names: Collection[str], make: Callable[[], Iterable[Mapping[str, Array]]]
) -> dict[str, Array]:
    """The arrays `names` from the first folder that has them.

    Otherwise one process makes them, in the first folder that can be written, and the others wait for it. Where
    none can be written they stay in memory.
    """

    def load(folder: Path) -> dict[str, Array] | None:
        arrays = load_arrays(folder)
        return arrays if arrays and set(arrays) == set(names) else None

    for folder in folders:
        if arrays := load(folder):
            return arrays
    for folder in folders:
        with suppress(OSError), file_lock(folder.with_name(f".{folder.name}.lock")):
            if not load(folder):
                remove_path(folder)
                remove_leftovers(folder)
                save_arrays(folder, make())
            if arrays := load(folder):
                return arrays
    chunks = list(make())
    return {name: np.concatenate([chunk[name] for chunk in chunks if name in chunk]) for name in names}


def save_arrays(folder: Path, chunks: Iterable[Mapping[str, Array]]) -> None:
    """Append each chunk's arrays to one file for each name. Of several processes that race, the first wins."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        with atomic_path(folder) as temporary:
            temporary.mkdir()
            with ExitStack() as stack:
                files = {}
                for chunk in chunks:
                    for name, values in chunk.items():
                        if name not in files:
                            files[name] = stack.enter_context((temporary / name).open("wb"))
                        files[name].write(np.ascontiguousarray(values, "<i8").data)
            index = {path.name: FileEntry(path.stat().st_size, checksum_file(path)) for path in temporary.iterdir()}
            (temporary / _INDEX).write_bytes(msgspec.json.encode(index))
    except OSError:
        if load_arrays(folder) is None:
            raise


def load_arrays(folder: Path) -> dict[str, Array] | None:
    """None if the folder is absent or its files have the wrong sizes."""
    try:
        if folder.is_symlink() or any(path.is_symlink() or not path.is_file() for path in folder.iterdir()):
            return None
        index = _read_index(folder)
        arrays = {name: map_file(folder / name, "<i8") for name in index}
    except (OSError, ValueError, msgspec.MsgspecError):
        return None
    return arrays if arrays and all(arrays[name].nbytes == entry.size for name, entry in index.items()) else None


def verify_arrays(folder: Path) -> None:
    try:
        sound = all(checksum_file(folder / name) == entry.checksum for name, entry in _read_index(folder).items())
    except (OSError, ValueError, msgspec.MsgspecError):
        sound = False
    if not sound:
        raise StoreError(f"The saved plan {folder} is damaged. Delete that folder; the next pack makes it again.")


def _read_index(folder: Path) -> dict[str, FileEntry]:
    return msgspec.json.decode((folder / _INDEX).read_bytes(), type=dict[Name, FileEntry])
