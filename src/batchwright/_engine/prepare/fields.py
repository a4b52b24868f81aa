"""Labels and metadata, whose types only the whole input settles.

`Metadata` reads the kept columns, a task's `FieldTracker` notes their types, and the job's `FieldTypes` adds those up.
"""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import numpy as np

from batchwright._engine.core.columns import NO_VALUE, Notation, as_truth, is_no_number, is_number
from batchwright._engine.core.counters import Count, Counters
from batchwright._engine.core.errors import InputError, brief
from batchwright._engine.core.features import (
    LABEL,
    Features,
    Field,
    decode_values,
    encode_values,
    field_of,
    shallow,
    widened,
)
from batchwright._engine.readers.base import Records
from batchwright._engine.readers.spans import span_and_number
from batchwright._engine.schemas.base import Encoded, by_index
from batchwright._engine.schemas.cells import as_text, find_column, optional_field
from batchwright._engine.tokenizer.encoder import repair_surrogates

# A column with more different texts holds no classes, and its names would swell the manifest.
MAX_NAMES = 1 << 20
_MOST_CLASSES = 1000
# Postcodes, telephone numbers and hashes are no numbers.
_CODE = re.compile(r"\s*(?:[-+]?0[0-9]|\+[0-9]{7}|[0-9]{20}|[0-9]+[eE][0-9]{3})")


class UnknownFieldError(InputError):
    """A field that no record has."""


@dataclass(frozen=True)
class Metadata:
    """The columns that are kept beside each document.

    A table holds only text. Its cells become the numbers and booleans that they spell, except in `text_fields`.
    Fields whose first cells are such values have `notations`, and in them a word such as NA is a missing value.
    `unseen` are the fields that the first records lack, and `present` the columns that those have.
    """

    names: tuple[str, ...]
    text_fields: frozenset[str]
    notations: dict[str, Notation]
    unseen: tuple[str, ...]
    present: tuple[str, ...]

    @classmethod
    def of(cls, names: Sequence[str], sample: Sequence[Any], from_table: bool) -> "Metadata":
        records = [record for record in sample if isinstance(record, dict)]
        present = {str(column): None for record in records for column in record}
        text_fields, notations = set(), {}
        for name in names:
            cells = [optional_field(record, name) for record in records]
            texts = {cell.strip() for cell in cells if isinstance(cell, str)} - {""}
            words = {text for text in texts if not (from_table and _spells_a_value(text))}
            if len(words) < len(texts) or any(isinstance(cell, int | float) for cell in cells):
                holds_values = all(map(is_no_number, words))
            else:
                holds_values = from_table and bool(words) and words <= NO_VALUE
            if holds_values:
                notations[name] = Notation.of(texts)
            elif from_table and words:
                text_fields.add(name)
        unseen = [name for name in names if find_column(present, name) is None]
        return cls(tuple(names), frozenset(text_fields), notations, tuple(unseen), tuple(present))

    def added_to(self, features: Features) -> Features:
        return replace(features, metadata=(*features.metadata, *map(Field, self.names)))

    def describe(self) -> dict[str, Any] | None:
        commas = [name for name, notation in self.notations.items() if notation.decimal_mark == ","]
        described = {"names": self.names, "spelt": sorted(self.text_fields)} | ({"commas": commas} if commas else {})
        return described if self.names else None

    def check_found(self, features: Features) -> None:
        """Raise for a field that no record had. `features` are those of the whole input."""
        for field in features.metadata:
            if field.name in self.unseen and field == Field(field.name):
                raise UnknownFieldError(
                    f"metadata names {brief(field.name)}, which no record has. "
                    f"The columns are {brief(list(self.present), 400)}; name some of them."
                )

    def encode_with(
        self, encode: Callable[[Records, Counters], Encoded], records: Records, counters: Counters, from_table: bool
    ) -> Encoded:
        """The documents that `encode` makes of the records, each with its record's metadata."""
        if not self.names:
            return encode(records, counters)
        encoded, numbers = by_index(encode, records, counters), records.numbers
        rows, good = [], []
        for place, index in enumerate(encoded.numbers):
            try:
                rows.append([self._value(records.values[index], name, counters, from_table) for name in self.names])
                good.append(place)
            except ValueError as error:
                counters.reject(numbers[index], str(error))
        chunk = encoded.chunk if len(good) == len(encoded.numbers) else encoded.chunk.take(np.array(good, np.int64))
        fields = {name: encode_values([row[place] for row in rows]) for place, name in enumerate(self.names)}
        return Encoded(
            replace(chunk, metadata={**chunk.metadata, **fields}), [numbers[encoded.numbers[place]] for place in good]
        )

    def _value(self, record: dict[Any, Any], name: str, counters: Counters, from_table: bool) -> Any:
        """Read one field. Raises a ValueError to reject the record."""
        cell = record[name] if name in record else optional_field(record, name)
        try:
            return _plain(self._parsed(cell, name, counters, from_table) if isinstance(cell, str) else cell, counters)
        except ValueError as error:
            raise ValueError(f"the field {name!r} {error}") from None

    def _parsed(self, cell: str, name: str, counters: Counters, from_table: bool) -> Any:
        notation = self.notations.get(name)
        if notation and (not cell.strip() or is_no_number(cell)):
            counters.count(Count.NO_VALUE_CELLS, bool(cell.strip()))
            return None
        if not from_table:
            return cell
        if name in self.text_fields or _CODE.match(cell):
            return cell or None
        if (number := (notation or Notation()).number(cell)) is not None:
            return number
        if (truth := as_truth(cell)) is not None:
            return truth
        return cell or None


def _spells_a_value(text: str) -> bool:
    return as_truth(text) is not None or (is_number(text) and not _CODE.match(text))


def _plain(cell: Any, counters: Counters, *, is_item: bool = False) -> Any:
    """Convert a cell to what JSON can hold. Raises a ValueError whose text follows the field's name."""
    if cell is None or type(cell) in (bool, int):
        return cell
    if isinstance(cell, float | Decimal):
        if math.isinf(cell):
            raise ValueError(f"holds {cell}, which cannot be stored. Give it a finite value with a transform")
        is_long_integer = isinstance(cell, Decimal) and float(cell) != cell and cell == cell.to_integral_value()
        return int(cell) if is_long_integer else float(cell)
    if isinstance(cell, str):
        return repair_surrogates(str.__str__(cell), counters)
    if isinstance(cell, int):
        return int(cell)
    if isinstance(cell, list | tuple) and not is_item:
        return [_plain(item, counters, is_item=True) for item in cell]
    if hasattr(cell, "isoformat"):
        return cell.isoformat() if cell == cell else None  # A missing time in pandas is unequal to itself.
    if isinstance(cell, np.generic | np.ndarray) and cell.dtype == "datetime64[ns]":
        # `tolist` would give counts of nanoseconds, and Python's times cannot hold them.
        if cell.ndim:
            return _plain(list(np.asarray(cell)), counters, is_item=is_item)
        rounded = cell.astype("datetime64[us]")
        return str(cell) if rounded < cell else _plain(rounded, counters)
    if hasattr(cell, "tolist"):
        return _plain(cell.tolist(), counters, is_item=is_item)
    if not isinstance(cell, list | tuple | dict):
        with suppress(TypeError, ValueError):
            return as_text(cell, "") if isinstance(cell, bytes) else msgspec.to_builtins(cell)
    shown = brief([shallow(cell)] if is_item else shallow(cell))
    raise ValueError(f"holds {shown}, which is no number, boolean or text, nor a list of them")


class FirstValue(msgspec.Struct, frozen=True):
    """A value, with the number of its span within the part, and of its record within the span."""

    span: int
    record: int
    value: Any


class FieldNotes(msgspec.Struct):
    """The first value of each type that a part holds in one field, and all texts that need a number.

    `numbers` holds a label's values if they are small and whole. Any other is noted as a half near it, such as 0.5.
    """

    firsts: list[FirstValue] = []
    texts: set[str] = set()
    numbers: set[float] = set()


class FieldTracker:
    """Notes the types in one part's documents. `notes` has an entry for each field: the values, then the metadata."""

    def __init__(self, features: Features) -> None:
        self._features = features
        self.notes = [FieldNotes() for _ in (*features.values, *features.metadata)]

    def admit(self, encoded: Encoded, counters: Counters) -> Encoded:
        """Note the documents' values. Those that no field can hold are rejected, and left out of the result."""
        features, chunk = self._features, encoded.chunk
        columns = [(field, _Values(decode_values(chunk.values[field.name], field))) for field in features.values]
        columns += [(field, _Values(decode_values(chunk.metadata[field.name]))) for field in features.metadata]
        faults: dict[int, str] = {}
        for field, values in columns:
            faults = _faults(field, values) | faults
        for index in sorted(faults):
            counters.reject(encoded.numbers[index], faults[index])
        if faults:
            good = [index for index in range(len(chunk)) if index not in faults]
            encoded = Encoded(chunk.take(np.array(good, np.int64)), [encoded.numbers[index] for index in good])
            columns = [(field, _Values(values[index] for index in good)) for field, values in columns]
        for position, (notes, (field, values)) in enumerate(zip(self.notes, columns, strict=True)):
            known = {field_of(field.name, first.value) for first in notes.firsts}
            for index in values.first_of_each_type:
                if field_of(field.name, values[index]) not in known:
                    notes.firsts.append(FirstValue(*span_and_number(encoded.numbers[index]), values[index]))
            if position < len(features.values) and field.names is None and not (field.column or field.processor):
                notes.texts.update(item for item in values.distinct_items if type(item) is str)
            if position < len(features.values) and field.name == LABEL:
                notes.numbers.update(map(_coarse, {value for value in values if type(value) in (int, float)}))
        return encoded


class FieldTypes:
    """What the notes of all parts so far add up to."""

    def __init__(self, features: Features) -> None:
        self._features = features
        self._fields = [*features.values, *features.metadata]
        self._texts: list[set[str]] = [set() for _ in self._fields]
        self.label_numbers: set[float] = set()
        self._firsts: list[dict[Field, _Example]] = [{} for _ in self._fields]

    def add(self, notes: Sequence[FieldNotes], position: int, place: Callable[[int, int], str]) -> None:
        """Add a part's notes. `position` is its number, and `place` names a record of one of its spans."""
        for number, noted in enumerate(notes):
            field, firsts = self._fields[number], self._firsts[number]
            for first in noted.firsts:
                example = _Example((position, first.span, first.record), first.value, place)
                seen = field_of(field.name, first.value)
                for earlier in firsts.values():
                    _check_agree(field.name, *sorted([earlier, example], key=lambda each: each.position))
                firsts.setdefault(seen, example)
                field = widened(field, seen)
            self._fields[number] = field
            self._texts[number] |= noted.texts
            self.label_numbers |= noted.numbers
            if len(self._texts[number]) > MAX_NAMES:
                raise InputError(
                    f"The field {field.name!r} holds more than {MAX_NAMES:,} different texts, such as "
                    f"{brief(min(self._texts[number]))}, so they are no classes. Name another column in columns."
                )

    def features(self, known: Sequence[str]) -> Features:
        """The features with their types and classes. The `known` classes come first, and the others sorted."""
        fields = list(self._fields)
        for number, (field, texts) in enumerate(zip(self._fields, self._texts, strict=True)):
            is_unlabelled = field.kind == "missing" and field.name == LABEL and number < len(self._features.values)
            if texts or (known and is_unlabelled and field.names is None):
                fields[number] = replace(field, names=tuple(dict.fromkeys([*known, *sorted(texts)])))
        count = len(self._features.values)
        return replace(self._features, values=tuple(fields[:count]), metadata=tuple(fields[count:]))


class _Example(NamedTuple):
    """A value at the numbers of its part, span and record. `place` is called only for an error, as it reads a file."""

    position: tuple[int, int, int]
    value: Any
    place: Callable[[int, int], str]

    def __str__(self) -> str:
        return f"{brief(self.value)} at {self.place(*self.position[1:])}"


def _check_agree(name: str, first: _Example, second: _Example) -> None:
    try:
        widened(field_of(name, first.value), field_of(name, second.value))
    except ValueError as error:
        raise InputError(
            f"The field {name!r} {error}: {first}, but {second}. Give it one type, in the input or with a transform."
        ) from None


def _coarse(number: float) -> float:
    if abs(number) >= _MOST_CLASSES:
        return math.copysign(_MOST_CLASSES + 0.5, number)
    return float(number) if number == int(number) else math.floor(number) + 0.5


class _Values(list[Any]):
    """One field's values in a chunk. Lists of tags are long, so each pass over their items is made once."""

    @cached_property
    def first_of_each_type(self) -> list[int]:
        types: list[object] = list(map(type, self))
        if set(types) == {list} and all(self) and len(set(map(type, chain.from_iterable(self)))) == 1:
            return [0]
        if list in types:
            types = [frozenset(map(type, value)) if type(value) is list else type(value) for value in self]
        return sorted(map(types.index, set(types)))

    @cached_property
    def distinct_items(self) -> set[Any]:
        return set(chain.from_iterable(map(_items, self)))


def _faults(field: Field, values: _Values) -> dict[int, str]:
    """The reason to reject each value that must be, by its index."""
    allowed = {*(field.names or ()), *range(len(field.names or ()))}
    has_types = not any(_fault(field, values[index], allowed) for index in values.first_of_each_type)
    if has_types and (field.names is None or allowed.issuperset(values.distinct_items - {None})):
        return {}
    return {index: fault for index, value in enumerate(values) if (fault := _fault(field, value, allowed))}


def _fault(field: Field, value: Any, allowed: set[object]) -> str | None:
    try:
        field_of(field.name, value)
    except ValueError as error:
        return f"the field {field.name!r} {error}"
    for item in _items(value) if field.names is not None else ():
        # Scores, as in a list with one for each class, have no names.
        if type(item) in (str, int) and item not in allowed:
            wanted = "one of" if type(item) is str else "the number of one of"
            return f"the {field.name} {brief(item)} is not {wanted} label_names, {brief(field.names, 200)}"
    return None


def _items(value: Any) -> list[Any]:
    return value if type(value) is list else [value]
