"""The exports that pyarrow writes: Parquet, and a folder for the datasets library."""

import json
from collections.abc import Iterator
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchwright._engine.core.columns import DESIRABLE, LOSS_WEIGHTS
from batchwright._engine.core.documents import Documents
from batchwright._engine.core.features import IDS, TOKEN_TYPES, Chunk, Features, Field, decode_values, numbered
from batchwright._engine.core.ragged import Array, offsets_of
from batchwright._engine.io.local import (
    atomic_file,
    remove_path,
    sync_path,
    temporary_beside,
)
from batchwright._engine.loader.loader import Loader
from batchwright._engine.objectives.supervised import DECODER
from batchwright._engine.rows.dataset import Dataset, rows_of
from batchwright._engine.rows.overflow import groups

_SEGMENT_IDS = "segment_ids"
_ROW_LABELS = ("labels", "start_positions", "end_positions")
_TOKENS_AT_ONCE, _ROWS_AT_ONCE = 1 << 20, 1 << 12
_FILE_BYTES = 1 << 29


def write_parquet(documents: Documents, path: Path) -> None:
    def table(chunk: Chunk) -> Any:
        lists = {
            key: pa.ListArray.from_arrays(_offsets(column.lengths), _items(column.values, wide=not key.endswith(IDS)))
            for key, column in chunk.columns(features)
        }
        values = {
            field.name: _arrow_values(field, decode_values(chunk.values[field.name])) for field in features.values
        }
        return pa.table(lists | values)

    features = documents.features
    tables = map(table, documents.chunks())
    first = next(tables)
    with atomic_file(path) as file, pq.ParquetWriter(file, first.schema, compression="zstd") as writer:
        for each in chain([first], tables):
            writer.write_table(each)


def _items(values: Array, *, wide: bool = True) -> Any:
    """Numbers or vectors. Whole numbers get 32 bits, unless they have more and may be `wide`."""
    is_narrow = values.dtype.kind in "iu" and not (wide and values.dtype.name in ("int64", "uint32"))
    items = pa.array(np.ascontiguousarray(values, np.int32 if is_narrow else values.dtype).reshape(-1))
    for size in reversed(values.shape[1:]):
        items = pa.FixedSizeListArray.from_arrays(items, size)
    return items


def _arrow_values(field: Field, values: list[Any]) -> Any:
    """Named classes are an ordered dictionary, which keeps their numbers as well as their names."""
    if field.kind != "text" or field.names is None:
        kinds = {
            "missing": pa.null(),
            "bool": pa.bool_(),
            "int": pa.int64(),
            "float": pa.float64(),
            "text": pa.string(),
        }
        return pa.array(values, pa.list_(kinds[field.kind]) if field.is_list else kinds[field.kind])
    numbers = numbered(field, values)
    flat = [number for row in numbers for number in row or ()] if field.is_list else numbers
    classes = pa.DictionaryArray.from_arrays(pa.array(flat, pa.int32()), list(field.names), ordered=True)
    if not field.is_list:
        return classes
    offsets = offsets_of([len(row or ()) for row in numbers]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, classes, mask=pa.array([row is None for row in numbers], pa.bool_()))


def write_datasets(data: Dataset, path: Path) -> None:
    """Write a loader's rows, less their padding, as a folder for `datasets.load_from_disk`.

    An older export stays whole until its state file, which lists the data files, is replaced.
    """
    old = {file.name for file in path.iterdir()} if path.is_dir() else set()
    (staging := temporary_beside(path)).mkdir()
    try:
        names = _write_files(data, staging, old)
        for name in (*names, "."):
            sync_path(staging / name)
        if old:
            for name in names:
                (staging / name).replace(path / name)
            for name in old.difference(names):
                (path / name).unlink()
        else:
            remove_path(path)
            staging.replace(path)
        sync_path(path if old else path.parent)
    finally:
        remove_path(staging)


def _write_files(data: Dataset, folder: Path, taken: set[str]) -> list[str]:
    """Returns the names of the files, with the state file's last."""
    free = (name for number in count() if (name := f"data-{number:05}.arrow") not in taken)
    tables = _tables(data)
    names: list[str] = []
    for first in tables:
        names.append(next(free))
        with pa.OSFile(str(folder / names[-1]), "wb") as file, pa.ipc.new_stream(file, first.schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table)
                if file.tell() >= _FILE_BYTES:
                    break
    state: dict[str, Any] = {
        "_data_files": [{"filename": name} for name in names],
        "_fingerprint": data.fingerprint[:16],
        "_format_kwargs": {},
        "_output_all_columns": False,
        **dict.fromkeys(("_format_columns", "_format_type", "_split")),
    }
    (folder / "dataset_info.json").write_text("{}")
    (folder / "state.json").write_text(json.dumps(state, indent=2))
    return [*names, "dataset_info.json", "state.json"]


def _tables(data: Dataset) -> Iterator[Any]:
    rows = rows_of(data)
    width = rows.shape.length or max(int(lengths.max()) for _, lengths in groups(rows.documents))
    size = min(max(_TOKENS_AT_ONCE // width, 1), _ROWS_AT_ONCE, len(data))
    for batch in Loader(data, size, shuffle=False, rank=0, world_size=1):
        yield pa.table(_columns(batch, rows.shape.packed, rows.documents.features))


def _columns(batch: dict[str, Array], packed: bool, features: Features) -> dict[str, Any]:
    lanes = {key.removesuffix(_SEGMENT_IDS): ids for key, ids in batch.items() if key.endswith(_SEGMENT_IDS)}
    is_row = np.any([numbers.reshape(len(numbers), -1).any(axis=1) for numbers in lanes.values()], axis=0)
    of_documents = {field.name: field for field in features.values if field.column or field.name == DESIRABLE}
    masks = {"row_mask", "label_mask", *(f"{lane}mask" for lane, numbers in lanes.items() if numbers.ndim > 2)}
    columns = {}
    for key, array in batch.items():
        if key in masks or key.endswith(_SEGMENT_IDS) or key.startswith(DECODER):
            continue
        if key in of_documents:
            values = array if packed else array[is_row]
            column = _arrow_values(of_documents[key], values.tolist()) if array.dtype == object else _items(values)
            counts = lanes[""][is_row].max(axis=1) if packed else None
            columns[key] = column if counts is None else pa.ListArray.from_arrays(_offsets(counts), column)
        elif key in _ROW_LABELS and "label_mask" in batch:
            columns[key] = _row_labels(array[is_row], batch["label_mask"][is_row])
        elif packed or not key.endswith("position_ids"):
            lane = f"{DECODER}_" if key in ("labels", LOSS_WEIGHTS) and f"{DECODER}_" in lanes else _lane_of(key, lanes)
            is_stored = key in features.column_types and not key.endswith((IDS, TOKEN_TYPES))
            columns[key] = _lists(array[is_row], lanes[lane][is_row] > 0, wide=is_stored)
    if packed:
        numbers = lanes[""][is_row]
        # LLaMA-Factory and Axolotl read the borders from this mask, and TRL and Unsloth from the lengths.
        columns |= {"attention_mask": _lists(numbers, numbers > 0), "seq_lengths": _segment_lengths(numbers)}
    return columns


def _lane_of(key: str, lanes: dict[str, Array]) -> str:
    return max((prefix for prefix in lanes if key.startswith(prefix)), key=len)


def _lists(array: Array, is_real: Array, *, wide: bool = False) -> Any:
    """Each row without its padding. Where a row holds several texts, a list of those."""
    lengths = is_real.sum(axis=-1)
    if lengths.ndim == 1:
        return pa.ListArray.from_arrays(_offsets(lengths), _items(array[is_real], wide=wide))
    return pa.ListArray.from_arrays(
        _offsets((lengths > 0).sum(axis=1)), _lists(array[lengths > 0], is_real[lengths > 0])
    )


def _offsets(lengths: Array) -> Array:
    return offsets_of(lengths).astype(np.int32)


def _row_labels(labels: Array, is_labelled: Array) -> Any:
    """A row without a label gets null."""
    if labels.ndim == 1:
        return pa.array(labels, mask=~is_labelled)
    offsets = np.arange(len(labels) + 1, dtype=np.int32) * labels.shape[1]
    return pa.ListArray.from_arrays(offsets, labels.ravel(), mask=pa.array(~is_labelled))


def _segment_lengths(numbers: Array) -> Any:
    most = int(numbers.max()) + 1
    keys = np.arange(len(numbers))[:, None] * most + numbers
    lengths = np.bincount(keys.ravel(), minlength=len(numbers) * most).reshape(-1, most)[:, 1:]
    return _lists(lengths, lengths > 0)
