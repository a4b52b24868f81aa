"""Tool calls and tool definitions, in the form of OpenAI's chats."""

import re
from collections.abc import Iterator
from typing import Any

from batchwright._engine.core.errors import brief
from batchwright._engine.text.chat.spellings import table
from batchwright._engine.text.chat.spellings.marks import take_marks
from batchwright._engine.text.chat.spellings.model import Call, Findings
from batchwright._engine.text.chat.spellings.values import parse_structure, plain, present, take, without_nulls
from batchwright._engine.text.chat.template import ChatError

_CALL_TAG = re.compile(r"</?tool_call>")
_SCHEMA_TYPES = ("STRING", "NUMBER", "INTEGER", "BOOLEAN", "ARRAY", "OBJECT", "NULL")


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
    """`given` is one call or a list, also as text."""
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
    """Gemini writes the types of JSON Schema in capitals."""
    if isinstance(schema, dict):
        return {
            key: value.lower() if key == "type" and value in _SCHEMA_TYPES else _in_lower_case(value)
            for key, value in schema.items()
        }
    return [_in_lower_case(item) for item in schema] if isinstance(schema, list) else schema


def _as_function(definition: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": definition}
