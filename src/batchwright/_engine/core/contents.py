"""What a store's documents consist of: tracks of tokens, and fields with one value for each document."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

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

FieldKind = Literal["missing", "bool", "int", "float", "text"]


@dataclass(frozen=True)
class Frame:
    """How many tokens the tokenizer adds before a text, after it, and between the two of a pair. Cuts spare them."""

    opening: int
    closing: int
    middle: int = 0


@dataclass(frozen=True)
class Track:
    """Columns that are aligned token by token: `input_ids`, perhaps `loss_mask`, and any others.

    `columns` gives each one's NumPy type, by name.
    """

    name: str
    columns: dict[str, str]
    frame: Frame | None = None

    @property
    def has_loss_mask(self) -> bool:
        return LOSS_MASK in self.columns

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


@dataclass(frozen=True)
class Contents:
    """`values`, such as a label, are for the model and count in the fingerprint. `metadata` is neither."""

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
        """Of all tracks, by key."""
        return {track.key(column): kind for track in self.tracks for column, kind in track.columns.items()}

    def track(self, name: str) -> Track:
        return {track.name: track for track in self.tracks}[name]


@dataclass(frozen=True, slots=True)
class Chunk:
    """Some documents, column by column.

    `tracks` holds each track's columns. `values` and `metadata` hold each field as `core.fields` encodes it.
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
        """Of the tracks that have a loss mask."""
        masks = (columns[LOSS_MASK] for columns in self.tracks.values() if LOSS_MASK in columns)
        return sum(int(np.count_nonzero(mask.values)) for mask in masks)

    def columns(self, contents: Contents) -> Iterator[tuple[str, Ragged]]:
        """Each column of each track, with its key."""
        for track in contents.tracks:
            yield from ((track.key(column), self.tracks[track.name][column]) for column in track.columns)

    def take(self, indices: Array) -> "Chunk":
        def taken(columns: Mapping[str, Ragged]) -> dict[str, Ragged]:
            return {name: column.take(indices) for name, column in columns.items()}

        return Chunk({name: taken(own) for name, own in self.tracks.items()}, taken(self.values), taken(self.metadata))
