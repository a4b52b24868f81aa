"""The public loaders: raw splits, tokenised splits, calibration batches and stores."""

from typing import Any

import datasets
import numpy as np
from torch.utils.data import DataLoader

from batchwright._engine.core.checks import check_choice, check_integer
from batchwright._engine.core.errors import ArgumentError, brief, counted, printable, warn
from batchwright._engine.core.ragged import Array
from batchwright._engine.preparation.task import OnError
from batchwright._engine.store.memory import from_tokens
from batchwright._engine.store.store import Store
from batchwright._engine.text.encoder import SpecialTokens
from batchwright.glue._encoding import encode, encode_padded, own_tokenizer, pad_id_of, read_column, read_texts
from batchwright.glue._sources import BasePath, first_source, folder_splits, hub_splits, local_folders, logger
from batchwright.glue._tasks import UNLABELLED, Task, find_task, unknown_task


def load_glue_local(task_name: str, base_path: BasePath = None, *, on_error: OnError = "raise") -> Any:
    """All splits of a task, untokenised, as a `datasets.DatasetDict`.

    They come from the task's folder in `base_path`, `GLUE_LOCAL_DIR` or `data/glue_data`, else from the hub.
    `on_error="skip"` leaves out the bad lines of TSV files, and counts them in a warning.
    """
    splits = first_source(find_task(task_name), base_path, on_error)
    return datasets.DatasetDict({split: read() for split, read in splits.items()})


load_glue_task = load_glue_local


def load_glue_split(
    task: str,
    split: str = "validation",
    tokenizer_name: str = "bert-base-uncased",
    max_seq_len: int = 128,
    *,
    base_path: BasePath = None,
    strict: bool = False,
    on_error: OnError = "raise",
) -> Any | None:
    """One split as a `datasets.Dataset` in torch format: `labels` and the model's inputs, `max_seq_len` wide.

    On any failure this logs the cause and returns None, or with `strict` raises.
    """
    try:
        found, length = find_task(task), check_integer("max_seq_len", max_seq_len)
        if not found.is_known:
            raise ArgumentError(unknown_task(task))
        check_choice("on_error", on_error, ("raise", "skip"))
        dataset = _search_split(found, split, base_path, on_error, strict)
        texts, labels = read_texts(dataset, found.text_columns(dataset.column_names)), _labels(dataset, found)
        if labels is None:
            raise ArgumentError(f"The split {split!r} has the columns {brief(dataset.column_names)}; add 'label'.")
        columns = encode_padded(own_tokenizer(tokenizer_name), texts, length)
    except Exception as error:
        if strict:
            raise
        cause = " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
        logger.error("Cannot load the split %s of %s. %s", brief(split), brief(task), printable(cause))
        return None
    if "t5" in str(tokenizer_name).lower():
        columns.pop("token_type_ids", None)
    if unlabelled := int((labels == UNLABELLED).sum()):
        warn(f"{unlabelled:,} of the {len(labels):,} rows of {split!r} are unlabelled (-1); score nothing on them.")
    return datasets.Dataset.from_dict({"labels": labels, **columns}).with_format("torch")


def get_calibration_dataloader(
    task_name: str = "sst2",
    tokenizer: Any = None,
    batch_size: int = 8,
    num_samples: int | None = 128,
    seq_len: int = 128,
    split: str = "train",
    *,
    base_path: BasePath = None,
    strict: bool = False,
    on_error: OnError = "raise",
) -> DataLoader[Any]:
    """The first `num_samples` rows in order; 0 or None keeps all.

    With a tokenizer, a batch holds the model's inputs, `seq_len` wide, and no labels; without one, the raw columns.
    An absent split gives the first one with a warning, or with `strict` raises.
    """
    task, batch_size = find_task(task_name), check_integer("batch_size", batch_size)
    wanted = 0 if num_samples is None else check_integer("num_samples", num_samples, 0)
    dataset = _first_source_split(task, split, base_path, on_error, strict)
    if wanted > len(dataset):
        warn(f"num_samples is {wanted:,}, but the split has only {counted(len(dataset), 'row')}; using all of them.")
    elif wanted:
        dataset = dataset.select(range(wanted), keep_in_memory=True)
    if tokenizer is None:
        return DataLoader(dataset.with_format(None), batch_size)
    texts = read_texts(dataset, task.text_columns(dataset.column_names))
    inputs = encode_padded(own_tokenizer(tokenizer), texts, check_integer("seq_len", seq_len))
    labels = {name: read_column(dataset, name) for name in ("label", "labels") if name in dataset.column_names}
    return DataLoader(datasets.Dataset.from_dict(labels | inputs).with_format("torch", list(inputs)), batch_size)


def load_glue_store(
    task_name: str,
    tokenizer: Any,
    split: str = "train",
    *,
    max_length: int | None = None,
    base_path: BasePath = None,
    special_tokens: SpecialTokens = "text",
    on_error: OnError = "raise",
) -> Store:
    """One split as a store in memory, unpadded, for `batchwright.calibration`. Document `i` is row `i`.

    Beside `input_ids` it has `token_type_ids` if the tokenizer makes them and, unless the split is unlabelled,
    `label`: the row's class or score at each of its tokens. Rows longer than `max_length` are cut and counted. Text
    that spells a control token stays text, unless `special_tokens` is `"parse"`.
    """
    check_choice("special_tokens", special_tokens, ("text", "parse"))
    task, limit = find_task(task_name), None if max_length is None else check_integer("max_length", max_length)
    dataset, tokenizer = _first_source_split(task, split, base_path, on_error, True), own_tokenizer(tokenizer)
    texts = read_texts(dataset, task.text_columns(dataset.column_names))
    encoded = encode(tokenizer, texts, limit, literal=special_tokens == "text")
    columns = {name: [rows[row] for row in range(len(rows))] for name, rows in encoded.items()}
    documents, labels = columns.pop("input_ids"), _labels(dataset, task)
    if labels is not None and (labels != UNLABELLED).any():
        columns["label"] = [np.full(len(ids), label) for ids, label in zip(documents, labels, strict=True)]
    return from_tokens(documents, pad_id=pad_id_of(tokenizer) or 0, columns=columns)


def _first_source_split(task: Task, split: str, base_path: BasePath, on_error: OnError, strict: bool) -> Any:
    splits = first_source(task, base_path, on_error)
    if (name := task.find_split(split, splits)) is None:
        absent = f"The task {brief(task.name)} has no split {brief(split)}, only {brief(list(splits), 200)}"
        if strict:
            raise ArgumentError(f"{absent}; use one of them.")
        name = next(iter(splits))
        warn(f"{absent}; using {brief(name)} instead. Give strict=True to make this an error.")
    return splits[name]()


def _search_split(task: Task, split: str, base_path: BasePath, on_error: OnError, strict: bool) -> Any:
    """Go on to the next place when a folder lacks the split or, unless `strict`, is unreadable."""
    seen: list[str] = []
    for folder in local_folders(task, base_path):
        try:
            splits = folder_splits(folder, task, on_error)
            if (name := task.find_split(split, splits)) is not None:
                return splits[name]()
            seen += splits
        except Exception as error:
            if strict:
                raise
            logger.warning("Cannot read %s, so looking elsewhere. %s", folder, printable(str(error)))
    if task.find_split(split, task.hub_splits) is None:
        seen += task.hub_splits
    else:
        splits = hub_splits(task)
        if (name := task.find_split(split, splits)) is not None:
            return splits[name]()
        seen += splits
    raise ArgumentError(f"The task {task.name!r} has no split {brief(split)}; use one of {list(dict.fromkeys(seen))}.")


def _labels(dataset: Any, task: Task) -> Array | None:
    name = next((name for name in ("label", "labels") if name in dataset.column_names), None)
    if name is None:
        return None
    values = read_column(dataset, name)
    if bad := [row for row, value in enumerate(values) if not isinstance(value, int | float)]:
        raise ArgumentError(f"Row {bad[0]} has {brief(values[bad[0]])} in {name!r}; give a number, or -1 for none.")
    labels = np.array(values)
    return labels.astype(np.float32 if task.name == "stsb" or labels.dtype.kind == "f" else np.int64)
