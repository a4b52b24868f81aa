"""The schemas whose texts are tokenised as the tokenizer itself would: `classification`, `seq2seq` and `texts`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

from batchwright._engine.core.columns import COLUMN_NAME
from batchwright._engine.core.counters import Count, Counters
from batchwright._engine.core.errors import ArgumentError, brief, warn
from batchwright._engine.core.features import (
    FIRST_LENGTH,
    IDS,
    LABEL,
    MAIN,
    SOURCE,
    TARGET,
    Chunk,
    Features,
    Field,
    encode_values,
)
from batchwright._engine.core.ragged import Ragged, offsets_of
from batchwright._engine.core.unused import kind_of, kind_of_name
from batchwright._engine.objectives import objective_of
from batchwright._engine.schemas import tokens
from batchwright._engine.schemas.base import (
    Context,
    Detected,
    Encoded,
    Layout,
    RowSchema,
    Schema,
    SchemaOptions,
    SchemaType,
)
from batchwright._engine.schemas.cells import Record, Sample, as_list, as_text, get_field
from batchwright._engine.schemas.labels import Labels
from batchwright._engine.schemas.masks import Spans, find_spans
from batchwright._engine.schemas.supervised import QUESTIONS, REPLIES, labelled_chats
from batchwright._engine.schemas.text import TokenColumns, find_framing, framed, framed_track, tokenise_bare
from batchwright._engine.tokenizer.encoder import Encoder, repair_surrogates
from batchwright._engine.tokenizer.load import for_targets
from batchwright._engine.tokenizer.spec import Framing, Use

FIRST_TEXTS = ("sentence1", "premise", "question1", "text1", "text_a", "sentence_a", "#1 String")
SECOND_TEXTS = ("sentence2", "hypothesis", "question2", "text2", "text_b", "sentence_b", "#2 String")
LABELS = ("label", "labels", "gold_label", "class", "sentiment", "is_duplicate")
VAGUE_LABELS = ("target", "score", "quality", "category", "intent", "rating")
SOURCES = ("source", "src", "source_text", "input_text")
TARGETS = ("target", "tgt", "trg", "target_text", "targets")
ARTICLES = ("article", "document", "dialogue", "text")
SUMMARIES = ("summary", "highlights", "abstract")

_CLASSIFIED = (
    {"text": ("text",), "text_pair": ("text_pair",)},
    {"text": FIRST_TEXTS, "text_pair": SECOND_TEXTS},
    {"text": ("question",), "text_pair": ("sentence", "passage")},
    {"text": ("text", "sentence", "content", "review", "tweet", "comment_text", "comment", "utterance")},
)
_PADDED = {"attention_mask": ("attention_mask",)}


def _build_classification(detected: Detected) -> Schema:
    roles = detected.columns.roles
    if LABEL not in roles and LABEL not in detected.options.absent:
        warn(
            "No column is known to hold the labels, so the rows have none. Name it, as in columns={'label': ...}, or "
            "say that there is none with columns={'label': None}."
        )
    if IDS in roles:
        return tokens.build_labelled(detected)
    labels = Labels.of(detected)
    if "text" not in roles:
        from batchwright._engine.schemas.chat import build_chats  # Only chats need Jinja.

        return build_chats(detected, Features(detected.tracks([MAIN]), (labels.field,)), None, labels=labels)
    texts = ("text", "text_pair") if "text_pair" in roles else ("text",)
    side = Side(MAIN, texts, find_framing(detected, texts, "pair" if len(texts) > 1 else "text"))
    return FramedSchema.of(detected, [side], labels)


def _build_seq2seq(detected: Detected) -> Schema:
    source, target = Side.of(detected, SOURCE), Side.of(detected, TARGET, "target")
    if not target.framing.frame.closing:
        spec = detected.required_tokenizer()
        if spec.eos_id is None:
            raise ArgumentError(
                f"The tokenizer {spec.name} has no token to end a target with, so a model would not learn to stop. "
                "Name one in eos_token."
            )
        framing = Framing((target.framing.added[0], (spec.eos_id,)))
        target = replace(target, framing=framing, added_eos=spec.control_tokens.get(spec.eos_id))
    return FramedSchema.of(detected, [source, target], None)


def _build_texts(detected: Detected) -> Schema:
    roles = detected.columns.roles
    sides = [
        replace(Side.of(detected, role), is_list=detected.sample.holds_lists_of_texts(column))
        for role, column in roles.items()
        if role != LABEL
    ]
    sides.sort(key=lambda side: side.is_list)
    if sides[0].is_list:
        raise ArgumentError(
            f"The roles {brief(list(roles))} all hold lists, and a document needs a text of its own, such as a query. "
            f"For a document of each text, name its column as {roles[sides[0].track] + '[]'!r} in columns."
        )
    schema = FramedSchema.of(detected, sides, Labels.of(detected) if LABEL in roles else None)
    if (task := objective_of(schema.features).name) != "texts":
        renamed = {f"{role}_text": column for role, column in roles.items()}
        raise ArgumentError(
            f"Texts named {brief(list(roles))} would be batched as a {task} store. Use schema={task!r}, or give "
            f"them other names, as in columns={brief(renamed, 200)}."
        )
    return schema


def _any_texts(options: SchemaOptions, sample: Sample) -> Layout:
    """The layout of the roles that the user named; or else of each column of words, under its own name."""
    roles = {role: column for role, column in options.columns.items() if role != LABEL}
    if unfit := [role for role in roles if not COLUMN_NAME.fullmatch(role)]:
        raise ArgumentError(f"columns names the role {brief(unfit[0])}; use letters, digits and underscores.")
    if not roles:
        taken = [*options.columns.values(), *options.kept, *options.extra_columns, *options.absent, *LABELS]
        roles = {_as_role(name): name for name in sample.without(taken).names if _holds_texts(sample, name)}
    required = {role: [column] for role, column in roles.items()} or {"text": []}
    return Layout(required, vague={LABEL: (*LABELS, "score", "scores")})


def _holds_texts(sample: Sample, name: Any) -> bool:
    """Whether a column holds texts to embed, and not ids or lists of keywords."""
    if kind_of_name(str(name)) == "bookkeeping":
        return False
    is_content = kind_of(str(name), sample.cells(name), "texts") in ("input", "answer", "prose")
    return sample.holds_words(name) or (is_content and sample.holds_lists_of_texts(name))


def _as_role(column: str) -> str:
    role = re.sub(r"[^A-Za-z0-9]+", "_", column).strip("_")
    if not COLUMN_NAME.fullmatch(role):
        raise ArgumentError(
            f"The column {brief(column)} cannot name the keys of a batch. Give each text a role of letters, digits and "
            f"underscores, as in columns={{'anchor': {brief(column)}}}."
        )
    return role


CLASSIFICATION = SchemaType(
    "classification",
    "texts to classify",
    _build_classification,
    [
        *(Layout(texts, {LABEL: LABELS}, {LABEL: VAGUE_LABELS}) for texts in _CLASSIFIED),
        *labelled_chats({LABEL: LABELS}, {LABEL: VAGUE_LABELS}),
        tokens.IdLayout({IDS: (IDS,), LABEL: LABELS[:2]}, _PADDED, tried="first"),
        tokens.IdLayout({IDS: tokens.ID_NAMES, LABEL: (*LABELS, *VAGUE_LABELS)}, _PADDED),
    ],
    requested_by=(LABEL, "text_pair"),
)
SEQ2SEQ = SchemaType(
    "seq2seq",
    "sources and targets",
    _build_seq2seq,
    [
        Layout({SOURCE: ARTICLES, TARGET: SUMMARIES}),
        Layout({SOURCE: (*SOURCES, *QUESTIONS, "text"), TARGET: (*TARGETS, *REPLIES)}),
    ],
    requested_by=(SOURCE, TARGET),
)
TEXTS = SchemaType("texts", "texts that belong together", _build_texts, find_layout=_any_texts)


@dataclass(frozen=True)
class Side:
    """What one track is made of: the texts of one or two `roles`, within a `framing`."""

    track: str
    roles: tuple[str, ...]
    framing: Framing
    is_target: bool = False
    is_list: bool = False  # Its role holds any number of texts, each within its own framing.
    added_eos: str | None = None  # Its spelling, if the framing ends in an EOS that the tokenizer does not add.

    @classmethod
    def of(cls, detected: Detected, role: str, use: Use = "text") -> "Side":
        """One of several tracks, which is named for its role and has no token types."""
        return cls(role, (role,), find_framing(detected, [role], use).without_types(), use == "target")

    def tokenise(self, texts: Sequence[str], spans: Sequence[Spans], context: Context) -> TokenColumns:
        """The texts of one of its roles, without the framing."""
        encoder = context.encoder
        if self.is_target and (spec := for_targets(encoder.spec)) is not encoder.spec:
            if "targets" not in context.cache:
                context.cache["targets"] = Encoder(spec, encoder.special_tokens)
            encoder = context.cache["targets"]
        if self.added_eos and encoder.special_tokens == "parse":
            texts = [text.removesuffix(self.added_eos) for text in texts]
        return tokenise_bare(texts, spans, encoder, context.counters)


_Row = tuple[list[Any], list[Spans], Any]  # The text or texts of each role, the spans in the first side, and the label.


@dataclass(frozen=True)
class FramedSchema(RowSchema[_Row]):
    """A track for each side, and perhaps a label. Sides that hold lists come last, and `masks` cover the first."""

    sides: tuple[Side, ...]

    @classmethod
    def of(cls, detected: Detected, sides: list[Side], labels: Labels | None) -> "FramedSchema":
        masks = () if detected.name == "texts" else detected.options.masks
        tracks = [framed_track(detected, side.track, side.framing, masks if side is sides[0] else ()) for side in sides]
        values = [labels.field] if labels else []
        values += [Field(FIRST_LENGTH) for side in sides if len(side.roles) > 1]
        values += [Field(f"{side.track}_lengths") for side in sides if side.is_list]
        return cls(detected.columns, Features(tuple(tracks), tuple(values)), tuple(sides), labels=labels)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"framings": [side.framing for side in self.sides]}

    def read(self, record: Record, context: Context) -> _Row | None:
        counters, columns = context.counters, self._single_columns
        cells = [get_field(record, column) for column in columns.values()]
        texts = [as_text(cell, column, numbers=True) for cell, column in zip(cells, columns.values(), strict=True)]
        if not any(texts):
            return None
        if not all(texts):
            # One track of two texts still has tokens if one is empty, and GLUE has such pairs.
            if len(self.sides) > 1 or None in cells:
                missing = cells.index(None) if None in cells else texts.index("")
                role, column = list(columns.items())[missing]
                raise ValueError(f"column {column!r} holds {brief(cells[missing])}, so the {role} is missing")
            counters.count(Count.HALF_EMPTY_PAIRS)
        texts = [repair_surrogates(text, counters) for text in texts]
        spans = find_spans(record, self.masks, texts[: len(self.sides[0].roles)]) if self.masks else []
        lists = [_read_list(record, self.columns.roles[side.track], counters) for side in self.sides if side.is_list]
        return [*texts, *lists], spans, self.labels and self.labels.of_record(record, self.columns, counters)

    def assemble(self, rows: list[_Row], numbers: list[int], context: Context) -> Encoded:
        texts, spans, labels = zip(*rows, strict=True)
        texts_of = dict(
            zip((role for side in self.sides for role in side.roles), zip(*texts, strict=True), strict=True)
        )
        spans_of = dict(zip(self.sides[0].roles, zip(*spans, strict=True), strict=False))
        tracks, values = {}, {LABEL: encode_values(labels)} if self.labels else {}
        for side in self.sides:
            if side.is_list:
                tracks[side.track], lengths = _tokenise_lists(side, texts_of[side.track], context)
                values[f"{side.track}_lengths"] = encode_values(lengths)
                continue
            bodies = [side.tokenise(texts_of[role], spans_of.get(role, ()), context) for role in side.roles]
            tracks[side.track] = framed(side.framing, bodies)
            if len(bodies) > 1:
                values[FIRST_LENGTH] = encode_values(bodies[0][IDS].lengths.tolist())
        return Encoded(Chunk(tracks, values), numbers)

    @cached_property
    def _single_columns(self) -> dict[str, str]:
        """The column of each role that holds one text."""
        return {role: self.columns.roles[role] for side in self.sides if not side.is_list for role in side.roles}


def _read_list(record: Record, column: str, counters: Counters) -> list[str]:
    cell = as_list(get_field(record, column))
    texts = [as_text(item, column, numbers=True) for item in (cell if isinstance(cell, list) else [cell] * bool(cell))]
    if not all(texts):
        raise ValueError(f"column {column!r} holds {brief(cell)}, in which a text is empty")
    return [repair_surrogates(text, counters) for text in texts]


def _tokenise_lists(side: Side, lists: Sequence[list[str]], context: Context) -> tuple[TokenColumns, list[list[int]]]:
    """Each document's framed texts one after another, and the lengths that part them."""
    ids = side.framing.ids([side.tokenise(list(chain.from_iterable(lists)), (), context)[IDS]])
    firsts, lengths = offsets_of(list(map(len, lists))), ids.lengths.tolist()
    return {IDS: Ragged(ids.values, ids.offsets[firsts])}, [lengths[start:stop] for start, stop in pairwise(firsts)]
