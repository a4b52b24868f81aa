"""`extra_columns`, and the signals that are carried without being named. They join the documents of any schema."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from batchwright._engine.core.columns import (
    ANSWER_SPAN,
    LOSS_WEIGHTS,
    MARGIN,
    WORD_STARTS,
    Column,
    as_array,
    check_token_column,
    described,
    document_value,
    is_list,
    token_values,
)
from batchwright._engine.core.counters import Counters
from batchwright._engine.core.errors import ArgumentError, InputError, brief
from batchwright._engine.core.features import (
    IDS,
    LABEL,
    MAIN,
    TARGET,
    TOKEN_TYPES,
    Chunk,
    Features,
    Field,
    encode_values,
)
from batchwright._engine.core.ragged import Array, Ragged
from batchwright._engine.core.scalars import Notation, as_truth, is_number
from batchwright._engine.core.unused import LOSS_SCALES
from batchwright._engine.readers.base import column_key
from batchwright._engine.schemas.cells import Record, Sample, get_field, optional_field, parse_cell
from batchwright._engine.tokenizer.encoder import repair_surrogates

if TYPE_CHECKING:
    from batchwright._engine.schemas.base import Detected, Schema

WELL_KNOWN = (LOSS_WEIGHTS, MARGIN, TOKEN_TYPES)


@dataclass(frozen=True)
class Extra:
    """A column that is stored as `name`: in each of `tracks`, or once for each document if there are none.

    It is read from `source`. A record may lack it if it `is_optional`. With a `notation`, its texts spell numbers.
    """

    name: str
    source: str
    column: Column
    tracks: tuple[str, ...] = ()
    is_optional: bool = False
    notation: Notation | None = None
    late: tuple[str, ...] = ()  # The keys of other columns that later records may have in place of `source`.

    def read(self, record: Record, tokens: int = 0) -> Any:
        """An array for a document of that many tokens, or else its one value. Raises a ValueError to reject it."""
        source = (
            next((name for name in record if column_key(name) in self.late), self.source) if self.late else self.source
        )
        cell = optional_field(record, source) if self.is_optional else get_field(record, source)
        try:
            if isinstance(cell, str):
                cell = self._parsed(cell)
            if self.name == LOSS_WEIGHTS and cell is None:
                cell = 1.0
            if self.tracks and cell is None and self.is_optional:
                return np.full((tokens, *(self.column.shape or ())), self.column.pad_value, self.column.dtype)
            if self.tracks:
                return token_values(self.name, self.column, cell, tokens)
            if (value := document_value(self.name, self.column, cell)) is None and not self.is_optional:
                raise ValueError("has no value. To allow that, describe it with bw.Column(pad_value=...)")
        except ValueError as error:
            raise ValueError(f"column {source!r} {error}") from None
        return value

    def _parsed(self, text: str) -> Any:
        if self.tracks or self.column.shape:
            if text.lstrip().startswith("["):
                return parse_cell(text)
        elif self.notation is None:
            return repair_surrogates(text, Counters())
        return _spelt(text, self.notation or Notation())


def with_extras(schema: "Schema", detected: "Detected") -> "Schema":
    """The schema with the columns that the user named, and the well-known ones that the first records hold."""
    sample, features, extras = Sample(detected.records), schema.features, []
    for name, (source, given) in dict(_chosen(schema, detected, sample)).items():
        if name in features.column_types or name in (value.name for value in features.values):
            if name in WELL_KNOWN:
                continue
            raise ArgumentError(f"extra_columns names {name!r}, which the {schema.name} schema stores already.")
        extras.append(extra := _describe(name, source, given, schema, sample, detected.from_table))
        for track in extra.tracks:
            features = features.with_column(track, extra.name, extra.column)
        if not extra.tracks:
            features = replace(features, values=(*features.values, Field(name, column=extra.column)))
    # The summary lists the roles, and so shows which signals were taken up unasked.
    signals = {extra.name: extra.source for extra in extras if extra.name in WELL_KNOWN and sample.find(extra.source)}
    settled = schema.columns.settled | {key for extra in extras for key in (column_key(extra.source), *extra.late)}
    columns = replace(schema.columns, roles=schema.columns.roles | signals, settled=settled)
    return replace(schema, columns=columns, features=features, extras=tuple(extras))


def add_extras(
    extras: Sequence[Extra], chunk: Chunk, records: Sequence[Record], numbers: Sequence[int], counters: Counters
) -> tuple[Chunk, list[int]]:
    """Add them to each document from its record. Returns the documents that were not rejected, and their numbers."""
    places = [(extra, track) for extra in extras for track in extra.tracks or [None]]
    lengths = {track: columns[IDS].lengths.tolist() for track, columns in chunk.tracks.items()}
    rows, good = [], []
    for index, record in enumerate(records):
        try:
            rows.append([extra.read(record, 0 if track is None else lengths[track][index]) for extra, track in places])
            good.append(index)
        except ValueError as error:
            if index == 0 or record is not records[index - 1]:  # One record may give several documents.
                counters.reject(numbers[index], str(error))
    if len(good) < len(records):
        chunk = chunk.take(np.array(good, np.int64))
    tracks, values = {name: dict(columns) for name, columns in chunk.tracks.items()}, dict(chunk.values)
    for (extra, track), cells in zip(places, zip(*rows, strict=True), strict=False):
        if track is None:
            values[extra.name] = encode_values(cells)
            continue
        column = Ragged.from_arrays(cells, extra.column.dtype)
        if of_messages := tracks[track].get(extra.name):
            column.values[:] *= of_messages.values
        tracks[track][extra.name] = column
    return replace(chunk, tracks=tracks, values=values), [numbers[index] for index in good]


def is_weight(cell: Any, usual: Collection[int] = (0, 1)) -> bool:
    """Whether it is a number, or a list of them, that says more than the `usual` marks do."""
    cell = _spelt(cell, Notation(".")) if isinstance(cell, str) and not cell.lstrip().startswith("[") else cell
    try:
        values = as_array(parse_cell(cell) if isinstance(cell, str) else cell)
    except ValueError:
        return False
    return values.size > 0 and (values.ndim > 0 or values.item() not in usual)


def _chosen(schema: "Schema", detected: "Detected", sample: Sample) -> Iterator[tuple[str, tuple[str, Column | None]]]:
    """Each column's name, with its source and its description. A later entry replaces an earlier one."""
    options, columns = detected.options, schema.columns
    taken = {*columns.dismissed, *columns.settled, *map(column_key, columns.roles.values())}

    def free(names: Collection[str]) -> list[str]:
        return [name for name in sample.names if column_key(name) in {*map(column_key, names)} - taken]

    # Where 0 leaves a record out, a column of 0 and 1 needs no weights.
    marks = (0, 1) if schema.obeys_marks else (1,)
    weights = [name for name in free(LOSS_SCALES) if any(is_weight(row.get(name), marks) for row in sample.records)]
    if schema.beside != "prompts" and (weights or schema.has_weights(sample) or LOSS_WEIGHTS in options.extra_columns):
        yield LOSS_WEIGHTS, (next(iter(weights + free(LOSS_SCALES)), LOSS_WEIGHTS), None)
    if schema.beside in ("ids", "answers", "texts"):
        yield from (
            (MARGIN, (name, None)) for name in free([MARGIN]) if any(is_weight(cell, ()) for cell in sample.cells(name))
        )
    for name in free([TOKEN_TYPES]) if schema.beside == "ids" else ():
        # Models take zeros where there are no types, so a store of plain text does without them.
        if schema.labels or any(values.any() for values in _arrays(sample.cells(name))):
            yield TOKEN_TYPES, (name, Column(dtype="uint16"))
    for name, source in detected.renamed.items():
        yield name, (source, options.extra_columns.get(name))
    for name, given in options.extra_columns.items():
        if name not in detected.renamed and (name != LOSS_WEIGHTS or given or schema.beside == "prompts"):
            yield name, (name, given)


def _describe(
    name: str, source: str, given: Column | None, schema: "Schema", sample: Sample, from_table: bool
) -> Extra:
    features, cells, column = schema.features, sample.cells(source), given or Column()
    if not cells and name not in WELL_KNOWN and column.aligns_with is None:
        raise InputError(
            f"extra_columns names {name!r}, which the first records do not fill. The columns are "
            f"{brief(sample.names, 400)}; name some of them, or describe it with bw.Column(aligns_with=...)."
        )
    texts = [cell for cell in cells if isinstance(cell, str)]
    is_spelt = from_table or column.dtype is not None or name in WELL_KNOWN or schema.beside == "ids"
    if is_spelt and all(is_list(parse_cell(text)) for text in texts):
        cells = [parse_cell(cell) if isinstance(cell, str) else cell for cell in cells]
    is_spelt &= from_table or column.dtype is not None or name in WELL_KNOWN
    are_numbers = is_spelt and all(is_number(text) or as_truth(text) is not None for text in texts)
    notation = Notation.of(texts) if are_numbers or name in WELL_KNOWN or column.dtype else None
    if name == LOSS_WEIGHTS:
        weighted = _weighted_tracks(schema)
        column = replace(column, aligns_with="target" if weighted else "document")
    else:
        column = replace(column, aligns_with=column.aligns_with or ("input" if name == TOKEN_TYPES else None))
    try:
        column = described(name, column, cells)
    except ValueError as error:
        raise ArgumentError(f"The column {source!r} {error}.") from None
    is_optional = name in WELL_KNOWN or (
        column.aligns_with == "document" and (given is not None or bool(texts and not notation))
    )
    tracks: tuple[str, ...] = ()
    if name == LOSS_WEIGHTS:
        tracks = weighted
    elif column.aligns_with != "document":
        name, tracks = _in_track(name, features)
        check_token_column(name)
    is_open = name == LOSS_WEIGHTS and sample.find(source) is None
    late = LOSS_SCALES - schema.columns.dismissed - schema.columns.settled if is_open else ()
    return Extra(name, source, column, tracks, is_optional, notation, tuple(sorted(late)))


def _weighted_tracks(schema: "Schema") -> tuple[str, ...]:
    """The tracks whose tokens are targets. There are none where a whole row is one."""
    features = schema.features
    values = {value.name for value in features.values}
    is_whole = ANSWER_SPAN in values or (LABEL in values and WORD_STARTS not in features.column_types)
    if is_whole or schema.name == "texts":
        return ()
    return tuple(track.name for track in features.tracks if track.has_loss_mask or track.name in (MAIN, TARGET))


def _in_track(name: str, features: Features) -> tuple[str, tuple[str]]:
    """Among several tracks, a column says by the start of its name which one it follows."""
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


def _arrays(cells: Sequence[Any]) -> Iterator[Array]:
    for cell in cells:
        try:
            yield as_array(parse_cell(cell) if isinstance(cell, str) else cell)
        except ValueError:
            continue  # The job rejects this record, with its place.
