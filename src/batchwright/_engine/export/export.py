"""`export`: a store's documents in another tool's format."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from batchwright._engine.core.errors import ArgumentError, StoreError, brief, check_choice
from batchwright._engine.core.features import IDS, LOSS_MASK, MAIN
from batchwright._engine.core.ragged import Array
from batchwright._engine.io.local import (
    local_path,
    passing_lock,
    remove_leftovers,
    remove_path,
    replace_together,
    sync_path,
    temporary_beside,
)
from batchwright._engine.objectives.table import task_of
from batchwright._engine.rows.dataset import Dataset
from batchwright._engine.rows.pad import pad
from batchwright._engine.store.manifest import stored_dtype
from batchwright._engine.store.megatron import GROUP, MAX_SEQUENCE_TOKENS, pair_paths, write_index
from batchwright._engine.store.store import Store, documents_of

ExportFormat = Literal["megatron", "parquet", "datasets"]
_OTHER_FORMATS = re.compile(
    r"\.(jsonl?|ndjson|csv|tsv|txt|xlsx|arrow|feather|np[yz]|pt|pkl|h5|hdf5|safetensors|tfrecords?|mds|tar|zip|gz|zst)\Z",
    re.IGNORECASE,
)
_DATASETS_FILE = re.compile(r"state\.json|dataset_info\.json|(data|cache)-[\w-]+\.arrow")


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
    documents = store.store if isinstance(store, Dataset) else store
    if len(documents_of(documents)) == 0:
        raise ArgumentError(f"The store has no documents to export: {documents.stats}.")
    if len(store) == 0:
        raise ArgumentError(f"The data has no rows to export: {store.stats}. Raise the length, or change overflow.")
    if documents_of(documents).features.processor:
        raise ArgumentError(f"The store has pictures or sound, which format={format!r} cannot hold. Use copy instead.")
    files = _files(path, format)
    for file in files:
        _check_replaceable(file, format, overwrite)
    if any(lengths.max() > MAX_SEQUENCE_TOKENS for lengths in _lengths(documents)):
        raise ArgumentError(f"A document has more than {MAX_SEQUENCE_TOKENS:,} tokens; split it before exporting.")
    try:
        # Every rank of a job may export. They take turns, or one would remove another's work as a leftover.
        with passing_lock(files[0].with_name(f".{files[0].name[:100]}.lock")):
            if not any(file.is_symlink() for file in files):  # A killed export's files may lead into what it left.
                remove_leftovers(files[0])
            if format == "megatron":
                _write_megatron(documents, *files)
            else:
                from batchwright._engine.export import arrow  # Only these formats need pyarrow.

                if format == "parquet":
                    arrow.write_parquet(documents_of(documents), *files)
                else:
                    arrow.write_datasets(store if isinstance(store, Dataset) else pad(store), *files)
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


def _lengths(store: Store) -> Iterator[Array]:
    return (store.lengths(first, first + GROUP) for first in range(0, len(store), GROUP))


def _write_megatron(store: Store, bin_path: Path, idx_path: Path) -> None:
    features = documents_of(store).features
    if not features.is_single:
        raise ArgumentError(f"Megatron's format has no place for a {task_of(features)} store; use format='parquet'.")
    summary = documents_of(store).summary
    harmless = {IDS, LOSS_MASK} if summary.supervised_tokens == summary.tokens else {IDS}
    if lost := [
        key for key in (*features.column_types, *(field.name for field in features.values)) if key not in harmless
    ]:
        effect = ", so prompts would be trained on" if LOSS_MASK in lost else ""
        raise ArgumentError(
            f"Megatron's format holds ids alone, and has no place for {', '.join(lost)}{effect}. Use format='parquet'. "
            "To train on the ids alone, export from_tokens(document['input_ids'] for document in store)."
        )
    dtype, staging = stored_dtype(features.column_types[IDS]), temporary_beside(bin_path)
    try:
        staging.mkdir()
        with (staging / idx_path.name).open("wb") as file:
            write_index(file, dtype, len(store), lambda: _lengths(store))
        with (staging / bin_path.name).open("wb") as file:
            for chunk in documents_of(store).chunks():
                file.write(np.ascontiguousarray(chunk.tracks[MAIN][IDS].values, dtype).data)
        # A full disk must show while the old pair is still in place.
        for written in (*staging.iterdir(), staging):
            sync_path(written)
        replace_together(staging, [bin_path, idx_path])
    finally:
        if not bin_path.is_symlink() and not idx_path.is_symlink():
            remove_path(staging)
