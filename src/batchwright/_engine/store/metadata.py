"""A field's values for all documents, conditions on them, and `select`."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partialmethod
from typing import Any

import msgspec
import numpy as np

from batchwright._engine.core.columns import as_array
from batchwright._engine.core.documents import Documents, Selection
from batchwright._engine.core.errors import ArgumentError, BatchIndexError, StoreError, brief, counted
from batchwright._engine.core.features import Field, decode_values
from batchwright._engine.core.ragged import Array, Ragged
from batchwright._engine.store.manifest import damaged
from batchwright._engine.store.views import groups_of

# The value that decides each operation, whatever its other side is.
_DECIDING = {np.bitwise_or: True, np.logical_or: True, np.bitwise_and: False, np.logical_and: False}

_TYPES: dict[str, type] = {"missing": float, "bool": bool, "int": np.int64, "float": float, "text": object}
# What lies under the mask, where a value is missing.
_FILLERS = {"missing": np.nan, "bool": False, "int": 0, "float": np.nan, "text": ""}
_EXACT_IN_A_FLOAT = 2**53
# Gives some documents' values, and which of them are present.
_Reader = Callable[[Documents, Field, range], tuple[Array, Array]]


def field_array(documents: Documents, name: str) -> "np.ma.MaskedArray[Any, Any]":
    """Read a field of all documents. Numbers that 64 bits would not hold exactly come as Python's."""
    field = find_field(documents, name)
    if field.is_list or field.kind not in ("int", "float"):
        return _read_field(documents, field, _decode, object if field.is_list else _TYPES[field.kind])
    try:
        numbers = _read_field(documents, field, _parse_numbers, _TYPES[field.kind])
    except ValueError:  # A whole number is too large, or the field is damaged.
        return _read_field(documents, field, _decode, object)
    if field.kind == "int" or not np.any(np.abs(numbers.data) >= _EXACT_IN_A_FLOAT):
        return numbers
    exact = _read_field(documents, field, _decode, object)
    return numbers if exact.tolist() == numbers.tolist() else exact


def find_field(documents: Documents, name: object) -> Field:
    """Find a field by its name among the metadata, or else among the values."""
    fields = (*documents.features.metadata, *documents.features.values)
    for field in fields:
        if field.name == name:
            return field
    present = f"its fields are {', '.join(brief(field.name) for field in fields)}" if fields else "it has no fields"
    raise ArgumentError(
        f"The store has no field {brief(name)}; {present}. To keep a field of the records, name it in "
        "prepare(metadata=[...])."
    )


def distinct_values(documents: Documents, field: Field, group: range) -> tuple[list[Any], Array]:
    """The values that some documents have, and each document's index among them. Equal lines are decoded once."""
    distinct, indices = _lines(documents, field, group).distinct()
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        if len(values := decode_values(distinct)) == len(distinct):
            return values, indices
    raise _unreadable(documents, field)


def tokens_by(documents: Documents, name: str) -> list[dict[str, Any]]:
    """Each `value` of a field with its `documents` and `tokens`, most tokens first. None stands for missing."""
    field, tracks = find_field(documents, name), documents.features.tracks
    counts: Counter[Any] = Counter()
    tokens: Counter[Any] = Counter()
    for group in groups_of(len(documents)):
        values, indices = distinct_values(documents, field, group)
        lengths = np.sum([documents.lengths(group, track.name) for track in tracks], axis=0)
        sums = np.bincount(indices).tolist(), np.bincount(indices, lengths).tolist()
        for value, count, total in zip(values, *sums, strict=True):
            key = tuple(value) if type(value) is list else value
            counts[key] += count
            tokens[key] += int(total)
    return [
        {"value": list(key) if type(key) is tuple else key, "documents": counts[key], "tokens": total}
        for key, total in tokens.most_common()
    ]


def _lines(documents: Documents, field: Field, group: range) -> Ragged:
    read = documents.metadata if field in documents.features.metadata else documents.values
    lines = read(group, field.name)
    if lines.lengths.min() == 0:  # Arrow trusts the borders that it is given.
        raise _unreadable(documents, field)
    return lines


def _unreadable(documents: Documents, field: Field) -> StoreError:
    return damaged(documents.path, f"the field {brief(field.name)} cannot be read")


def _read_field(documents: Documents, field: Field, read: _Reader, kind: type) -> "np.ma.MaskedArray[Any, Any]":
    array: Array = np.full(len(documents), _FILLERS[field.kind], kind)
    is_missing = np.empty(len(documents), bool)
    for group in groups_of(len(documents)):
        found, is_present = read(documents, field, group)
        array[group.start : group.stop][is_present] = found[is_present]
        is_missing[group.start : group.stop] = ~is_present
    values = FieldArray(array, is_missing, shrink=False)
    values.is_exact, values.holds_texts = True, field.kind == "text"
    return values


def _decode(documents: Documents, field: Field, group: range) -> tuple[Array, Array]:
    values, indices = distinct_values(documents, field, group)
    is_present = np.array([value is not None for value in values])
    return np.fromiter(values, object, len(values))[indices], is_present[indices]


def _parse_numbers(documents: Documents, field: Field, group: range) -> tuple[Array, Array]:
    """Parse numbers without a Python object for each. To Arrow, each line is a text, and its line feed a null."""
    import pyarrow as pa

    lines, kind = _lines(documents, field, group), _TYPES[field.kind]
    is_present = lines.values[lines.offsets[:-1]] != ord("n")  # Only null begins so in JSON.
    borders, is_valid = lines.offsets.repeat(2)[1:], np.zeros(2 * len(lines), bool)
    borders[1::2] -= 1
    is_valid[::2] = is_present
    buffers = [pa.py_buffer(part) for part in (np.packbits(is_valid, bitorder="little"), borders, lines.values)]
    numbers = pa.Array.from_buffers(pa.large_string(), len(is_valid), buffers).cast(pa.from_numpy_dtype(kind))
    return np.frombuffer(numbers.buffers()[1], kind, len(is_valid))[::2], is_present


def no_such_document(number: int, count: int) -> BatchIndexError:
    return BatchIndexError(f"There is no document {number}: the store has {count:,}, numbered from 0.")


def selection_of(chosen: Any, count: int) -> Selection:
    """Check what `select` was given for a store of `count` documents, and return a range or a new array."""
    if isinstance(chosen, slice):
        try:
            return range(count)[chosen]
        except (TypeError, ValueError):
            raise ArgumentError(f"The slice is {brief(chosen)}; use whole numbers, and a step other than 0.") from None
    if isinstance(chosen, range) and chosen and min(chosen[0], chosen[-1]) >= 0 and max(chosen[0], chosen[-1]) < count:
        return chosen
    array = _as_indices(chosen)
    if array.dtype.kind == "b":
        if len(array) != count:
            raise ArgumentError(
                f"The mask has {counted(len(array), 'value')}, and the store has {counted(count, 'document')}; give "
                "one for each. A mask fits only the store or view that it was computed from."
            )
        return np.flatnonzero(array)
    # Of two documents, [0, 1] and [1, 0] are orders.
    if len(array) == count > 2 and array.min() >= 0 and array.max() <= 1:
        raise ArgumentError(
            f"select got a 0 or 1 for each of the {count:,} documents, which as indices would repeat the first two. "
            "Give booleans, as in np.asarray(chosen) == 1."
        )
    for extreme in (int(array.min()), int(array.max())) if len(array) else ():
        if not -count <= extreme < count:
            raise no_such_document(extreme, count)
    numbers = array.astype(np.int64)
    numbers[numbers < 0] += count
    return numbers


def _as_indices(chosen: Any) -> Array:
    if isinstance(chosen, np.ma.MaskedArray):
        if chosen.dtype.kind != "b" and np.ma.is_masked(chosen):
            raise ArgumentError(
                "select got numbers of which some are masked. Give a condition on them, as in numbers == 1, or the "
                "indices that .compressed() gives."
            )
        if not _is_exact(chosen):
            unknown = int(np.count_nonzero(chosen.mask))
            raise ArgumentError(
                f"The condition is masked for {counted(unknown, 'document')}, where some of its "
                "parts may hold. Settle each part with .filled(False) or .filled(True)."
            )
        chosen = chosen.filled(False)
    try:
        array = as_array(list(chosen) if isinstance(chosen, Iterator) else chosen, flat=True)
        if array.dtype.kind != "f" or len(array) == 0:
            return array
    except ValueError:
        pass
    raise ArgumentError(f"select got {brief(chosen)}; give a list of indices, or a boolean for each document.")


class FieldArray(np.ma.MaskedArray[Any, Any]):
    """A masked array with the logic of SQL: true or missing is true, and false and missing is false. NumPy masks both.

    `is_exact` marks a result that is masked only where it is unknown. Operations that are not seen here lose the mark.
    """

    is_exact = False
    holds_texts = False

    def __array_wrap__(self, array: Any, context: Any = None, *since_numpy_2: Any) -> Any:
        result = super().__array_wrap__(array, context, *since_numpy_2)
        if context is None or not isinstance(result, FieldArray) or result.dtype != bool:
            return result
        function, operands = context[0], context[1][: context[0].nin]
        if function in _DECIDING:
            deciding = _DECIDING[function]
            first, second = (np.ma.filled(operand, not deciding).astype(bool) == deciding for operand in operands)
            result = FieldArray(result.data, np.ma.getmaskarray(result) & ~(first | second))
        return result._as_result_of(*operands)

    def _compared(self, method: str, other: Any) -> Any:
        if self.holds_texts and isinstance(other, int | float | np.number):
            raise ArgumentError(
                f"The field holds texts, such as {brief(self.compressed()[:3].tolist())}, and is compared with the "
                f"number {other}. Compare it with a text, or make numbers of it with a transform in prepare."
            )
        if self.dtype.kind in "biuf" and isinstance(other, str) and self.count():
            raise ArgumentError(
                f"The field holds values such as {brief(self.compressed()[:3].tolist())}, and is compared with the "
                f"text {brief(other)}. Compare it with such a value: for a class, store.label_names.index(name)."
            )
        result = getattr(super(), method)(other)
        return result._as_result_of(self, other) if isinstance(result, FieldArray) else result

    __eq__ = partialmethod(_compared, "__eq__")
    __ne__ = partialmethod(_compared, "__ne__")
    __lt__ = partialmethod(_compared, "__lt__")
    __le__ = partialmethod(_compared, "__le__")
    __gt__ = partialmethod(_compared, "__gt__")
    __ge__ = partialmethod(_compared, "__ge__")

    def _as_result_of(self, *operands: Any) -> "FieldArray":
        # What is unknown is false for whoever ignores the mask, as `keep &= condition` on a plain array does.
        self.data[np.ma.getmaskarray(self)] = False
        self.is_exact = all(map(_is_exact, operands))
        return self

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        return self | other

    def __iand__(self, other: Any) -> Any:  # type: ignore[misc]
        return self & other


def _is_exact(condition: Any) -> bool:
    """Whether none of its masked values could be known."""
    return not np.ma.is_masked(condition) or condition.dtype != bool or getattr(condition, "is_exact", False)
