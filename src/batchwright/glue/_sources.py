"""Where a task's data lies: local folders in three layouts, then the hub. Nothing here writes to a data folder."""

import logging
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import pyarrow.parquet

import batchwright.glue
from batchwright._engine.core.checks import check_choice
from batchwright._engine.core.errors import InputError, brief, warn
from batchwright._engine.preparation.task import OnError
from batchwright._engine.readers.model import column_key
from batchwright.glue._tasks import GLUE_TASK_HF_NAME, MNLI_SPLITS, SPLITS, Task, find_task
from batchwright.glue._tsv import read_tsv

logger = logging.getLogger("batchwright.glue")

BasePath = str | os.PathLike[str] | None
# A split is read only when it is asked for: MNLI's training file has 392,702 rows.
Splits = dict[str, Callable[[], Any]]

_ORDER = list(dict.fromkeys([*SPLITS[:2], *MNLI_SPLITS[1:3], *SPLITS, *MNLI_SPLITS]))
_SHARD = re.compile(r"-\d+-of-(\d+)(-\w+)?$")


def first_source(task: Task, base_path: BasePath, on_error: OnError = "raise") -> Splits:
    folders = local_folders(task, base_path)
    check_choice("on_error", on_error, ("raise", "skip"))
    return folder_splits(folders[0], task, on_error) if folders else hub_splits(task)


def local_folders(task: Task, base_path: BasePath) -> list[Path]:
    """The task's folders, in the order in which they are tried."""
    found = [] if base_path is None else _folders_in(Path(base_path).expanduser(), task)
    if base_path is not None and not found:
        warn(f"base_path {brief(str(base_path), 200)} holds no folder for {brief(task.name)}; looking elsewhere.")
    for root in (Path(batchwright.glue.GLUE_LOCAL_DIR).expanduser(), Path("data", "glue_data")):
        found += _folders_in(root, task)
    return list(dict.fromkeys(folder.absolute() for folder in found))


def _folders_in(root: Path, task: Task) -> list[Path]:
    def matches(folder: Path) -> bool:
        if not task.is_known:
            return column_key(folder.name) == column_key(task.name)
        return find_task(folder.name) in (task, Task(task.name))

    folders = filter(matches, root.iterdir()) if root.is_dir() else ()
    return sorted(folders, key=lambda folder: (folder.name != task.config, folder.name))


def folder_splits(folder: Path, task: Task, on_error: OnError = "raise") -> Splits:
    if (folder / "dataset_dict.json").is_file():
        # In memory, because `map` on a memory-mapped data set writes its cache beside the data.
        splits = _loaded(datasets.load_from_disk(str(folder), keep_in_memory=True))
    else:
        splits = _parquet_splits(folder) or _tsv_splits(folder, task, on_error)
    if not splits:
        raise _NoDataError(
            f"{folder} holds no data. Put there what DatasetDict.save_to_disk writes, Parquet files such as "
            "train.parquet, or the original train.tsv and dev.tsv; or remove it to use the hub."
        )
    if task.half is None:
        return splits
    named = {split: task.find_split(split, splits) for split in SPLITS}
    return {split: splits[name] for split, name in named.items() if name is not None}


class _NoDataError(InputError, FileNotFoundError):
    """What `load_from_disk` raises for such a folder is a FileNotFoundError too."""


def hub_splits(task: Task) -> Splits:
    name = GLUE_TASK_HF_NAME.get(task.name, ("glue", task.name))[0]
    try:
        return _loaded(datasets.load_dataset(name, task.config))
    except Exception as error:
        logger.info("The hub's %r failed (%r); trying 'nyu-mll/glue'.", name, error)
    try:
        return _loaded(datasets.load_dataset("nyu-mll/glue", task.config))
    except Exception as error:
        error.add_note(
            f"No local folder has this data for {brief(task.name)}, and the hub failed. Check the name and the "
            "network, or give base_path: the folder that holds the task's folder."
        )
        raise


def _loaded(dataset_dict: Any) -> Splits:
    return {str(split): partial(dataset_dict.__getitem__, split) for split in dataset_dict}


def _parquet_splits(folder: Path) -> Splits:
    """The hub's layouts: `train.parquet` or `train-00000-of-00002.parquet`, also in `data/`; `train/*.parquet`."""
    files: dict[str, list[Path]] = {}
    for path in sorted([*folder.glob("[!.]*.parquet"), *folder.glob("[!.]*/[!.]*.parquet")]):
        named_by_file = path.parent in (folder, folder / "data")
        files.setdefault(_SHARD.sub("", path.stem) if named_by_file else path.parent.name, []).append(path)
    ordered = sorted(files, key=lambda split: _ORDER.index(split) if split in _ORDER else len(_ORDER))
    return {split: partial(_read_parquet, files[split]) for split in ordered}


def _read_parquet(paths: list[Path]) -> Any:
    tables = []
    for path in paths:
        if (shard := _SHARD.search(path.stem)) and int(shard[1]) != len(paths):
            raise InputError(f"{path} is one of {int(shard[1])} files, but its split has {len(paths)}; copy it again.")
        try:
            tables.append(pyarrow.parquet.ParquetFile(path).read())
        except (OSError, pyarrow.ArrowException) as error:
            raise InputError(f"{path} is not readable Parquet ({error}); download it again.") from None
    return datasets.Dataset(pyarrow.concat_tables(tables))


def _tsv_splits(folder: Path, task: Task, on_error: OnError) -> Splits:
    paths = {split: folder / f"{split.replace('validation', 'dev')}.tsv" for split in _ORDER if task.is_known}
    return {
        split: partial(read_tsv, path, task.name, split, skip_bad=on_error == "skip")
        for split, path in paths.items()
        if path.is_file()
    }
