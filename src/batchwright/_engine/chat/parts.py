"""The parts of a message: text, reasoning, tools' answers, and tool calls and definitions in OpenAI's form."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from batchwright._engine.chat import formats as table
from batchwright._engine.chat.formats import (
    Call,
    ChatError,
    Findings,
    Part,
    Piece,
    Turn,
    parse_structure,
    plain,
    present,
    take,
    take_marks,
    to_json,
    without_nulls,
)
from batchwright._engine.core.errors import brief
from batchwright._engine.core.unused import MEDIA_ADVICE

_CALL_TAG = re.compile(r"</?tool_call>")
_SCHEMA_TYPES = ("STRING", "NUMBER", "INTEGER", "BOOLEAN", "ARRAY", "OBJECT", "NULL")

_CALL_FIELDS = ("input", "args", "functionCall", "function_call", "toolUse")


def add_content(turn: Turn, content: Any, findings: Findings) -> list[Turn]:
    """Fill `turn`, and return the tools' answers that the content holds, which are turns of their own."""
    if isinstance(content, str):
        turn.texts.append(Piece(content, turn.trained))
        return []
    parts = content if isinstance(content, list) else [content]
    is_list_of_values = len(parts) > 1 and all(isinstance(part, str) for part in parts)
    if turn.role == "tool" and (is_list_of_values or not all(map(_is_written_for_a_model, parts))):
        if medium := next(filter(_medium, parts), None):
            raise ChatError(f"holds {brief(medium)}, which is not text")
        turn.texts.append(Piece(to_json(content), turn.trained))
        return []
    if not parts:
        turn.texts.append(Piece("", turn.trained))
    # LangChain lists a call both in the content and beside it.
    listed = [call.fields["id"] for call in turn.calls if call.fields.get("id")]
    answers = [answer for part in parts if (answer := _add_part(turn, part, findings, listed))]
    # Some templates print a list of one text otherwise than the text. A list that was written for them stays one.
    turn.in_parts = bool(parts) and turn.in_parts and all(map(_is_for_templates, parts))
    return answers


def kind_of(part: Any) -> Part | None:
    if isinstance(part, str):
        return Part.TEXT
    if not isinstance(part, dict):
        return None
    if part.get("type") is not None:
        return table.PART_TYPES.get(str(part["type"]))
    kind = next((kind for key, kind in table.PART_KEYS.items() if part.get(key) is not None), None)
    return Part.REASONING if kind is Part.TEXT and part.get("thought") is True else kind


def _add_part(turn: Turn, part: Any, findings: Findings, listed_calls: list[Any]) -> Turn | None:
    kind = kind_of(part)
    if kind is None:
        raise ChatError(f"holds {brief(part)}, which is not text" + f". {MEDIA_ADVICE}" * bool(_medium(part)))
    if isinstance(part, str):
        turn.texts.append(Piece(part, turn.trained))
        return None
    findings.from_table |= kind is Part.TEXT and any(part.get(key, ()) is None for key in _CALL_FIELDS)
    fields, answer = present(part), None
    trained = take_marks(fields, default=turn.trained, is_reply=turn.role == "assistant")
    if kind is Part.TEXT:
        if not isinstance(text := take(fields, table.TEXT_KEYS), str):
            raise ChatError(f"holds {brief(part)}, which is not text")
        turn.texts.append(Piece(text, trained))
        if fields.get("thought") is False:
            del fields["thought"]
    elif kind is Part.REASONING:
        fields.pop("thought", None)
        for text in _reasoning_texts(take(fields, ("reasoningContent", *table.REASONING_KEYS)), findings):
            turn.reasoning.append(Piece("\n\n" + text if turn.reasoning else text, trained))
    elif kind is Part.CALL:
        calls = read_calls(_payload(fields, kind), findings, trained=trained)
        turn.calls += [call for call in calls if call.fields.get("id") not in listed_calls]
    elif kind is Part.RESULT:
        answer = _read_answer(_payload(fields, kind), findings)
    elif "type" in fields:
        fields = {fields["type"]: True}
    findings.leave("content part", fields)
    return answer


def _payload(fields: dict[str, Any], kind: Part) -> Any:
    """Remove and return the call or answer. It is under a key of the part, or is the part itself."""
    payload = take(fields, ["value", *(key for key, holds in table.PART_KEYS.items() if holds is kind)])
    if payload is None:
        payload = {key: value for key, value in fields.items() if key != "type"}
        fields.clear()
    return payload


def _reasoning_texts(value: Any, findings: Findings) -> list[str]:
    if isinstance(value, list):
        return [text for item in value for text in _reasoning_texts(item, findings)]
    if isinstance(value, dict):
        fields = present(value)
        inner = take(fields, table.REASONING_KEYS)
        findings.leave("content part", fields)
        return _reasoning_texts(inner, findings)
    if not isinstance(value, str | None):
        raise ChatError(f"holds the reasoning {brief(value)}, which is not text")
    return [value] if value else []


def _read_answer(payload: Any, findings: Findings) -> Turn:
    has_envelope = isinstance(payload, dict) and payload.keys() & {*table.RESULT_KEYS, *table.CALL_ID_KEYS}
    fields = present(payload) if has_envelope else {"content": payload}
    is_gemini = "response" in fields
    content = take(fields, table.RESULT_KEYS)
    if is_gemini and isinstance(content, dict):
        content = _without_table_nulls(content, findings)
        content = content["output"] if content.keys() == {"output"} else content
        content = content if isinstance(content, str | None) else to_json(content)
    named = {"tool_call_id": take(fields, table.CALL_ID_KEYS), "name": fields.pop("name", None)}
    answer = Turn("tool", others=present(named))
    if isinstance(content, list):
        if medium := next(filter(_medium, content), None):
            raise ChatError(f"holds {brief(medium)}, which is not text")
        content = [_json_as_text(part, findings) for part in content]
    if add_content(answer, "" if content is None else content, findings):
        raise ChatError(f"holds {brief(payload)}, which is a tool's answer inside another")
    findings.leave("content part", {key: value for key, value in fields.items() if value is not False})
    return answer


def _without_table_nulls(value: Any, findings: Findings) -> Any:
    return without_nulls(value) if findings.from_table else value


def _json_as_text(part: Any, findings: Findings) -> Any:
    if isinstance(part, dict) and present(part).keys() == {"json"}:
        return to_json(_without_table_nulls(part["json"], findings))
    return part


def _is_written_for_a_model(part: Any) -> bool:
    """Whether a tool's answer is a content part, and not data such as a search result with a `title` and a `text`."""
    kind = kind_of(part)
    if kind is not Part.TEXT or isinstance(part, str):
        return kind in (Part.TEXT, Part.RESULT)
    if part.get("type") is None:
        return isinstance(part["text"], str) and present(part).keys() == {"text"}
    return isinstance(take(present(part), table.TEXT_KEYS), str)


def _is_for_templates(part: Any) -> bool:
    return isinstance(part, str) or (kind_of(part) is Part.TEXT and part.get("text") is not None)


def _medium(part: Any) -> str | None:
    """The name of an image, a sound or a file."""
    if not isinstance(part, dict):
        return None
    names = [str(part["type"])] if part.get("type") else [key for key in part if isinstance(part[key], dict)]
    return next((name for name in names if name in table.MEDIA), None)


def split_call_text(text: str) -> tuple[str, list[str]]:
    """The words before the calls, which are reasoning as a rule, and the JSON text of each call."""
    if text.lstrip().startswith(("{", "[")):
        return "", [text]
    reasoning, closer, rest = text.partition("</think>")
    if not closer:
        reasoning, rest = "", text
    if rest.lstrip().startswith(("{", "[")) or "<tool_call>" not in rest:
        return reasoning + closer, [rest]
    words, *calls = _CALL_TAG.split(rest)
    return (reasoning + closer + words).rstrip(), [call for call in calls if call.strip()] or [rest]


def read_calls(given: Any, findings: Findings, *, trained: bool) -> list[Call]:
    """Read one tool call or a list of them, also from JSON text."""
    exact = isinstance(given, str)
    listed = parse_structure(given, "has a tool call that") if exact else given
    return [_read_call(raw, findings, trained, exact) for raw in (listed if isinstance(listed, list) else [listed])]


def _read_call(raw: Any, findings: Findings, trained: bool, exact: bool) -> Call:
    call = present(raw) if isinstance(raw, dict) else {}
    trained = take_marks(call, default=trained)
    if "function" not in call:
        identifier = take(call, table.CALL_ID_KEYS)
        flat = {key: value for key, value in call.items() if key not in table.BOOKKEEPING}
        call = ({} if identifier is None else {"id": identifier}) | _as_function(flat)
    if not isinstance(call["function"], dict) or not isinstance(call["function"].get("name"), str):
        raise ChatError(f"has the tool call {brief(raw)}, which names no function")
    function = dict(call["function"])
    arguments = function.get("arguments") or take(function, table.ARGUMENT_KEYS[1:]) or {}
    if isinstance(arguments, str):
        # OpenAI's files hold JSON text here, which a template would quote a second time.
        arguments = parse_structure(arguments, "has a tool call whose 'arguments'")
    elif findings.from_table and not exact:
        given_arguments, arguments = arguments, without_nulls(arguments)
        findings.nulls_removed += arguments != given_arguments
    others = {key: value for key, value in (call | function).items() if key not in ("function", "name", "arguments")}
    findings.leave("tool call", others, passed=True)
    return Call(call | {"function": function | {"arguments": arguments}}, trained)


def read_tools(given: Any, findings: Findings) -> list[dict[str, Any]]:
    """Read tool definitions in any format, also from JSON text."""
    exact = isinstance(given, str)
    tools = (parse_structure(given, "tools") if given.strip() else None) if exact else plain(given)
    if not tools:
        return []
    tools = without_nulls(tools) if findings.from_table and not exact else tools
    try:
        return list(_definitions(tools))
    except TypeError:
        raise ChatError(f"tools is {brief(given)}, not a list of function definitions") from None


def _definitions(tools: Any) -> Iterator[dict[str, Any]]:
    if not isinstance(tools, list | dict):
        raise TypeError
    for entry in tools if isinstance(tools, list) else [tools]:
        tool = parse_structure(entry, "tools") if isinstance(entry, str) else entry
        if not isinstance(tool, dict):
            raise TypeError
        if "function" in tool:
            yield tool
        elif "name" in tool and tool.get("type", "function") in ("function", "custom"):
            yield _as_function(_flat_function(tool))
        elif "type" in tool:
            yield tool  # One that the model's maker provides, such as a web search.
        else:
            rest = {key: value for key, value in present(tool).items() if key not in table.TOOL_SETTINGS}
            yield from _definitions(take(rest, table.TOOL_LIST_KEYS) or [])
            if rest:
                yield _as_function(rest) if "name" in rest else rest


def _flat_function(tool: dict[str, Any]) -> dict[str, Any]:
    fields = {key: value for key, value in tool.items() if key != "type" and key not in table.TOOL_SETTINGS}
    if not fields.keys() & table.PARAMETER_KEYS[1:] and "type" not in tool:
        return fields | {"parameters": _in_lower_case(fields["parameters"])} if "parameters" in fields else fields
    fields = present(fields)
    schema = take(fields, table.PARAMETER_KEYS)
    if isinstance(schema, dict) and schema.keys() == {"json"}:
        schema = schema["json"]
    # Templates print the keys in their order, and the makers' libraries each write another.
    usual = {"name": fields.get("name"), "description": fields.get("description"), "parameters": schema}
    return present(usual) | fields


def _in_lower_case(schema: Any) -> Any:
    """Put the types of a JSON Schema in lower case. Gemini writes them in capitals."""
    if isinstance(schema, dict):
        return {
            key: value.lower() if key == "type" and value in _SCHEMA_TYPES else _in_lower_case(value)
            for key, value in schema.items()
        }
    return [_in_lower_case(item) for item in schema] if isinstance(schema, list) else schema


def _as_function(definition: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": definition}
