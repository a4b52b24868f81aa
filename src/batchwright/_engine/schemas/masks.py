"""`masks`: what a user marks, as private for example, and the spans of characters that this covers in a record.

The functions that read a record raise a ValueError to reject it.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any
from unicodedata import category, east_asian_width

from batchwright._engine.chat.formats import REASONING_FIELDS, strings_in
from batchwright._engine.chat.messages import Conversation, Excerpt, text_of
from batchwright._engine.core.columns import check_token_column
from batchwright._engine.core.errors import ArgumentError, InputError, brief, check_choice
from batchwright._engine.core.features import FIRST_LENGTH, LABEL, SOURCE, TOKEN_TYPES
from batchwright._engine.core.unused import is_filled
from batchwright._engine.readers.base import column_key
from batchwright._engine.schemas.cells import Record, Sample, find_column, optional_field, parse_cell
from batchwright._engine.tokenizer.encoder import CharacterSpan

if TYPE_CHECKING:
    from batchwright._engine.schemas.base import Schema

Spans = dict[str, list[CharacterSpan]]  # Those of one text, by the name of their mask.

ROLES = ("system", "user", "assistant", "tool")
_USUAL_ROLES = {"developer": "system", "ipython": "tool", "environment": "tool"}


@dataclass(frozen=True, kw_only=True)
class Mask:
    """Marks the union of its parts anywhere in the prompt, as a value of `prepare`'s `masks`.

    Args:
        roles: The text of the messages of these roles, without the template's own tokens. Where there is no chat,
            a prompt counts as the user's.
        pattern: A regular expression, whose matches are marked.
        field: A column, or a key of messages, that holds substrings or character spans. A substring that is given
            once is marked in every turn.
        whole_words: Leave out the occurrences and matches that begin or end inside a word, as "Ann" in "Annual".

    Examples:
        >>> bw.prepare("chats.jsonl", out, tokenizer=name, masks={"noise_mask": Mask(roles=["user"], field="names")})
    """

    roles: str | Iterable[str] = ()
    pattern: str | re.Pattern[str] | None = None
    field: str | None = None
    whole_words: bool = False

    def __post_init__(self) -> None:
        is_many = isinstance(self.roles, Iterable) and not isinstance(self.roles, str)
        roles = list(self.roles) if is_many else [] if self.roles is None else [self.roles]
        for role in roles:
            check_choice("A role of a Mask", role, ROLES)
        object.__setattr__(self, "roles", tuple(role for role in ROLES if role in roles))
        check_choice("whole_words", self.whole_words, (False, True))
        if self.field is not None and not (isinstance(self.field, str) and self.field):
            raise ArgumentError(f"field is {brief(self.field)}; give the name of a column, or of a key of messages.")
        if self.pattern is not None:
            try:
                re.compile(self.pattern).search("")
            except (re.error, TypeError) as error:
                raise ArgumentError(f"pattern is {brief(self.pattern)}: {error}. Give a regular expression.") from None
        if not (self.roles or self.pattern or self.field):
            raise ArgumentError("This Mask would mark nothing; give it roles, a pattern or a field.")


Masks = Mapping[str, str | Mask]  # By name. A string stands for `Mask(field=...)`.


def parse_masks(given: Any) -> dict[str, str | Mask]:
    """`prepare`'s argument, checked. A dict stands for a `Mask`'s arguments, as in JSON or YAML."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise ArgumentError(f"masks is {brief(given)}; give a dict from names to columns, or to bw.Mask.")
    masks = {}
    for name, mask in given.items():
        if isinstance(mask, Mapping) and mask.keys() <= Mask.__annotations__.keys():
            mask = Mask(**mask)
        if not (mask and isinstance(mask, str | Mask)):
            raise ArgumentError(f"masks[{name!r}] is {brief(mask)}; give a column, or a bw.Mask.")
        masks[name] = mask.field if isinstance(mask, Mask) and mask.field and mask == Mask(field=mask.field) else mask
    return masks


def describe_masks(masks: Masks) -> dict[str, Any] | None:
    """The masks as JSON, to tell whether a store was made with the same."""
    described: dict[str, Any] = dict(masks)
    for name, mask in masks.items():
        if isinstance(mask, Mask):
            pattern = None if mask.pattern is None else re.compile(mask.pattern)
            parts = {"roles": list(mask.roles), "pattern": pattern and [pattern.pattern, int(pattern.flags)]}
            described[name] = asdict(mask) | parts
    return described or None


def check_masks(schema: Schema, sample: Sample) -> None:
    """Refuse a mask that the schema cannot store, or whose column the first records lack."""
    for name, mask in schema.masks.items():
        check_token_column(name)
        if name in (LABEL, TOKEN_TYPES, FIRST_LENGTH):
            raise ArgumentError(f"A mask is named {name!r}, which batches use already; give it another name.")
        if schema.features.tracks[0].columns.get(name) != "bool":
            raise ArgumentError(
                f"masks names {name!r}, but the {schema.name} schema has no one text in these records for spans to "
                "count in. Leave it out, or use another schema."
            )
        if mask.roles and schema.columns.roles.keys() & {"text", SOURCE}:
            raise ArgumentError(
                f"The mask {name!r} has roles, but the {schema.name} schema has no messages. "
                "To mark the whole text, give pattern='(?s).+' in their place."
            )
        # Only messages are searched, since a key of any other object would never be read.
        cells = [cell for column in schema.columns.roles.values() for cell in sample.cells(column)]
        if mask.field and sample.find(mask.field) is None and not _has_key(cells, mask.field):
            raise InputError(
                f"The first records have no column {mask.field!r} for the mask {name!r}, and no message with that "
                f"key. The columns are {brief(sample.names, 400)}; name one of them in masks."
            )


def find_spans(
    record: Record, masks: Mapping[str, Mask], texts: Sequence[str], roles: Sequence[str] | None = None
) -> list[Spans]:
    """The spans in each text of a prompt. By default all texts are the user's. Offsets count within the first."""
    found: list[Spans] = [{} for _ in texts]
    for name, mask in masks.items():
        if "assistant" in mask.roles:
            raise ValueError(f"the mask {name!r} has the role 'assistant', but this is no chat; give chat_template")
        offsets, substrings = _read_cell(optional_field(record, mask.field), texts, f"column {mask.field!r}")
        for spans, text, role in zip(found, texts, roles or ["user"] * len(texts), strict=True):
            spans[name] = [(0, len(text))] if role in mask.roles else _matches(mask, text, substrings)
        found[0][name] += offsets
    return found


def chat_excerpts(record: Record, mask: Mask, conversation: Conversation, question: Any) -> list[Excerpt]:
    """One mask's places in a chat, whose prompt is all that precedes the last reply.

    `question` is the record's prompt, if that is plain text. The offsets in a column count within it.
    """
    messages, findings = conversation.messages, conversation.findings
    length = max((index + 1 for index, message in enumerate(messages) if message["role"] != "assistant"), default=0)
    texts = {(index, "content"): text_of(message) for index, message in enumerate(messages)}
    for key in REASONING_FIELDS:
        texts |= {(i, key): message[key] for i, message in enumerate(messages) if isinstance(message.get(key), str)}
    prompt = {place: text for place, text in texts.items() if place[0] < length}
    roles = [_USUAL_ROLES.get(message["role"]) or message["role"] for message in messages]
    spans = {place: [(0, len(text))] if roles[place[0]] in mask.roles else [] for place, text in texts.items()}

    substrings: list[str] = []
    if mask.field:
        used = ("message", column_key(mask.field))
        findings.leftovers = [left for left in findings.leftovers if (left.place, column_key(left.key)) != used]
        for index, message in enumerate(messages):
            what, text = f"the key {mask.field!r} of message {index + 1}", texts[index, "content"]
            offsets, named = _read_cell(optional_field(message, mask.field), [text], what)
            spans[index, "content"] += offsets + (_matches(mask, text, named) if named and index >= length else [])
            substrings += named
        asked = max((index for index in range(length) if messages[index]["role"] == "user"), default=-1)
        if not (isinstance(question, str) and asked >= 0 and texts[asked, "content"].startswith(question)):
            question = ""
        items, what = _items(optional_field(record, mask.field), list(prompt.values())), f"column {mask.field!r}"
        if not question and not all(isinstance(item, str) for item in items):
            raise ValueError(f"{what} holds offsets, but in a chat they must be a key of each message")
        _refuse_in_tools(mask, items, conversation, length)
        offsets, named = _read_cell(items, [question, *prompt.values()], what)
        if offsets:
            spans[asked, "content"] += offsets
        substrings += named
    _refuse_in_tools(mask, substrings, conversation, length)
    for place, text in prompt.items():
        spans[place] += _matches(mask, text, dict.fromkeys(substrings))
    return [Excerpt(index, *span, key) for (index, key), found in spans.items() for span in found if span[0] < span[1]]


def read_spans(cell: Any, text: str, what: str) -> list[CharacterSpan]:
    """The spans that a cell gives in one text. `what` names the cell."""
    offsets, substrings = _read_cell(cell, [text], what)
    return offsets + [span for substring in substrings for span in _occurrences(substring, text)]


def _read_cell(cell: Any, texts: Sequence[str], what: str) -> tuple[list[CharacterSpan], list[str]]:
    """A cell's spans within the first text, and its substrings, each of which must be in some text."""
    offsets, substrings = [], []
    for item in _items(cell, texts):
        if not isinstance(item, str):
            offsets.append(_offsets(item, texts[0], what))
        elif item and any(item in text for text in texts):
            substrings.append(item)
        else:
            prompt = " ".join(filter(None, dict.fromkeys(texts)))
            raise ValueError(f"{what} holds {brief(item)}, which is not in {brief(prompt)}; give its exact text")
    return offsets, substrings


def _items(cell: Any, texts: Sequence[str]) -> Sequence[Any]:
    """A cell holds `[start, stop]` pairs, objects with a start and an end, or substrings; or just one of these."""
    if not is_filled(cell):
        return []
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")) and not any(cell in text for text in texts):
        cell = parse_cell(cell)
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    is_list = isinstance(cell, list | tuple) and not (cell and isinstance(cell[0], Integral))
    return cell if is_list else [cell]


def _offsets(item: Any, text: str, what: str) -> CharacterSpan:
    bounds = item.tolist() if hasattr(item, "tolist") else item
    if isinstance(item, Mapping):
        bounds = [item.get("start"), item.get("end", item.get("stop"))]
    # Annotation tools put a span's class after its bounds.
    is_span = isinstance(bounds, list | tuple) and (
        len(bounds) == 2 or (len(bounds) == 3 and isinstance(bounds[2], str))
    )
    if not is_span or not all(isinstance(bound, Integral) and not isinstance(bound, bool) for bound in bounds[:2]):
        raise ValueError(f"{what} holds {brief(item)}; give [start, stop] pairs of character offsets, or substrings")
    if not 0 <= bounds[0] <= bounds[1] <= len(text):
        raise ValueError(
            f"{what} holds the span {brief(item)}, which does not lie within the text's {len(text)} characters"
        )
    return int(bounds[0]), int(bounds[1])


def _matches(mask: Mask, text: str, substrings: Iterable[str]) -> list[CharacterSpan]:
    """The spans of the mask's pattern, and of all occurrences of the substrings."""
    spans = [span for substring in substrings for span in _occurrences(substring, text)]
    if mask.pattern is not None:
        spans += [match.span() for match in re.finditer(mask.pattern, text) if match[0]]
    return [span for span in spans if not (mask.whole_words and any(_is_inside_word(text, place) for place in span))]


def _occurrences(substring: str, text: str) -> Iterator[CharacterSpan]:
    """All places of a substring, also those that overlap."""
    start = -1
    while (start := text.find(substring, start + 1)) >= 0:
        yield start, start + len(substring)


def _is_inside_word(text: str, place: int) -> bool:
    """Scripts without spaces, which are the wide ones and Thai with its neighbours, show no borders of words."""
    return 0 < place < len(text) and all(
        category(letter)[0] in "LMN" and east_asian_width(letter) != "W" and not "\u0e00" <= letter <= "\u0eff"
        for letter in text[place - 1 : place + 1]
    )


def _refuse_in_tools(mask: Mask, items: Iterable[Any], conversation: Conversation, length: int) -> None:
    """A template spells tools, calls and its arguments in its own way, so a part of them cannot be marked."""
    substrings = [item for item in items if item and isinstance(item, str)]
    calls = [message.get("tool_calls") for message in conversation.messages[:length]]
    for text in strings_in([conversation.variables, calls]):
        for start, stop in _matches(mask, text, substrings):
            raise ValueError(
                f"a mask covers {brief(text[start:stop])}, which is also in a tool, a tool call or a template "
                "argument, where it cannot be masked; remove it there"
            )


def _has_key(value: Any, name: str, depth: int = 4) -> bool:
    """Whether some object within the value has this key."""
    value = parse_cell(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
    if isinstance(value, Mapping) and find_column(value, name) is not None:
        return True
    inner = value.values() if isinstance(value, Mapping) else value
    has_inner = depth > 0 and isinstance(value, Mapping | list | tuple)
    return has_inner and any(_has_key(item, name, depth - 1) for item in inner)
