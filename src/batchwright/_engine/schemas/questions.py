"""The `question_answering` schema: a question, its context, and the answer's place in that context.

A document is the tokenizer's pair of the two, uncut, with each token's characters. `windows` makes the rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from batchwright._engine.core.columns import ANSWER_SPAN, OFFSETS, Column
from batchwright._engine.core.counters import Count, Counters
from batchwright._engine.core.errors import brief
from batchwright._engine.core.features import (
    FIRST_LENGTH,
    IDS,
    MAIN,
    TOKEN_TYPES,
    Chunk,
    Features,
    Field,
    Track,
    encode_values,
)
from batchwright._engine.core.ragged import Ragged, ranges
from batchwright._engine.readers.base import Records
from batchwright._engine.schemas.base import Context, Detected, Encoded, Layout, Schema, SchemaType, read_each
from batchwright._engine.schemas.cells import Record, as_list, as_text, get_field, optional_field
from batchwright._engine.schemas.labelled import Side
from batchwright._engine.schemas.tagging import check_has_offsets, place_tokens, tokens_over
from batchwright._engine.tokenizer.encoder import repair_surrogates
from batchwright._engine.tokenizer.spec import Framing

_LEVELS = ("data", "paragraphs", "qas")
_METADATA = ("id", "context", "answers")


def build(detected: Detected) -> Schema:
    detected.options.refuse_chat_options(detected.name)
    check_has_offsets(detected.required_tokenizer(), "answers")
    framing = Side.of(detected, MAIN, ["question", "context"], "pair").framing
    types = {} if framing.text_types is None else {TOKEN_TYPES: "uint16"}
    track = Track(MAIN, {IDS: detected.id_type()} | types, framing.frame)
    features = Features((track,), (Field(FIRST_LENGTH), Field(ANSWER_SPAN)), tuple(map(Field, _METADATA)))
    offsets = Column(dtype="int32", shape=(2,), pad_value=-1)
    return QuestionsSchema(detected.columns, features.with_column(MAIN, OFFSETS, offsets), framing)


def unnest(record: Any) -> list[Any]:
    """A record for each question of SQuAD's articles and paragraphs, with the fields of what lies around it."""
    level = next((key for key in _LEVELS if isinstance(record.get(key), list)), None) if type(record) is dict else None
    if level is None:
        return [record]
    outer = {key: value for key, value in record.items() if key != level}
    return [flat for inner in record[level] for flat in unnest(outer | inner if type(inner) is dict else inner)]


QUESTION_ANSWERING = SchemaType(
    "question_answering",
    "questions with answers in a context",
    build,
    [
        Layout(
            {"question": ("question", "query"), "context": ("context", "passage", "paragraph")},
            {"answers": ("answers", "answer", "answer_text"), "answer_start": ("answer_start",), "id": ("id", "qid")},
        )
    ],
    requested_by=("answers",),
    unnest=unnest,
)


class _Question(NamedTuple):
    """`answers` are None if the record gives none, and empty if it says that the context holds none."""

    text: str
    context: str
    answers: list[tuple[int, str]] | None
    id: str | None


@dataclass(frozen=True)
class QuestionsSchema(Schema):
    """The first answer is the target. The texts of all are kept as metadata, for scoring."""

    beside = "texts"

    framing: Framing

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"framings": [self.framing]}

    def convert(self, records: Records, context: Context) -> Encoded:
        counters, frame = context.counters, self.framing.frame
        questions, numbers = read_each(records, counters, lambda record: self._read(record, counters))
        if not questions:
            return Encoded(Chunk({}), [])
        # Several questions share a context.
        places = {text: place for place, text in enumerate(dict.fromkeys(question.context for question in questions))}
        tokens = place_tokens(list(places), context)
        chosen = np.array([places[question.context] for question in questions])
        bodies = [context.encoder.bodies([question.text for question in questions], counters), tokens.ids.take(chosen)]
        ids, starts = self.framing.ids(bodies), frame.opening + bodies[0].lengths + frame.middle
        offsets = np.full((len(ids.values), 2), -1, np.int32)
        offsets[ranges(ids.offsets[:-1] + starts, bodies[1].lengths)] = tokens.offsets.take(chosen).values
        columns = {IDS: ids, OFFSETS: Ragged(offsets, ids.offsets)}
        if self.framing.text_types is not None:
            columns[TOKEN_TYPES] = self.framing.token_types(bodies)

        spans: list[list[int] | None] = []
        good = []
        for index, question in enumerate(questions):
            spans.append(None if question.answers is None else [])
            for start, text in (question.answers or [])[:1]:
                if not (over := tokens_over(columns[OFFSETS][index], question.context, start, start + len(text))):
                    counters.reject(numbers[index], f"{_named(question.id)}the answer {brief(text)} has no token")
                    break
                spans[-1] = [over[0], over[-1]]
            else:
                good.append(index)
        counters.count(Count.UNLABELLED_RECORDS, spans.count(None))
        values = {FIRST_LENGTH: encode_values(bodies[0].lengths.tolist()), ANSWER_SPAN: encode_values(spans)}
        kept = [
            (each.id, each.context, None if each.answers is None else [text for _, text in each.answers])
            for each in questions
        ]
        metadata = dict(zip(_METADATA, map(encode_values, zip(*kept, strict=True)), strict=True))
        chunk = Chunk({MAIN: columns}, values, metadata).take(np.array(good, np.int64))
        return Encoded(chunk, [numbers[index] for index in good])

    def _read(self, record: Record, counters: Counters) -> _Question | None:
        roles = self.columns.of(record)
        given = optional_field(record, roles.get("id"))
        name = None if given is None else repair_surrogates(str(given), counters)
        try:
            text, context = (as_text(get_field(record, roles[role]), roles[role]) for role in ("question", "context"))
            if not text.strip() and not context:
                return None
            if not text.strip() or not context.strip():
                raise ValueError(f"column {roles['context' if text.strip() else 'question']!r} is empty")
            context = repair_surrogates(context, counters)
            cell = optional_field(record, self.columns.roles.get("answers") or roles.get("answers"))
            answers = _answers(cell, optional_field(record, roles.get("answer_start")), context)
        except ValueError as error:
            raise ValueError(f"{_named(name)}{error}") from None
        return _Question(repair_surrogates(text, counters), context, answers, name)


def _named(question_id: str | None) -> str:
    """An article of SQuAD is one record, so its number alone would not lead to the question."""
    return "" if question_id is None else f"in the question {brief(question_id)}, "


def _answers(cell: Any, starts: Any, context: str) -> list[tuple[int, str]] | None:
    """SQuAD has a list of objects, datasets an object of lists, and a table may have texts beside their offsets."""
    given: Any = cell if isinstance(cell, str) and cell in context else as_list(cell)
    if given is None:
        return None
    if isinstance(given, Mapping):
        given, starts = as_list(given.get("text")) or [], given.get("answer_start")
    items: list[Any] = given if isinstance(given, list) else [given] if given != "" else []
    starts = as_list(starts)
    starts = starts if isinstance(starts, list) else [starts] * len(items)
    if len(starts) != len(items):
        raise ValueError(f"the answers have {len(items)} texts and {len(starts)} offsets; give one for each")
    pairs = (
        (item.get("text"), item.get("answer_start")) if isinstance(item, Mapping) else (item, start)
        for item, start in zip(items, starts, strict=True)
    )
    return [_located(text, start, context) for text, start in pairs]


def _located(text: Any, start: Any, context: str) -> tuple[int, str]:
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f"an answer is {brief(text)}; give its text, or an empty list of answers if there is none")
    if start is None or start == "":
        if (count := context.count(text)) != 1:
            problem = f"is in the context {count} times; give its answer_start" if count else "is not in the context"
            raise ValueError(f"the answer {brief(text)} {problem}")
        return context.index(text), text
    start = int(start) if isinstance(start, str) and start.strip().isdecimal() else start
    if not isinstance(start, Integral) or int(start) < 0:
        raise ValueError(f"the answer {brief(text)} has the answer_start {brief(start)}; give its offset in characters")
    if not context.startswith(text, int(start)):
        found = context[int(start) : int(start) + len(text)]
        raise ValueError(f"the answer {brief(text)} is not at its offset {start}, where the context has {brief(found)}")
    return int(start), text
