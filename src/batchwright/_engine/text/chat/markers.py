"""Markers: numbers that stand in a conversation for its texts, and show where a template puts each."""

import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from batchwright._engine.text.chat.template import REASONING_FIELDS, Message

# Digits survive trimming, JSON quoting and changes of case. No input can foresee these.
_SALT = str(10**17 + secrets.randbelow(9 * 10**17))
_MARKER = re.compile(rf"{_SALT}([01])(\d{{8}})")
TAG = r"<[^<>\s]{1,48}>|\[[A-Z_/]{2,32}\]"

Kind = Literal["content", "reasoning", "call"]
# The index of a marker's message, its kind, and the text that it stands for. Without text it marks a point.
Mark = tuple[int, Kind, str]
# Markers that probes add are numbered from here.
SPARE = 10**8 - 16


def marker(number: int, *, in_name: bool = False) -> str:
    return f"{_SALT}{int(in_name)}{number:08}"


def tags_in(template: str) -> set[str]:
    """What a template may look for in a message, such as `</think>`. It must still see these in a skeleton."""
    return set(re.findall(rf"{TAG}|/(?:no_)?think\b", template))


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


@dataclass(frozen=True)
class Marked:
    """A rendering with its markers taken out: marker `numbers[i]` stood at `places[i]` in `text`."""

    text: str
    numbers: list[int]
    places: list[int]

    @classmethod
    def parse(cls, rendering: str) -> "Marked":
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
