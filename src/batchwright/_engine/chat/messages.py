"""`Conversation`: messages and tools as chat templates read them, and which of them are targets."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from batchwright._engine.chat.formats import (
    REASONING_FIELDS,
    REQUEST_KEYS,
    ChatError,
    Findings,
    Message,
    Turn,
    plain,
    present,
    take,
)
from batchwright._engine.chat.parts import read_tools
from batchwright._engine.chat.reading import as_system_content, is_request, read_item

_PLAIN_ROLES = {role: role for role in ("user", "assistant", "system")} | {"human": "user", "gpt": "assistant"}


@dataclass(slots=True)
class Conversation:
    """Messages, with the indices of the `trained` ones, and `variables` for the template such as the tools.

    It `is_plain` while each message is a role and a text, and nothing else.
    """

    messages: list[Message] = field(default_factory=list)
    trained: list[int] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)
    partly: dict[int, PartlyTrained] = field(default_factory=dict)
    findings: Findings = field(default_factory=Findings)
    is_plain: bool = True
    is_transcript: bool = False

    def say(self, role: str, text: str, *, trained: bool = False) -> None:
        if trained:
            self.trained.append(len(self.messages))
        self.messages.append({"role": role, "content": text})

    def extend(self, given: list[Any], *, trained: bool = True) -> None:
        """Append messages in any spelling."""
        if (usual := _plain_messages(given)) is not None:
            if trained:
                start = len(self.messages)
                self.trained += [index for index, each in enumerate(usual, start) if each["role"] == "assistant"]
            self.messages += usual
        elif len(given) == 1 and is_request(given[0]):
            self._add_request(present(plain(given[0])), trained)
        else:
            for turn in self._read_turns(given):
                self._add(turn, trained)

    def set_system(self, given: Any, source: str) -> None:
        """Put a system prompt first, unless it is there already."""
        if not (content := as_system_content(given)):
            return
        system = Conversation(findings=self.findings)
        try:
            [turn] = read_item({"role": "system", "parts": content}, self.findings)
        except ValueError as error:
            raise ChatError(f"{source} {error if isinstance(error, ChatError) else 'holds more than text'}") from None
        system._add(turn, trained=False)
        if not self.messages or self.messages[0]["role"] != "system":
            self.prepend(system)
        elif text_of(system.messages[0]) != text_of(self.messages[0]):
            raise ChatError(f"{source} and the first message hold different system prompts")

    def set_tools(self, given: Any) -> None:
        if given is not None and (tools := read_tools(given, self.findings)):
            self.variables["tools"] = tools

    def prepend(self, earlier: Conversation) -> None:
        """Put another conversation's messages first, as context."""
        shift = len(earlier.messages)
        self.messages[:0] = earlier.messages
        self.is_plain &= earlier.is_plain
        self._renumber(lambda index: index + shift)

    def remove(self, start: int, stop: int) -> None:
        """Take out some messages."""
        del self.messages[start:stop]
        self._renumber(lambda index: index if index < start else None if index < stop else index - (stop - start))

    def prompt(self, length: int) -> Conversation:
        """A copy of the first messages, without targets."""
        findings = replace(self.findings, leftovers=list(self.findings.leftovers))
        messages, variables = self.messages[:length], dict(self.variables)
        return replace(self, messages=messages, trained=[], variables=variables, partly={}, findings=findings)

    def _renumber(self, new_index: Callable[[int], int | None]) -> None:
        """Make the targets follow their messages. `new_index` gives None for one that is gone."""
        self.trained = [index for index in map(new_index, self.trained) if index is not None]
        self.partly = {
            index: reply._replace(excerpts=[excerpt._replace(message=index) for excerpt in reply.excerpts])
            for old, reply in self.partly.items()
            if (index := new_index(old)) is not None
        }

    def _add_request(self, fields: dict[str, Any], trained: bool) -> None:
        messages, system, tools = (take(fields, REQUEST_KEYS[role]) for role in ("messages", "system", "tools"))
        self.extend(messages if isinstance(messages, list) else [messages], trained=trained)
        self.set_system(system, "the key 'system'")
        self.set_tools(tools)
        self.findings.leave("message", fields)

    def _read_turns(self, given: list[Any]) -> list[Turn]:
        turns: list[Turn] = []
        for number, raw in enumerate(given, len(self.messages) + 1):
            try:
                read = read_item(plain(raw), self.findings)
            except ChatError as error:
                raise ChatError(f"message {number} {error}") from None
            for turn in read:
                if turns and turns[-1].is_continued_by(turn):
                    turns[-1].absorb(turn)
                else:
                    turns.append(turn)
        return turns

    def _add(self, turn: Turn, trained: bool) -> None:
        index, message = len(self.messages), turn.message()
        self.messages.append(message)
        self.is_plain &= len(message) == 2 and type(message.get("content")) is str
        if not trained or turn.role != "assistant":
            return
        marks = turn.marks()
        if any(marks) if marks else turn.trained:
            self.trained.append(index)
        if len(marks) > 1:
            self.partly[index] = _partly(turn, index)


class Excerpt(NamedTuple):
    """Characters of a message's content, counted over all its parts, or of its reasoning."""

    message: int
    start: int
    end: int
    key: str = "content"


class PartlyTrained(NamedTuple):
    """A reply whose pieces are marked differently. Its targets are `only` the excerpts, or else all but them."""

    excerpts: list[Excerpt]
    only: bool
    calls_lost: int = 0


def text_of(message: Message) -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _plain_messages(given: list[Any]) -> list[Message] | None:
    """The messages if each is only a role and a text, as in most files. Those need no further reading."""
    messages = []
    for raw in given:
        if type(raw) is not dict or len(raw) != 2:
            return None
        speaker, content = (raw["role"], raw.get("content")) if "role" in raw else (raw.get("from"), raw.get("value"))
        if type(content) is not str or type(speaker) is not str or speaker not in _PLAIN_ROLES:
            return None
        messages.append({"role": _PLAIN_ROLES[speaker], "content": content})
    return messages


def _partly(turn: Turn, index: int) -> PartlyTrained:
    """The excerpts of a reply with mixed marks. A call cannot be placed, so if it is no target, only texts are."""
    only = not all(call.trained for call in turn.calls)
    excerpts = []
    for key, pieces in (("content", turn.texts), (REASONING_FIELDS[0], turn.reasoning)):
        start = 0
        for piece in pieces:
            if piece.text and piece.trained == only:
                excerpts.append(Excerpt(index, start, start + len(piece.text), key))
            start += len(piece.text)
    return PartlyTrained(excerpts, only, sum(call.trained for call in turn.calls) if only else 0)
