"""`export`: documents or rows in another tool's format.

pyarrow is imported where it is used, since the command line and a Megatron export start without it.
"""

import json
import os
import re
from itertools import chain, count
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from batchwright._engine.core.columns import DESIRABLE, LOSS_WEIGHTS
from batchwright._engine.core.documents import Documents
from batchwright._engine.core.errors import ArgumentError, StoreError, brief, check_choice
from batchwright._engine.core.features import (
    IDS,
    LOSS_MASK,
    MAIN,
    TOKEN_TYPES,
    Chunk,
    Features,
    Field,
    decode_values,
    numbered,
)
from batchwright._engine.core.ragged import Array, offsets_of
from batchwright._engine.io.files import (
    atomic_file,
    local_path,
    passing_lock,
    remove_leftovers,
    remove_path,
    replace_together,
    sync_path,
    temporary_beside,
)
from batchwright._engine.objectives import objective_of
from batchwright._engine.objectives.supervised import DECODER
from batchwright._engine.rows.dataset import Dataset, rows_of
from batchwright._engine.rows.pad import pad
from batchwright._engine.store.manifest import stored_dtype
from batchwright._engine.store.store import Store, documents_of
from batchwright._engine.store.token_files import pair_paths, write_index
from batchwright._engine.store.views import groups_of

ExportFormat = Literal["megatron", "parquet", "datasets"]
_OTHER_FORMATS = re.compile(
    r"\.(jsonl?|ndjson|csv|tsv|txt|xlsx|arrow|feather|np[yz]|pt|pkl|h5|hdf5|safetensors|tfrecords?|mds|tar|zip|gz|zst)\Z",
    re.IGNORECASE,
)
_DATASETS_FILE = re.compile(r"state\.json|dataset_info\.json|(data|cache)-[\w-]+\.arrow")
_MOST_TOKENS = 2**31 - 1  # Megatron and Arrow count a document's tokens in 32 bits.
_TOKENS_AT_ONCE, _ROWS_AT_ONCE = 1 << 20, 1 << 12
_FILE_BYTES = 1 << 29
_ARROW_TYPES = {"missing": "null", "bool": "bool", "int": "int64", "float": "float64", "text": "string"}
_SEGMENT_IDS = "segment_ids"
_ROW_LABELS = ("labels", "start_positions", "end_positions")


def export(
    store: Store | Dataset, path: str | os.PathLike[str], *, format: ExportFormat = "megatron", overwrite: bool = False
) -> list[Path]:
    """Write documents or rows for another tool, and return what was written.

    Args:
        store: A store. For `"datasets"`, also what `pack` or `pad` returned.
        path: The name of the file or folder. For `"megatron"`, the part before `.bin` and `.idx`.
        format: `"megatron"` holds token ids alone, so it refuses a store with more, such as a loss mask.
            `"parquet"` has every stored column. `"datasets"` is a folder for `load_from_disk`, with the `input_ids`,
            `attention_mask` and `labels` that trainers take.
        overwrite: Replace what an earlier export wrote there.

    Examples:
        >>> export(pack(store, 2048), "export/chat", format="datasets")
    """
    check_choice("format", format, get_args(ExportFormat))
    check_choice("overwrite", overwrite, (False, True))
    if isinstance(store, Dataset) and format != "datasets":
        raise ArgumentError(f"format={format!r} holds documents, not rows; give the store, or use format='datasets'.")
    documents = documents_of(store.store if isinstance(store, Dataset) else store)
    if len(store) == 0:
        raise ArgumentError(f"The data has no rows to export: {store.stats}. Raise the length, or change overflow.")
    if documents.features.processor:
        raise ArgumentError(f"The store has pictures or sound, which format={format!r} cannot hold. Use copy instead.")
    files = _files(path, format)
    for file in files:
        _check_replaceable(file, format, overwrite)
    if _longest(documents) > _MOST_TOKENS:
        raise ArgumentError(f"A document has more than {_MOST_TOKENS:,} tokens; split it before exporting.")
    try:
        # Every rank of a job may export. They take turns, or one would remove another's work as a leftover.
        with passing_lock(files[0].with_name(f".{files[0].name[:100]}.lock")):
            if not any(file.is_symlink() for file in files):  # A killed export's files may lead into what it left.
                remove_leftovers(files[0])
            if format == "megatron":
                _write_megatron(documents, *files)
            elif format == "parquet":
                _write_parquet(documents, *files)
            else:
                _write_datasets(store if isinstance(store, Dataset) else pad(store), *files)
            for file in files:
                remove_leftovers(file)
    except OSError as error:
        raise StoreError(
            f"Cannot write {files[0]}: {error.strerror or error}. Put that right and try again."
        ) from error
    return files


def _check_replaceable(path: Path, format: ExportFormat, overwrite: bool) -> None:
    if format == "datasets" and path.is_dir():
        if not (names := [file.name for file in path.iterdir()]):
            return
        if not all(_DATASETS_FILE.fullmatch(name) for name in names):
            raise StoreError(f"{path} holds other files than a data set's. Give a new or empty folder.")
    elif path.is_dir():
        raise StoreError(f"{path} is a folder. Give the name of a file to write.")
    if path.exists() and not overwrite:
        raise StoreError(f"{path} exists already. Use overwrite to replace it, or give another path.")


def _files(path: object, format: ExportFormat) -> list[Path]:
    place, given = local_path("path", path, "a name such as 'out/web'"), str(path)
    if given.rpartition("/")[2] in ("", ".", ".."):
        raise ArgumentError(f"path is {brief(path)}; give a name on a local or mounted file system, as in 'out/web'.")
    if format == "megatron" and given.lower().endswith(".parquet"):
        raise ArgumentError(f"path is {brief(given)}, and format is 'megatron'; give format='parquet'.")
    if format == "megatron" and (extension := _OTHER_FORMATS.search(given)):
        raise ArgumentError(
            f"path is {brief(given)}, but no export has the format {extension[0]!r}. The formats are "
            f"{', '.join(map(repr, get_args(ExportFormat)))}. For a Megatron pair of that name, add '.bin' to it."
        )
    return list(pair_paths(place)) if format == "megatron" else [place]


def _longest(documents: Documents) -> int:
    tracks = documents.features.tracks
    return max(
        int(documents.lengths(group, track.name).max()) for group in groups_of(len(documents)) for track in tracks
    )


def _write_megatron(documents: Documents, bin_path: Path, idx_path: Path) -> None:
    features, summary = documents.features, documents.summary
    if not features.is_single:
        raise ArgumentError(
            f"Megatron's format has no place for a {objective_of(features).name} store; use format='parquet'."
        )
    harmless = {IDS, LOSS_MASK} if summary.supervised_tokens == summary.tokens else {IDS}
    keys = [*features.column_types, *(field.name for field in features.values)]
    if lost := [key for key in keys if key not in harmless]:
        effect = ", so prompts would be trained on" if LOSS_MASK in lost else ""
        raise ArgumentError(
            f"Megatron's format holds ids alone, and has no place for {', '.join(lost)}{effect}. Use format='parquet'. "
            "To train on the ids alone, export from_tokens(document['input_ids'] for document in store)."
        )
    kind, staging = features.column_types[IDS], temporary_beside(bin_path)
    dtype = stored_dtype("int32" if kind == "uint32" else kind)  # The index has no code for uint32.
    try:
        staging.mkdir()
        with (staging / idx_path.name).open("wb") as file:
            write_index(file, dtype, documents)
        with (staging / bin_path.name).open("wb") as file:
            for chunk in documents.chunks():
                file.write(np.ascontiguousarray(chunk.tracks[MAIN][IDS].values, dtype).data)
        # A full disk must show while the old pair is still in place.
        for written in (*staging.iterdir(), staging):
            sync_path(written)
        replace_together(staging, [bin_path, idx_path])
    finally:
        if not bin_path.is_symlink() and not idx_path.is_symlink():
            remove_path(staging)


def _write_parquet(documents: Documents, path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def table(chunk: Chunk) -> Any:
        columns = {
            key: _nested(column.lengths, _items(column.values, wide=not key.endswith(IDS)))
            for key, column in chunk.columns(documents.features)
        }
        for field in documents.features.values:
            columns[field.name] = _arrow_values(field, decode_values(chunk.values[field.name]))
        return pa.table(columns)

    tables = map(table, documents.chunks())
    first = next(tables)
    with atomic_file(path) as file, pq.ParquetWriter(file, first.schema, compression="zstd") as writer:
        for each in chain([first], tables):
            writer.write_table(each)


def _write_datasets(data: Dataset, path: Path) -> None:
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
    """Write the rows under names that are not `taken`. Returns all files' names, with the state file's last."""
    import pyarrow as pa

    from batchwright._engine.loader.loader import Loader

    rows, names = rows_of(data), []
    size = min(max(_TOKENS_AT_ONCE // (rows.shape.length or _longest(rows.documents)), 1), _ROWS_AT_ONCE, len(data))
    batches = Loader(data, size, shuffle=False, rank=0, world_size=1)
    tables = (pa.table(_columns(batch, rows.shape.packed, rows.documents.features)) for batch in batches)
    free = (name for number in count() if (name := f"data-{number:05}.arrow") not in taken)
    for first, name in zip(tables, free, strict=False):
        names.append(name)
        with pa.OSFile(str(folder / name), "wb") as file, pa.ipc.new_stream(file, first.schema) as writer:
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


def _columns(batch: dict[str, Array], packed: bool, features: Features) -> dict[str, Any]:
    """Turn a batch into Arrow arrays, without its padding and its filler rows."""
    # A lane is the arrays that share one array of segment ids. Their keys begin alike, as with "chosen_".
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
            columns[key] = _nested(lanes[""][is_row].max(axis=1), column) if packed else column
        elif key in _ROW_LABELS and "label_mask" in batch:
            columns[key] = _row_labels(array[is_row], batch["label_mask"][is_row])
        elif packed or not key.endswith("position_ids"):
            is_stored = key in features.column_types and not key.endswith((IDS, TOKEN_TYPES))
            columns[key] = _lists(array[is_row], lanes[_lane_of(key, lanes)][is_row] > 0, wide=is_stored)
    if packed:
        numbers = lanes[""][is_row]
        # LLaMA-Factory and Axolotl read the borders from this mask, and TRL and Unsloth from the lengths.
        columns |= {"attention_mask": _lists(numbers, numbers > 0), "seq_lengths": _segment_lengths(numbers)}
    return columns


def _lane_of(key: str, lanes: dict[str, Array]) -> str:
    if key in ("labels", LOSS_WEIGHTS) and f"{DECODER}_" in lanes:
        return f"{DECODER}_"
    return max((prefix for prefix in lanes if key.startswith(prefix)), key=len)


def _segment_lengths(numbers: Array) -> Any:
    most = int(numbers.max()) + 1
    keys = np.arange(len(numbers))[:, None] * most + numbers
    lengths = np.bincount(keys.ravel(), minlength=len(numbers) * most).reshape(-1, most)[:, 1:]
    return _lists(lengths, lengths > 0)


def _lists(array: Array, is_real: Array, *, wide: bool = False) -> Any:
    """Each row without its padding. Where a row holds several texts, a list of those."""
    lengths = is_real.sum(axis=-1)
    if lengths.ndim == 1:
        return _nested(lengths, _items(array[is_real], wide=wide))
    return _nested((lengths > 0).sum(axis=1), _lists(array[lengths > 0], is_real[lengths > 0]))


def _row_labels(labels: Array, is_labelled: Array) -> Any:
    """One label or a list of them for each row, and null for a row that has none."""
    import pyarrow as pa

    if labels.ndim == 1:
        return pa.array(labels, mask=~is_labelled)
    return _nested([labels.shape[1]] * len(labels), labels.ravel(), mask=pa.array(~is_labelled))


def _arrow_values(field: Field, values: list[Any]) -> Any:
    """A field as an Arrow array. Named classes become an ordered dictionary, which keeps their numbers and names."""
    import pyarrow as pa

    if field.kind != "text" or field.names is None:
        kind = pa.type_for_alias(_ARROW_TYPES[field.kind])
        return pa.array(values, pa.list_(kind) if field.is_list else kind)
    numbers = numbered(field, values)
    flat = [number for row in numbers for number in row or ()] if field.is_list else numbers
    classes = pa.DictionaryArray.from_arrays(pa.array(flat, pa.int32()), list(field.names), ordered=True)
    if not field.is_list:
        return classes
    is_missing = pa.array([row is None for row in numbers], pa.bool_())
    return _nested([len(row or ()) for row in numbers], classes, mask=is_missing)


def _items(values: Array, *, wide: bool = True) -> Any:
    """Numbers or vectors as an Arrow array. Whole numbers get 32 bits, unless they have more and may be `wide`."""
    import pyarrow as pa

    is_narrow = values.dtype.kind in "iu" and not (wide and values.dtype.name in ("int64", "uint32"))
    items = pa.array(np.ascontiguousarray(values, np.int32 if is_narrow else values.dtype).reshape(-1))
    for size in reversed(values.shape[1:]):
        items = pa.FixedSizeListArray.from_arrays(items, size)
    return items


def _nested(lengths: Array | list[int], items: Any, mask: Any = None) -> Any:
    """Cut an Arrow array into lists of these lengths."""
    import pyarrow as pa

    return pa.ListArray.from_arrays(offsets_of(lengths).astype(np.int32), items, mask=mask)
