"""What each chat format calls the pieces of a conversation, and the `Turn` into which all are read.

A new format is new entries in these tables. Where several keys are listed for one thing, the first that is filled is
read, and the others are reported.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from batchwright._engine.core.counters import Place
from batchwright._engine.core.errors import brief
from batchwright._engine.core.unused import FORBIDS, PERMITS, WEIGHTS, as_truth, stem

Message = dict[str, Any]
# In order of precedence. Templates read the first or the second.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
SPEAKER_KEYS = ("role", "from", "speaker", "sender", "author", "type")
CONTENT_KEYS = ("content", "value", "parts", "text", "message", "refusal")
CALLS_KEYS = ("tool_calls", "function_call")

ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython", "environment")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "chatbot", "model", "ai", "aimessagechunk"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "tool_result"), "tool"),
}
# LLaMA-Factory and ms-swift: the content is a call, which belongs to the reply before it.
CALL_ROLES = ("function_call", "tool_call")
# One object for a question and its answer, as in ms-swift and XTuner.
EXCHANGE_KEYS = (
    ("human", "assistant"),
    ("human", "gpt"),
    ("user", "assistant"),
    ("user", "bot"),
    ("input", "output"),
    ("query", "response"),
    ("prompt", "response"),
    ("question", "answer"),
)
# LangChain puts a message's fields under the first two, and those of the model's maker under the third.
ENVELOPE_KEYS = ("data", "kwargs")
MAKERS_FIELDS = "additional_kwargs"
# A whole request in one cell, as in OpenAI's preference files.
REQUEST_KEYS = {
    "messages": ("messages", "contents"),
    "system": ("system", "systemInstruction", "system_instruction"),
    "tools": ("tools", "functions", "toolConfig"),
}


class Part(Enum):
    TEXT = auto()
    REASONING = auto()
    CALL = auto()
    RESULT = auto()
    # Encrypted reasoning and instructions to a cache.
    OPAQUE = auto()


# Parts that name their `type`: OpenAI, Anthropic, LangChain and LLaMA-Factory.
PART_TYPES = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal", "summary_text", "reasoning_text"), Part.TEXT),
    **dict.fromkeys(("thinking", "reasoning"), Part.REASONING),
    **dict.fromkeys(("tool_use", "tool_call", "function_call"), Part.CALL),
    **dict.fromkeys(("tool_result", "tool_response", "function_call_output"), Part.RESULT),
    "redacted_thinking": Part.OPAQUE,
}
# Parts that are known by the key which holds them: Gemini and Bedrock.
PART_KEYS = {
    "text": Part.TEXT,
    "reasoningContent": Part.REASONING,
    **dict.fromkeys(("functionCall", "function_call", "toolUse"), Part.CALL),
    **dict.fromkeys(("functionResponse", "function_response", "toolResult"), Part.RESULT),
    "cachePoint": Part.OPAQUE,
}
MEDIA = frozenset(
    {"image", "image_url", "input_image", "audio", "input_audio", "video", "document", "file", "input_file"}
    | {"inlineData", "inline_data", "fileData", "file_data"}
)
TEXT_KEYS = ("text", "value", "content", "refusal")
REASONING_KEYS = ("thinking", "reasoning", "reasoningText", "text", "value", "content", "summary")
RESULT_KEYS = ("content", "output", "response", "value")
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
CALL_ID_KEYS = ("call_id", "tool_call_id", "tool_use_id", "toolUseId", "id")

# What holds tool definitions, and what holds the schema of one's arguments.
TOOL_LIST_KEYS = ("tools", "functionDeclarations", "function_declarations", "toolSpec")
PARAMETER_KEYS = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
TOOL_SETTINGS = frozenset(
    {"cachePoint", "cache_control", "toolChoice", "functionCallingConfig", "function_calling_config"}
)

# Axolotl's marks on ranges of characters. Those on a whole message or part are in `core.unused`.
RANGE_MARKS = ("train_detail", "training_detail")
_MARKS = PERMITS | WEIGHTS | FORBIDS

# The bookkeeping of the makers' interfaces, which carries nothing for training.
BOOKKEEPING = frozenset(
    {"type", "id", "index", "lc", "tool_call_id", "call_id", "status", "model", "example", "caller"}
    | {"signature", "thoughtSignature", "thought_signature", "encrypted_content", "cache_control", "cachePoint"}
    | {"usage", "usage_metadata", "response_metadata", "logprobs", "stop_reason", "stop_sequence", "finish_reason"}
    | {"parallel_tool_calls", "tool_choice", "tool_call_chunks"}
)

# Python's literals.
_TOKEN = re.compile(
    r"""[\s,]*+(
        '(?:[^'\\]++|\\.)*+' | "(?:[^"\\]++|\\.)*+"
        | (?<![\w.])[-+]?\d++(?:\.\d*+)?(?:e[-+]?\d++)?
        | dtype=(?:\w++|'[^']*+') | (?:array|np\.\w++)\( | \w++ | \S
    )""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)", re.DOTALL)
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", "'": "'", '"': '"'}
_WORDS = {"None": None, "nan": None, "True": True, "False": False}
_DEEPEST = 100


class ChatError(ValueError):
    """A conversation that cannot become a document. The text is the reason to reject its record."""


@dataclass(slots=True)
class Turn:
    """One message, as it was read from any format. `others` are the keys that the template gets as they are.

    Some formats give each call, or the reasoning, a message of its own. That is a `fragment` of a reply.
    """

    role: str
    trained: bool = True
    texts: list[Piece] = field(default_factory=list)
    reasoning: list[Piece] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    others: dict[str, Any] = field(default_factory=dict)
    in_parts: bool = False
    fragment: bool = False

    def is_continued_by(self, later: Turn) -> bool:
        if not self.role == later.role == "assistant":
            return False
        only_reasoned = self.fragment and not (self.texts or self.calls)
        return only_reasoned or later.fragment

    def marks(self) -> set[bool]:
        """Whether each text and call is a target."""
        marks = {piece.trained for piece in (*self.texts, *self.reasoning) if piece.text}
        return marks | {call.trained for call in self.calls}

    def mark_reasoning(self) -> None:
        """Turn reasoning that came under a key into a piece, so that it keeps this turn's mark beside others."""
        name = next((name for name in REASONING_FIELDS if self.others.get(name)), None)
        if name and isinstance(self.others[name], str):
            self.reasoning = [Piece(self.others.pop(name), self.trained)]

    def absorb(self, later: Turn) -> None:
        """Join a later fragment of the same reply to this one."""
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
            message["content"] = text_parts(*map("".join, parts))
        elif parts or not self.calls:
            message["content"] = "".join(piece.text for piece in self.texts)
        return message


class Piece(NamedTuple):
    """A stretch of text. One that `continues` belongs to the same part as the one before it."""

    text: str
    trained: bool
    continues: bool = False


class Call(NamedTuple):
    fields: dict[str, Any]
    trained: bool


def _joined(first: list[Piece], second: list[Piece]) -> list[Piece]:
    if not (second and any(piece.text for piece in first)):
        return second or first
    return [*first, second[0]._replace(text="\n\n" + second[0].text, continues=True), *second[1:]]


@dataclass(slots=True)
class Findings:
    """What reading a conversation left over or removed."""

    leftovers: list[Leftover] = field(default_factory=list)
    # A table gives each object the keys of all others, as nulls. A text with null tool calls betrays an export of
    # one, and only there is a null argument not meant.
    from_table: bool = False
    nulls_removed: int = 0

    def leave(self, place: Place, fields: dict[str, Any], *, passed: bool = False) -> None:
        for key, value in fields.items():
            if key not in BOOKKEEPING and not is_empty(value):
                self.leftovers.append(Leftover(place, key, value, passed))


class Leftover(NamedTuple):
    """A key that reading did not use. One that is `passed` goes to the template, which still may."""

    place: Place
    key: str
    value: Any
    passed: bool = False


def take_marks(fields: dict[str, Any], *, default: bool, is_reply: bool = True) -> bool:
    """Whether to train, by the marks in `fields`. Those that are obeyed are removed, and so not reported.

    A weight such as 0.5 is no mark, and stays. Only replies are targets.
    """
    verdicts = []
    for key in [key for key in fields if stem(key) in _MARKS]:
        truth = as_truth(fields[key])
        if truth is None and key == "weight" and not isinstance(fields[key], int | float):
            raise ChatError(f"has the weight {brief(fields[key])}; give a number")
        if truth is not None:
            verdicts.append(truth != (stem(key) in FORBIDS))
            if is_reply or not verdicts[-1] or key == "weight":
                del fields[key]
    return all(verdicts) if verdicts else default


def split_by_ranges(text: str, ranges: Any) -> list[Piece]:
    """Cut a text by Axolotl's ranges, each a first and last character and a mark. What lies in none is no target."""
    pieces, done = [], 0
    for start, end, trained in sorted(map(_read_range, ranges if isinstance(ranges, list) else [ranges])):
        if not done <= start < end:
            raise ChatError(f"has the ranges {brief(ranges)}, which overlap or run backwards")
        pieces += [Piece(text[done:start], False, continues=True), Piece(text[start:end], trained, continues=True)]
        done = end
    return [*pieces, Piece(text[done:], False, continues=True)]


def _read_range(given: Any) -> tuple[int, int, bool]:
    fields = dict(given) if isinstance(given, dict) else {}
    first, last = fields.get("begin_offset"), fields.get("end_offset")
    if type(first) is not int or type(last) is not int:
        raise ChatError(f"has the range {brief(given)}; give whole numbers as 'begin_offset' and 'end_offset'")
    return first, last + 1, take_marks(fields, default=False)


def take(fields: dict[str, Any], keys: Iterable[str]) -> Any:
    """Remove and return the first of `keys` that is filled, or else the first that is there."""
    found = [key for key in keys if key in fields]
    return fields.pop(next((key for key in found if not is_empty(fields[key])), found[0])) if found else None


def present(fields: dict[str, Any]) -> dict[str, Any]:
    """A copy without the nulls, which count as absent."""
    return {key: value for key, value in fields.items() if value is not None}


def text_parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def is_empty(value: Any) -> bool:
    return value is None or value in ("", [], {})


def plain(value: Any) -> Any:
    """Convert a value to JSON's types. A template must not be handed objects, whose methods it could call."""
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


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def strings_in(value: Any) -> Iterator[str]:
    """Every string in a JSON value, keys included."""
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


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def parse_structure(text: str, subject: str) -> Any:
    """Parse JSON, or a list or dict as Python prints it. A `ChatError` begins with `subject`."""
    try:
        return json.loads(text)
    except RecursionError:
        raise ChatError(f"{subject} is nested too deeply") from None
    except ValueError as error:
        reason = f"{subject} is {brief(text)}, which is not JSON ({error})"
    try:
        if text.lstrip().startswith(("[", "{")):
            return parse_python(text)
    except ValueError:
        pass
    raise ChatError(reason)


def parse_python(text: str) -> Any:
    """A list or dict as Python prints it, as pandas writes one to CSV. Raises a ValueError, and runs nothing.

    `ast.literal_eval` does not do: NumPy prints a list without commas, and a nested one as `array([...])`.
    """
    tokens = _tokens(text)
    value = _value(next(tokens, ""), tokens, 0)
    if next(tokens, None) is not None:
        raise ValueError("more follows the value")
    return value


def _tokens(text: str) -> Iterator[str]:
    place = 0
    while found := _TOKEN.match(text, place):
        place = found.end()
        if not found[1].startswith("dtype="):
            yield found[1]


def _value(token: str, tokens: Iterator[str], depth: int) -> Any:
    if depth > _DEEPEST:
        raise ValueError("it is nested too deeply")
    if len(token) > 1 and token[0] in "'\"":
        return _ESCAPE.sub(_unescape, token[1:-1])
    if token in _WORDS:
        return _WORDS[token]
    if token == "{":
        return dict(_entries(tokens, depth + 1))
    if token in ("[", "("):
        return [_value(each, tokens, depth + 1) for each in _until("]" if token == "[" else ")", tokens)]
    if token.endswith("("):
        [wrapped] = (_value(each, tokens, depth + 1) for each in _until(")", tokens))
        return wrapped
    return int(token) if token.lstrip("+-").isdecimal() else float(token)


def _entries(tokens: Iterator[str], depth: int) -> Iterator[tuple[str, Any]]:
    for token in _until("}", tokens):
        key = _value(token, tokens, depth)
        if next(tokens, "") != ":":
            raise ValueError("a key has no value")
        yield str(key), _value(next(tokens, ""), tokens, depth)


def _until(closer: str, tokens: Iterator[str]) -> Iterator[str]:
    for token in tokens:
        if token == closer:
            return
        yield token
    raise ValueError(f"{closer} is missing")


def _unescape(found: re.Match[str]) -> str:
    code = found[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, found[0])
