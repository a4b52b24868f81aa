"""From the columns of a record to a conversation, in each layout that fine-tuning files have."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from batchwright._engine.core.contents import ANSWERS
from batchwright._engine.core.errors import brief
from batchwright._engine.schemas.base import as_text, get_field, optional_field
from batchwright._engine.text.chat.messages import Conversation, parse_json, plain

RESERVED_VARIABLES = frozenset({"messages", "add_generation_prompt"})
_OPENS_OBJECTS = re.compile(r"\s*\[?\s*\{")
_SPEAKERS = {"role", "from"}
_SAID = {"content", "value", "tool_calls"}


def as_messages(value: Any) -> list[Any] | None:
    """The messages that a cell holds, also as JSON text; None if it holds something else, such as plain text."""
    if isinstance(value, str):
        if not _OPENS_OBJECTS.match(value):
            return None
        try:
            parsed = json.loads(value)
        except (ValueError, RecursionError):
            return None
        listed = parsed if isinstance(parsed, list) else [parsed]
        is_message = (isinstance(m, dict) and _SPEAKERS & m.keys() and m.keys() & _SAID for m in listed)
        return listed if all(is_message) else None
    if type(value) is list:
        return value
    value = None if isinstance(value, bytes) else plain(value)
    return value if isinstance(value, list) else [value] if isinstance(value, dict) else None


def read_chat(record: dict[Any, Any], columns: Mapping[str, str]) -> Conversation:
    conversation = Conversation()
    if "messages" in columns:
        conversation.extend(_message_list(get_field(record, columns["messages"]), columns["messages"]))
    else:
        _add_prompt(conversation, record, columns)
        _add_answer(conversation, get_field(record, columns["completion"]), columns["completion"])
        if not any(message.get("content") or "tool_calls" in message for message in conversation.messages):
            return Conversation()
    return _with_context(conversation, record, columns)


def read_pair(record: dict[Any, Any], columns: Mapping[str, str]) -> list[Conversation]:
    """Only what follows the prompt is trained. Sides that are whole conversations bring their own."""
    values = [get_field(record, columns[side]) for side in ANSWERS]
    listed = [as_messages(value) for value in values]
    sides = [Conversation(), Conversation()]
    for side, messages in zip(sides, listed, strict=True):
        side.extend(messages or [])
    if all(side.messages and side.messages[0]["role"] not in ("assistant", "tool") for side in sides):
        pairs = zip(sides[0].messages, sides[1].messages, strict=False)
        shortest = min(len(side.messages) for side in sides)
        shared = next((index for index, (left, right) in enumerate(pairs) if left != right), shortest - 1)
        for side in sides:
            side.trained = [index for index in side.trained if index >= shared]
        return [_with_context(side, record, columns) for side in sides]
    prompt = Conversation()
    _add_prompt(prompt, record, columns)
    if not any(message.get("content") for message in prompt.messages) and not any(listed) and not any(values):
        return []
    if not prompt.messages:
        raise ValueError("the pair has no prompt: name its column in columns, or begin both sides with it")
    sides = [replace(prompt, messages=list(prompt.messages), trained=[], variables={}) for _ in ANSWERS]
    for side, value, role in zip(sides, values, ANSWERS, strict=True):
        _add_answer(side, value, columns[role])
    return [_with_context(side, record, columns) for side in sides]


def _message_list(value: Any, column: str) -> list[Any]:
    if isinstance(value, str | bytes):
        text = as_text(value, column)
        value = parse_json(text, f"column {column!r}") if text.strip() else None
    messages = [] if value is None else as_messages(value)
    if messages is None:
        raise ValueError(f"column {column!r} holds {brief(value)}, not a list of messages")
    return messages


def _add_prompt(conversation: Conversation, record: dict[Any, Any], columns: Mapping[str, str]) -> None:
    for exchange in _structure(record, columns, "history") or ():
        if isinstance(exchange, dict):
            conversation.extend([exchange], trained="completion" in columns)
        elif isinstance(exchange, list) and len(exchange) == 2:
            conversation.say("user", as_text(exchange[0], columns["history"]))
            conversation.say("assistant", as_text(exchange[1], columns["history"]), trained="completion" in columns)
        else:
            raise ValueError(f"column {columns['history']!r} holds {brief(exchange)}, not a [question, answer] pair")
    if column := columns.get("instruction") or columns.get("prompt"):
        value = get_field(record, column)
        if (messages := as_messages(value)) is not None:
            conversation.extend(messages, trained=False)
        else:
            texts = (as_text(value, column, numbers=True), _optional_text(record, columns, "input"))
            conversation.say("user", "\n\n".join(text for text in texts if text))


def _add_answer(conversation: Conversation, value: Any, column: str) -> None:
    if (messages := as_messages(value)) is not None:
        conversation.extend(messages)
    else:
        conversation.say("assistant", as_text(value, column, numbers=True), trained=True)


def _with_context(conversation: Conversation, record: dict[Any, Any], columns: Mapping[str, str]) -> Conversation:
    """Add the system prompt, tools and template variables that have columns of their own."""
    if len(columns) == 1 or not conversation.messages:
        return conversation
    system = _optional_text(record, columns, "system")
    if system and conversation.messages[0]["role"] != "system":
        conversation.messages.insert(0, {"role": "system", "content": system})
        conversation.trained = [index + 1 for index in conversation.trained]
    elif system and system != conversation.messages[0].get("content"):
        raise ValueError(f"column {columns['system']!r} and the first message hold different system prompts")
    if variables := _structure(record, columns, "template_args", dict):
        if RESERVED_VARIABLES & variables.keys():
            raise ValueError(f"column {columns['template_args']!r} may not set {sorted(RESERVED_VARIABLES)}")
        conversation.variables |= {name: value for name, value in variables.items() if value is not None}
    conversation.set_tools(optional_field(record, columns.get("tools")))
    return conversation


def _optional_text(record: dict[Any, Any], columns: Mapping[str, str], role: str) -> str:
    return as_text(optional_field(record, columns.get(role)), columns.get(role, ""), numbers=True)


def _structure(record: dict[Any, Any], columns: Mapping[str, str], role: str, kind: type = list) -> Any:
    value = plain(optional_field(record, columns.get(role)))
    if isinstance(value, str):
        value = parse_json(value, f"column {columns[role]!r}") if value.strip() else None
    if value is not None and not isinstance(value, kind):
        raise ValueError(f"column {columns[role]!r} holds {brief(value)}, not a {kind.__name__}")
    return value
