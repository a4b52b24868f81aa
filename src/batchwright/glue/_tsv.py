"""The original TSV download, read into the hub's columns and label numbers."""

import math
from pathlib import Path
from typing import Any

import datasets

from batchwright._engine.core.errors import InputError, brief, counted, printable, warn
from batchwright._engine.core.ledger import Ledger, RecordError
from batchwright._engine.readers.model import ReadOptions, Span
from batchwright._engine.readers.sources import find_sources
from batchwright._engine.readers.spans import read_span
from batchwright.glue._tasks import CLASSES, GLUE_TASK_KEYS, UNLABELLED

# The files' names for the text columns and the label, where they are not the hub's.
_TEXT_COLUMNS = {"mrpc": ["#1 String", "#2 String"], "mnli": ["sentence1", "sentence2"]}
_LABEL_COLUMNS = {"mrpc": "Quality", "qqp": "is_duplicate", "stsb": "score", "mnli": "gold_label"}
_HIGHEST_SCORE = 5


def read_tsv(path: Path, task: str, split: str, *, skip_bad: bool) -> Any:
    """One split as a `datasets.Dataset`. `idx` counts the rows from 0."""
    names = [key for key in GLUE_TASK_KEYS[task] if key is not None]
    is_test = split.startswith("test")
    # Of CoLA's files, only the test file has a header.
    headless = task == "cola" and not is_test
    text_keys = ["4"] if headless else _TEXT_COLUMNS.get(task, names)
    label_key = "2" if headless else _LABEL_COLUMNS.get(task, "label")
    needed = text_keys if is_test else [*text_keys, label_key]

    skipped: list[tuple[int, str]] = []
    ledger = Ledger(on_skip=(lambda line, reason: skipped.append((line, reason))) if skip_bad else None)
    options = ReadOptions(input_format="tsv", quoting="none", header_line=0 if headless else 1)
    columns: dict[str, list[Any]] = {name: [] for name in [*names, "label"]}
    try:
        (source,) = find_sources([str(path)], options)
        for records in read_span(Span(source, source.size), options, None, ledger):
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
                    ledger.reject(line, str(error))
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
