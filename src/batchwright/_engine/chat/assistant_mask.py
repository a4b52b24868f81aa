"""Finds the assistant's turns in the rendering of any template, of which nothing here knows anything.

1. `Skeleton` puts a marker, a number that no input can foresee, in place of each text.
2. `Marked` is the skeleton's rendering, and says where each marker went.
3. `TurnFinder` renders shorter conversations, called probes. A turn begins where the generation prompt would end, and
   ends where the conversation would end if that turn were the last.
4. `Scaffold` carries those places over to the rendering of the real conversation, which it checks against the markers'.
"""

from __future__ import annotations

import re
import secrets
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Literal

from batchwright._engine.chat.formats import REASONING_FIELDS, ChatError, Message
from batchwright._engine.chat.template import ChatTemplate, RenderError
from batchwright._engine.core.counters import Count
from batchwright._engine.tokenizer.encoder import CharacterSpan, shared_length

# Digits survive trimming, JSON quoting and changes of case. No input can foresee these.
_SALT = str(10**17 + secrets.randbelow(9 * 10**17))
_MARKER = re.compile(rf"{_SALT}([01])(\d{{8}})")
TAG = r"<[^<>\s]{1,48}>|\[[A-Z_/]{2,32}\]"

Kind = Literal["content", "reasoning", "call"]
# The index of a marker's message, its kind, and the text that it stands for. Without text it marks a point.
Mark = tuple[int, Kind, str]
# Markers that probes add are numbered from here.
SPARE = 10**8 - 16

_ATOM = re.compile(rf"{TAG}|\w+")
_LEADING_TAG = re.compile(rf"\s*(?:{TAG})")
_ONLY_TAGS = re.compile(rf"(?:\s|{TAG})*")
# Beyond this many messages a probe leaves out the middle, or long conversations would take quadratic time.
_WINDOW = 6

# A place in a rendering: the index of a piece of glue, and an offset into it.
Place = tuple[int, int]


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
        """Tags and the whitespace around them stay, so that the template splits and trims as it would."""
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
        self.marks.append((index, kind, text))
        return (text and sign + text + sign) if self._bracket else sign


def _map_content(content: Any, change: Callable[[str], str]) -> Any:
    return change(content) if isinstance(content, str) else [part | {"text": change(part["text"])} for part in content]


def marker(number: int, *, in_name: bool = False) -> str:
    return f"{_SALT}{int(in_name)}{number:08}"


def tags_in(template: str) -> set[str]:
    """What a template may look for in a message, such as `</think>`. It must still see these in a skeleton."""
    return set(re.findall(rf"{TAG}|/(?:no_)?think\b", template))


@dataclass(frozen=True)
class Marked:
    """A rendering with its markers taken out: marker `numbers[i]` stood at `places[i]` in `text`."""

    text: str
    numbers: list[int]
    places: list[int]

    @classmethod
    def parse(cls, rendering: str) -> Marked:
        """A function's name counts only where it first appears, since the tool's answer may quote it."""
        pieces = _MARKER.split(rendering)
        numbers, places, place, seen = [], [], 0, set()
        for before, in_name, digits in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
            place += len(before)
            if (number := int(digits)) not in seen:
                numbers.append(number)
                places.append(place)
                if in_name == "1":
                    seen.add(number)
        return cls("".join(pieces[::3]), numbers, places)

    def gap(self, index: int) -> str:
        """The text between the marker at `index` and the one before it."""
        start = self.places[index - 1] if index else 0
        return self.text[start : self.places[index] if index < len(self.places) else None]

    def between(self, first: int | None, second: int | None = None) -> str | None:
        """The text between two markers, given by number. None stands for an end of the text."""
        if any(number is not None and number not in self.numbers for number in (first, second)):
            return None
        start = 0 if first is None else self.places[len(self.numbers) - 1 - self.numbers[::-1].index(first)]
        return self.text[start : None if second is None else self.places[self.numbers.index(second)]]


class TurnFinder:
    """Finds the turns in a rendered skeleton. A message has several if a tool's answer is printed inside it."""

    def __init__(
        self, probe: Prober, ending: Ending, skeleton: Skeleton, marked: Marked, variables: Mapping[str, Any]
    ) -> None:
        self._probe, self._ending, self._marked, self._variables = probe, ending, marked, variables
        self._messages, self._marks = skeleton.messages, skeleton.marks
        self._owners = [skeleton.marks[number][0] for number in marked.numbers]
        self._users, self._replies = (
            [index for index, message in enumerate(self._messages) if message["role"] == role]
            for role in ("user", "assistant")
        )

    def runs(self, trained: list[int]) -> list[TurnText]:
        owners, wanted, first, runs = self._owners, set(trained), 0, []
        begun: set[int] = set()
        for last, owner in enumerate(owners):
            if owners[last + 1 : last + 2] != [owner]:
                if owner in wanted:
                    start = self._marked.places[first] if owner in begun else self._start(owner, first)
                    begun.add(owner)
                    end = self._marked.places[last] + self._closing_length(owner, last)
                    runs.append(TurnText(owner, first, last, start, end))
                first = last + 1
        return runs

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
        gap, probe, variables = self._marked.gap(first), self._probe, self._variables
        previous = self._marked.numbers[first - 1] if first else None
        reply = [probe.message("assistant", SPARE)]
        if self._users and self._users[-1] >= index:
            reply.append(probe.message("user", SPARE + 1))  # Many templates print earlier turns differently.
        start = self._marked.places[first] - len(gap)
        for history in self._histories(index):
            ended = probe(history, variables).between(previous)
            prompt = probe(history, variables, prompt=True).between(previous)
            if prompt == ended:
                prompt = None  # The template has no generation prompt here.
            if prompt and gap.startswith(prompt):
                return start + len(prompt)
            # No model is ever prompted for this turn as it stands, so all that precedes a plain reply is header.
            header = probe(history + reply, variables).between(previous, SPARE)
            if header is None:
                header = probe(history + reply[:1], variables).between(previous, SPARE)
            if header is not None and gap.startswith(header):
                return start + max(len(header), shared_start(gap, prompt))
        # A call or reasoning may have a header of its own, but it must part from the plain one after the last turn.
        length = max(shared_start(gap, header), shared_start(gap, prompt))
        if header is None or ended is None or not _ONLY_TAGS.fullmatch(ended[shared_start(ended, gap[:length]) :]):
            raise SpanError(f"the template does not show where message {index + 1} begins")
        return start + length

    def _closing_length(self, index: int, last: int) -> int:
        """How much of the text after the run's last marker is the assistant's."""
        gap, closer = self._marked.gap(last + 1), self._ending.closer
        tail = gap if index == len(self._messages) - 1 and last + 1 == len(self._owners) else None
        for history in self._histories(index) if tail is None else ():
            final = self._probe([*history, self._messages[index]], self._variables)
            if (tail := final.between(self._marked.numbers[last])) is not None:
                break
        if tail is None and (self._messages[index].get("tool_calls") or not gap.lstrip().startswith(closer)):
            raise SpanError(f"the template cannot show how message {index + 1} ends")
        tail = tail or ""
        if (trailer := self._ending.trailer) and tail.rstrip().endswith(trailer):
            tail = tail.rstrip().removesuffix(trailer)
        length = shared_start(gap, tail)
        rest, unmatched = gap[length:], tail[length:].strip()
        if closer and gap[:length].rstrip().endswith(closer):
            pass
        elif closer and rest.lstrip().startswith(closer):
            length += rest.index(closer) + len(closer)
        elif unmatched and not self._continues(last):
            if not _ONLY_TAGS.fullmatch(unmatched):
                raise SpanError(f"the template rewrites the end of message {index + 1} when another follows it")
            if closer and (tag := _LEADING_TAG.match(rest)) and tag[0].strip() not in self._ending.opening:
                length += tag.end()  # Another end-of-turn token, as before a further message of the assistant's.
        # The newline after an end-of-turn token is never generated. Without such a token, it is what ends the turn.
        return len(gap[:length].rstrip()) if closer else length

    def _continues(self, last: int) -> bool:
        """Whether the next message is the assistant's too, so that the template may join the two."""
        following = self._owners[last] + 1
        return self._owners[last + 1 : last + 2] == [following] and self._messages[following]["role"] == "assistant"


@dataclass(frozen=True)
class TurnText:
    """The markers `first` to `last` of a rendering belong to one message, whose text is `start:end`."""

    message: int
    first: int
    last: int
    start: int
    end: int


class Prober:
    """`needs_parts` is for a template that reads content only as a list of parts."""

    def __init__(self, template: ChatTemplate, needs_parts: bool) -> None:
        self.template, self._needs_parts = template, needs_parts

    def message(self, role: str, number: int) -> Message:
        return {
            "role": role,
            "content": [{"type": "text", "text": marker(number)}] if self._needs_parts else marker(number),
        }

    def __call__(self, messages: list[Message], variables: Mapping[str, Any], *, prompt: bool = False) -> Marked:
        """A conversation that the template refuses gives a rendering without markers."""
        try:
            return Marked.parse(self.template.render(messages, variables, prompt=prompt))
        except RenderError:
            return Marked("", [], [])


@dataclass(frozen=True)
class Ending:
    """How a template ends a reply that another turn follows, as a plain conversation shows.

    `opening` precedes the first message, and `trailer` is a header that ends every rendering.
    """

    closer: str
    opening: str = ""
    trailer: str = ""
    closes_nothing: bool = False

    @cached_property
    def opening_tags(self) -> tuple[str, ...]:
        """A BOS and the first header's tag, as a rule."""
        return tuple(re.findall(TAG, self.opening)[:2])

    @cached_property
    def closing_tags(self) -> tuple[str, ...]:
        return tuple(re.findall(TAG, self.closer))

    @classmethod
    def learn(cls, probe: Prober) -> Ending:
        chat = [probe.message(role, number) for number, role in enumerate(("user", "assistant") * 2)]
        whole = probe(chat, {})
        opening, header, gap, last = (whole.between(*pair) for pair in ((None, 0), (0, 1), (1, 2), (3, None)))
        if opening is None or header is None or gap is None or last is None:
            return cls((probe(chat[:2], {}).between(1) or "").strip())
        if last.strip() and gap.startswith(last.rstrip()):
            return cls(last.strip(), opening)
        # The last turn ends in its own way. The others end like it, or like a user's turn, up to the next header.
        closer = gap[: max(shared_start(gap, last), shared_start(gap, probe(chat[:1], {}).between(0)))].strip()
        atoms = _ATOM.findall(closer)
        if len(atoms) > 1 and atoms[-1] in _ATOM.findall(opening)[:2]:
            closer = closer.removesuffix(atoms[-1]).strip()
        if not closer and (tag := _LEADING_TAG.match(gap)) and tag[0].strip() not in opening:
            closer = tag[0].strip()
        rest = last.strip().removeprefix(closer).strip()
        return cls(closer, opening, rest if header.rstrip().endswith(rest) else "", closes_nothing=not last)


def shared_start(text: str, other: str | None) -> int:
    """The length of the common prefix, which never ends inside a tag or word in which the two differ."""
    length = shared_length(text, other or "")
    if length < min(len(text), len(other or "")):
        for atom in _ATOM.finditer(text, max(length - 64, 0)):
            if atom.end() > length:
                return min(atom.start(), length)
    return length


def _last_before(places: list[int], index: int) -> int | None:
    count = bisect_left(places, index)
    return places[count - 1] if count else None


@dataclass(frozen=True)
class Scaffold:
    """A rendering is `glue[0]`, the text of marker `slots[0]`, `glue[1]` and so on. It fits many conversations."""

    glue: list[str]
    slots: list[int]
    turns: list[tuple[Place, Place]]
    counts: dict[Count, int]

    @classmethod
    def of(cls, skeleton: Skeleton, marked: Marked, runs: list[TurnText]) -> Scaffold:
        filled = [bool(skeleton.marks[number][2]) for number in marked.numbers]
        borders = [0, *(place for place, is_text in zip(marked.places, filled, strict=True) if is_text)]
        before = [0, *accumulate(filled)]

        def place(offset: int, markers_passed: int) -> Place:
            return before[markers_passed], offset - borders[before[markers_passed]]

        return cls(
            [marked.text[start:end] for start, end in pairwise([*borders, len(marked.text)])],
            [number for number, is_text in zip(marked.numbers, filled, strict=True) if is_text],
            [(place(run.start, run.first), place(run.end, run.last + 1)) for run in runs],
            dict(+omissions(skeleton, marked)),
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


class SpanError(ChatError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"cannot find the assistant's turns: {reason}. "
            "Give another chat_template, or train on every token with supervise='all'"
        )


def _is_cut_out(start: int, end: int, glue: str, real: str) -> bool:
    """Whether the template left out an empty turn, header and all. The closer that remains is another turn's."""
    head, missing = shared_length(glue, real), len(glue) - len(real)
    return head < start and end <= head + missing and glue[head + missing :] == real[head:]


def _move(offset: int, glue: str, real: str, *, is_end: bool) -> int:
    """The offset in `real` that matches `offset` in `glue`. The two differ in one stretch, or in whitespace."""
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


def omissions(skeleton: Skeleton, marked: Marked) -> Counter[Count]:
    """What the template left out."""
    shown = set(marked.numbers)
    seen: dict[tuple[int, Kind], list[bool]] = {}
    for number, (index, kind, text) in enumerate(skeleton.marks):
        if text or kind == "call":
            seen.setdefault((index, kind), []).append(number in shown)
    counts: Counter[Count] = Counter()
    for (index, kind), found in seen.items():
        if all(found):
            continue
        message = skeleton.messages[index]
        is_reply = message["role"] == "assistant"
        # Many templates show a model no reasoning but that of the last reply, which is how it will be used.
        reasoning = Count.UNRENDERED_REASONING if index == len(skeleton.messages) - 1 else Count.REMOVED_REASONING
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
    return counts
