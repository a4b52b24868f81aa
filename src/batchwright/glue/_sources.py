"""Finding and reading a task's splits: local folders in three layouts, then the hub. No data folder is written to."""

import json
import logging
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow.parquet

import batchwright.glue
from batchwright._engine.core.counters import Counters, RecordError
from batchwright._engine.core.errors import ArgumentError, InputError, brief, check_choice, counted, printable, warn
from batchwright._engine.core.ragged import Array
from batchwright._engine.prepare.shard_task import OnError
from batchwright._engine.readers.base import ReadOptions, Span, column_key
from batchwright._engine.readers.discover import find_sources
from batchwright._engine.readers.spans import read_span
from batchwright.glue._tasks import (
    CLASSES,
    GLUE_TASK_HF_NAME,
    MNLI_SPLITS,
    SPLITS,
    TEXT_KEYS,
    UNLABELLED,
    Task,
    find_task,
)

logger = logging.getLogger("batchwright.glue")
BasePath = str | os.PathLike[str] | None
_ORDER = list(dict.fromkeys([*SPLITS[:2], *MNLI_SPLITS[1:3], *SPLITS, *MNLI_SPLITS]))
_SHARD = re.compile(r"-\d+-of-(\d+)(-\w+)?$")
# The files' names for the text columns and the label, where they are not the hub's.
_TEXT_COLUMNS = {
    "mrpc": ["#1 String", "#2 String"],
    "mnli": ["sentence1", "sentence2"],
    "ax": ["sentence1", "sentence2"],
}
_LABEL_COLUMNS = {"mrpc": "Quality", "qqp": "is_duplicate", "stsb": "score", "mnli": "gold_label"}
_DIAGNOSTIC_FILES = ("diagnostic-full.tsv", "diagnostic.tsv", "AX.tsv")  # The first has labels.
_HIGHEST_SCORE = 5


@dataclass(frozen=True)
class Split:
    """One split of a task, which is read on first use. Without `files` that decide its content, it is never cached."""

    task: Task
    read: Callable[[], Any]
    files: Sequence[Path] = ()

    @cached_property
    def dataset(self) -> Any:
        return self.read()

    @property
    def was_read(self) -> bool:
        return "dataset" in vars(self)

    @property
    def label_column(self) -> str | None:
        return next((name for name in ("label", "labels") if name in self.dataset.column_names), None)

    def head(self, count: int) -> "Split":
        """The first `count` rows."""
        is_whole = count == len(self.dataset)
        return self if is_whole else Split(self.task, partial(self.dataset.select, range(count), keep_in_memory=True))

    def column(self, name: str) -> list[Any]:
        values: list[Any] = self.dataset.with_format("arrow")[:][name].to_pylist()
        return values

    @cached_property
    def texts(self) -> dict[str, list[str]]:
        """The one or two columns of text, by name."""
        columns = self.dataset.column_names
        if self.task.is_known:
            wanted = [key for key in TEXT_KEYS[self.task.name] if key is not None]
        else:
            others = [column for column in columns if column not in ("label", "labels", "idx")]
            wanted = ["sentence"] if "sentence" in others or not others else others[:1]
        if not set(wanted) <= set(columns):
            raise ArgumentError(
                f"The task {self.task.name!r} needs the columns {wanted}, but its data has {brief(columns, 200)}; "
                "rename them."
            )
        texts = {name: self.column(name) for name in wanted}
        for name, values in texts.items():
            for row, value in enumerate(values):
                if not isinstance(value, str):
                    raise ArgumentError(f"Row {row} has {brief(value)} in the column {name!r}; give text.")
        return texts

    @cached_property
    def labels(self) -> Array | None:
        """Each row's class or score, or None if there is no such column."""
        if (name := self.label_column) is None:
            return None
        values = self.column(name)
        if bad := [row for row, value in enumerate(values) if not isinstance(value, int | float)]:
            raise ArgumentError(f"Row {bad[0]} has {brief(values[bad[0]])} in {name!r}; give a number, or -1 for none.")
        labels = np.array(values)
        return labels.astype(np.float32 if self.task.name == "stsb" or labels.dtype.kind == "f" else np.int64)

    @property
    def class_names(self) -> list[str] | None:
        """The names in the data, or else the task's. None if the labels are scores or other numbers."""
        feature, labels = self.dataset.features.get(self.label_column), self.labels
        names = list(feature.names if isinstance(feature, datasets.ClassLabel) else CLASSES.get(self.task.name, ()))
        fits = labels is None or (labels.dtype.kind == "i" and ((labels >= UNLABELLED) & (labels < len(names))).all())
        return names if names and fits else None

    def prompts(self, *, for_decoder: bool) -> list[str]:
        """Each row as T5 was trained on it, such as `rte sentence1: ... sentence2: ...`. A decoder gets a cue too."""
        name = "mnli" if self.task.name == "ax" else self.task.name
        columns = [[f"{key}: {text}" for text in texts] for key, texts in self.texts.items()]
        if name == "mnli":
            columns.reverse()
        return [" ".join([name, *row]) + ("\nanswer:" if for_decoder else "") for row in zip(*columns, strict=True)]


class _NoDataError(InputError, FileNotFoundError):
    """A task's folder that holds no data. `load_from_disk` raises a FileNotFoundError for it, which callers catch."""


def find_splits(task: Task, base_path: BasePath, on_error: OnError) -> dict[str, Split]:
    """The splits in the task's first folder, or else on the hub."""
    check_choice("on_error", on_error, ("raise", "skip"))
    folders = _local_folders(task, base_path)
    return _folder_splits(folders[0], task, on_error) if folders else _hub_splits(task)


def find_split(task_name: str, split: str, base_path: BasePath, on_error: OnError, *, strict: bool = True) -> Split:
    """One of `find_splits`. Unless `strict`, `train` stands in for an absent one. Held-out rows never do."""
    task = find_task(task_name)
    splits = find_splits(task, base_path, on_error)
    if (name := task.find_split(split, splits)) is not None:
        return splits[name]
    absent = f"The task {brief(task.name)} has no split {brief(split)}, only {brief(list(splits), 200)}"
    if strict or "train" not in splits:
        raise ArgumentError(f"{absent}; use one of them.")
    warn(f"{absent}; using 'train' instead. Give strict=True to make this an error.")
    return splits["train"]


def load_from_anywhere(
    task: Task, split: str, base_path: BasePath, on_error: OnError, load: Callable[[Split], Any], *, strict: bool
) -> Any:
    """Call `load` on the split in the first place that has it. Unless `strict`, unreadable folders are passed over."""
    check_choice("on_error", on_error, ("raise", "skip"))
    seen: list[str] = []
    for folder in _local_folders(task, base_path):
        splits: dict[str, Split] = {}
        try:
            splits = _folder_splits(folder, task, on_error)
            if (name := task.find_split(split, splits)) is not None:
                return load(splits[name])
            seen += splits
        except Exception as error:
            # Other data must not stand in where the fault is not the files'.
            if strict or isinstance(error, Warning) or any(found.was_read for found in splits.values()):
                raise
            logger.warning("Cannot read %s, so looking elsewhere. %s", folder, printable(str(error)))
    splits = _hub_splits(task) if task.find_split(split, task.hub_splits) else {}
    if (name := task.find_split(split, splits)) is not None:
        return load(splits[name])
    seen += splits or task.hub_splits
    raise ArgumentError(f"The task {task.name!r} has no split {brief(split)}; use one of {list(dict.fromkeys(seen))}.")


def _local_folders(task: Task, base_path: BasePath) -> list[Path]:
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
        return find_task("ax" if folder.name == "diagnostic" else folder.name) in (task, Task(task.name))

    folders = filter(matches, root.iterdir()) if root.is_dir() else ()
    return sorted(folders, key=lambda folder: (folder.name != task.config, folder.name))


def _folder_splits(folder: Path, task: Task, on_error: OnError) -> dict[str, Split]:
    if (folder / "dataset_dict.json").is_file():
        splits = _saved_splits(folder, task)
    else:
        splits = _parquet_splits(folder, task) or _tsv_splits(folder, task, on_error)
    if not splits:
        raise _NoDataError(
            f"{folder} holds no data. Put there what DatasetDict.save_to_disk writes, Parquet files such as "
            "train.parquet, or the original train.tsv and dev.tsv; or remove it to use the hub."
        )
    if task.half is None:
        return splits
    named = {split: task.find_split(split, splits) for split in SPLITS}
    return {split: splits[name] for split, name in named.items() if name is not None}


def _hub_splits(task: Task) -> dict[str, Split]:
    name = GLUE_TASK_HF_NAME.get(task.name, ("glue", task.name))[0]
    try:
        loaded = datasets.load_dataset(name, task.config)
    except Exception as first_error:
        logger.info("The hub's %r failed (%r); trying 'nyu-mll/glue'.", name, first_error)
        try:
            loaded = datasets.load_dataset("nyu-mll/glue", task.config)
        except Exception as error:
            error.add_note(
                f"No local folder has this data for {brief(task.name)}, and the hub failed. Check the name and the "
                "network, or give base_path: the folder that holds the task's folder."
            )
            raise
    return {
        str(split): Split(task, partial(loaded.get, split), [Path(file["filename"]) for file in dataset.cache_files])
        for split, dataset in loaded.items()
    }


def _saved_splits(folder: Path, task: Task) -> dict[str, Split]:
    """Find what `DatasetDict.save_to_disk` writes. Files that `map` has left among it are no part of the data."""
    splits = {}
    for name in json.loads((folder / "dataset_dict.json").read_bytes())["splits"]:
        # In memory, because `map` on a memory-mapped data set writes its cache beside the data.
        read = partial(datasets.load_from_disk, str(folder / name), keep_in_memory=True)
        files = [path for path in (folder / name).glob("*") if path.is_file() and not path.name.startswith("cache-")]
        splits[name] = Split(task, read, sorted(files))
    return splits


def _parquet_splits(folder: Path, task: Task) -> dict[str, Split]:
    """Find `train.parquet` or `train-00000-of-00002.parquet`, also in `data/`, or `train/*.parquet`, as on the hub."""
    files: dict[str, list[Path]] = {}
    for path in sorted([*folder.glob("[!.]*.parquet"), *folder.glob("[!.]*/[!.]*.parquet")]):
        named_by_file = path.parent in (folder, folder / "data")
        files.setdefault(_SHARD.sub("", path.stem) if named_by_file else path.parent.name, []).append(path)
    ordered = sorted(files, key=lambda split: _ORDER.index(split) if split in _ORDER else len(_ORDER))
    return {split: Split(task, partial(_read_parquet, files[split]), files[split]) for split in ordered}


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


def _tsv_splits(folder: Path, task: Task, on_error: OnError) -> dict[str, Split]:
    paths = {split: folder / f"{split.replace('validation', 'dev')}.tsv" for split in _ORDER if task.is_known}
    if task.name == "ax":
        paths["test"] = next(filter(Path.is_file, map(folder.joinpath, _DIAGNOSTIC_FILES)), paths["test"])
    skips = on_error == "skip"  # Skipped lines are warned of while reading, which a cached result would leave out.
    return {
        split: Split(task, partial(_read_tsv, path, task.name, split, skip_bad=skips), [] if skips else [path])
        for split, path in paths.items()
        if path.is_file()
    }


def _read_tsv(path: Path, task: str, split: str, *, skip_bad: bool) -> Any:
    """Read a file of the original download into a `datasets.Dataset` with the hub's columns."""
    names = [key for key in TEXT_KEYS[task] if key is not None]
    is_test = split.startswith("test")
    # Of CoLA's files, only the test file has a header.
    headless = task == "cola" and not is_test
    text_keys = ["4"] if headless else _TEXT_COLUMNS.get(task, names)
    label_key = "2" if headless else _LABEL_COLUMNS.get(task, "label")
    if path.name == _DIAGNOSTIC_FILES[0]:
        text_keys, label_key = ["Premise", "Hypothesis"], "Label"
    needed = text_keys if is_test else [*text_keys, label_key]

    skipped: list[tuple[int, str]] = []
    counters = Counters(on_skip=(lambda line, reason: skipped.append((line, reason))) if skip_bad else None)
    options = ReadOptions(input_format="tsv", quoting="none", header_line=0 if headless else 1)
    columns: dict[str, list[Any]] = {name: [] for name in [*names, "label"]}
    try:
        (source,) = find_sources([str(path)], options)
        for records in read_span(Span(source, source.size), options, None, counters):
            if records.values and not set(needed) <= records.values[0].keys():
                raise InputError(
                    f"{path} has the columns {brief(list(records.values[0]), 200)}, but {task} needs {needed}. "
                    "Use the file as it was downloaded."
                )
            for line, record in zip(records.numbers, records.values, strict=True):
                try:
                    row = [*(_text(record, key) for key in text_keys), _label(record, label_key, task)]
                    if not any(record[key].strip() for key in text_keys):
                        raise ValueError("the row has no text, as with a spreadsheet's total")
                except ValueError as error:
                    counters.reject(line, str(error))
                    continue
                for column, value in zip(columns.values(), row, strict=True):
                    column.append(value)
    except RecordError as error:
        raise InputError(
            f"{path}:{error.number}: {error.reason.rstrip('.')}. Mend the line, or give on_error='skip'."
        ) from None
    if not columns["label"]:
        raise InputError(f"{path} has no usable rows; download it again.")
    if skipped:
        line, reason = min(skipped)
        warn(printable(f"Skipped {counted(len(skipped), 'bad row')} of {path}, first line {line}: {reason}."))

    features = {name: datasets.Value("string") for name in names}
    features["label"] = datasets.ClassLabel(names=list(CLASSES[task])) if task in CLASSES else datasets.Value("float32")
    features["idx"], columns["idx"] = datasets.Value("int32"), list(range(len(columns["label"])))
    return datasets.Dataset.from_dict(columns, features=datasets.Features(features))


def _text(record: dict[str, Any], key: str) -> str:
    if not isinstance(text := record.get(key), str):
        raise ValueError(f"the column {key!r} is missing")
    return text


def _label(record: dict[str, Any], key: str, task: str) -> float:
    """Read a row's score, or its class by name or number."""
    if key not in record:
        return UNLABELLED
    label = _text(record, key).strip()
    if task not in CLASSES:
        try:
            score = float(label)
        except ValueError:
            score = math.nan
        if not math.isfinite(score):
            raise ValueError(f"the score is {brief(label)}, not a number")
        if not 0 <= score <= _HIGHEST_SCORE and score != UNLABELLED:
            raise ValueError(f"the score is {brief(label)}, outside 0 to {_HIGHEST_SCORE}")
        return score
    classes = CLASSES[task]
    if label in classes:
        return classes.index(label)
    if label in ("-", "-1"):  # MNLI's own release marks a row without an agreed label with a dash.
        return UNLABELLED
    if label.isdecimal() and int(label) < len(classes):
        return int(label)
    raise ValueError(f"the label is {brief(label)}, not one of {', '.join(classes)} or 0 to {len(classes) - 1}")
