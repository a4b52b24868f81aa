"""The `tokens` schema: ids as given, with a loss mask. Also ids that have a label, as a Parquet export holds them."""

from collections.abc import Iterable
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
from batchwright._engine.readers.base import column_key
from batchwright._engine.schemas.base import Context, Detected, Encoded, Layout, Roles, RowSchema, Schema, SchemaType
from batchwright._engine.schemas.cells import Record, Sample, as_list, get_field, keys_of, optional_field
from batchwright._engine.schemas.extras import Extra
from batchwright._engine.schemas.labels import Labels
from batchwright._engine.schemas.tagging import Tags, with_word_columns
from batchwright._engine.schemas.unused import read_verdict

ID_NAMES = (IDS, "tokens", "token_ids")
# A token is a target if all of these that are present say so. The last two are TRL's names.
_MASK_ROLES = (LOSS_MASK, "labels", "completion_mask", "assistant_masks")
_ATTENDED = "attention_mask"
_BORDER_COLUMNS = ("seq_lengths", "seq_start_id", "position_ids")
_MASK, _NUMBERS = Column(dtype="bool", shape=()), Column(dtype="int32", shape=())

_Document = dict[str, Array]
_Row = tuple[list[_Document], dict[str, Any]]  # A record's documents, several if it was packed, and their values.


@dataclass(frozen=True)
class IdLayout(Layout):
    def fits(self, roles: Roles, sample: Sample) -> bool:
        """A label is taken for a class unless it follows the tokens, or a mask marks targets among them."""
        if LABEL not in roles:
            return True
        masks = (name for name in _MASK_ROLES if sample.cells(name) and not sample.holds_scalars(name))
        pairs = zip(*(map(as_list, sample.column(roles[role])) for role in (IDS, LABEL)), strict=True)
        follows_tokens = all(type(ids) is type(label) is list and len(ids) == len(label) for ids, label in pairs)
        is_clear = self.tried == "on request" or not (any(masks) or follows_tokens) or bool(sample.cells(WORD_STARTS))
        return bool(sample.cells(roles[LABEL])) and is_clear

    def is_doubtful(self, roles: Roles, sample: Sample) -> bool:
        """A column named "tokens" may hold a count, or words."""
        return sample.holds_scalars(roles[IDS]) or sample.holds_lists_of_texts(roles[IDS])


def _build(detected: Detected) -> Schema:
    columns = detected.columns
    masks = {LOSS_MASK: "bool"} if columns.roles.keys() & set(_MASK_ROLES) else {}
    features = Features((Track(MAIN, {IDS: token_type(_id_limit(detected) - 1)} | masks),))
    borders = keys_of(_BORDER_COLUMNS) - columns.dismissed - keys_of(columns.roles.values())
    if masks and detected.sample.find(DESIRABLE) and DESIRABLE not in columns.dismissed | columns.settled:
        features = replace(features, values=(Field(DESIRABLE),))
        return TokensSchema.of(detected, features, [*borders, DESIRABLE], name="unpaired_preference")
    return TokensSchema.of(detected, features, borders)


def build_labelled(detected: Detected) -> Schema:
    """Ids with a class, or with a tag for each word, as an export holds them."""
    is_pair, is_tagged = bool(detected.sample.cells(FIRST_LENGTH)), bool(detected.sample.cells(WORD_STARTS))
    labels = Tags.of_column(detected, detected.columns.roles[LABEL]) if is_tagged else Labels.of(detected)
    track = Track(MAIN, {IDS: token_type(_id_limit(detected) - 1)}, _find_frame(detected, is_pair))
    features = Features((track,), (labels.field, Field(FIRST_LENGTH)) if is_pair else (labels.field,))
    if is_tagged:
        features = with_word_columns(features)
    name = "token_classification" if is_tagged else detected.name
    return TokensSchema.of(detected, features, [*features.column_types, FIRST_LENGTH], labels=labels, name=name)


TOKENS = SchemaType(
    "tokens",
    "token ids",
    _build,
    [IdLayout({IDS: ID_NAMES}, {role: (role,) for role in (*_MASK_ROLES, _ATTENDED)}, tried="first")],
    takes_any_role=True,
)


@dataclass(frozen=True)
class TokensSchema(RowSchema[_Row]):
    """Stores given ids, without the padding that an `attention_mask` marks. `labels` become the loss mask."""

    tokenises = False

    id_limit: int
    eos_id: int | None  # What each document is made to end in, if the user named it.

    @classmethod
    def of(cls, detected: Detected, features: Features, used: Iterable[str], **others: Any) -> "TokensSchema":
        """The columns `used` have no role, but are read. The `others` are fields of the schema."""
        tokenizer, settled = detected.tokenizer, detected.columns.settled | keys_of(used)
        eos_id = tokenizer.eos_id if tokenizer and tokenizer.eos_is_given else None
        columns = replace(detected.columns, settled=settled)
        return cls(columns, features, _id_limit(detected), eos_id, beside="ids", **others)

    def describe(self) -> dict[str, Any]:
        return super().describe() | ({} if self.eos_id is None else {"eos": self.eos_id})

    def late_extras(self) -> list[Extra]:
        """Lists follow the ids as the record has them, with their padding, and so are read with them."""
        return [extra for extra in self.extras if not extra.tracks]

    def read(self, record: Record, context: Context) -> _Row | None:
        counters, roles = context.counters, self.columns.of(record)
        document, is_real = self._read_columns(record, roles)
        border_column, borders = self._read_borders(record, is_real, len(document[IDS]))
        parts = [document]
        if len(borders):
            pieces = zip(*(np.split(values, borders) for values in document.values()), strict=True)
            parts = [dict(zip(document, piece, strict=True)) for piece in pieces]
        if border_column == "seq_start_id" and LOSS_MASK in roles:
            parts = [part | {LOSS_MASK: _unshifted(part[LOSS_MASK])} for part in parts]
        names = (field.name for field in self.features.values if not field.column)
        values = {name: self._read_value(name, record, counters) for name in names}
        counters.count(Count.PADDING_TOKENS_REMOVED, 0 if is_real is None else int((~is_real).sum()))
        counters.count(Count.UNPACKED_RECORDS, len(parts) > 1)
        return (list(map(self._with_eos, parts)), values) if len(document[IDS]) else None

    def assemble(self, rows: list[_Row], numbers: list[int], context: Context) -> Encoded:
        documents = [document for parts, _ in rows for document in parts]
        columns = {
            name: Ragged.from_arrays([document[name] for document in documents], np.dtype(kind).base)
            for name, kind in self.features.tracks[0].columns.items()
        }
        values = {name: encode_values([row[name] for parts, row in rows for _ in parts]) for name in rows[0][1]}
        numbers = [number for number, (parts, _) in zip(numbers, rows, strict=True) for _ in parts]
        return Encoded(Chunk({MAIN: columns}, values), numbers)

    def _read_columns(self, record: Record, roles: Roles) -> tuple[_Document, Array | None]:
        """The stored columns, and which of the record's tokens are no padding, if it says so."""
        document = {IDS: self._read_ids(record, roles[IDS])}
        tokens = len(document[IDS])
        for role in filter(roles.__contains__, (*_MASK_ROLES, _ATTENDED)):
            if role != _ATTENDED and not self.features.has_loss_mask:
                raise ValueError(
                    f"it has the column {roles[role]!r}, and the first records have no loss mask. Prepare the two "
                    f"kinds apart and mix them, or leave it out with columns={{{role!r}: None}}"
                )
            document[role] = _read_list(record, roles[role], _NUMBERS if role == "labels" else _MASK, tokens)
        if isinstance(self.labels, Tags):
            document |= {name: _read_list(record, name, column, tokens) for name, column in TAGGING_COLUMNS.items()}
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
        if masks := [document.pop(role) for role in _MASK_ROLES if role in document]:
            document[LOSS_MASK] = np.all(masks, axis=0)
        return document, is_real

    def _read_ids(self, record: Record, column: str) -> Array:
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

    def _read_value(self, name: str, record: Record, counters: Counters) -> Any:
        if name == LABEL and self.labels:
            return self.labels.of_record(record, self.columns, counters)
        cell = get_field(record, name)
        if name == DESIRABLE:
            return read_verdict(cell, name)
        if type(cell) is not int or cell < 0:
            raise ValueError(f"column {name!r} holds {brief(cell)}, not the number of the first text's tokens")
        return cell

    def _read_borders(self, record: Record, is_real: Array | None, tokens: int) -> tuple[str | None, Array]:
        """The column that holds a packed record's borders, and where its documents begin, but for the first."""
        for name in _BORDER_COLUMNS:
            if column_key(name) not in self.columns.settled or not is_filled(cell := optional_field(record, name)):
                continue
            try:
                values = as_array(as_list(cell, arrays=True), flat=True)
                if name == "position_ids":
                    values = values[is_real] if is_real is not None and len(is_real) == len(values) else values
                    values = token_values(name, _NUMBERS, values, tokens)
                    # The first document may go on from an earlier record, and so need not begin at the lowest.
                    return name, np.flatnonzero(values[1:] == values.min(initial=ID_LIMIT - 1)) + 1
                # The starts may be followed by the end.
                lengths = values if name == "seq_lengths" else np.diff(np.append(values[values != tokens], tokens))
                if values.dtype.kind == "f" or (lengths <= 0).any() or lengths.sum() != tokens:
                    what = "lengths of" if name == "seq_lengths" else "starts of documents in"
                    raise ValueError(f"holds {brief(values.tolist())}, which are not the {what} {tokens} tokens")
            except ValueError as error:
                raise ValueError(f"column {name!r} {error}. To leave it out, give columns={{{name!r}: None}}") from None
            return name, lengths.cumsum()[:-1]
        return None, np.zeros(0, np.int64)

    def _with_eos(self, document: _Document) -> _Document:
        """Append a missing EOS. It has the last token's loss mask and weight, and in other columns their pad value."""
        if self.eos_id is None or document[IDS][-1] == self.eos_id:
            return document
        ended = {IDS: np.append(document[IDS], self.eos_id)}
        for name in document.keys() - {IDS}:
            last, pad = document[name][-1:], self.features.tracks[0].column(name).pad_value
            added = last if name in (LOSS_MASK, LOSS_WEIGHTS) else np.full_like(last, pad)
            ended[name] = np.concatenate([document[name], added])
        return ended


def _read_list(record: Record, name: str, column: Column, tokens: int) -> Array:
    cell = as_list(get_field(record, name), arrays=True)
    try:
        return token_values(name, column, [] if cell is None else cell, tokens)
    except ValueError as error:
        raise ValueError(f"column {name!r} {error}") from None


def _unshifted(mask: Array) -> Array:
    """The mask of the targets, from one that marks the token before each, as NeMo and Megatron-Bridge write it."""
    if mask[-1] and not mask.all():
        raise ValueError(
            f"column 'loss_mask' holds {brief(mask.astype(int).tolist())} for a document. Beside 'seq_start_id' a "
            "mask marks the token before each target, but this one marks the last. If it marks the targets, give the "
            "documents' lengths as 'seq_lengths' with transform"
        )
    return mask if mask[-1] else np.roll(mask, 1)


def _id_limit(detected: Detected) -> int:
    return detected.tokenizer.vocabulary_size if detected.tokenizer else ID_LIMIT


def _find_frame(detected: Detected, is_pair: bool) -> Frame | None:
    """The tokenizer's frame, if the first records have it. Truncation then spares those tokens."""
    framing = detected.tokenizer and detected.tokenizer.framings.get("pair" if is_pair else "text")
    if not framing:
        return None
    opening, closing = list(framing.added[0]), set(framing.added[-1])
    rows = map(as_list, detected.sample.column(detected.columns.roles[IDS]))
    readable = (ids for ids in rows if isinstance(ids, list) and ids and type(ids[0]) is int)
    return framing.frame if all(ids[: len(opening)] == opening and closing <= set(ids) for ids in readable) else None
