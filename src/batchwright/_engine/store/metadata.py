"""A field's values for all documents: as an array, or tallied."""

from collections import Counter
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from batchwright._engine.core.contents import Field
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.core.fields import decode_values
from batchwright._engine.core.ragged import Array
from batchwright._engine.store.base import StoredDocuments
from batchwright._engine.store.manifest import damaged
from batchwright._engine.store.numbering import groups_of

# Each kind's type in an array, and what lies under the mask where a value is missing.
_TYPES: dict[str, tuple[type, Any]] = {
    "missing": (np.float64, np.nan),
    "bool": (np.bool_, False),
    "int": (np.int64, 0),
    "float": (np.float64, np.nan),
    "text": (object, ""),
}


def find_field(documents: StoredDocuments, name: object) -> Field:
    """Among the metadata, or else the values."""
    fields = (*documents.contents.metadata, *documents.contents.values)
    for field in fields:
        if field.name == name:
            return field
    present = f"its fields are {', '.join(brief(field.name) for field in fields)}" if fields else "it has no fields"
    raise ArgumentError(
        f"The store has no field {brief(name)}; {present}. To keep a field of the records, name it in "
        "prepare(metadata=[...])."
    )


def read_field(documents: StoredDocuments, field: Field, group: range) -> tuple[list[Any], Array]:
    """Some documents' values, and which of them are None."""
    read = documents.metadata if field in documents.contents.metadata else documents.values
    lines = read(group, field.name)
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        if len(values := decode_values(lines)) == len(group):
            return values, lines.values[lines.offsets[:-1]] == ord("n")  # Only null begins so in JSON.
    raise damaged(documents.path, f"the field {brief(field.name)} cannot be read")


def field_array(documents: StoredDocuments, name: str) -> "np.ma.MaskedArray[Any, Any]":
    field = find_field(documents, name)
    kind, filler = (object, None) if field.is_list else _TYPES[field.kind]
    array: Array = np.empty(len(documents), kind)
    is_missing = np.empty(len(documents), bool)
    for group in groups_of(len(documents)):
        values, missing = read_field(documents, field, group)
        if field.kind == "text" and not field.is_list:
            # Equal texts share one object, or a language's code would take 50 bytes for each document.
            values = list(map(dict[Any, Any]().setdefault, values, values))
        own = np.fromiter(values, object, len(values))
        own[missing] = filler
        try:
            array[group.start : group.stop] = own
        except OverflowError:
            array = array.astype(object)  # Whole numbers beyond 64 bits stay exact.
            array[group.start : group.stop] = own
        is_missing[group.start : group.stop] = missing
    return np.ma.MaskedArray(array, is_missing, shrink=False)


def tokens_by(documents: StoredDocuments, name: str) -> list[dict[str, Any]]:
    """Each `value` of a field with its `documents` and `tokens`, most tokens first. None stands for missing."""
    field, tracks = find_field(documents, name), documents.contents.tracks
    counts: Counter[Any] = Counter()
    tokens: Counter[Any] = Counter()
    for group in groups_of(len(documents)):
        values, _ = read_field(documents, field, group)
        keys = [tuple(value) if type(value) is list else value for value in values] if field.is_list else values
        lengths = np.sum([documents.lengths(group, track.name) for track in tracks], axis=0)
        counts.update(keys)
        for key, length in zip(keys, lengths.tolist(), strict=True):
            tokens[key] += length
    return [
        {"value": list(key) if type(key) is tuple else key, "documents": counts[key], "tokens": total}
        for key, total in tokens.most_common()
    ]
