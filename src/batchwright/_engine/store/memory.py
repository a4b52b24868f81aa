"""`from_tokens`: a store in memory."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from batchwright._engine.core.columns import (
    ID_LIMIT,
    Column,
    as_array,
    check_ids,
    check_name,
    check_token_column,
    described,
    document_value,
    parse_extra_columns,
    token_type,
    token_values,
)
from batchwright._engine.core.counters import Summary
from batchwright._engine.core.errors import ArgumentError, brief, check_integer
from batchwright._engine.core.features import (
    IDS,
    LOSS_MASK,
    MAIN,
    Chunk,
    Features,
    Field,
    Track,
    encode_values,
    field_of,
    widened,
)
from batchwright._engine.core.ragged import Array, Ragged
from batchwright._engine.store.manifest import columns_in, series_of
from batchwright._engine.store.shards import ArrayDocuments
from batchwright._engine.store.store import Store


def from_tokens(
    documents: Iterable[Any],
    *,
    loss_masks: Iterable[Any] | None = None,
    pad_id: int = 0,
    columns: Mapping[str, Iterable[Any]] | None = None,
    extra_columns: Mapping[str, Column] | None = None,
) -> Store:
    """Make a store in memory from lists or arrays of ids. Nothing is added to them.

    Args:
        documents: The ids of each document.
        loss_masks: For each document, which of its tokens are targets.
        pad_id: The id that fills rows.
        columns: Other values that reach the batches, by name. For each document, one holds a number or a text, or
            a list with a value or a vector for each token.
        extra_columns: A `Column` for those of `columns` of which there is more to say.

    Examples:
        >>> store = bw.from_tokens([[5, 6], [7]], columns={"loss_weights": [[1, 0.5], [2]], "reward": [0.1, 0.9]})
    """
    pad_id = check_integer("pad_id", pad_id, 0, ID_LIMIT - 1)
    arrays = _read_each("documents", _listed("documents", documents), lambda _, ids: as_array(ids, flat=True))
    if not arrays:
        raise ArgumentError("documents is empty; give at least one list of token ids.")
    stored, values = {IDS: _token_column(arrays)}, {}
    lengths, given = stored[IDS].lengths.tolist(), parse_extra_columns(extra_columns)
    if unknown := given.keys() - (columns or {}).keys():
        raise ArgumentError(f"extra_columns describes {min(unknown)!r}, which columns lacks; give its values there.")
    masks = {} if loss_masks is None else {LOSS_MASK: "bool"}
    features = Features((Track(MAIN, {IDS: stored[IDS].values.dtype.name} | masks),))
    if loss_masks is not None:
        cells = _listed("loss_masks", loss_masks, len(lengths))
        stored[LOSS_MASK] = _token_values("loss_masks", LOSS_MASK, Column(dtype="bool"), cells, lengths)
    for name, listed in (columns or {}).items():
        check_token_column(name)
        cells = _listed(what := f"columns[{name!r}]", listed, len(lengths))
        try:
            column = described(name, given.get(name) or Column(), cells)
        except ValueError as error:
            raise ArgumentError(f"{what} {error}.") from None
        if column.aligns_with == "document":
            field, values[name] = _document_values(what, name, column, cells)
            features = replace(features, values=(*features.values, field))
        else:
            stored[name] = _token_values(what, name, column, cells, lengths)
            features = features.with_column(MAIN, name, column)
    return Store(MemoryDocuments(Chunk({MAIN: stored}, values), features, pad_id))


class MemoryDocuments(ArrayDocuments):
    def __init__(self, chunk: Chunk, features: Features, pad_id: int) -> None:
        arrays = {}
        for key, series in series_of(features).items():
            columns = columns_in(chunk, *key)
            arrays[series.offsets] = columns[series.leading].offsets
            arrays |= {suffix: columns[column].values for column, (suffix, _) in series.columns.items()}
        super().__init__(features, "<memory>", len(chunk), arrays)
        supervised = chunk.supervised_tokens if features.has_loss_mask else None
        self.pad_id = pad_id
        self.summary = Summary(documents=len(chunk), tokens=chunk.tokens, supervised_tokens=supervised)


def _listed(what: str, cells: Iterable[Any], documents: int | None = None) -> list[Any]:
    if not isinstance(cells, Iterable):
        raise ArgumentError(f"{what} is {brief(cells)}; give one list of numbers for each document.")
    if len(listed := list(cells)) != documents and documents is not None:
        raise ArgumentError(f"{what} has {len(listed)} entries for {documents} documents; give one for each.")
    return listed


def _read_each(what: str, cells: list[Any], read: Callable[[int, Any], Any]) -> list[Any]:
    results = []
    for index, cell in enumerate(cells):
        try:
            results.append(read(index, cell))
        except ValueError as error:
            raise ArgumentError(f"{what}[{index}] {error}.") from None
    return results


def _token_column(arrays: list[Array]) -> Ragged:
    if all(array.dtype.kind in "iu" for array in arrays if len(array)):
        ids = Ragged.from_arrays(arrays, np.int64)
        largest = int(ids.values.max(initial=0))
        if ids.values.min(initial=0) >= 0 and largest < ID_LIMIT:
            return Ragged(ids.values.astype(token_type(largest)), ids.offsets)
    # Something is wrong; only now is it worth looking at each document.
    _read_each("documents", arrays, lambda _, array: check_ids(array))
    raise AssertionError("the bulk check and check_ids disagree")


def _token_values(what: str, name: str, column: Column, cells: list[Any], lengths: list[int]) -> Ragged:
    arrays = _read_each(what, cells, lambda index, cell: token_values(name, column, cell, lengths[index]))
    return Ragged.from_arrays(arrays, column.dtype)


def _document_values(what: str, name: str, column: Column, cells: list[Any]) -> tuple[Field, Ragged]:
    check_name(name)
    values = _read_each(what, cells, lambda _, cell: document_value(name, column, cell))
    try:
        field = reduce(widened, (field_of(name, value) for value in values), Field(name, column=column))
    except ValueError as error:
        raise ArgumentError(f"{what} {error}; give it one type.") from None
    return field, encode_values(values)
