"""Telling whether a cell holds messages: as a list, as the text of one, or as a transcript."""

import re
from typing import Any

from batchwright._engine.text.chat.spellings import table
from batchwright._engine.text.chat.spellings.items import role_named, role_of_part, unwrapped
from batchwright._engine.text.chat.spellings.values import parse_structure, plain, present, take
from batchwright._engine.text.chat.template import REASONING_FIELDS, ChatError, Message

_OPENS_OBJECTS = re.compile(r"\s*+\[?\s*+\{")
_NAMES_A_SPEAKER = re.compile(r"""["'](?:role|from)["']: ?["'](?:user|assistant|system|human|gpt)["']""")
# The keys that go together in a message. A text is a message only if it has one of these pairs.
_SAYS = {
    "role": {"content", "parts", "tool_calls", *REASONING_FIELDS},
    "from": {"value"},
    "type": {"content", "tool_calls"},
}
_OPENS_TRANSCRIPT = re.compile(r"\s*+(### ?)?(?:System|Human|User):")
_USER_HEADER = re.compile(r"(?:^|###) *(Human|User):", re.M)


def as_messages(value: Any) -> list[Any] | None:
    """The messages that a cell holds, also as JSON or Python text; None for anything else, such as plain text."""
    if isinstance(value, str):
        return _in_text(value) if _OPENS_OBJECTS.match(value) else None
    try:
        value = value if type(value) is list or isinstance(value, bytes) else plain(value)
    except (ChatError, RecursionError):
        return None
    if isinstance(value, dict):
        return [value] if _speaker(value, strict=False) or request_in(value) else None
    return value if isinstance(value, list) else None


def as_reply(value: Any) -> list[Any] | None:
    """Like `as_messages`, for the answer to a plain prompt, which may be data that only resembles messages."""
    messages = as_messages(value)
    if not messages:
        return messages
    if isinstance(value, str):  # A text that begins with another's turn is only text.
        return messages if _speaker(messages[0], strict=True) == "assistant" else None
    return None if all(map(_is_data, messages)) else messages


def is_damaged(value: Any) -> bool:
    """Whether a text sets out as a list of messages, and does not parse. Spreadsheets cut long cells short."""
    if not (isinstance(value, str) and _OPENS_OBJECTS.match(value) and _NAMES_A_SPEAKER.search(value)):
        return False
    return value.lstrip().startswith("[") and _parsed(value) is None


def request_in(item: Any) -> bool:
    """Whether this is no message, but an object that holds them all."""
    is_object = isinstance(item, dict) and item.get("role") is None
    return is_object and any(isinstance(item.get(key), list) for key in table.REQUEST_KEYS["messages"])


def as_system_content(value: Any) -> Any:
    """A system prompt is a text, a list of parts or a message, and in a table the text of one of those."""
    if isinstance(value, str):
        parsed = _parsed(value) if _OPENS_OBJECTS.match(value) else None
        has_parts = isinstance(parsed, dict) and "parts" in parsed
        if not (has_parts or (isinstance(parsed, list) and "text" in parsed[0])):
            return value
        value = parsed
    value = plain(value)
    if isinstance(value, list) and len(value) == 1 and _speaker(value[0], strict=True):
        [value] = value
    if isinstance(value, dict) and value.keys() & {"parts", "content"}:
        return take(present(value), ("parts", "content"))
    return value


def as_transcript(value: Any) -> list[Message] | None:
    """The turns of a text such as "Human: Hi\\n\\nAssistant: Yo". It must begin with a speaker, and have a reply."""
    if not isinstance(value, str) or not (opening := _OPENS_TRANSCRIPT.match(value)):
        return None
    if not (user := _USER_HEADER.search(value)):
        return None
    # A turn may quote a dialogue, so only headers in the style of the first ones count.
    border = opening[1] or ("\n\n" if "\n\nAssistant:" in value else "\n")
    text = value.lstrip() if opening[1] else border + value.lstrip()
    _, *pieces = re.split(rf"(?:\A{border}(?=System:)|{border}(?=(?:{user[1]}|Assistant):))(\w+):", text)
    turns = zip(pieces[::2], pieces[1::2], strict=True)
    messages = [{"role": role_named(speaker), "content": said.strip()} for speaker, said in turns]
    return messages if any(message["role"] == "assistant" for message in messages) else None


def _is_data(item: Any) -> bool:
    if not isinstance(item, dict) or request_in(item) or _speaker(item, strict=True):
        return False
    return not role_named(item.get("role") or item.get("from")) and str(item.get("type")) not in table.PART_TYPES


def _parsed(text: str) -> Any:
    try:
        return parse_structure(text, "")
    except ChatError:
        return None


def _in_text(text: str) -> list[Any] | None:
    parsed = _parsed(text)
    if request_in(parsed):
        inner = take(dict(parsed), table.REQUEST_KEYS["messages"])
        return [parsed] if isinstance(inner, list) and any(_speaker(item, strict=True) for item in inner) else None
    listed = parsed if isinstance(parsed, list) else [parsed]
    is_list = all(isinstance(item, dict) for item in listed)
    return listed if is_list and any(_speaker(item, strict=True) for item in listed) else None


def _speaker(item: Any, *, strict: bool) -> str | None:
    """The role of a message, or None for other data. Without `strict`, any keys of a speaker and a text will do."""
    if not isinstance(item, dict):
        return None
    fields = unwrapped(item)
    for key, said in _SAYS.items() if strict else ((key, table.CONTENT_KEYS) for key in table.SPEAKER_KEYS):
        role = role_named(fields.get(key))
        if role and (fields.keys() & said or (not strict and fields.keys() & {*_SAYS["role"], *table.CALLS_KEYS})):
            return role
    return role_of_part(fields) if "call_id" in fields else None
