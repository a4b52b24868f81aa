"""`extra_columns`, and the signals that are carried without being named. They join the documents of any schema."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from batchwright._engine.core.columns import (
    ANSWER_SPAN,
    LOSS_WEIGHTS,
    MARGIN,
    WORD_STARTS,
    Column,
    Notation,
    as_array,
    as_truth,
    check_token_column,
    described,
    document_value,
    is_list,
    is_number,
    token_values,
)
from batchwright._engine.core.counters import Counters
from batchwright._engine.core.errors import ArgumentError, InputError, brief
from batchwright._engine.core.features import IDS, LABEL, MAIN, TARGET, TOKEN_TYPES, Features, Field, encode_values
from batchwright._engine.core.ragged import Array, Ragged
from batchwright._engine.core.unused import LOSS_SCALES
from batchwright._engine.readers.base import column_key
from batchwright._engine.schemas.cells import Record, Sample, get_field, keys_of, optional_field, parse_cell
from batchwright._engine.tokenizer.encoder import repair_surrogates

if TYPE_CHECKING:
    from batchwright._engine.schemas.base import Detected, Encoded, Roles, Schema

WELL_KNOWN = (LOSS_WEIGHTS, MARGIN, TOKEN_TYPES)


@dataclass(frozen=True)
class Extra:
    """A column that is read from `source` and stored as `name`. Stores keep its repr, so its fields must stay."""

    name: str
    source: str
    column: Column
    tracks: tuple[str, ...] = ()  # Those whose tokens it follows. Without any, it has one value for each document.
    is_optional: bool = False  # Whether a record may lack it.
    notation: Notation | None = None  # How its texts spell numbers, if they do.
    late: tuple[str, ...] = ()  # The keys of other columns that later records may have in place of `source`.

    def read(self, record: Record, tokens: int) -> Any:
        """An array for a document of that many tokens, or else its one value. Raises a ValueError to reject it."""
        source = self.source
        if self.late:
            source = next((name for name in record if column_key(name) in self.late), source)
        cell = optional_field(record, source) if self.is_optional else get_field(record, source)
        try:
            return self._value(self._parsed(cell) if isinstance(cell, str) else cell, tokens)
        except ValueError as error:
            raise ValueError(f"column {source!r} {error}") from None

    def _parsed(self, text: str) -> Any:
        holds_lists = self.tracks or self.column.shape
        if holds_lists and text.lstrip().startswith("["):
            return parse_cell(text)
        if holds_lists or self.notation:
            return _spelt(text, self.notation or Notation())
        return repair_surrogates(text, Counters())

    def _value(self, cell: Any, tokens: int) -> Any:
        if cell is None and self.name == LOSS_WEIGHTS:
            cell = 1.0
        if cell is None and self.tracks and self.is_optional:
            return np.full((tokens, *(self.column.shape or ())), self.column.pad_value, self.column.dtype)
        if self.tracks:
            return token_values(self.name, self.column, cell, tokens)
        value = document_value(self.name, self.column, cell)
        if value is None and not self.is_optional:
            raise ValueError("has no value. To allow that, describe it with bw.Column(pad_value=...)")
        return value


def with_extras(schema: Schema, detected: Detected, renamed: Roles, from_table: bool) -> Schema:
    """The schema with the columns that the user named, and the well-known ones that the first records hold.

    `renamed` holds those to which `columns` gives a source. Records `from_table` hold only text.
    """
    sample, features, extras = detected.sample, schema.features, []
    for name, (source, given) in _choose(schema, detected, renamed).items():
        if name in features.column_types or name in (value.name for value in features.values):
            if name in WELL_KNOWN:
                continue
            raise ArgumentError(f"extra_columns names {name!r}, which the {schema.name} schema stores already.")
        extra = _describe(name, source, given, schema, sample, from_table)
        extras.append(extra)
        for track in extra.tracks:
            features = features.with_column(track, extra.name, extra.column)
        if not extra.tracks:
            features = replace(features, values=(*features.values, Field(name, column=extra.column)))
    # The summary lists the roles, and so shows which signals were taken up unasked.
    signals = {extra.name: extra.source for extra in extras if extra.name in WELL_KNOWN and sample.find(extra.source)}
    settled = schema.columns.settled | {key for extra in extras for key in (column_key(extra.source), *extra.late)}
    columns = replace(schema.columns, roles=schema.columns.roles | signals, settled=settled)
    return replace(schema, columns=columns, features=features, extras=tuple(extras))


def add_extras(extras: Sequence[Extra], encoded: Encoded, records: Sequence[Record], counters: Counters) -> Encoded:
    """Add the columns to each document from its record, or reject that. `encoded.numbers` index the `records`."""
    places = [(extra, track) for extra in extras for track in extra.tracks or [None]]
    lengths = {track: columns[IDS].lengths.tolist() for track, columns in encoded.chunk.tracks.items()}
    rows, rejected = {}, None
    for document, index in enumerate(encoded.numbers):
        try:
            rows[document] = [
                extra.read(records[index], 0 if track is None else lengths[track][document]) for extra, track in places
            ]
        except ValueError as error:
            if index != rejected:  # One record may give several documents.
                counters.reject(index, str(error))
            rejected = index
    encoded = encoded.keep(list(rows))
    tracks, values = {name: dict(columns) for name, columns in encoded.chunk.tracks.items()}, dict(encoded.chunk.values)
    for (extra, track), cells in zip(places, zip(*rows.values(), strict=True), strict=False):
        if track is None:
            values[extra.name] = encode_values(cells)
            continue
        column = Ragged.from_arrays(cells, extra.column.dtype)
        if of_messages := tracks[track].get(extra.name):  # Their weights multiply the record's.
            column.values[:] *= of_messages.values
        tracks[track][extra.name] = column
    return replace(encoded, chunk=replace(encoded.chunk, tracks=tracks, values=values))


def is_weight(cell: Any, usual: Collection[int] = (0, 1)) -> bool:
    """Whether a cell is a number, or a list of them, that says more than the `usual` marks do."""
    values = _numbers_in(cell)
    return values.size > 0 and (values.ndim > 0 or values.item() not in usual)


def _choose(schema: Schema, detected: Detected, renamed: Roles) -> dict[str, tuple[str, Column | None]]:
    """Each extra column's source and description, by its name. What the user says overrules what the records show."""
    sample, columns, named = detected.sample, schema.columns, detected.options.extra_columns
    taken = columns.dismissed | columns.settled | keys_of(columns.roles.values())
    chosen: dict[str, tuple[str, Column | None]] = {}

    def free(*names: str) -> list[str]:
        keys = keys_of(names) - taken
        return [name for name in sample.names if column_key(name) in keys]

    # Beside answers a 0 leaves the record out, so a column of 0 and 1 needs no weights.
    marks = (0, 1) if schema.beside == "answers" else (1,)
    weights = [name for name in free(*LOSS_SCALES) if any(is_weight(row.get(name), marks) for row in sample.records)]
    if schema.beside != "prompts" and (weights or schema.has_weights(sample) or LOSS_WEIGHTS in named):
        chosen[LOSS_WEIGHTS] = [*weights, *free(*LOSS_SCALES), LOSS_WEIGHTS][0], None
    for name in free(MARGIN):
        if schema.beside in ("ids", "answers", "texts") and any(_numbers_in(cell).size for cell in sample.cells(name)):
            chosen[MARGIN] = name, None
    for name in free(TOKEN_TYPES):
        # Models take zeros where there are no types, so a store of plain text does without them.
        if schema.beside == "ids" and (schema.labels or any(_numbers_in(cell).any() for cell in sample.cells(name))):
            chosen[TOKEN_TYPES] = name, Column(dtype="uint16")
    chosen |= {name: (source, named.get(name)) for name, source in renamed.items()}
    for name, given in named.items():
        if name not in renamed and (name != LOSS_WEIGHTS or given or schema.beside == "prompts"):
            chosen[name] = name, given
    return chosen


def _describe(name: str, source: str, given: Column | None, schema: Schema, sample: Sample, from_table: bool) -> Extra:
    """Read from the first records all that the user has not said about a column."""
    cells, column = sample.cells(source), given or Column()
    if not cells and name not in WELL_KNOWN and column.aligns_with is None:
        raise InputError(
            f"extra_columns names {name!r}, which the first records do not fill. The columns are "
            f"{brief(sample.names, 400)}; name some of them, or describe it with bw.Column(aligns_with=...)."
        )
    texts = [cell for cell in cells if isinstance(cell, str)]
    is_numeric = name in WELL_KNOWN or column.dtype is not None
    if (is_numeric or from_table or schema.beside == "ids") and all(is_list(parse_cell(text)) for text in texts):
        cells = list(map(parse_cell, cells))
    is_numeric |= from_table and all(is_number(text) or as_truth(text) is not None for text in texts)
    tracks = _weighted_tracks(schema) if name == LOSS_WEIGHTS else ()
    if name == LOSS_WEIGHTS:
        column = replace(column, aligns_with="target" if tracks else "document")
    elif name == TOKEN_TYPES:
        column = replace(column, aligns_with=column.aligns_with or "input")
    try:
        column = described(name, column, cells)
    except ValueError as error:
        raise ArgumentError(f"The column {source!r} {error}.") from None
    if name == LOSS_WEIGHTS and column.shape:
        raise ArgumentError(
            f"The column {source!r} holds lists, but these documents take one weight for each "
            f"{'token' if tracks else 'record'}. To leave it out, give columns={{{source!r}: None}}."
        )
    is_text = bool(texts) and not is_numeric
    is_optional = name in WELL_KNOWN or (column.aligns_with == "document" and (given is not None or is_text))
    if name != LOSS_WEIGHTS and column.aligns_with != "document":
        name, tracks = _find_track(name, schema.features)
        check_token_column(name)
    is_open = name == LOSS_WEIGHTS and sample.find(source) is None
    late = sorted(LOSS_SCALES - schema.columns.dismissed - schema.columns.settled) if is_open else []
    return Extra(name, source, column, tracks, is_optional, Notation.of(texts) if is_numeric else None, tuple(late))


def _weighted_tracks(schema: Schema) -> tuple[str, ...]:
    """The tracks whose tokens are targets. There are none where a whole row is one target."""
    features = schema.features
    values = {value.name for value in features.values}
    has_class = LABEL in values and WORD_STARTS not in features.column_types
    if has_class or ANSWER_SPAN in values or schema.name == "texts":
        return ()
    return tuple(track.name for track in features.tracks if track.has_loss_mask or track.name in (MAIN, TARGET))


def _find_track(name: str, features: Features) -> tuple[str, tuple[str]]:
    """A column's name within its track, and that track. Among several, the start of its name says which."""
    if len(features.tracks) == 1:
        return name, (features.tracks[0].name,)
    for track in sorted(features.tracks, key=lambda track: -len(track.name)):
        if name.startswith(track.key("")):
            return name.removeprefix(track.key("")), (track.name,)
    raise ArgumentError(
        f"The column {name!r} holds lists, but a document has several sequences of tokens. Name it for the one that it "
        f"follows, as in {features.tracks[0].key(name)!r}, or describe it with bw.Column(aligns_with='document')."
    )


def _spelt(text: str, notation: Notation) -> Any:
    """The number or boolean that a table's cell spells, None for an empty one, or else the text."""
    if not (text := text.strip()):
        return None
    if text.casefold() == "nan":
        return np.nan
    number = as_truth(text) if as_truth(text) is not None else notation.number(text)
    return text if number is None else number


def _numbers_in(cell: Any) -> Array:
    """The number or the lists of numbers that a cell holds or spells, or else an empty array."""
    try:
        return as_array(parse_cell(_spelt(cell, Notation(".")) if isinstance(cell, str) else cell))
    except ValueError:
        return np.empty(0)
