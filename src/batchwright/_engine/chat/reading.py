"""Whether a cell holds messages, as a list, as the text of one or as a transcript, and the turns that they hold."""

from __future__ import annotations

import re
from typing import Any

from batchwright._engine.chat import formats as table
from batchwright._engine.chat.formats import (
    REASONING_FIELDS,
    ChatError,
    Findings,
    Message,
    Part,
    Piece,
    Turn,
    is_empty,
    parse_structure,
    plain,
    present,
    split_by_ranges,
    take,
    take_marks,
)
from batchwright._engine.chat.parts import add_content, kind_of, read_calls, split_call_text
from batchwright._engine.core.errors import brief

# In OpenAI's Responses these parts stand in the list of messages.
_ROLE_OF_PART = {Part.REASONING: "assistant", Part.CALL: "assistant", Part.RESULT: "tool"}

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
        return [value] if _speaker(value, strict=False) or is_request(value) else None
    return value if isinstance(value, list) else None


def as_reply(value: Any) -> list[Any] | None:
    """Read the answer to a plain prompt as `as_messages` does, unless it is data that only resembles messages."""
    messages = as_messages(value)
    if not messages:
        return messages
    if isinstance(value, str):  # A text that begins with another's turn is only text.
        return messages if _speaker(messages[0], strict=True) == "assistant" else None
    return None if all(map(_is_data, messages)) else messages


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
    messages = [{"role": _role_named(speaker), "content": said.strip()} for speaker, said in turns]
    return messages if any(message["role"] == "assistant" for message in messages) else None


def as_system_content(value: Any) -> Any:
    """The content of a system prompt, which is a text, a list of parts or a message, or the JSON text of one."""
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


def is_damaged(value: Any) -> bool:
    """Whether a text sets out as a list of messages, and does not parse. Spreadsheets cut long cells short."""
    if not (isinstance(value, str) and _OPENS_OBJECTS.match(value) and _NAMES_A_SPEAKER.search(value)):
        return False
    return value.lstrip().startswith("[") and _parsed(value) is None


def is_request(item: Any) -> bool:
    """Whether this is no message, but an object that holds them all."""
    is_object = isinstance(item, dict) and item.get("role") is None
    return is_object and any(isinstance(item.get(key), list) for key in table.REQUEST_KEYS["messages"])


def _in_text(text: str) -> list[Any] | None:
    parsed = _parsed(text)
    if is_request(parsed):
        inner = take(dict(parsed), table.REQUEST_KEYS["messages"])
        return [parsed] if isinstance(inner, list) and any(_speaker(item, strict=True) for item in inner) else None
    listed = parsed if isinstance(parsed, list) else [parsed]
    is_list = all(isinstance(item, dict) for item in listed)
    return listed if is_list and any(_speaker(item, strict=True) for item in listed) else None


def _parsed(text: str) -> Any:
    try:
        return parse_structure(text, "")
    except ChatError:
        return None


def _is_data(item: Any) -> bool:
    if not isinstance(item, dict) or is_request(item) or _speaker(item, strict=True):
        return False
    return not _role_named(item.get("role") or item.get("from")) and str(item.get("type")) not in table.PART_TYPES


def _speaker(item: Any, *, strict: bool) -> str | None:
    """The role of a message, or None for other data. Without `strict`, any keys of a speaker and a text will do."""
    if not isinstance(item, dict):
        return None
    fields = _from_langchain(item)
    for key, said in _SAYS.items() if strict else ((key, table.CONTENT_KEYS) for key in table.SPEAKER_KEYS):
        role = _role_named(fields.get(key))
        if role and (fields.keys() & said or (not strict and fields.keys() & {*_SAYS["role"], *table.CALLS_KEYS})):
            return role
    return _role_of_part(fields) if "call_id" in fields else None


def read_item(raw: Any, findings: Findings) -> list[Turn]:
    """The turns in one item of a list of messages, in any format."""
    if isinstance(raw, list) and len(raw) == 2 and _role_named(raw[0]):
        raw = {"role": raw[0], "content": raw[1]}
    if not isinstance(raw, dict):
        raise ChatError(f"is {brief(raw)}, not an object with a role and content")
    if raw.get("channel") or raw.get("recipient"):
        raw = _from_harmony(present(raw))
    if raw.get("role") is None and raw.get("from") is None:
        raw = _from_langchain(raw)
        if role := _role_of_part(raw):
            turn = Turn(role, fragment=True)
            return add_content(turn, [raw], findings) or [turn]
        if exchange := _from_exchange(present(raw)):
            return [turn for message in exchange for turn in _read_message(message, findings)]
    return _read_message(raw, findings)


def _read_message(raw: dict[str, Any], findings: Findings) -> list[Turn]:
    fields = present(raw)
    speaker = take(fields, table.SPEAKER_KEYS)
    role = "user" if speaker is None and "parts" in fields else _role_named(speaker)
    if speaker is None and role is None:
        raise ChatError(f"has no 'role'; its keys are {brief(list(raw))}")
    if role is None:
        raise ChatError(f"has the role {brief(speaker)}; use 'system', 'user', 'assistant' or 'tool'")
    findings.from_table |= role != "assistant" and raw.get("tool_calls", ()) is None
    turn = Turn(role, take_marks(fields, default=True, is_reply=role == "assistant"), in_parts="content" in fields)
    content, calls, answers = take(fields, table.CONTENT_KEYS), take(fields, table.CALLS_KEYS), []
    if calls:
        turn.calls = read_calls(calls, findings, trained=turn.trained)
    if str(speaker).strip().lower() in table.CALL_ROLES:
        _add_calls(turn, content, findings)
    elif isinstance(content, str) and role == "assistant" and (ranges := take(fields, table.RANGE_MARKS)):
        turn.texts, turn.in_parts = split_by_ranges(content, ranges), False
    elif content is not None:
        turn.in_parts &= not isinstance(content, str)
        answers = add_content(turn, content, findings)
    elif not (turn.calls or raw.keys() & table.CONTENT_KEYS or fields.keys() & REASONING_FIELDS):
        raise ChatError(f"has no 'content'; its keys are {brief(list(raw))}")
    _keep_others(turn, fields, findings)
    turn.fragment |= bool(turn.calls or turn.reasoning) and not any(piece.text for piece in turn.texts)
    if turn.marks() - {turn.trained}:
        turn.mark_reasoning()
    return answers if answers and not (turn.texts or turn.calls or turn.reasoning) else [*answers, turn]


def _add_calls(turn: Turn, content: Any, findings: Findings) -> None:
    turn.fragment, turn.in_parts = True, False
    if content is None and turn.calls:
        return
    words, calls = split_call_text(content) if isinstance(content, str) else ("", [content or ""])
    if words:
        turn.texts.append(Piece(words, turn.trained))
    turn.calls += [call for given in calls for call in read_calls(given, findings, trained=turn.trained)]


def _keep_others(turn: Turn, fields: dict[str, Any], findings: Findings) -> None:
    """Keep the remaining keys for the template, except those that would pass for ours."""
    hidden = ["role", "content", "tool_calls", *(REASONING_FIELDS if turn.reasoning else ())]
    findings.leave("message", {key: fields.pop(key) for key in hidden if key in fields})
    turn.others = fields
    # Reasoning that a template drops has a count of its own, and a tool's name repeats that of its call.
    accounted = {key for key in REASONING_FIELDS if isinstance(fields.get(key), str)}
    accounted |= {"name"} if turn.role == "tool" else set()
    findings.leave("message", {key: value for key, value in fields.items() if key not in accounted}, passed=True)


def _role_named(speaker: Any) -> str | None:
    name = speaker.strip().lower() if isinstance(speaker, str) else ""
    return "assistant" if name in table.CALL_ROLES else table.ROLES.get(name)


def _role_of_part(raw: dict[str, Any]) -> str | None:
    kind = kind_of(raw) if raw.get("type") else None
    return _ROLE_OF_PART.get(kind) if kind else None


def _from_langchain(raw: dict[str, Any]) -> dict[str, Any]:
    """A LangChain message's fields, taken out of what its serialisers put around them."""
    fields = dict(raw)
    for key in table.ENVELOPE_KEYS:
        if isinstance(fields.get(key), dict):
            inner, path = fields.pop(key), fields.get("id")
            if fields.get("type") == "constructor" and isinstance(path, list) and path:
                fields["type"] = str(fields.pop("id")[-1]).removesuffix("Chunk").removesuffix("Message")
            fields |= present(inner)
    if isinstance(fields.get(table.MAKERS_FIELDS), dict):
        makers = fields.pop(table.MAKERS_FIELDS)
        if fields.get("tool_calls"):
            makers = {key: value for key, value in makers.items() if key not in table.CALLS_KEYS}
        fields |= {key: value for key, value in makers.items() if is_empty(fields.get(key))}
    if fields.get("content") == "" and fields.get("tool_calls"):
        fields["content"] = None  # LangChain has no null content.
    return fields


def _from_harmony(fields: dict[str, Any]) -> dict[str, Any]:
    """Respell a message of OpenAI's harmony, whose channel and recipient tell reasoning, calls and answers apart."""
    if isinstance(fields.get("author"), dict):
        fields = present(fields.pop("author")) | fields
    role = str(fields.get("role"))
    if role.startswith("functions."):
        fields |= {"role": "tool", "name": role}
    elif _role_named(role) != "assistant" and role != "tool":
        return fields
    channel, recipient = fields.pop("channel", None), fields.pop("recipient", None)
    fields.pop("content_type", None)
    if fields["role"] == "tool":
        return fields | present({"name": str(fields.get("name", "")).removeprefix("functions.") or None})
    is_call = recipient not in (None, "", "all", "user")
    if not is_call and channel in (None, "", "final", "commentary"):
        return fields
    if not is_call and channel != "analysis":
        raise ChatError(f"has the channel {brief(channel)}; use 'analysis', 'commentary' or 'final'")
    content = take(fields, table.CONTENT_KEYS)
    listed = content if isinstance(content, list) else [content]
    parts = [part.get("text", part) if isinstance(part, dict) else part for part in listed]
    if is_call:
        arguments = "".join(map(str, parts)) if isinstance(content, list) else content
        function = {"name": str(recipient).removeprefix("functions."), "arguments": arguments}
        return fields | {"tool_calls": [{"type": "function", "function": function}]}
    return fields | {"content": [{"type": "reasoning", "text": part} for part in parts]}


def _from_exchange(exchange: dict[str, Any]) -> list[dict[str, Any]]:
    for question, answer in table.EXCHANGE_KEYS:
        if question in exchange and answer in exchange:
            system = [{"role": "system", "content": text}] if (text := exchange.pop("system", None)) else []
            asked, answered = exchange.pop(question), exchange.pop(answer)
            return [*system, {"role": "user", "content": asked}, exchange | {"role": "assistant", "content": answered}]
    return []
