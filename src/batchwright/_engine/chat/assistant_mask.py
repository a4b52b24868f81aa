"""Finds the assistant's turns, and any excerpt of a message, in the rendering of any template.

1. `Skeleton` puts a marker in place of each text. Its rendering says where each marker went.
2. `TurnFinder` renders shorter skeletons. A turn begins where the generation prompt would end, and ends where the
   conversation would end if that turn were the last.
3. `Scaffold` carries those places over to the rendering of the real conversation, which it checks against the markers'.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

from batchwright._engine.chat.formats import REASONING_FIELDS, ChatError, Message, text_parts
from batchwright._engine.chat.messages import Conversation, Excerpt
from batchwright._engine.chat.template import (
    LEADING_TAG,
    TAG,
    ChatTemplate,
    Marked,
    RenderError,
    ToolCallError,
    marker,
    shared_start,
)
from batchwright._engine.core.counters import Count
from batchwright._engine.tokenizer.encoder import CharacterSpan, shared_length

Kind = Literal["content", "reasoning", "call"]
# A place in a rendering: the index of a piece of glue, and an offset into it.
Place = tuple[int, int]
# Which characters get markers, of a text from a start to an end, given the tags that the template looks for.
Narrowing = Callable[[str, int, int, re.Pattern[str]], Iterator[CharacterSpan]]

_ONLY_TAGS = re.compile(rf"(?:\s|{TAG})*")
# Markers that probes add are numbered from here.
_SPARE = 10**8 - 16
# Beyond this many messages a probe leaves out the middle, or long conversations would take quadratic time.
_WINDOW = 6
_CACHED_CHARACTERS = 1 << 23


class Rendered(NamedTuple):
    """A conversation's text and its targets. `omitted` counts what the template left out.

    `glue` holds the pieces of `text` that no message's text is in.
    """

    text: str
    spans: list[CharacterSpan]
    omitted: Mapping[Count, int]
    glue: list[str]


class Renderer:
    """Renders a whole conversation once, and finds its targets. Conversations of one shape share that search."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._scaffolds: dict[Hashable, Scaffold] = {}
        self._cached_characters = 0

    def render(self, conversation: Conversation, *, everything: bool = False, prompt: bool = False) -> Rendered:
        """With `everything` the whole text is one span, and no turn is looked for. A `prompt` needs that too."""
        messages, text = self.template.render_fitted(conversation.messages, conversation.variables, prompt=prompt)
        if everything:
            skeleton = Skeleton(messages, self.template.tags)
            marked = self.template.probe(skeleton.messages, conversation.variables)
            rendered = Rendered(text, [(0, len(text))], skeleton.omitted_from(marked) if marked.numbers else {}, [text])
        else:
            try:
                rendered = self._find_turns(messages, conversation, text, only_assistant=False)
            except SpanError:
                # The template may act on what the other turns say, as with a switch in the system prompt.
                rendered = self._find_turns(messages, conversation, text, only_assistant=True)
        if calls := rendered.omitted.get(Count.UNRENDERED_TOOL_CALLS):
            raise ToolCallError(calls)
        return rendered

    def render_plain(self, conversation: Conversation, texts: list[str]) -> Rendered | None:
        """What `render` gives for a plain conversation whose `texts` hold no tag, or None.

        Its skeleton follows from its roles and whitespace, so need not be built. The check is the same.
        """
        cores, messages = [text.strip() for text in texts], conversation.messages
        if self.template.needs_parts or not all(cores):
            return None
        edges = () if cores == texts else [text.partition(core)[::2] for text, core in zip(texts, cores, strict=True)]
        key = (*[message["role"] for message in messages], *conversation.trained, *edges)
        try:
            if (scaffold := self._scaffolds.get(key)) is None:
                scaffold = self._scaffold(Skeleton(messages, self.template.tags), conversation)
                self._cache(key, scaffold, len(repr(key)))
            text = self.template.render(messages, {})
        except ChatError:
            return None
        spans = scaffold.fill(cores, text)
        return None if spans is None else Rendered(text, spans, scaffold.omitted, scaffold.glue)

    def _find_turns(
        self, messages: list[Message], conversation: Conversation, text: str, *, only_assistant: bool
    ) -> Rendered:
        skeleton = Skeleton(messages, self.template.tags, only_assistant=only_assistant)
        scaffold = self._scaffold(skeleton, conversation)
        spans, glue = scaffold.fill([mark.text for mark in skeleton.marks], text), scaffold.glue
        if spans is None and Count.UNRENDERED_TOOL_CALLS not in scaffold.omitted:
            bracketed = Skeleton(messages, self.template.tags, only_assistant=only_assistant, bracket=True)
            spans, glue = scaffold.align(self.template.probe(bracketed.messages, conversation.variables), text)
        return Rendered(text, spans or [], scaffold.omitted, glue)

    def _scaffold(self, skeleton: Skeleton, conversation: Conversation) -> Scaffold:
        variables, marks = conversation.variables, skeleton.marks
        key = repr((skeleton.messages, [not mark.text for mark in marks], conversation.trained, variables))
        if key in self._scaffolds:
            return self._scaffolds[key]
        try:
            marked = Marked.parse(self.template.render(skeleton.messages, variables))
        except RenderError:
            raise SpanError("the template accepts only certain texts") from None
        omitted = skeleton.omitted_from(marked)
        trained = [] if Count.UNRENDERED_TOOL_CALLS in omitted else conversation.trained
        roles = {skeleton.messages[marks[number].message]["role"] for number in marked.numbers}
        if trained and "assistant" not in roles:
            raise SpanError("the template prints none of the replies")
        turns = TurnFinder(self.template, skeleton, marked, variables).find(trained)
        scaffold = Scaffold.of(skeleton, marked, turns, omitted)
        self._cache(key, scaffold, len(key) + len(marked.text))
        return scaffold

    def _cache(self, key: Hashable, scaffold: Scaffold, size: int) -> None:
        self._cached_characters += size
        if self._cached_characters > _CACHED_CHARACTERS:
            self._scaffolds, self._cached_characters = {}, 0
        self._scaffolds[key] = scaffold


class SpanError(ChatError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"cannot find the assistant's turns: {reason}. "
            "Give another chat_template, or train on every token with supervise='all'"
        )


class Mark(NamedTuple):
    """What a marker stands for: a text of the message at that index, or without a text, a point in it."""

    message: int
    kind: Kind
    text: str


class Skeleton:
    """`messages` with a marker in place of each text. `marks[n]` says what marker n stands for.

    With `bracket` the texts stay, each between two copies of its marker, and points are left unmarked.
    """

    def __init__(
        self, messages: list[Message], tags: re.Pattern[str], *, only_assistant: bool = False, bracket: bool = False
    ) -> None:
        self.marks: list[Mark] = []
        self._tags, self._bracket = tags, bracket
        self.messages = [
            message if only_assistant and message["role"] != "assistant" else self._message(index, message)
            for index, message in enumerate(messages)
        ]

    def omitted_from(self, marked: Marked) -> dict[Count, int]:
        """Count what the template left out of the skeleton's rendering."""
        shown = set(marked.numbers)
        seen: dict[tuple[int, Kind], list[bool]] = {}
        for number, (index, kind, text) in enumerate(self.marks):
            if text or kind == "call":
                seen.setdefault((index, kind), []).append(number in shown)
        counts: Counter[Count] = Counter()
        for (index, kind), found in seen.items():
            if all(found):
                continue
            message = self.messages[index]
            is_reply = message["role"] == "assistant"
            # Many templates show a model no reasoning but that of the last reply, which is how it will be used.
            reasoning = Count.UNRENDERED_REASONING if index == len(self.messages) - 1 else Count.REMOVED_REASONING
            if kind == "call":
                counts[Count.UNRENDERED_TOOL_CALLS] += found.count(False)
            elif kind == "reasoning":
                counts[reasoning] += not any(found)
            elif is_reply and (message.get("tool_calls") or (isinstance(message["content"], str) and found[-1])):
                counts[reasoning] += 1  # It stands before a call, or before the answer in the same text.
            elif message["role"] in ("system", "developer"):
                counts[Count.UNRENDERED_SYSTEM_PROMPTS] += 1
            else:
                counts[Count.UNRENDERED_TURNS] += 1
        return dict(+counts)

    def _message(self, index: int, message: Message) -> Message:
        marked, calls = dict(message), message.get("tool_calls")
        # A turn needs a marker that outlasts the removal of its reasoning. A tool call gives it one.
        pointed = message["role"] == "assistant" and not calls

        def content(text: str) -> str:
            return self._text(index, "content", text, point=pointed or not (calls or text.strip()))

        if "content" in message:
            marked["content"] = _map_content(message["content"], content)
        if len(message) > 2 or calls:
            for name in REASONING_FIELDS:
                if isinstance(message.get(name), str):
                    marked[name] = self._text(index, "reasoning", message[name], point=False)
            if calls:
                marked["tool_calls"] = [self._call(index, call) for call in calls]
        return marked

    def _call(self, index: int, call: dict[str, Any]) -> dict[str, Any]:
        return call | {
            "function": call["function"] | {"name": self._mark(index, "call", "") + call["function"]["name"]}
        }

    def _text(self, index: int, kind: Kind, text: str, *, point: bool) -> str:
        """Put markers in a text. Tags and the white space around them stay, so the template splits and trims alike."""
        pieces = self._tags.split(text)
        for place in range(0, len(pieces), 2):
            piece = pieces[place]
            if core := piece.strip():
                lead = len(piece) - len(piece.lstrip())
                pieces[place] = piece[:lead] + self._mark(index, kind, core) + piece[lead + len(core) :]
            elif point and place == len(pieces) - 1:
                pieces[place] = self._mark(index, kind, "") + piece
        return "".join(pieces)

    def _mark(self, index: int, kind: Kind, text: str) -> str:
        sign = marker(len(self.marks), in_name=kind == "call")
        self.marks.append(Mark(index, kind, text))
        return (text and sign + text + sign) if self._bracket else sign


def _map_content(content: Any, change: Callable[[str], str]) -> Any:
    return change(content) if isinstance(content, str) else [part | {"text": change(part["text"])} for part in content]


@dataclass(frozen=True)
class TurnText:
    """The markers `first` to `last` of a rendering belong to one message, whose text is `start:end`."""

    message: int
    first: int
    last: int
    start: int
    end: int


class TurnFinder:
    """Finds the turns in a rendered skeleton. A message has several if a tool's answer is printed inside it."""

    def __init__(
        self, template: ChatTemplate, skeleton: Skeleton, marked: Marked, variables: Mapping[str, Any]
    ) -> None:
        self._template, self._marked, self._variables = template, marked, variables
        self._messages = skeleton.messages
        self._owners = [skeleton.marks[number].message for number in marked.numbers]
        self._users, self._replies = (
            [index for index, message in enumerate(self._messages) if message["role"] == role]
            for role in ("user", "assistant")
        )

    def find(self, trained: list[int]) -> list[TurnText]:
        owners, wanted, first, turns = self._owners, set(trained), 0, []
        begun: set[int] = set()
        for last, owner in enumerate(owners):
            if owners[last + 1 : last + 2] != [owner]:
                if owner in wanted:
                    start = self._marked.places[first] if owner in begun else self._start(owner, first)
                    begun.add(owner)
                    end = self._marked.places[last] + self._closing_length(owner, last)
                    turns.append(TurnText(owner, first, last, start, end))
                first = last + 1
        return turns

    def _histories(self, index: int) -> Iterator[list[Message]]:
        """The messages before `index`: an excerpt if they are many, then all.

        The excerpt is the system prompt, the last user turn, and all from the last reply to that turn on.
        """
        messages = self._messages
        user = _last_before(self._users, index)
        if index > _WINDOW and user is not None:
            reply = max(_last_before(self._replies, index) or 0, user + 1)
            system = messages[:1] if messages[0]["role"] == "system" else []
            yield [*system, messages[user], *messages[reply:index]]
        yield messages[:index]

    def _start(self, index: int, first: int) -> int:
        """Where the turn of message `index` begins, whose first marker is the one at `first`."""
        gap, probe, variables = self._marked.gap(first), self._template.probe, self._variables
        previous = self._marked.numbers[first - 1] if first else None
        reply = [self._template.probe_message("assistant", _SPARE)]
        if self._users and self._users[-1] >= index:
            # Many templates print earlier turns differently.
            reply.append(self._template.probe_message("user", _SPARE + 1))
        start = self._marked.places[first] - len(gap)
        for history in self._histories(index):
            ended = probe(history, variables).between(previous)
            prompt = probe(history, variables, prompt=True).between(previous)
            if prompt == ended:
                prompt = None  # The template has no generation prompt here.
            if prompt and gap.startswith(prompt):
                return start + len(prompt)
            # No model is ever prompted for this turn as it stands, so all that precedes a plain reply is header.
            header = probe(history + reply, variables).between(previous, _SPARE)
            if header is None:
                header = probe(history + reply[:1], variables).between(previous, _SPARE)
            if header is not None and gap.startswith(header):
                return start + max(len(header), shared_start(gap, prompt))
        # A call or reasoning may have a header of its own, but it must part from the plain one after the last turn.
        length = max(shared_start(gap, header), shared_start(gap, prompt))
        if header is None or ended is None or not _ONLY_TAGS.fullmatch(ended[shared_start(ended, gap[:length]) :]):
            raise SpanError(f"the template does not show where message {index + 1} begins")
        return start + length

    def _closing_length(self, index: int, last: int) -> int:
        """How much of the text after the turn's last marker is the assistant's."""
        gap, closer = self._marked.gap(last + 1), self._template.ending.closer
        tail = gap if index == len(self._messages) - 1 and last + 1 == len(self._owners) else None
        for history in self._histories(index) if tail is None else ():
            final = self._template.probe([*history, self._messages[index]], self._variables)
            if (tail := final.between(self._marked.numbers[last])) is not None:
                break
        if tail is None and (self._messages[index].get("tool_calls") or not gap.lstrip().startswith(closer)):
            raise SpanError(f"the template cannot show how message {index + 1} ends")
        tail = tail or ""
        if (trailer := self._template.ending.trailer) and tail.rstrip().endswith(trailer):
            tail = tail.rstrip().removesuffix(trailer)
        length = shared_start(gap, tail)
        rest, unmatched = gap[length:], tail[length:].strip()
        if closer and gap[:length].rstrip().endswith(closer):
            return len(gap[:length].rstrip())
        if closer and rest.lstrip().startswith(closer):
            length += rest.index(closer) + len(closer)
        elif unmatched and not self._continues(last):
            if not _ONLY_TAGS.fullmatch(unmatched):
                raise SpanError(f"the template rewrites the end of message {index + 1} when another follows it")
            if closer and (tag := LEADING_TAG.match(rest)) and tag[0].strip() not in self._template.ending.opening:
                length += tag.end()  # Another end-of-turn token, as before a further message of the assistant's.
        # The newline after an end-of-turn token is never generated. Without such a token, it is what ends the turn.
        return len(gap[:length].rstrip()) if closer else length

    def _continues(self, last: int) -> bool:
        """Whether the next message is the assistant's too, so that the template may join the two."""
        following = self._owners[last] + 1
        return self._owners[last + 1 : last + 2] == [following] and self._messages[following]["role"] == "assistant"


def _last_before(places: list[int], index: int) -> int | None:
    count = bisect_left(places, index)
    return places[count - 1] if count else None


@dataclass(frozen=True)
class Scaffold:
    """A rendering is `glue[0]`, the text of marker `slots[0]`, `glue[1]` and so on. It fits many conversations."""

    glue: list[str]
    slots: list[int]
    turns: list[tuple[Place, Place]]
    omitted: dict[Count, int]

    @classmethod
    def of(cls, skeleton: Skeleton, marked: Marked, turns: list[TurnText], omitted: dict[Count, int]) -> Scaffold:
        filled = [bool(skeleton.marks[number].text) for number in marked.numbers]
        borders = [0, *(place for place, is_text in zip(marked.places, filled, strict=True) if is_text)]
        before = [0, *accumulate(filled)]

        def place(offset: int, markers_passed: int) -> Place:
            return before[markers_passed], offset - borders[before[markers_passed]]

        return cls(
            [marked.text[start:end] for start, end in pairwise([*borders, len(marked.text)])],
            [number for number, is_text in zip(marked.numbers, filled, strict=True) if is_text],
            [(place(turn.start, turn.first), place(turn.end, turn.last + 1)) for turn in turns],
            omitted,
        )

    def fill(self, texts: list[str], text: str) -> list[CharacterSpan] | None:
        """The turns of `text`, if it is the glue with the markers' `texts` between, character for character."""
        pieces = [""] * (2 * len(self.glue) - 1)
        pieces[::2] = self.glue
        pieces[1::2] = [texts[number] for number in self.slots]
        if "".join(pieces) != text:
            return None
        starts = [0, *accumulate(map(len, pieces))]
        return [(starts[2 * a] + i, starts[2 * b] + j) for (a, i), (b, j) in self.turns]

    def align(self, bracketed: Marked, text: str) -> tuple[list[CharacterSpan], list[str]]:
        """The turns and the glue of `text`, where the template changes texts or treats empty ones apart."""
        if bracketed.text != text or not bracketed.numbers[::2] == bracketed.numbers[1::2] == self.slots:
            raise SpanError("what the template prints around the messages depends on their text")
        starts, ends = [0, *bracketed.places[1::2]], [*bracketed.places[::2], len(text)]
        glue = [text[start:end] for start, end in zip(starts, ends, strict=True)]

        spans = []
        for (first, start), (last, end) in self.turns:
            if first != last or not _is_cut_out(start, end, self.glue[first], glue[first]):
                begins = starts[first] + _move(start, self.glue[first], glue[first], is_end=False)
                spans.append((begins, starts[last] + _move(end, self.glue[last], glue[last], is_end=True)))
        return spans, glue


def _is_cut_out(start: int, end: int, glue: str, real: str) -> bool:
    """Whether the template left out an empty turn, header and all. The closer that remains is another turn's."""
    head, missing = shared_length(glue, real), len(glue) - len(real)
    return head < start and end <= head + missing and glue[head + missing :] == real[head:]


def _move(offset: int, glue: str, real: str, *, is_end: bool) -> int:
    """The offset in `real` that matches `offset` in `glue`. The two differ in one stretch, or in white space."""
    if glue == real:
        return offset
    head, tail = shared_length(glue, real), shared_length(glue[::-1], real[::-1])
    # A start goes by the header before it, and an end by the header after it.
    from_head, from_tail = offset <= head, len(glue) - offset <= tail
    if from_head and not (from_tail and is_end):
        return offset
    if from_tail:
        return len(real) - (len(glue) - offset)
    if "".join(glue.split()) == "".join(real.split()):
        ends = [0, *(place + 1 for place, character in enumerate(real) if not character.isspace())]
        return ends[len("".join(glue[:offset].split()))]
    raise SpanError("the template's text around a reply depends on what the messages say")


def find_excerpts(
    excerpts: list[Excerpt],
    conversation: Conversation,
    text: str,
    render: Callable[[Conversation], str],
    tags: re.Pattern[str],
) -> list[CharacterSpan]:
    """Where the excerpts are in `text`, which is what `render` gives. What the template leaves out has no span.

    Markers go around each excerpt. They must change nothing else, so they move inside what the template trims.
    """
    if not excerpts:
        return []
    for narrow in (_whole, _inside_edges, _stripped, _between_tags):
        try:
            marked = Marked.parse(render(_with_markers(conversation, excerpts, narrow, tags)))
        except RenderError:
            continue
        if marked.text == text and marked.numbers[::2] == marked.numbers[1::2]:
            return list(zip(marked.places[::2], marked.places[1::2], strict=True))
    raise ChatError(f"the chat template rewrites message {excerpts[0].message + 1}, so a part of it cannot be marked")


def _with_markers(
    conversation: Conversation, excerpts: list[Excerpt], narrow: Narrowing, tags: re.Pattern[str]
) -> Conversation:
    messages, wanted = list(conversation.messages), dict[tuple[int, str], list[CharacterSpan]]()
    for excerpt in sorted(excerpts):
        spans = wanted.setdefault((excerpt.message, excerpt.key), [])
        if spans and excerpt.start <= spans[-1][1]:
            spans[-1] = (spans[-1][0], max(spans[-1][1], excerpt.end))
        else:
            spans.append((excerpt.start, excerpt.end))
    for (index, key), spans in wanted.items():
        content, offset, texts = messages[index][key], 0, []
        for text in [content] if isinstance(content, str) else [part["text"] for part in content]:
            within = [(max(start - offset, 0), min(end - offset, len(text))) for start, end in spans]
            texts.append(_bracketed(text, [span for a, b in within if a < b for span in narrow(text, a, b, tags)]))
            offset += len(text)
        messages[index] = messages[index] | {key: texts[0] if isinstance(content, str) else text_parts(*texts)}
    return replace(conversation, messages=messages)


def _bracketed(text: str, spans: list[CharacterSpan]) -> str:
    pieces, done = [], 0
    for start, end in spans:
        if start < end:
            sign = marker(start)
            pieces += [text[done:start], sign, text[start:end], sign]
            done = end
    return "".join(pieces) + text[done:]


def _whole(text: str, start: int, end: int, tags: re.Pattern[str]) -> Iterator[CharacterSpan]:
    yield start, end


def _inside_edges(text: str, start: int, end: int, tags: re.Pattern[str]) -> Iterator[CharacterSpan]:
    yield max(start, len(text) - len(text.lstrip())), min(end, len(text.rstrip()))


def _stripped(text: str, start: int, end: int, tags: re.Pattern[str]) -> Iterator[CharacterSpan]:
    yield end - len(text[start:end].lstrip()), start + len(text[start:end].rstrip())


def _between_tags(text: str, start: int, end: int, tags: re.Pattern[str]) -> Iterator[CharacterSpan]:
    for tag in tags.finditer(text, start, end):
        yield from _stripped(text, start, tag.start(), tags)
        start = tag.end()
    yield from _stripped(text, start, end, tags)
