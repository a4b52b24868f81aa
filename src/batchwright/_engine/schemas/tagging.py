"""The schemas that label places in a text: `token_classification` and `question_answering`.

A tagged document holds each token's word, and a list with each word's tag. The tags are no column of tokens, since only
the whole input settles their numbers. A question's document is the tokenizer's pair of it and its context, uncut, with
each token's characters. `windows` makes the rows.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count
from numbers import Integral
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from batchwright._engine.core.columns import (
    ANSWER_SPAN,
    OFFSETS,
    TAGGING_COLUMNS,
    WORD_IDS,
    WORD_STARTS,
    ClassNumber,
    Column,
    DeclaredClass,
)
from batchwright._engine.core.counters import Count, Counters
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.core.features import (
    FIRST_LENGTH,
    IDS,
    IGNORE,
    LABEL,
    MAIN,
    Chunk,
    Features,
    Field,
    encode_values,
)
from batchwright._engine.core.ragged import Array, Ragged, offsets_of, ranges
from batchwright._engine.readers.base import Records
from batchwright._engine.schemas.base import Context, Detected, Encoded, Layout, Roles, RowSchema, Schema, SchemaType
from batchwright._engine.schemas.cells import Record, Sample, as_list, as_text, get_field, optional_field
from batchwright._engine.schemas.labels import Labels
from batchwright._engine.schemas.text import find_framing, framed, framed_track
from batchwright._engine.tokenizer.encoder import repair_surrogates
from batchwright._engine.tokenizer.load import framing_for
from batchwright._engine.tokenizer.reference import Reference, literal_reference
from batchwright._engine.tokenizer.spec import Framing, TokenizerSpec, kinds_of

Row = TypeVar("Row")
_Sentence = tuple[list[str], list[Any] | None]  # Its words, and their tags if it has any.
_Span = tuple[int, int, str]  # Its start, stop and label.
_Spanned = tuple[str, list[_Span] | None]

_WORDS = ("words", "tokens")
_TAGS = ("tags", "ner_tags", "labels", "label", "ner", "pos_tags", "upos", "word_labels")
_SPANS = ("spans", "entities", "ents", "labels", "label")
_SPAN_LABELS = ("label", "type", "tag", "entity_group", "entity_type", "entity", "labels")
_OUTSIDE = "O"
_WORD = re.compile(r"\w+|\S")
_SQUAD_LEVELS = ("data", "paragraphs", "qas")
_QUESTION_METADATA = ("id", "context", "answers")


class _Words(Layout):
    def fits(self, roles: Roles, sample: Sample) -> bool:
        return self.tried == "on request" or sample.holds_lists_of_texts(roles["words"])


def _build_tagging(detected: Detected) -> Schema:
    tokenizer, roles = detected.required_tokenizer(), detected.columns.roles
    framing, tags = framing_for(tokenizer, "text", []).without_types(), Tags.of_column(detected, roles.get("tags"))
    features = with_word_columns(Features((framed_track(detected, MAIN, framing),), (tags.field,)))
    if "words" in roles:
        adds_space = _parts_words_by_spaces(tokenizer)
        return WordsSchema(detected.columns, features, framing, tags, adds_space, labels=tags, beside="tags")
    _check_has_offsets(tokenizer, "spans")
    return SpansSchema(detected.columns, features, framing, labels=tags, beside="tags")


def with_word_columns(features: Features) -> Features:
    for name, column in TAGGING_COLUMNS.items():
        features = features.with_column(MAIN, name, column)
    return features


def _build_questions(detected: Detected) -> Schema:
    _check_has_offsets(detected.required_tokenizer(), "answers")
    framing = find_framing(detected, ["question", "context"], "pair")
    values, metadata = (Field(FIRST_LENGTH), Field(ANSWER_SPAN)), tuple(map(Field, _QUESTION_METADATA))
    features = Features((framed_track(detected, MAIN, framing),), values, metadata)
    offsets = Column(dtype="int32", shape=(2,), pad_value=-1)
    return QuestionsSchema(detected.columns, features.with_column(MAIN, OFFSETS, offsets), framing)


def _unnest_squad(record: Any) -> list[Any]:
    """A record for each question of SQuAD's articles and paragraphs, with the fields of what lies around it."""
    for level in _SQUAD_LEVELS if type(record) is dict else ():
        if isinstance(record.get(level), list):
            outer = {key: value for key, value in record.items() if key != level}
            merged = (outer | inner if type(inner) is dict else inner for inner in record[level])
            return list(chain.from_iterable(map(_unnest_squad, merged)))
    return [record]


TOKEN_CLASSIFICATION = SchemaType(
    "token_classification",
    "words with tags",
    _build_tagging,
    [
        _Words({"words": _WORDS, "tags": _TAGS}, tried="last"),
        _Words({"words": (*_WORDS, "text", "sentence"), "tags": _TAGS[:2]}),
        Layout({"text": ("text", "sentence", "content"), "spans": _SPANS}),
        _Words({"words": _WORDS}, {"tags": _TAGS}),
    ],
    requested_by=("words", "tags", "spans"),
)
QUESTION_ANSWERING = SchemaType(
    "question_answering",
    "questions with answers in a context",
    _build_questions,
    [
        Layout(
            {"question": ("question", "query"), "context": ("context", "passage", "paragraph")},
            {"answers": ("answers", "answer", "answer_text"), "answer_start": ("answer_start",), "id": ("id", "qid")},
        )
    ],
    requested_by=("answers",),
    unnest=_unnest_squad,
)


@dataclass(frozen=True)
class Tags(Labels):
    """A label for each word. Any name is a tag, also `-` or `NA`. With `are_digits`, a table spells their numbers."""

    are_digits: bool = False

    @classmethod
    def of_column(cls, detected: Detected, column: str | None) -> "Tags":
        cells = (as_list(cell, split=True) for cell in detected.sample.column(column))
        tags = [tag for cell in cells if isinstance(cell, list) for tag in cell]
        declared = next((tag.names for tag in tags if isinstance(tag, DeclaredClass)), ())
        names = detected.options.label_names
        are_digits = all(type(tag) is str and tag.isdecimal() and tag not in (names or ()) for tag in tags)
        return cls(column or LABEL, names, declared, are_digits=bool(tags) and are_digits)

    def of_words(self, cell: Any, words: int) -> list[Any] | None:
        """A cell's tags for that many words, or None if it has none. Raises a ValueError to reject it."""
        if (tags := as_list(cell, split=True)) is None:
            return None
        if not isinstance(tags, list):
            raise ValueError(f"column {self.column!r} holds {brief(cell)}, not a list of tags")
        if len(tags) != words:
            raise ValueError(f"column {self.column!r} has {len(tags)} tags for {words} words; give one for each word")
        return list(map(self._tag, tags))

    def are_plain(self, tags: Collection[Any]) -> bool:
        """Whether these tags are names that `of_words` would leave as they are."""
        return not self.are_digits and all(type(tag) is str and tag and tag.isascii() for tag in tags)

    def of_record(self, record: Record, columns: Any, counters: Counters) -> Any:
        """The tags of a record of ids, as an export holds them."""
        words = max(as_list(get_field(record, WORD_IDS)), default=-1) + 1
        return self.of_words(optional_field(record, self.column), words)

    def check(self, field: Field, numbers: Collection[float], counts: Mapping[Count, int]) -> None:
        """Tags cannot be read in two ways."""

    def _tag(self, tag: Any) -> str | int:
        if isinstance(tag, ClassNumber) and tag >= 0:
            return tag.names[tag]
        if isinstance(tag, str) and tag:
            return int(tag) if self.are_digits and tag.isdecimal() else repair_surrogates(str.__str__(tag), Counters())
        if isinstance(tag, Integral) and (0 <= int(tag) < 2**31 or tag == IGNORE):
            return int(tag)
        raise ValueError(
            f"column {self.column!r} holds the tag {brief(tag)}; give each word a name or a class's number"
        )


@dataclass(frozen=True)
class _OneTrackSchema(RowSchema[Row]):
    framing: Framing

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"framings": [self.framing]}


class _Sentences(NamedTuple):
    """Some sentences with their tags. Each distinct word is listed once, so that it is tokenised once."""

    distinct: list[str]
    words: Ragged  # Each sentence's, as indices into `distinct`.
    tags: Ragged  # As `encode_values` gives them.

    @classmethod
    def of(cls, sentences: Sequence[list[str]], tags: Sequence[Any]) -> "_Sentences":
        offsets = offsets_of(list(map(len, sentences)))
        indices: dict[str, int] = defaultdict(count().__next__)
        words = np.fromiter(map(indices.__getitem__, chain.from_iterable(sentences)), np.int64, offsets[-1])
        return cls(list(indices), Ragged(words, offsets), encode_values(tags))


@dataclass(frozen=True)
class WordsSchema(_OneTrackSchema[_Sentence]):
    """Each word is tokenised alone, as with `is_split_into_words`. With `adds_space`, it follows a space."""

    tags: Tags
    adds_space: bool

    def convert(self, records: Records, context: Context) -> Encoded:
        if sentences := self._read_plain(records.values):
            return Encoded(self._documents(sentences, context), list(records.numbers))
        return super().convert(records, context)

    def read(self, record: Record, context: Context) -> _Sentence | None:
        roles = self.columns.of(record)
        words = as_list(cell := get_field(record, roles["words"]), split=True) or []
        if not isinstance(words, list):
            raise ValueError(f"column {roles['words']!r} holds {brief(cell)}, not a list of words")
        if set(map(type, words)) != {str}:
            words = [as_text(word, roles["words"], numbers=True) for word in words]
        tags = self.tags.of_words(optional_field(record, roles.get("tags")), len(words))
        return (words, tags) if words else None

    def assemble(self, rows: list[_Sentence], numbers: list[int], context: Context) -> Encoded:
        words, tags = zip(*rows, strict=True)
        context.counters.count(Count.UNLABELLED_RECORDS, tags.count(None))
        return Encoded(self._documents(_Sentences.of(words, tags), context), numbers)

    def _read_plain(self, records: Sequence[Any]) -> _Sentences | None:
        """All records at once, if `read` would leave each as it is. Only distinct words and tags are checked."""
        roles = self.columns.roles
        with suppress(KeyError, TypeError):  # A record lacks a column, or holds what is no list, word or name.
            words, tags = ([record[roles[role]] for record in records] for role in ("words", "tags"))
            are_lists = set(map(type, words + tags)) == {list} and all(words)
            if are_lists and list(map(len, words)) == list(map(len, tags)) and self.tags.are_plain(set().union(*tags)):
                sentences = _Sentences.of(words, tags)
                return sentences if set(map(type, sentences.distinct)) == {str} else None
        return None

    def _documents(self, sentences: _Sentences, context: Context) -> Chunk:
        """Tokenise the words. One that gives no token gets the unknown one, to carry its tag."""
        encoder, counters, spec = context.encoder, context.counters, context.encoder.spec
        texts, joined = sentences.distinct, "".join(sentences.distinct)
        if repair_surrogates(joined, Counters()) is not joined:
            texts = [repair_surrogates(word, counters) for word in texts]
        if self.adds_space:
            texts = [text if text.startswith(" ") else f" {text}" for text in texts]
        ids = encoder.bodies(texts, counters)
        if (is_empty := ids.lengths == 0).any():
            counters.count(Count.WORDS_WITHOUT_TOKENS, int(is_empty[sentences.words.values].sum()))
            unknown = spec.pad_id if spec.unknown_id is None else spec.unknown_id
            ids = Ragged(np.insert(ids.values, ids.offsets[:-1][is_empty], unknown), ids.offsets + offsets_of(is_empty))
        words = ids.take(sentences.words.values)
        bodies = Ragged(words.values, words.offsets[sentences.words.offsets])
        return _tagged(self.framing, bodies, ranges(0, sentences.words.lengths).repeat(words.lengths), sentences.tags)


def _parts_words_by_spaces(tokenizer: TokenizerSpec) -> bool:
    """A tokenizer of bytes marks a word's start by the space before it, and would otherwise run all words together."""
    if tokenizer.pipeline is None:
        return tokenizer.python_tokenizer is None
    splitter = msgspec.json.decode(tokenizer.pipeline, type=dict[str, msgspec.Raw])["pre_tokenizer"]
    return "ByteLevel" in kinds_of(msgspec.json.decode(splitter))


def _tagged(framing: Framing, bodies: Ragged, word_ids: Array, tags: Ragged) -> Chunk:
    """Frame the documents. `word_ids` has each token's word, counted within its document."""
    columns = framed(framing, [{IDS: bodies, WORD_IDS: Ragged(word_ids.astype(np.int32), bodies.offsets)}], pad=-1)
    words, offsets = columns[WORD_IDS].values, columns[IDS].offsets
    starts = words != np.roll(words, 1)
    starts[offsets[:-1][columns[IDS].lengths > 0]] = True
    return Chunk({MAIN: columns | {WORD_STARTS: Ragged(starts & (words >= 0), offsets)}}, {LABEL: tags})


class SpansSchema(_OneTrackSchema[_Spanned]):
    """The words are the tokenizer's, cut where a span begins or ends. Their tags are `B-label`, `I-label` and `O`."""

    def read(self, record: Record, context: Context) -> _Spanned | None:
        roles = self.columns.roles
        text = as_text(get_field(record, roles["text"]), roles["text"])
        if not isinstance(items := as_list(optional_field(record, roles["spans"])), list | None):
            raise ValueError(f"column {roles['spans']!r} holds {brief(items)}, not a list of spans")
        spans = None if items is None else sorted({_read_span(item, text, roles["spans"]) for item in items})
        return (repair_surrogates(text, context.counters), spans) if text else None

    def assemble(self, rows: list[_Spanned], numbers: list[int], context: Context) -> Encoded:
        counters, tokens = context.counters, _place_tokens([text for text, _ in rows], context)
        word_ids, good = Ragged(np.zeros_like(tokens.words.values), tokens.words.offsets), []
        tags: list[list[str] | None] = [None] * len(rows)
        for index, (text, spans) in enumerate(rows):
            try:
                word_ids[index][:], tagged = _tag_words(tokens.offsets[index], tokens.words[index], text, spans)
            except ValueError as error:
                counters.reject(numbers[index], f"column {self.columns.roles['spans']!r} {error}")
                continue
            if not tagged:
                counters.count(Count.EMPTY_RECORDS)
                continue
            counters.count(Count.UNLABELLED_RECORDS, spans is None)
            tags[index] = None if spans is None else tagged
            good.append(index)
        return Encoded(_tagged(self.framing, tokens.ids, word_ids.values, encode_values(tags)), numbers).keep(good)


def _read_span(item: Any, text: str, column: str) -> _Span:
    """Read `[start, end, label]`, or an object with those, as annotation tools write it."""
    parts = item
    if isinstance(item, Mapping):
        bounds = (
            next((item[key] for key in (end, f"{end}_offset", f"{end}_char") if key in item), None)
            for end in ("start", "end")
        )
        label = next((item[key] for key in _SPAN_LABELS if item.get(key) is not None), None)
        parts = [*bounds, label[0] if isinstance(label, list) and len(label) == 1 else label]
    match parts:
        case [Integral() as start, Integral() as stop, str() | Integral() as label] if label != "":
            if not 0 <= int(start) < int(stop) <= len(text):
                raise ValueError(f"column {column!r} holds {brief(item)}, which is no span of {len(text)} characters")
            quoted = item.get("text") if isinstance(item, Mapping) else None
            if isinstance(quoted, str) and quoted.strip() != (found := text[int(start) : int(stop)]).strip():
                raise ValueError(f"column {column!r} holds {brief(item)}, but at those offsets is {brief(found)}")
            return int(start), int(stop), label.names[label] if isinstance(label, ClassNumber) else str(label)
    raise ValueError(f"column {column!r} holds {brief(item)}; give each span a start, an end and a label")


def _tag_words(offsets: Array, words: Array, text: str, spans: list[_Span] | None) -> tuple[Array, list[str]]:
    """Each token's word, and each word's tag."""
    is_start = np.diff(words, prepend=-1) != 0
    tags, done = np.full(len(words), _OUTSIDE, object), 0
    for start, stop, label in spans or ():
        tokens = _tokens_over(offsets, text, start, stop)
        if not tokens or tokens.start < done:
            problem = "shares a token with another span" if tokens else "has no token"
            raise ValueError(f"holds the span {brief(text[start:stop])} at {start}, which {problem}")
        first, done = tokens.start, tokens.stop
        # A word may begin with a token for the space before it.
        if not is_start[first] and offsets[first - 1, 0] == offsets[first - 1, 1] and tags[first - 1] == _OUTSIDE:
            first -= 1
        tags[first], tags[first + 1 : done] = f"B-{label}", f"I-{label}"
        is_start[first] = is_start[done : done + 1] = True
    return is_start.cumsum() - 1, tags[is_start].tolist()


class _Question(NamedTuple):
    text: str
    context: str
    answers: list[tuple[int, str]] | None  # None if the record gives none, and empty if the context holds none.
    id: str | None

    def metadata(self) -> tuple[Any, ...]:
        return self.id, self.context, self.answers and [text for _, text in self.answers]


class QuestionsSchema(_OneTrackSchema[_Question]):
    """The first answer is the target. The texts of all are kept as metadata, for scoring."""

    def read(self, record: Record, context: Context) -> _Question | None:
        counters, roles = context.counters, self.columns.of(record)
        given = optional_field(record, roles.get("id"))
        name = None if given is None else repair_surrogates(str(given), counters)
        try:
            text, passage = (as_text(get_field(record, roles[role]), roles[role]) for role in ("question", "context"))
            if not text.strip() and not passage:
                return None
            if not text.strip() or not passage.strip():
                raise ValueError(f"column {roles['context' if text.strip() else 'question']!r} is empty")
            passage = repair_surrogates(passage, counters)
            cell = optional_field(record, self.columns.roles.get("answers") or roles.get("answers"))
            answers = _read_answers(cell, optional_field(record, roles.get("answer_start")), passage)
        except ValueError as error:
            raise ValueError(f"{_named(name)}{error}") from None
        return _Question(repair_surrogates(text, counters), passage, answers, name)

    def assemble(self, rows: list[_Question], numbers: list[int], context: Context) -> Encoded:
        questions, counters = rows, context.counters
        # Several questions share a context.
        places = {text: place for place, text in enumerate(dict.fromkeys(question.context for question in questions))}
        tokens, chosen = _place_tokens(list(places), context), np.array([places[each.context] for each in questions])
        asked = context.encoder.bodies([question.text for question in questions], counters)
        passages = {IDS: tokens.ids.take(chosen), OFFSETS: tokens.offsets.take(chosen)}
        columns = framed(self.framing, [{IDS: asked}, passages], pad=-1)

        spans: list[list[int] | None] = [None if question.answers is None else [] for question in questions]
        good = []
        for index, question in enumerate(questions):
            if question.answers:
                start, text = question.answers[0]
                if not (over := _tokens_over(columns[OFFSETS][index], question.context, start, start + len(text))):
                    counters.reject(numbers[index], f"{_named(question.id)}the answer {brief(text)} has no token")
                    continue
                spans[index] = [over[0], over[-1]]
            good.append(index)
        counters.count(Count.UNLABELLED_RECORDS, spans.count(None))
        values = {FIRST_LENGTH: encode_values(asked.lengths.tolist()), ANSWER_SPAN: encode_values(spans)}
        kept = zip(*(question.metadata() for question in questions), strict=True)
        metadata = dict(zip(_QUESTION_METADATA, map(encode_values, kept), strict=True))
        return Encoded(Chunk({MAIN: columns}, values, metadata), numbers).keep(good)


def _named(question_id: str | None) -> str:
    """An article of SQuAD is one record, so its number alone would not lead to the question."""
    return "" if question_id is None else f"in the question {brief(question_id)}, "


def _read_answers(cell: Any, starts: Any, context: str) -> list[tuple[int, str]] | None:
    """Each answer's offset and text, from SQuAD's list of objects, an object of lists, or texts beside `starts`."""
    given: Any = cell if isinstance(cell, str) and cell in context else as_list(cell)
    if given is None:
        return None
    if isinstance(given, Mapping):
        given, starts = as_list(given.get("text")) or [], given.get("answer_start")
    if given == "":
        return []
    items: list[Any] = given if isinstance(given, list) else [given]
    starts = as_list(starts)
    starts = starts if isinstance(starts, list) else [starts] * len(items)
    if len(starts) != len(items):
        raise ValueError(f"the answers have {len(items)} texts and {len(starts)} offsets; give one for each")
    pairs = (
        (item.get("text"), item.get("answer_start")) if isinstance(item, Mapping) else (item, start)
        for item, start in zip(items, starts, strict=True)
    )
    return [_locate(text, start, context) for text, start in pairs]


def _locate(text: Any, start: Any, context: str) -> tuple[int, str]:
    text = str(text) if type(text) is int else text  # A spreadsheet makes a number of a year.
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f"an answer is {brief(text)}; give its text, or an empty list of answers if there is none")
    if start is None or start == "":
        if (count := context.count(text)) != 1:
            problem = f"is in the context {count} times; give its answer_start" if count else "is not in the context"
            raise ValueError(f"the answer {brief(text)} {problem}")
        return context.index(text), text
    # pandas saves whole numbers as 15.0 if some row has none.
    if not (digits := str(start).strip().removesuffix(".0")).isdecimal():
        raise ValueError(f"the answer {brief(text)} has the answer_start {brief(start)}; give its offset in characters")
    start = int(digits)
    if (found := context[start : start + len(text)]) != text:
        raise ValueError(f"the answer {brief(text)} is not at its offset {start}, where the context has {brief(found)}")
    return start, text


class _PlacedTokens(NamedTuple):
    """The ids of some texts, each token's `(start, stop)` characters, and the tokenizer's number for its word."""

    ids: Ragged
    offsets: Ragged
    words: Ragged


def _check_has_offsets(tokenizer: TokenizerSpec, purpose: str) -> None:
    if tokenizer.python_tokenizer is not None:
        raise ArgumentError(
            f"The tokenizer {tokenizer.name} is written in Python and tells no offsets, which {purpose} need. Give one "
            "that has a tokenizer.json."
        )


def _place_tokens(texts: Sequence[str], context: Context) -> _PlacedTokens:
    """Tokenise texts, and find each token's characters, without the space that it begins with."""
    encoder, cache = context.encoder, context.cache
    ids, offsets, words = encoder.bodies(texts, context.counters), [], []
    if (pipeline := encoder.spec.pipeline) is None:
        found = map(_place_bytes, texts)
    else:
        reference = cache.get("offsets") or cache.setdefault("offsets", Reference(pipeline, encoder.spec.loaded_model))
        encodings = reference.tokenizer.encode_batch(list(texts), add_special_tokens=False)
        for index in (index for index, encoding in enumerate(encodings) if encoding.ids != ids[index].tolist()):
            # It spells a control token, which stays text.
            literal = cache.get("literal") or cache.setdefault("literal", literal_reference(reference, encoder.aliases))
            encodings[index] = literal.tokenizer.encode(texts[index], add_special_tokens=False)
        found = ((encoding.offsets, encoding.word_ids) for encoding in encodings)  # type: ignore[assignment]
    for text, (pairs, numbers) in zip(texts, found, strict=True):
        spans = np.array(pairs, np.int32).reshape(-1, 2)
        letters = np.frombuffer(f"{text}.".encode("utf-32-le"), "<u4")
        spans[:, 0] += (letters[spans[:, 0]] == ord(" ")) & (spans[:, 0] < spans[:, 1])
        offsets.append(spans)
        words.append(np.array(numbers, np.int32))
    return _PlacedTokens(ids, Ragged.from_arrays(offsets, np.int32), Ragged.from_arrays(words, np.int32))


def _tokens_over(offsets: Array, text: str, start: int, stop: int) -> range:
    """The tokens that hold some of these characters, not counting white space at their ends."""
    start, stop = stop - len(text[start:stop].lstrip()), start + len(text[start:stop].rstrip())
    inside = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < stop) & (start < stop))
    return range(inside[0], inside[-1] + 1) if len(inside) else range(0)


def _place_bytes(text: str) -> tuple[Any, Any]:
    letters = np.arange(len(text)).repeat([len(letter.encode()) for letter in text])
    word_ends = [word.end() for word in _WORD.finditer(text)][:-1]
    return np.column_stack([letters, letters + 1]), np.searchsorted(word_ends, letters, side="right")
