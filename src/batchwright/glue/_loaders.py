"""GLUE's splits as data sets, calibration batches and stores."""

import copy
import inspect
import json
import os
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, Literal

import datasets
import numpy as np
import pyarrow
import tokenizers
from torch.utils.data import DataLoader

import batchwright
from batchwright._engine.core.collate import pad_flat, real_mask
from batchwright._engine.core.errors import ArgumentError, brief, check_choice, check_integer, counted, printable, warn
from batchwright._engine.core.features import IDS, LABEL, TOKEN_TYPES
from batchwright._engine.core.hashing import checksum_file, new_checksum
from batchwright._engine.core.ragged import Array, Ragged
from batchwright._engine.io.cache import entry_path, read_entry, write_entry
from batchwright._engine.prepare.prepare import prepare
from batchwright._engine.prepare.shard_task import OnError
from batchwright._engine.store.store import Store, from_tokens
from batchwright._engine.tokenizer.encoder import SpecialTokens
from batchwright._engine.tokenizer.truncate import fit
from batchwright.glue._sources import BasePath, Split, find_split, find_splits, load_from_anywhere, logger
from batchwright.glue._tasks import TEXT_KEYS, UNLABELLED, find_task, unknown_task

Warn = Callable[[str], None]
_ROWS_WORTH_A_FAST_BACKEND = 4096
_WARNINGS = b"batchwright.warnings"
_SETTINGS = ("padding_side", "truncation_side", "pad_token_type_id", "model_input_names", "split_special_tokens")


def load_glue_local(task_name: str, base_path: BasePath = None, *, on_error: OnError = "raise") -> Any:
    """All splits of a task, untokenised, as a `datasets.DatasetDict`.

    Args:
        task_name: A task, such as `"sst2"` or `"mnli-mm"`.
        base_path: A folder of task folders. After it come `GLUE_LOCAL_DIR`, `data/glue_data` and the hub.
        on_error: `"skip"` leaves out the bad lines of TSV files, and counts them in a warning.

    Examples:
        >>> load_glue_local("sst2", "glue_data")["validation"][0]["sentence"]
    """
    splits = find_splits(find_task(task_name), base_path, on_error)
    return datasets.DatasetDict({name: split.dataset for name, split in splits.items()})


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
    """One split as a `datasets.Dataset` in torch format, with `labels` and the model's inputs. It is cached.

    Args:
        task, base_path, on_error: As for `load_glue_local`.
        split: `"train"`, `"validation"` or `"test"`.
        tokenizer_name: A hub name or a folder.
        max_seq_len: Every row is cut or padded to it.
        strict: Raise on a failure. By default the cause is logged, and the result is None.

    Examples:
        >>> dev = load_glue_split("sst2", "validation", "google-bert/bert-base-uncased", strict=True)
    """
    try:
        found, length = find_task(task), check_integer("max_seq_len", max_seq_len)
        if not found.is_known:
            raise ArgumentError(unknown_task(task))
        drops_types = "t5" in str(tokenizer_name).lower()
        tokenise = partial(_tokenise_split, _private_tokenizer(tokenizer_name), length, drops_types, split)
        return load_from_anywhere(found, split, base_path, on_error, tokenise, strict=strict).with_format("torch")
    except Exception as error:
        if strict:
            raise
        cause = " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
        logger.error("Cannot load the split %s of %s. %s", brief(split), brief(task), printable(cause))
        return None


def get_calibration_dataloader(
    task_name: str | Sequence[str] = "sst2",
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
    """A torch `DataLoader` over the first rows of a split, in order.

    Args:
        task_name: A task, or a list of tasks, whose rows then take turns. A list needs a tokenizer.
        base_path, on_error: As for `load_glue_local`.
        tokenizer: With one, a batch holds the model's inputs and no labels. Without, it holds the raw columns.
        batch_size: Rows in a batch.
        num_samples: How many rows to take; 0 or None takes all.
        seq_len: Every row is cut or padded to it.
        split: If the task has no such split, `train` is used, with a warning.
        strict: Make that an error.

    Examples:
        >>> for batch in get_calibration_dataloader("sst2", tokenizer, num_samples=128):
        ...     model(**batch)
    """
    names: Sequence[Any] = task_name if isinstance(task_name, list | tuple) else [task_name]
    batch_size = check_integer("batch_size", batch_size)
    wanted = 0 if num_samples is None else check_integer("num_samples", num_samples, 0)
    if not names or (len(names) > 1 and tokenizer is None):
        raise ArgumentError(f"task_name is {brief(task_name)}; give one task, or several and a tokenizer.")
    splits = [find_split(name, split, base_path, on_error, strict=strict) for name in names]
    # Each task's first row comes before any second one.
    turns = np.concatenate([np.arange(len(rows.dataset)) * len(splits) + task for task, rows in enumerate(splits)])
    if wanted > len(turns):
        warn(f"num_samples is {wanted:,}, but the split has only {counted(len(turns), 'row')}; using all of them.")
    owners = np.sort(turns)[: wanted or None] % len(splits)
    heads = [rows.head(int((owners == task).sum())) for task, rows in enumerate(splits)]
    if tokenizer is None:
        return DataLoader(heads[0].dataset.with_format(None), batch_size)
    tokenizer, length = _private_tokenizer(tokenizer), check_integer("seq_len", seq_len)
    encoded = [_encode_padded(tokenizer, rows, length) for rows in heads if len(rows.dataset) or len(heads) == 1]
    order = owners.argsort(kind="stable").argsort()
    inputs = {name: _as_lists(np.concatenate([part[name] for part in encoded])[order]) for name in encoded[0]}
    label = heads[0].label_column if len(heads) == 1 else None
    table = pyarrow.table(({label: heads[0].column(label)} if label else {}) | inputs)
    return DataLoader(datasets.Dataset(table).with_format("torch", list(inputs)), batch_size)


def prepare_glue(
    task_name: str,
    out: str | os.PathLike[str],
    *,
    tokenizer: Any,
    split: str = "train",
    schema: Literal["classification", "seq2seq", "completion"] = "classification",
    base_path: BasePath = None,
    on_error: OnError = "raise",
    **options: Any,
) -> Store:
    """Tokenise one split into a store, for `pad`, `Loader` and Trainer. A finished store is reused.

    A classification store's `label_names` are in GLUE's order. `metadata("idx")` holds the rows' numbers.

    Args:
        task_name: A task, such as `"sst2"` or `"mnli-mm"`.
        out: A folder or a URL, one for each split.
        tokenizer: As for `prepare`.
        split: `"train"`, `"validation"` or `"test"`.
        schema: `"seq2seq"` and `"completion"` make each row a prompt that names the task, with its label in words, so
            that the stores of all tasks can be mixed. An unlabelled split then gives prompts alone.
        base_path: A folder of task folders, which is searched first.
        on_error: `"skip"` leaves out bad lines, and counts them in a warning.
        options: Others of `prepare`, such as `overwrite`, `workers` or `quiet`.

    Examples:
        >>> train = prepare_glue("mrpc", "data/mrpc-train", tokenizer="google-bert/bert-base-uncased")
        >>> loader = bw.Loader(bw.pad(train, 128, overflow="truncate"), 32, model=model)
    """
    check_choice("schema", schema, ("classification", "seq2seq", "completion"))
    if fixed := [name for name in ("columns", "format") if name in options]:
        raise ArgumentError(
            f"prepare_glue chooses {fixed[0]} itself; leave it out, or use prepare on the task's files."
        )
    known = inspect.signature(prepare).parameters
    if unknown := [name for name in options if name not in known or name == "inputs"]:
        raise ArgumentError(
            f"prepare_glue has no option {unknown[0]!r}; leave it out. The others are those of prepare."
        )
    rows = find_split(task_name, split, base_path, on_error)
    labels, for_decoder = rows.labels, schema == "completion"
    numbers = rows.column("idx") if "idx" in rows.dataset.column_names else list(range(len(rows.dataset)))
    cells: dict[str, list[Any]]
    settings: dict[str, Any] = {"schema": schema, "metadata": ["idx"]}
    if schema == "classification":
        cells = dict(rows.texts)
        settings["columns"] = dict(zip(("text", "text_pair"), [*cells, None], strict=False)) | {LABEL: None}
        if labels is not None:
            cells[LABEL] = [None if label == UNLABELLED else label for label in labels.tolist()]
            settings["columns"][LABEL], settings["label_names"] = LABEL, rows.class_names
    elif labels is None or (labels == UNLABELLED).all():
        cells, settings["schema"] = {"prompt": rows.prompts(for_decoder=for_decoder)}, "prompt"
    else:
        prompts = rows.prompts(for_decoder=for_decoder)
        words = _in_words(labels, options.pop("label_names", None) or rows.class_names, rows.task.name)
        cells = {"source": prompts, "target": words}
        if for_decoder:
            cells = {"prompt": prompts, "completion": [f" {word}" for word in words]}
        if unlabelled := int((labels == UNLABELLED).sum()):
            warn(f"Left out {counted(unlabelled, 'row')} of {split!r} without a label.")
            numbers = list(compress(numbers, labels != UNLABELLED))
            cells = {name: list(compress(column, labels != UNLABELLED)) for name, column in cells.items()}
    return prepare(cells | {"idx": numbers}, out, tokenizer=tokenizer, on_error=on_error, **settings | options)


def load_glue_requests(
    task_name: str, split: str = "validation", *, base_path: BasePath = None, on_error: OnError = "raise"
) -> tuple[list[tuple[str, str]], Array]:
    """Requests for `log_likelihoods`, one for each class of each row, and the rows' labels.

    The requests have the words of `prepare_glue(schema="completion")`.

    Args:
        task_name, split, base_path, on_error: As for `prepare_glue`.

    Examples:
        >>> requests, labels = load_glue_requests("rte")
        >>> scores = bw.log_likelihoods(model, requests, tokenizer=tokenizer).log_probs
        >>> GlueMetric("rte")(scores.reshape(len(labels), -1), labels)
    """
    rows = find_split(task_name, split, base_path, on_error)
    if (names := rows.class_names) is None:
        raise ArgumentError(f"{brief(task_name)} has no classes to choose among; give GlueMetric generated texts.")
    requests = [(prompt, f" {name}") for prompt in rows.prompts(for_decoder=True) for name in names]
    return requests, np.full(len(rows.dataset), UNLABELLED) if rows.labels is None else rows.labels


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
    `label`: the row's class or score at each of its tokens. To train a classifier, use `prepare_glue`.

    Args:
        task_name, split, base_path, on_error: As for `prepare_glue`.
        tokenizer: A transformers tokenizer, its hub name or its folder.
        max_length: Longer rows are cut, and counted in a warning.
        special_tokens: Whether text that spells a control token stays `"text"`, or is to `"parse"` into it.

    Examples:
        >>> sentences = load_glue_store("sst2", "google-bert/bert-base-uncased", max_length=128)
    """
    check_choice("special_tokens", special_tokens, ("text", "parse"))
    limit = None if max_length is None else check_integer("max_length", max_length)
    rows, tokenizer = find_split(task_name, split, base_path, on_error), _private_tokenizer(tokenizer)
    encoded = _encode(tokenizer, rows, limit, literal=special_tokens == "text")
    columns = {name: [column[row] for row in range(len(column))] for name, column in encoded.items()}
    documents = columns.pop(IDS)
    if rows.labels is not None and (rows.labels != UNLABELLED).any():
        columns[LABEL] = [np.full(len(ids), label) for ids, label in zip(documents, rows.labels, strict=True)]
    return from_tokens(documents, pad_id=_pad_id(tokenizer) or 0, columns=columns)


def _in_words(labels: Array, names: Sequence[str] | None, task: str) -> list[str]:
    """Spell each label. As for T5, STS-B's scores are rounded to a fifth."""
    if names is None:
        return [f"{round(score * 5) / 5:.1f}" if task == "stsb" else f"{score:g}" for score in labels.tolist()]
    if isinstance(names, str) or labels.dtype.kind != "i" or labels.max() >= len(names):
        raise ArgumentError(
            f"label_names is {brief(names)}, but a label is {labels.max():g}; give a word for each class."
        )
    return [names[label] for label in labels.tolist()]


def _tokenise_split(tokenizer: Any, length: int, drops_types: bool, split_name: str, split: Split) -> Any:
    """The result of `load_glue_split`, from the cache if it is there. The cache keeps its warnings too."""
    entry = _cache_entry(split, tokenizer, split_name, length, drops_types)
    if entry and (content := read_entry(entry)):
        table = pyarrow.ipc.open_stream(pyarrow.py_buffer(content)).read_all()
    else:
        if split.labels is None:
            columns = brief(split.dataset.column_names)
            raise ArgumentError(f"The split {split_name!r} has the columns {columns}; add 'label'.")
        warnings: list[str] = []
        inputs = _encode_padded(tokenizer, split, length, warnings.append)
        if drops_types:
            inputs.pop(TOKEN_TYPES, None)
        if unlabelled := int((split.labels == UNLABELLED).sum()):
            share = f"{unlabelled:,} of the {len(split.labels):,} rows of {split_name!r}"
            warnings.append(f"{share} are unlabelled (-1); score nothing on them.")
        table = pyarrow.table({"labels": split.labels} | {name: _as_lists(rows) for name, rows in inputs.items()})
        features = datasets.Features.from_arrow_schema(table.schema)
        if names := split.class_names:
            features["labels"] = datasets.ClassLabel(names=names)
        table = table.replace_schema_metadata(features.arrow_schema.metadata | {_WARNINGS: json.dumps(warnings)})
        if entry:
            with pyarrow.ipc.new_stream(sink := pyarrow.BufferOutputStream(), table.schema) as writer:
                writer.write_table(table)
            write_entry(entry, memoryview(sink.getvalue()))
    for message in json.loads(table.schema.metadata[_WARNINGS]):
        warn(message)
    return datasets.Dataset(table, fingerprint=entry and entry.name)


def _cache_entry(split: Split, tokenizer: Any, *arguments: Any) -> Path | None:
    """Where the tokenised split is cached. None if a change to the data or the tokenizer might go unnoticed."""
    import transformers

    backend = getattr(tokenizer, "backend_tokenizer", None)
    if not split.files or backend is None or getattr(backend.model, "dropout", None):
        return None
    rules = new_checksum()
    rules.update(backend.to_str().encode())
    files = [[path.name, checksum_file(path)] for path in split.files]
    settings = [type(tokenizer).__name__, _pad_id(tokenizer), *(getattr(tokenizer, name) for name in _SETTINGS)]
    versions = [package.__version__ for package in (batchwright, datasets, transformers, tokenizers)]
    task = [split.task.name, TEXT_KEYS[split.task.name]]  # A program may change the public table of columns.
    return entry_path("glue", [task, files, rules.hexdigest(), settings, arguments, versions])


def _private_tokenizer(tokenizer: Any) -> Any:
    """Load or copy the tokenizer, because a call clears the truncation and padding that are set in it."""
    if isinstance(tokenizer, str | os.PathLike):
        from transformers import AutoTokenizer

        try:
            return AutoTokenizer.from_pretrained(os.fspath(tokenizer), trust_remote_code=False)
        except Exception as error:
            error.add_note(f"Cannot load the tokenizer {brief(str(tokenizer), 200)}; give a hub name or a folder.")
            raise
    if not callable(tokenizer):
        raise ArgumentError(f"tokenizer is {brief(tokenizer)}; give a transformers tokenizer, its name or its folder.")
    return copy.deepcopy(tokenizer)


def _pad_id(tokenizer: Any) -> int | None:
    pad_id: int | None = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    return pad_id


def _encode_padded(tokenizer: Any, split: Split, length: int, warn: Warn = warn) -> dict[str, Array]:
    """What the tokenizer gives with `truncation=True, padding="max_length"`, in the types that `datasets` stores."""
    pad_id = _pad_id(tokenizer)
    if pad_id is None:
        raise ArgumentError("The tokenizer has neither a pad token nor an end token; set its pad_token.")
    encoded = _encode(tokenizer, split, length, literal=True, warn=warn)
    lengths = encoded[IDS].lengths.tolist()
    width, side = max([length, *lengths]), tokenizer.padding_side
    if width > length:
        warn(f"Rows are {width} tokens wide, because the tokenizer cannot cut them to {length}; raise the length.")
    padded = {IDS: pad_flat(encoded[IDS].values, lengths, width, pad_id, side, np.int32)}
    if TOKEN_TYPES in encoded:
        types = encoded[TOKEN_TYPES].values
        padded[TOKEN_TYPES] = pad_flat(types, lengths, width, tokenizer.pad_token_type_id, side, np.int8)
    return padded | {"attention_mask": real_mask(lengths, width, side).astype(np.int8)}


def _encode(tokenizer: Any, split: Split, limit: int | None, *, literal: bool, warn: Warn = warn) -> dict[str, Ragged]:
    """Tokenise a split, and cut its rows to `limit`. With `literal`, text that spells a control token stays text."""
    texts, rows = list(split.texts.values()), len(split.dataset)
    fitted = fit(tokenizer, texts, limit, fast=rows >= _ROWS_WORTH_A_FAST_BACKEND)
    if literal and len(_rows_with_control_tokens(tokenizer, fitted.columns[IDS], is_pair=len(texts) == 2)):
        fitted = fit(tokenizer, texts, limit, literal=True)
        if len(spelling := _rows_with_control_tokens(tokenizer, fitted.columns[IDS], is_pair=len(texts) == 2)):
            raise ArgumentError(
                f"Row {spelling[0]} spells a control token, and this tokenizer cannot keep it as text. "
                "Change the row, or use prepare_glue, which can."
            )
    if fitted.cut_rows:
        warn(
            f"Cut {fitted.cut_rows:,} of {rows:,} rows to {limit} tokens, losing {counted(fitted.cut_tokens, 'token')}."
        )
    return fitted.columns


def _rows_with_control_tokens(tokenizer: Any, ids: Ragged, *, is_pair: bool) -> Array:
    ordinary = {tokenizer.unk_token_id} - {tokenizer.eos_token_id, tokenizer.bos_token_id}
    control = list(set(tokenizer.all_special_ids) - ordinary)
    found = np.bincount(ids.owners(np.flatnonzero(np.isin(ids.values, control))), minlength=len(ids))
    return np.flatnonzero(found > tokenizer.num_special_tokens_to_add(pair=is_pair))


def _as_lists(rows: Array) -> Any:
    offsets = np.arange(len(rows) + 1) * rows.shape[1]
    return pyarrow.ListArray.from_arrays(pyarrow.array(offsets, pyarrow.int32()), rows.ravel())
