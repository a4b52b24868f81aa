"""What a store's documents consist of: tracks of tokens, and fields with one value for each document."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal

import msgspec
import numpy as np

from batchwright._engine.core.columns import Alignment, Column
from batchwright._engine.core.errors import brief
from batchwright._engine.core.ragged import Array, Ragged

IDS = "input_ids"
LOSS_MASK = "loss_mask"
IGNORE = -100  # The label of a token that is no target.

MAIN = ""  # The name of a document's only track.
ANSWERS = ("chosen", "rejected")  # The tracks of a preference pair.
SOURCE, TARGET = "source", "target"  # Those of an encoder and its decoder.
PROMPT = "prompt"  # The only track of an input for generation.

TOKEN_TYPES = "token_type_ids"
LABEL = "label"
FIRST_LENGTH = "first_length"  # A value: how many ids the first text of a pair has. None for a single text.
MEDIA = "media"  # A value: the keys of a document's pictures or clip, in the order of their tokens.
MEDIA_SPANS = "media_spans"  # A value for each track: the start and the stop of each picture's tokens, in one list.

FieldKind = Literal["missing", "bool", "int", "float", "text"]

_KINDS: dict[type, FieldKind] = {bool: "bool", int: "int", float: "float", str: "text"}
_ENCODER, _DECODER = msgspec.json.Encoder(), msgspec.json.Decoder()


@dataclass(frozen=True)
class Frame:
    """How many tokens the tokenizer adds before a text, after it, and between the two of a pair. Cuts spare them."""

    opening: int
    closing: int
    middle: int = 0


@dataclass(frozen=True)
class Track:
    """Columns that are aligned token by token: `input_ids`, perhaps `loss_mask`, and any others.

    `columns` gives each one's NumPy type by name, with the shape of a token's value if that is no number:
    `(64,)float16`. The `target_columns` are about each token as a target, and move with the targets.
    """

    name: str
    columns: dict[str, str]
    frame: Frame | None = None
    pad_values: dict[str, int | float | str] = field(default_factory=dict)  # Those not 0. JSON spells "-inf" as text.
    target_columns: tuple[str, ...] = ()

    @property
    def has_loss_mask(self) -> bool:
        return LOSS_MASK in self.columns

    def column(self, name: str) -> Column:
        kind, pad = np.dtype(self.columns[name]), self.pad_values.get(name, 0)
        alignment: Alignment = "target" if name in self.target_columns or name == LOSS_MASK else "input"
        pad_value = float(pad) if isinstance(pad, str) else pad
        return Column(dtype=kind.base.name, shape=kind.shape, pad_value=pad_value, aligns_with=alignment)

    def key(self, column: str) -> str:
        """What users and files call one of this track's arrays: `input_ids`, or `chosen_input_ids`."""
        return column if self.name == MAIN else f"{self.name}_{column}"


@dataclass(frozen=True)
class Field:
    """One value for each document, or None. With `is_list`, each is a list of `kind`.

    `names` numbers the texts that a field holds, as for classes.
    """

    name: str
    kind: FieldKind = "missing"
    is_list: bool = False
    names: tuple[str, ...] | None = None
    column: Column | None = None  # Of a value that reaches the batch under its own name.
    processor: str | None = None  # Of `media`: the spec of the processor that makes its tensors.


@dataclass(frozen=True)
class Features:
    """The tracks and fields of a store. `values` are for the model and count in the fingerprint, unlike `metadata`."""

    tracks: tuple[Track, ...]
    values: tuple[Field, ...] = ()
    metadata: tuple[Field, ...] = ()

    @property
    def is_single(self) -> bool:
        """Whether a document is one sequence of tokens."""
        return len(self.tracks) == 1 and self.tracks[0].name == MAIN

    @property
    def has_loss_mask(self) -> bool:
        return any(track.has_loss_mask for track in self.tracks)

    @property
    def column_types(self) -> dict[str, str]:
        """The NumPy type of each column of each track, by its key."""
        return {track.key(column): kind for track in self.tracks for column, kind in track.columns.items()}

    @property
    def extra_values(self) -> tuple[Field, ...]:
        return tuple(value for value in self.values if value.column)

    @property
    def processor(self) -> str | None:
        """The spec of the processor, if documents may have pictures or sound."""
        return next((value.processor for value in self.values if value.processor), None)

    @property
    def media_values(self) -> tuple[str, ...]:
        """The names of the values that refer to media."""
        names = {MEDIA, *(track.key(MEDIA_SPANS) for track in self.tracks)} if self.processor else set()
        return tuple(value.name for value in self.values if value.name in names)

    def with_media(self, processor: str, *, has_spans: bool = False) -> "Features":
        """A copy whose documents name their media and, with `has_spans`, say where their tokens stand."""
        spans = [Field(track.key(MEDIA_SPANS), "int", is_list=True) for track in self.tracks if has_spans]
        return replace(self, values=(*self.values, Field(MEDIA, "text", is_list=True, processor=processor), *spans))

    def lengths_field(self, track: str) -> str | None:
        """The value that parts a track which holds a list of texts."""
        names = (value.name for value in self.values if not value.column)
        return next((name for name in names if name == f"{track}_lengths"), None)

    def track(self, name: str) -> Track:
        return {track.name: track for track in self.tracks}[name]

    def with_column(self, track: str, name: str, column: Column) -> "Features":
        """A copy in which that track has one more column."""
        old, pad = self.track(track), column.pad_value
        new = replace(
            old,
            columns=old.columns | {name: column.numpy_type},
            pad_values=old.pad_values | ({name: pad if math.isfinite(pad) else str(pad)} if pad else {}),
            target_columns=old.target_columns + (name,) * (column.aligns_with == "target"),
        )
        return replace(self, tracks=tuple(new if each is old else each for each in self.tracks))


@dataclass(frozen=True, slots=True)
class Chunk:
    """Some documents, column by column.

    `tracks` holds each track's columns. `values` and `metadata` hold each field as `encode_values` gives it.
    """

    tracks: Mapping[str, Mapping[str, Ragged]]
    values: Mapping[str, Ragged] = field(default_factory=dict)
    metadata: Mapping[str, Ragged] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(iter(self.tracks.values()))[IDS])

    @property
    def tokens(self) -> int:
        return sum(len(columns[IDS].values) for columns in self.tracks.values())

    @property
    def supervised_tokens(self) -> int:
        """The number of targets in the tracks that have a loss mask."""
        masks = (columns[LOSS_MASK] for columns in self.tracks.values() if LOSS_MASK in columns)
        return sum(int(np.count_nonzero(mask.values)) for mask in masks)

    def columns(self, features: Features) -> Iterator[tuple[str, Ragged]]:
        """Each column of each track, with its key."""
        for track in features.tracks:
            yield from ((track.key(column), self.tracks[track.name][column]) for column in track.columns)

    def take(self, indices: Array) -> "Chunk":
        def taken(columns: Mapping[str, Ragged]) -> dict[str, Ragged]:
            return {name: column.take(indices) for name, column in columns.items()}

        tracks = {name: taken(columns) for name, columns in self.tracks.items()}
        return Chunk(tracks, taken(self.values), taken(self.metadata))


def encode_values(values: Sequence[Any]) -> Ragged:
    """A line of JSON for each value, so that no type is needed in advance. None and NaN are missing values."""
    content = np.frombuffer(_ENCODER.encode_lines(values), np.uint8)
    return Ragged(content, np.concatenate([[0], np.flatnonzero(content == ord("\n")) + 1]))


def decode_values(encoded: Ragged, field: Field | None = None) -> list[Any]:
    """Undo `encode_values`, or raise a `msgspec.DecodeError`. Given the `field`, lists of its names decode faster."""
    content = np.ascontiguousarray(encoded.values).data
    if field and field.names:
        with suppress(msgspec.ValidationError):
            return _list_decoder(tuple(field.names)).decode_lines(content)
    return _DECODER.decode_lines(content)


@lru_cache(maxsize=8)
def _list_decoder(names: tuple[str, ...]) -> msgspec.json.Decoder[Any]:
    # It makes no new text for each item.
    name: Any = Literal[names]
    return msgspec.json.Decoder(list[name] | None)


def numbered(field: Field, values: Sequence[Any]) -> list[Any]:
    """Decoded values, with each text of a field that has `names` replaced by its number."""
    if field.names is None or field.kind == "float":
        return list(values)
    return _replaced(values, {name: number for number, name in enumerate(field.names)})


def _replaced(values: Sequence[Any], table: dict[Any, Any]) -> list[Any]:
    get = table.get
    return [[get(item, item) for item in value] if type(value) is list else get(value, value) for value in values]


def spelled_out(field: Field, values: Sequence[Any]) -> list[Any]:
    """Decoded values, with each class's number replaced by its name."""
    return _replaced(values, dict(enumerate(field.names or ())))


def shallow(value: Any, depth: int = 3) -> Any:
    """A copy without what lies so deep that printing or encoding it could overflow the stack."""
    if isinstance(value, dict):
        return {key: shallow(item, depth - 1) for key, item in value.items()} if depth else "..."
    if isinstance(value, list | tuple):
        return [shallow(item, depth - 1) for item in value] if depth else "..."
    return value


def field_of(name: str, value: Any) -> Field:
    """The narrowest field that holds one value. Raises a ValueError whose text follows the field's name."""
    if value is None:
        return Field(name)
    if type(value) in _KINDS:
        return Field(name, _KINDS[type(value)])
    if type(value) is not list or not all(type(item) in _KINDS for item in value):
        raise ValueError(f"holds {brief(value)}, which is no number, boolean or text, nor a list of them")
    field = Field(name, is_list=True)
    for kind in {_KINDS[type(item)] for item in value}:
        field = widened(field, Field(name, kind, is_list=True))
    return field


def widened(first: Field, second: Field) -> Field:
    """The field that holds the values of both. Raises a ValueError whose text follows the field's name."""
    known = [field for field in (first, second) if field.kind != "missing" or field.is_list]
    kinds = {field.kind for field in known} - {"missing"}
    if len({field.is_list for field in known}) > 1 or (len(kinds) > 1 and kinds != {"int", "float"}):
        raise ValueError(f"holds both {_in_words(first)} and {_in_words(second)}")
    kind: FieldKind = "float" if len(kinds) > 1 else next(iter(kinds), "missing")
    return replace(first, kind=kind, is_list=any(field.is_list for field in known))


def _in_words(field: Field) -> str:
    words = {"missing": "values", "bool": "booleans", "int": "whole numbers", "float": "numbers", "text": "texts"}
    return f"lists of {words[field.kind]}" if field.is_list else words[field.kind]
