"""Taking saved plans along with their store, so that nobody has to read all its lengths again."""

import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec

from batchwright._engine.core.errors import StoreError, warn
from batchwright._engine.io.block_sums import BlockSummer
from batchwright._engine.io.files import atomic_path, cache_folder, remove_path
from batchwright._engine.io.saved_arrays import INDEX, SUMS_SUFFIX, decode_index
from batchwright._engine.io.store_names import is_name
from batchwright._engine.store.manifest import PLANS
from batchwright._engine.store.places import Folder, Url, checked_blocks


def copy_plans(source: Folder | Url, plans: str, target: Folder | Url, build: str, overwrite: bool) -> None:
    """From the folder `plans` of `source` into a build. A plan can be made again, so a damaged one is left behind."""
    names: list[str] = []
    with suppress(StoreError, OSError):  # Not every server lists its files.
        names = sorted(filter(is_name, source.names_in(plans)))
    for name in names:
        origin, destination = f"{plans}/{name}", f"{build}/{PLANS}/{name}"
        index = source.read_small(f"{origin}/{INDEX}")
        if index is None or (not overwrite and _is_there(target, destination, index)):
            continue
        try:
            _send(source, origin, index, target, destination)
        except _DamagedPlanError:
            warn(f"The saved plan {origin} of {source} cannot be read, and was not copied. Pack again to remake it.")


class _DamagedPlanError(Exception):
    pass


def _is_there(target: Folder | Url, plan: str, index: bytes) -> bool:
    """A plan of release 0.1 has no sums yet."""
    has_index = target.read_small(f"{plan}/{INDEX}") == index
    return has_index and any(name.endswith(SUMS_SUFFIX) for name in target.names_in(plan))


def _send(source: Folder | Url, origin: str, index: bytes, target: Folder | Url, destination: str) -> None:
    if isinstance(target, Folder):
        path = target.path / destination
        if path.parent.is_symlink():
            return
        path.parent.mkdir(exist_ok=True)
        with atomic_path(path) as temporary:
            _assemble(source, origin, index, temporary)
            remove_path(path)
        return
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder()) as staging:
        _assemble(source, origin, index, folder := Path(staging) / "plan")
        target.begin(destination)
        # The index goes last: it tells readers that the plan is whole.
        for path in sorted(folder.iterdir(), key=lambda path: path.name == INDEX):
            target.upload(path, f"{destination}/{path.name}")


def _assemble(source: Folder | Url, origin: str, index: bytes, folder: Path) -> None:
    """The sums are made anew, from arrays that match their checksums."""
    folder.mkdir()
    try:
        for name, entry in decode_index(index).items():
            summer = BlockSummer()
            with (folder / name).open("wb") as file:
                for block in checked_blocks(source, f"{origin}/{name}", entry):
                    file.write(block)
                    summer.update(block)
            (folder / f"{name}{SUMS_SUFFIX}").write_bytes(summer.finish())
    except (StoreError, FileNotFoundError, msgspec.MsgspecError):
        raise _DamagedPlanError from None
    (folder / INDEX).write_bytes(index)
