"""What reading a message gives: a turn, and findings for the account."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from batchwright._engine.core.ledger import Place
from batchwright._engine.text.chat.spellings.table import BOOKKEEPING
from batchwright._engine.text.chat.spellings.values import is_empty
from batchwright._engine.text.chat.template import REASONING_FIELDS, Message


class Leftover(NamedTuple):
    """A key that reading did not use. One that is `passed` goes to the template, which still may."""

    place: Place
    key: str
    value: Any
    passed: bool = False


@dataclass(slots=True)
class Findings:
    leftovers: list[Leftover] = field(default_factory=list)
    # A table gives each object the keys of all others, as nulls. A text with null tool calls betrays an export of
    # one, and only there is a null argument not meant.
    from_table: bool = False
    nulls_removed: int = 0

    def leave(self, place: Place, fields: dict[str, Any], *, passed: bool = False) -> None:
        for key, value in fields.items():
            if key not in BOOKKEEPING and not is_empty(value):
                self.leftovers.append(Leftover(place, key, value, passed))


class Piece(NamedTuple):
    """A stretch of text. One that `continues` belongs to the same part as the one before it."""

    text: str
    trained: bool
    continues: bool = False


class Call(NamedTuple):
    fields: dict[str, Any]
    trained: bool


@dataclass(slots=True)
class Turn:
    """`others` are the keys that the template gets as they are.

    Some spellings give each call, or the reasoning, a message of its own. That is a `fragment` of a reply.
    """

    role: str
    trained: bool = True
    texts: list[Piece] = field(default_factory=list)
    reasoning: list[Piece] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    others: dict[str, Any] = field(default_factory=dict)
    in_parts: bool = False
    fragment: bool = False

    def is_continued_by(self, later: "Turn") -> bool:
        if not self.role == later.role == "assistant":
            return False
        only_reasoned = self.fragment and not (self.texts or self.calls)
        return only_reasoned or later.fragment

    def marks(self) -> set[bool]:
        """Whether each text and call is a target."""
        marks = {piece.trained for piece in (*self.texts, *self.reasoning) if piece.text}
        return marks | {call.trained for call in self.calls}

    def mark_reasoning(self) -> None:
        """Make reasoning that came under a key a piece, which keeps this turn's mark among pieces with others."""
        name = next((name for name in REASONING_FIELDS if self.others.get(name)), None)
        if name and isinstance(self.others[name], str):
            self.reasoning = [Piece(self.others.pop(name), self.trained)]

    def absorb(self, later: "Turn") -> None:
        self.mark_reasoning()
        later.mark_reasoning()
        self.texts, self.reasoning = _joined(self.texts, later.texts), _joined(self.reasoning, later.reasoning)
        self.calls += later.calls
        self.in_parts |= later.in_parts
        self.others = later.others | self.others

    def message(self) -> Message:
        message: Message = {"role": self.role, **self.others}
        if self.reasoning:
            message[REASONING_FIELDS[0]] = "".join(piece.text for piece in self.reasoning)
        if self.calls:
            message["tool_calls"] = [call.fields for call in self.calls]
        parts: list[list[str]] = []
        for piece in self.texts:
            if not (piece.continues and parts):
                parts.append([])
            parts[-1].append(piece.text)
        if len(parts) > 1 or (parts and self.in_parts):
            message["content"] = [{"type": "text", "text": "".join(part)} for part in parts]
        elif parts or not self.calls:
            message["content"] = "".join(piece.text for piece in self.texts)
        return message


def _joined(first: list[Piece], second: list[Piece]) -> list[Piece]:
    if not (second and any(piece.text for piece in first)):
        return second or first
    return [*first, second[0]._replace(text="\n\n" + second[0].text, continues=True), *second[1:]]
