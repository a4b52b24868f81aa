"""From the ways in which files spell messages and tools to the one that chat templates read."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from batchwright._engine.core.errors import brief
from batchwright._engine.text.chat.template import REASONING_FIELDS, ChatError, Message

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython", "environment")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")
_TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass(slots=True)
class Conversation:
    """`trained` holds the indices of the turns that are targets, and `variables` the tools and the like."""

    messages: list[Message] = field(default_factory=list)
    trained: list[int] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)
    # A table gives each object the keys of all others, as nulls. A user's turn with null tool calls betrays an
    # export of one, and only there is a null argument not meant.
    from_table: bool = False
    nulls_removed: int = 0

    def say(self, role: str, text: str, *, trained: bool = False) -> None:
        if trained:
            self.trained.append(len(self.messages))
        self.messages.append({"role": role, "content": text})

    def extend(self, given: list[Any], *, trained: bool = True) -> None:
        """Append messages in OpenAI's or ShareGPT's form."""
        for raw in given:
            if type(raw) is dict and len(raw) == 2:
                role, content = raw.get("role"), raw.get("content")
                if type(content) is str and role in ("user", "assistant", "system"):
                    self.say(role, content, trained=trained and role == "assistant")
                    continue
            try:
                message, weight = self._read(plain(raw))
            except ChatError as error:
                raise ChatError(f"message {len(self.messages) + 1} {error}") from None
            if trained and weight and message["role"] == "assistant":
                self.trained.append(len(self.messages))
            self.messages.append(message)

    def set_tools(self, given: Any) -> None:
        exact = isinstance(given, str)
        tools = (parse_json(given, "tools") if given.strip() else None) if exact else plain(given)
        if not tools:
            return
        tools = [tools] if isinstance(tools, dict) else tools
        tools = _without_nulls(tools) if self.from_table and not exact else tools
        if isinstance(tools, list):
            tools = [parse_json(tool, "tools") if isinstance(tool, str) else tool for tool in tools]
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            raise ChatError(f"tools is {brief(given)}, not a list of function definitions")
        self.variables["tools"] = [t if "type" in t or "function" in t else _as_function(t) for t in tools]

    def _read(self, raw: Any) -> tuple[Message, bool]:
        if not isinstance(raw, dict):
            raise ChatError(f"is {brief(raw)}, not an object with a role and content")
        message = {key: value for key, value in raw.items() if value is not None}
        speaker, content = message.pop("role", None), message.pop("content", None)
        speaker = message.pop("from", None) if speaker is None else speaker
        content = message.pop("value", None) if content is None else content
        name = str(speaker).strip().lower()
        if name in _CALL_ROLES:
            name, message["tool_calls"], content = "assistant", content or "", None
        if name not in _ROLES:
            raise ChatError(f"has the role {brief(speaker)}; use 'system', 'user', 'assistant' or 'tool'")
        role = _ROLES[name]
        self.from_table |= role != "assistant" and raw.get("tool_calls", ()) is None
        weight = message.pop("weight", 1)
        if weight not in (0, 1):
            raise ChatError(f"has the weight {brief(weight)}; use 0 or 1")
        if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
            message["tool_calls"] = self._calls(calls)
        if content is not None:
            message["content"] = _content(content, role)
        elif not ({"content", "value"} & raw.keys() or {"tool_calls", *REASONING_FIELDS} & message.keys()):
            raise ChatError(f"has no 'content'; its keys are {brief(list(raw))}")
        elif "tool_calls" not in message:
            message["content"] = ""
        return {"role": role, **message}, bool(weight)

    def _calls(self, given: Any) -> list[dict[str, Any]]:
        exact = isinstance(given, str)
        listed = parse_json(given, "has a tool call that") if exact else given
        calls = []
        for raw in listed if isinstance(listed, list) else [listed]:
            call = {key: value for key, value in raw.items() if value is not None} if isinstance(raw, dict) else {}
            if "function" not in call:
                call = ({"id": call.pop("id")} if "id" in call else {}) | _as_function(call)
            function = call["function"]
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise ChatError(f"has the tool call {brief(raw)}, which names no function")
            function = dict(function)
            arguments = function.get("arguments") or function.pop("parameters", None) or {}
            if isinstance(arguments, str):
                # OpenAI's files hold JSON text here, which a template would quote a second time.
                arguments = parse_json(arguments, "has a tool call whose 'arguments'")
            elif self.from_table and not exact:
                given_arguments, arguments = arguments, _without_nulls(arguments)
                self.nulls_removed += arguments != given_arguments
            calls.append(call | {"function": function | {"arguments": arguments}})
        return calls


def _as_function(definition: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": definition}


def _content(content: Any, role: str) -> str | list[dict[str, str]]:
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    texts = [_text_of(part) for part in parts]
    if None not in texts:
        return [{"type": "text", "text": text or ""} for text in texts] or ""
    if role == "tool":
        return json.dumps(content, ensure_ascii=False)
    raise ChatError(f"holds {brief(parts[texts.index(None)])}, which is not text")


def _text_of(part: Any) -> str | None:
    if isinstance(part, dict) and part.get("type", "text") in _TEXT_PARTS:
        part = part.get("text")
    return part if isinstance(part, str) else None


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def parse_json(text: str, subject: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ChatError(f"{subject} is {brief(text)}, which is not JSON ({error})") from None


def plain(value: Any) -> Any:
    """`value` in JSON's types. A template must not be handed objects, whose methods it could call."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise ChatError(f"holds the bytes {brief(value)}, which are not UTF-8") from None
    for method in ("tolist", "model_dump"):
        if hasattr(value, method):
            return plain(getattr(value, method)())
    return str.__str__(value) if isinstance(value, str) else str(value)


def strings_in(value: Any) -> Iterator[str]:
    """Keys too."""
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            if isinstance(item, str):
                yield item
            else:
                yield from strings_in(item)


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
