"""The `tokens` schema: ids as given, with a loss mask. Also ids that have a label, as a Parquet export holds them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from batchwright._engine.core.columns import (
    DESIRABLE,
    ID_LIMIT,
    LOSS_WEIGHTS,
    TAGGING_COLUMNS,
    WORD_STARTS,
    Column,
    as_array,
    check_ids,
    token_type,
    token_values,
)
from batchwright._engine.core.counters import Count, Counters
from batchwright._engine.core.errors import brief
from batchwright._engine.core.features import (
    FIRST_LENGTH,
    IDS,
    IGNORE,
    LABEL,
    LOSS_MASK,
    MAIN,
    Chunk,
    Features,
    Field,
    Frame,
    Track,
    encode_values,
)
from batchwright._engine.core.ragged import Array, Ragged
from batchwright._engine.core.unused import is_filled
from batchwright._engine.readers.base import Records, column_key
from batchwright._engine.schemas.base import Context, Detected, Encoded, Layout, Roles, Schema, SchemaType, read_each
from batchwright._engine.schemas.cells import Record, Sample, as_list, get_field, optional_field
from batchwright._engine.schemas.extras import Extra
from batchwright._engine.schemas.labels import Labels
from batchwright._engine.schemas.tagging import Tags
from batchwright._engine.schemas.unused import read_verdict

ID_NAMES = (IDS, "tokens", "token_ids")
# A token is a target if all of these that are present say so. The last two are TRL's names.
MASK_ROLES = (LOSS_MASK, "labels", "completion_mask", "assistant_masks")
_ATTENDED = "attention_mask"
_BORDER_COLUMNS = ("seq_lengths", "seq_start_id", "position_ids")
_MASK, _NUMBERS = Column(dtype="bool", shape=()), Column(dtype="int32", shape=())

_Document = dict[str, Array]


@dataclass(frozen=True)
class IdLayout(Layout):
    def fits(self, roles: Roles, sample: Sample) -> bool:
        """Ids with a class have no targets among their tokens."""
        if LABEL not in roles:
            return True
        masks = (name for name in MASK_ROLES if sample.cells(name) and not sample.holds_scalars(name))
        pairs = ([as_list(optional_field(record, roles[role])) for role in (IDS, LABEL)] for record in sample.records)
        follows_tokens = all(type(ids) is type(label) is list and len(ids) == len(label) for ids, label in pairs)
        is_clear = self.tried == "on request" or not (any(masks) or follows_tokens) or bool(sample.cells(WORD_STARTS))
        return bool(sample.cells(roles[LABEL])) and is_clear

    def is_namesake(self, roles: Roles, sample: Sample) -> bool:
        """A column named "tokens" may hold a count, or words."""
        return sample.holds_scalars(roles[IDS]) or sample.holds_lists_of_texts(roles[IDS])


def build(detected: Detected) -> Schema:
    detected.options.refuse_chat_options(detected.name)
    tokenizer, columns, sample = detected.tokenizer, detected.columns, Sample(detected.records)
    id_limit = tokenizer.vocabulary_size if tokenizer else ID_LIMIT
    masks = {LOSS_MASK: "bool"} if columns.roles.keys() & set(MASK_ROLES) else {}
    features, labels = Features((Track(MAIN, {IDS: token_type(id_limit - 1)} | masks),)), None
    used = {*map(column_key, _BORDER_COLUMNS)} - columns.dismissed - {*map(column_key, columns.roles.values())}
    name = detected.name
    if name == "classification":
        is_pair, is_tagged = bool(sample.cells(FIRST_LENGTH)), bool(sample.cells(WORD_STARTS))
        labels = Tags.of_column(detected, columns.roles[LABEL]) if is_tagged else Labels.of(detected)
        track = replace(features.tracks[0], frame=_frame(detected, is_pair))
        features = Features((track,), (labels.field, *[Field(FIRST_LENGTH)] * is_pair))
        for key, column in TAGGING_COLUMNS.items() if is_tagged else ():
            features, name = features.with_column(MAIN, key, column), "token_classification"
        used = set(map(column_key, [*features.column_types, FIRST_LENGTH]))
    elif masks and (verdict := sample.find(DESIRABLE)) and DESIRABLE not in {*columns.dismissed, *columns.settled}:
        features, name = replace(features, values=(Field(DESIRABLE),)), "unpaired_preference"
        used.add(column_key(verdict))
    eos_id = tokenizer.eos_id if tokenizer and tokenizer.eos_is_given else None
    columns = replace(columns, settled=columns.settled | used)
    return TokensSchema(columns, features, id_limit, eos_id, labels=labels, name=name)


TOKENS = SchemaType(
    "tokens",
    "token ids",
    build,
    [IdLayout({IDS: ID_NAMES}, {role: (role,) for role in (*MASK_ROLES, _ATTENDED)}, tried="first")],
    takes_any_role=True,
)


@dataclass(frozen=True)
class TokensSchema(Schema):
    """`labels` that are the ids or -100 become the loss mask. Where `attention_mask` is 0, padding is removed.

    Each document is made to end in `eos_id`, if the user named one.
    """

    beside = "ids"
    tokenises = False

    id_limit: int
    eos_id: int | None = None

    def describe(self) -> dict[str, Any]:
        return super().describe() | ({} if self.eos_id is None else {"eos": self.eos_id})

    def late_extras(self) -> list[Extra]:
        """Lists follow the ids as the record has them, with their padding, and so are read with them."""
        return [extra for extra in self.extras if not extra.tracks]

    def convert(self, records: Records, context: Context) -> Encoded:
        rows, numbers = read_each(records, context.counters, lambda record: self._read(record, context.counters))
        if not rows:
            return Encoded(Chunk({}), [])
        documents = [document for parts, _ in rows for document in parts]
        columns = {
            name: Ragged.from_arrays([document[name] for document in documents], np.dtype(kind).base)
            for name, kind in self.features.tracks[0].columns.items()
        }
        values = {name: encode_values([row[name] for parts, row in rows for _ in parts]) for name in rows[0][1]}
        numbers = [number for number, (parts, _) in zip(numbers, rows, strict=True) for _ in parts]
        return Encoded(Chunk({MAIN: columns}, values), numbers)

    def _read(self, record: Record, counters: Counters) -> tuple[list[_Document], dict[str, Any]] | None:
        """A record's documents, which are several if it was packed, and the values that each of them has."""
        document, is_real = self._columns(record, roles := self.columns.of(record))
        border_column, borders = self._borders(record, is_real, len(document[IDS]))
        parts = [document]
        if len(borders):
            pieces = zip(*(np.split(values, borders) for values in document.values()), strict=True)
            parts = [dict(zip(document, piece, strict=True)) for piece in pieces]
        if border_column == "seq_start_id" and LOSS_MASK in roles:
            parts = [part | {LOSS_MASK: _unshifted(part[LOSS_MASK])} for part in parts]
        values = {
            field.name: self._value(field.name, record, counters) for field in self.features.values if not field.column
        }
        counters.count(Count.PADDING_TOKENS_REMOVED, 0 if is_real is None else int((~is_real).sum()))
        counters.count(Count.UNPACKED_RECORDS, len(parts) > 1)
        return (list(map(self._ended, parts)), values) if len(document[IDS]) else None

    def _columns(self, record: Record, roles: Roles) -> tuple[_Document, Array | None]:
        """The stored columns, and which of the record's tokens are no padding, if it says so."""
        stored = self.features.tracks[0].columns
        document = {IDS: self._ids(record, roles[IDS])}
        tokens = len(document[IDS])
        for role in (*MASK_ROLES, _ATTENDED):
            if role in roles and role != _ATTENDED and LOSS_MASK not in stored:
                raise ValueError(
                    f"it has the column {roles[role]!r}, and the first records have no loss mask. Prepare the two "
                    f"kinds apart and mix them, or leave it out with columns={{{role!r}: None}}"
                )
            if role in roles:
                document[role] = _aligned(record, roles[role], _NUMBERS if role == "labels" else _MASK, tokens)
        if isinstance(self.labels, Tags):
            document |= {name: _aligned(record, name, column, tokens) for name, column in TAGGING_COLUMNS.items()}
        document |= {extra.name: extra.read(record, tokens) for extra in self.extras if extra.tracks}
        if (is_real := document.pop(_ATTENDED, None)) is not None:
            document = {name: values[is_real] for name, values in document.items()}
        if (labels := document.get("labels")) is not None:
            document["labels"] = labels != IGNORE
            if (labels != document[IDS])[document["labels"]].any():
                raise ValueError(
                    f"column {roles['labels']!r} holds {brief(labels.tolist())}: each label must be its "
                    "token's id or -100, not shifted. To leave it out, give columns={'labels': None}"
                )
        if masks := [document.pop(role) for role in MASK_ROLES if role in document]:
            document[LOSS_MASK] = np.all(masks, axis=0)
        return document, is_real

    def _ids(self, record: Record, column: str) -> Array:
        cell = as_list(get_field(record, column), arrays=True)
        if isinstance(cell, list) and cell and isinstance(cell[0], str):
            raise ValueError(
                f"column {column!r} holds {brief(cell)}: words, not ids. For a tag for each word, give "
                "schema='token_classification'. To train on the text, join them into a column 'text' with transform"
            )
        try:
            check_ids(ids := as_array([] if cell is None else cell, flat=True), self.id_limit)
        except ValueError as error:
            raise ValueError(f"column {column!r} {error}") from None
        return ids

    def _value(self, name: str, record: Record, counters: Counters) -> Any:
        if name == LABEL and self.labels:
            return self.labels.of_record(record, self.columns, counters)
        cell = get_field(record, name)
        if name == DESIRABLE:
            return read_verdict(cell, name)
        if type(cell) is not int or cell < 0:
            raise ValueError(f"column {name!r} holds {brief(cell)}, not the number of the first text's tokens")
        return cell

    def _borders(self, record: Record, is_real: Array | None, tokens: int) -> tuple[str | None, Array]:
        """The column that says so, and where the documents of a packed record begin, but for the first."""
        for name in _BORDER_COLUMNS:
            if column_key(name) not in self.columns.settled or not is_filled(cell := optional_field(record, name)):
                continue
            try:
                values = as_array(as_list(cell, arrays=True), flat=True)
                if name == "position_ids":
                    values = values[is_real] if is_real is not None and len(is_real) == len(values) else values
                    values = token_values(name, _NUMBERS, values, tokens)
                    return name, np.flatnonzero(values[1:] == values[:1]) + 1
                # The starts may be followed by the end.
                lengths = values if name == "seq_lengths" else np.diff(np.append(values[values != tokens], tokens))
                if values.dtype.kind == "f" or (lengths <= 0).any() or lengths.sum() != tokens:
                    what = "lengths of" if name == "seq_lengths" else "starts of documents in"
                    raise ValueError(f"holds {brief(values.tolist())}, which are not the {what} {tokens} tokens")
            except ValueError as error:
                raise ValueError(f"column {name!r} {error}. To leave it out, give columns={{{name!r}: None}}") from None
            return name, lengths.cumsum()[:-1]
        return None, np.zeros(0, np.int64)

    def _ended(self, document: _Document) -> _Document:
        """The EOS is a target if the last token is, with its weight. In other columns it has their pad value."""
        if self.eos_id is None or document[IDS][-1] == self.eos_id:
            return document
        ended = {IDS: np.append(document[IDS], self.eos_id)}
        for name in document.keys() - {IDS}:
            last, pad = document[name][-1:], self.features.tracks[0].column(name).pad_value
            ended[name] = np.concatenate(
                [document[name], last if name in (LOSS_MASK, LOSS_WEIGHTS) else np.full_like(last, pad)]
            )
        return ended


def _aligned(record: Record, name: str, column: Column, tokens: int) -> Array:
    cell = as_list(get_field(record, name), arrays=True)
    try:
        return token_values(name, column, [] if cell is None else cell, tokens)
    except ValueError as error:
        raise ValueError(f"column {name!r} {error}") from None


def _unshifted(mask: Array) -> Array:
    """NeMo and Megatron-Bridge mark the token before each target, and so never the last."""
    if mask[-1] and not mask.all():
        raise ValueError(
            f"column 'loss_mask' holds {brief(mask.astype(int).tolist())} for a document. Beside 'seq_start_id' a "
            "mask marks the token before each target, but this one marks the last. If it marks the targets, give the "
            "documents' lengths as 'seq_lengths' with transform"
        )
    return mask if mask[-1] else np.roll(mask, 1)


def _frame(detected: Detected, is_pair: bool) -> Frame | None:
    """The tokenizer's, if the first records begin as it begins them. Truncation then spares those tokens."""
    framing = detected.tokenizer and detected.tokenizer.framings.get("pair" if is_pair else "text")
    if not framing:
        return None
    opening, closing = list(framing.added[0]), set(framing.added[-1])
    rows = (as_list(optional_field(record, detected.columns.roles[IDS])) for record in detected.records)
    fits = all(
        ids[: len(opening)] == opening and closing <= set(ids)
        for ids in rows
        if isinstance(ids, list) and ids and type(ids[0]) is int
    )
    return framing.frame if fits else None
