"""The `token_classification` schema: words with tags, or a text with spans.

A document holds each token's word, and a list with each word's tag. The tags are no column of tokens, since only the
whole input settles their numbers.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count
from numbers import Integral
from typing import Any, NamedTuple

import msgspec
import numpy as np

from batchwright._engine.core.columns import TAGGING_COLUMNS, WORD_IDS, WORD_STARTS
from batchwright._engine.core.counters import Count, Counters
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.core.features import IDS, IGNORE, LABEL, MAIN, Chunk, Features, Field, Track, encode_values
from batchwright._engine.core.ragged import Array, Ragged, offsets_of, ranges
from batchwright._engine.core.scalars import ClassNumber, DeclaredClass
from batchwright._engine.readers.base import Records
from batchwright._engine.schemas.base import Context, Detected, Encoded, Layout, Roles, Schema, SchemaType, read_each
from batchwright._engine.schemas.cells import Record, Sample, as_list, as_text, get_field, optional_field
from batchwright._engine.schemas.labels import Labels
from batchwright._engine.tokenizer.encoder import repair_surrogates
from batchwright._engine.tokenizer.load import framing_for
from batchwright._engine.tokenizer.reference import Reference, literal_reference
from batchwright._engine.tokenizer.spec import Framing, TokenizerSpec, kinds_of

_WORDS = ("words", "tokens")
_TAGS = ("tags", "ner_tags", "labels", "label", "ner", "pos_tags", "upos", "word_labels")
_SPANS = ("spans", "entities", "ents", "labels", "label")
_SPAN_LABELS = ("label", "type", "tag", "entity_group", "entity_type", "entity", "labels")
_OUTSIDE = "O"
_WORD = re.compile(r"\w+|\S")


class _Words(Layout):
    def fits(self, roles: Roles, sample: Sample) -> bool:
        return self.tried == "on request" or sample.holds_lists_of_texts(roles["words"])


def build(detected: Detected) -> Schema:
    detected.options.refuse_chat_options(detected.name)
    tokenizer, roles = detected.required_tokenizer(), detected.columns.roles
    framing = framing_for(tokenizer, "text", []).without_types()
    features = Features((Track(MAIN, {IDS: detected.id_type()}, framing.frame),))
    for name, column in TAGGING_COLUMNS.items():
        features = features.with_column(MAIN, name, column)
    tags = Tags.of_column(detected, roles.get("tags"))
    features = replace(features, values=(tags.field,))
    if "words" in roles:
        return WordsSchema(detected.columns, features, framing, _parts_words_by_spaces(tokenizer), labels=tags)
    check_has_offsets(tokenizer, "spans")
    return SpansSchema(detected.columns, features, framing, labels=tags)


TOKEN_CLASSIFICATION = SchemaType(
    "token_classification",
    "words with tags",
    build,
    [
        _Words({"words": _WORDS, "tags": _TAGS}, tried="last"),
        _Words({"words": (*_WORDS, "text", "sentence"), "tags": _TAGS[:2]}),
        Layout({"text": ("text", "sentence", "content"), "spans": _SPANS}),
        _Words({"words": _WORDS}, {"tags": _TAGS}),
    ],
    requested_by=("words", "tags", "spans"),
)


@dataclass(frozen=True)
class Tags(Labels):
    """A label for each word. Any name is a tag, also `-` or `NA`. With `are_digits`, a table spells their numbers."""

    are_digits: bool = False

    @classmethod
    def of_column(cls, detected: Detected, column: str | None) -> "Tags":
        cells = (as_list(optional_field(record, column), split=True) for record in detected.records)
        tags = [tag for cell in cells if isinstance(cell, list) for tag in cell]
        declared = next((tag.names for tag in tags if isinstance(tag, DeclaredClass)), ())
        names = detected.options.label_names
        are_digits = bool(tags) and all(
            type(tag) is str and tag.isdecimal() and tag not in (names or ()) for tag in tags
        )
        return cls(column or LABEL, names, declared, are_digits=are_digits)

    def of_words(self, cell: Any, words: int) -> list[Any] | None:
        """None for a record without tags. Raises a ValueError to reject it."""
        if (tags := as_list(cell, split=True)) is None:
            return None
        if not isinstance(tags, list):
            raise ValueError(f"column {self.column!r} holds {brief(cell)}, not a list of tags")
        if len(tags) != words:
            raise ValueError(f"column {self.column!r} has {len(tags)} tags for {words} words; give one for each word")
        return tags if self.are_plain(tags) else list(map(self._tag, tags))

    def are_plain(self, tags: list[Any]) -> bool:
        """Whether they are names that can be stored as they are."""
        text = None if self.are_digits or self.declared else _joined(tags)
        return bool(text and text.isascii() and all(tags) and type(tags[0]) is str)

    def of_record(self, record: Record, columns: Any, counters: Counters) -> Any:
        """Of ids that were tagged before."""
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
class _TaggedSchema(Schema):
    beside = "tags"

    framing: Framing

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"framings": [self.framing]}

    def documents(self, bodies: Ragged, word_ids: Array, tags: Sequence[Any]) -> Chunk:
        """`word_ids` has each token's word, counted within its document."""
        ids = self.framing.ids([bodies])
        framed = np.full(len(ids.values), -1, np.int32)
        framed[ranges(ids.offsets[:-1] + self.framing.frame.opening, bodies.lengths)] = word_ids
        starts = np.diff(framed, prepend=-1) != 0
        starts[ids.offsets[:-1]] = True
        columns = {
            IDS: ids,
            WORD_IDS: Ragged(framed, ids.offsets),
            WORD_STARTS: Ragged(starts & (framed >= 0), ids.offsets),
        }
        return Chunk({MAIN: columns}, {LABEL: encode_values(tags)})


@dataclass(frozen=True)
class WordsSchema(_TaggedSchema):
    """Each word is tokenised alone, as with `is_split_into_words`. With `adds_space`, it follows a space."""

    adds_space: bool

    def convert(self, records: Records, context: Context) -> Encoded:
        if plain := self._read_plain(records.values):
            (sentences, tags), numbers = plain, list(records.numbers)
        else:
            rows, numbers = read_each(records, context.counters, self._read)
            if not rows:
                return Encoded(Chunk({}), [])
            sentences, tags = map(list, zip(*rows, strict=True))
            context.counters.count(Count.UNLABELLED_RECORDS, tags.count(None))
        counts = np.fromiter(map(len, sentences), np.int64, len(sentences))
        words = self._tokenise(list(chain.from_iterable(sentences)), context)
        bodies = Ragged(words.values, words.offsets[offsets_of(counts)])
        return Encoded(self.documents(bodies, ranges(0, counts).repeat(words.lengths), tags), numbers)

    def _read_plain(self, records: Sequence[Any]) -> tuple[list[Any], list[Any]] | None:
        """The words and the tags of all records at once, if `_read` would leave each as it is."""
        assert isinstance(self.labels, Tags)
        roles = self.columns.roles
        if set(map(type, records)) != {dict} or "tags" not in roles:
            return None
        sentences, tags = ([record.get(roles[role]) for record in records] for role in ("words", "tags"))
        if set(map(type, sentences + tags)) != {list} or list(map(len, sentences)) != list(map(len, tags)):
            return None
        is_plain = all(map(self.labels.are_plain, tags)) and all(map(_joined, sentences))
        return (sentences, tags) if is_plain else None

    def _read(self, record: Record) -> tuple[list[str], list[Any] | None] | None:
        assert isinstance(self.labels, Tags)
        roles = self.columns.of(record)
        words = as_list(cell := get_field(record, roles["words"]), split=True) or []
        if not isinstance(words, list):
            raise ValueError(f"column {roles['words']!r} holds {brief(cell)}, not a list of words")
        if _joined(words) is None:
            words = [as_text(word, roles["words"], numbers=True) for word in words]
        tags = self.labels.of_words(optional_field(record, roles.get("tags")), len(words))
        return (words, tags) if words else None

    def _tokenise(self, words: list[str], context: Context) -> Ragged:
        """Each distinct word is tokenised once. One that gives no token gets the unknown one, to carry its tag."""
        encoder, counters = context.encoder, context.counters
        places: dict[str, int] = defaultdict(count().__next__)
        chosen = np.fromiter(map(places.__getitem__, words), np.int64, len(words))
        texts, joined = list(places), "".join(places)
        if repair_surrogates(joined, Counters()) is not joined:
            texts = [repair_surrogates(word, counters) for word in texts]
        if self.adds_space:
            texts = [text if text.startswith(" ") else f" {text}" for text in texts]
        ids = encoder.bodies(texts, counters)
        is_empty, spec = ids.lengths == 0, encoder.spec
        counters.count(Count.WORDS_WITHOUT_TOKENS, int(is_empty[chosen].sum()))
        values = np.insert(
            ids.values, ids.offsets[:-1][is_empty], spec.pad_id if spec.unknown_id is None else spec.unknown_id
        )
        return Ragged(values, ids.offsets + offsets_of(is_empty)).take(chosen)


class SpansSchema(_TaggedSchema):
    """The words are the tokenizer's, cut where a span begins or ends. Their tags are `B-label`, `I-label` and `O`."""

    def convert(self, records: Records, context: Context) -> Encoded:
        counters = context.counters
        rows, numbers = read_each(records, counters, lambda record: self._read(record, counters))
        if not rows:
            return Encoded(Chunk({}), [])
        tokens = place_tokens([text for text, _ in rows], context)
        word_ids, tags, good = [], [], []
        for index, (text, spans) in enumerate(rows):
            try:
                words, tagged = _tag_words(tokens.offsets[index], tokens.words[index], text, spans)
            except ValueError as error:
                counters.reject(numbers[index], f"column {self.columns.roles['spans']!r} {error}")
                continue
            if tagged:
                word_ids.append(words)
                tags.append(None if spans is None else tagged)
                good.append(index)
            counters.count(Count.EMPTY_RECORDS, not tagged)
            counters.count(Count.UNLABELLED_RECORDS, bool(tagged) and spans is None)
        if not good:
            return Encoded(Chunk({}), [])
        chunk = self.documents(tokens.ids.take(np.array(good)), np.concatenate(word_ids), tags)
        return Encoded(chunk, [numbers[index] for index in good])

    def _read(self, record: Record, counters: Counters) -> tuple[str, list[tuple[int, int, str]] | None] | None:
        roles = self.columns.roles
        text = as_text(get_field(record, roles["text"]), roles["text"])
        if not isinstance(items := as_list(optional_field(record, roles["spans"])), list | None):
            raise ValueError(f"column {roles['spans']!r} holds {brief(items)}, not a list of spans")
        spans = None if items is None else sorted({_span(item, text, roles["spans"]) for item in items})
        return (repair_surrogates(text, counters), spans) if text else None


class PlacedTokens(NamedTuple):
    """The ids of some texts, each token's `(start, stop)` characters, and the tokenizer's number for its word."""

    ids: Ragged
    offsets: Ragged
    words: Ragged


def check_has_offsets(tokenizer: TokenizerSpec, purpose: str) -> None:
    if tokenizer.python_tokenizer is not None:
        raise ArgumentError(
            f"The tokenizer {tokenizer.name} is written in Python and tells no offsets, which {purpose} need. Give one "
            "that has a tokenizer.json."
        )


def place_tokens(texts: Sequence[str], context: Context) -> PlacedTokens:
    """A token's characters leave out the space that it begins with."""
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
    return PlacedTokens(ids, Ragged.from_arrays(offsets, np.int32), Ragged.from_arrays(words, np.int32))


def tokens_over(offsets: Array, text: str, start: int, stop: int) -> range:
    """The tokens that hold some of these characters, not counting white space at their ends."""
    start, stop = stop - len(text[start:stop].lstrip()), start + len(text[start:stop].rstrip())
    inside = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < stop) & (start < stop))
    return range(inside[0], inside[-1] + 1) if len(inside) else range(0)


def _place_bytes(text: str) -> tuple[Any, Any]:
    letters = np.arange(len(text)).repeat([len(letter.encode()) for letter in text])
    word_ends = [word.end() for word in _WORD.finditer(text)][:-1]
    return np.column_stack([letters, letters + 1]), np.searchsorted(word_ends, letters, side="right")


def _span(item: Any, text: str, column: str) -> tuple[int, int, str]:
    """`[start, end, label]`, or an object with those, as annotation tools write it."""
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


def _tag_words(
    offsets: Array, words: Array, text: str, spans: list[tuple[int, int, str]] | None
) -> tuple[Array, list[str]]:
    """Each token's word, and each word's tag."""
    is_start = np.diff(words, prepend=-1) != 0
    tags, done = np.full(len(words), _OUTSIDE, object), 0
    for start, stop, label in spans or ():
        tokens = tokens_over(offsets, text, start, stop)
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


def _joined(items: list[Any]) -> str | None:
    """None unless all are texts, which joining tells faster than a look at each."""
    try:
        return "".join(items)
    except TypeError:
        return None


def _parts_words_by_spaces(tokenizer: TokenizerSpec) -> bool:
    """A tokenizer of bytes marks a word's start by the space before it, and would otherwise run all words together."""
    if tokenizer.pipeline is None:
        return tokenizer.python_tokenizer is None
    splitter = msgspec.json.decode(tokenizer.pipeline, type=dict[str, msgspec.Raw])["pre_tokenizer"]
    return "ByteLevel" in kinds_of(msgspec.json.decode(splitter))
