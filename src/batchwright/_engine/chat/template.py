"""Chat templates, rendered as `apply_chat_template` renders them but without importing transformers.

Nothing here knows any template. Its habits are learnt from *probes*: short conversations in which each text is a
*marker*, a number that no input can foresee.
"""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, meta, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from batchwright._engine.chat.formats import REASONING_FIELDS, ChatError, Message, text_parts
from batchwright._engine.tokenizer.encoder import shared_length
from batchwright._engine.tokenizer.reference import any_of

TAG = r"<[^<>\s]{1,48}>|\[[A-Z_/]{2,32}\]"
LEADING_TAG = re.compile(rf"\s*(?:{TAG})")
_ATOM = re.compile(rf"{TAG}|\w+")
# Digits survive trimming, JSON quoting and changes of case.
_SALT = str(10**17 + secrets.randbelow(9 * 10**17))
_MARKER = re.compile(rf"{_SALT}([01])(\d{{8}})")
_REASONING = frozenset(REASONING_FIELDS)


class ChatTemplate:
    """A compiled template. `variables` are the same for every conversation, and `now` is the date that it may print."""

    marks: frozenset[str] = frozenset()  # What `render` itself looks for in a message's text.

    def __init__(self, source: str, variables: Mapping[str, Any], now: datetime) -> None:
        self.source = source
        self._compiled = _compile(source)
        defaults = {**self._compiled.globals, "tools": None, "documents": None, "strftime_now": now.strftime}
        self._variables = {**defaults, **variables}
        # What the template may look for in a message, such as `</think>`. Markers must leave these in place.
        self.tag_texts = set(re.findall(rf"{TAG}|/(?:no_)?think\b", source)) | self.marks
        self.tags = any_of(self.tag_texts)

    def render(self, messages: list[Message], variables: Mapping[str, Any], *, prompt: bool = False) -> str:
        """Render the messages as they are. With `prompt`, end with the header of a new assistant turn."""
        given = {**self._variables, **variables, "add_generation_prompt": prompt}
        given["messages"] = [
            message if _REASONING.isdisjoint(message) else _with_reasoning(message) for message in messages
        ]
        compiled = self._compiled
        try:
            # `Template.render` would copy the variables twice more.
            return "".join(compiled.root_render_func(compiled.new_context(given, shared=True)))
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RenderError(f"the chat template refuses this conversation: {str(error)[:300]!r}") from None

    def render_fitted(
        self, messages: list[Message], variables: Mapping[str, Any], *, prompt: bool = False
    ) -> tuple[list[Message], str]:
        """The messages in the first spelling that the template takes, and their rendering."""
        messages = [self._fit_content(message) for message in messages]
        try:
            return messages, self.render(messages, variables, prompt=prompt)
        except RenderError:
            if not (calls := sum(len(message.get("tool_calls", ())) for message in messages)):
                raise
        # Some templates need content beside a tool call, and some need its arguments as JSON text.
        filled = [self._fit_content({"content": ""} | message) for message in messages]
        errors = []
        for spelling in (filled, *([_with_text_arguments(m) for m in each] for each in (messages, filled))):
            try:
                return spelling, self.render(spelling, variables, prompt=prompt)
            except RenderError as error:
                errors.append(error)
        raise errors[0] if "tool_calls" in self.source else ToolCallError(calls)

    def _fit_content(self, message: Message) -> Message:
        """The message with its content as text or as parts, whichever the template reads."""
        content = message.get("content")
        if isinstance(content, list) and not (self.needs_parts or message["role"] in self._roles_with_parts):
            return message | {"content": "".join(part["text"] for part in content)}
        return message | {"content": text_parts(content)} if self.needs_parts and isinstance(content, str) else message

    def probe(self, messages: list[Message], variables: Mapping[str, Any], *, prompt: bool = False) -> Marked:
        """Render a conversation that holds markers. One that the template refuses gives a rendering without any."""
        try:
            return Marked.parse(self.render(messages, variables, prompt=prompt))
        except RenderError:
            return Marked("", [], [])

    def probe_message(self, role: str, number: int) -> Message:
        return {"role": role, "content": text_parts(marker(number)) if self.needs_parts else marker(number)}

    @cached_property
    def needs_parts(self) -> bool:
        """Whether it reads content only as a list of parts."""
        return not self._prints("user", marker(0)) and self._prints("user", text_parts(marker(0)))

    @cached_property
    def _roles_with_parts(self) -> set[str]:
        parts = text_parts(marker(0), marker(1))
        return {role for role in ("system", "user", "assistant") if self._prints(role, parts)}

    def _prints(self, role: str, content: Any) -> bool:
        """Whether the template prints the texts of this content, rather than nothing or a list."""
        roles = ("system", "user", "assistant") if role == "system" else ("user", "assistant")
        is_text = isinstance(content, str)
        for other in ["x"] if is_text else [text_parts("x"), "x"]:
            marked = self.probe([{"role": each, "content": content if each == role else other} for each in roles], {})
            if len(set(marked.numbers)) == (1 if is_text else len(content)):
                return not marked.gap(0).endswith(("'text': '", '"text": "'))
        return False

    @cached_property
    def ending(self) -> Ending:
        """How it ends a reply that another turn follows, as a plain conversation shows."""
        chat = [self.probe_message(role, number) for number, role in enumerate(("user", "assistant") * 2)]
        whole = self.probe(chat, {})
        opening, header, gap, last = (whole.between(*pair) for pair in ((None, 0), (0, 1), (1, 2), (3, None)))
        if opening is None or header is None or gap is None or last is None:
            last = self.probe(chat[:2], {}).between(1)  # The template takes only one exchange, if any.
            return Ending((last or "").strip(), closes_nothing=last is not None and not last.strip(" "))
        if last.strip() and gap.startswith(last.rstrip()):
            return Ending(last.strip(), opening)
        # The last turn ends in its own way. The others end like it, or like a user's turn, up to the next header.
        closer = gap[: max(shared_start(gap, last), shared_start(gap, self.probe(chat[:1], {}).between(0)))].strip()
        atoms = _ATOM.findall(closer)
        if len(atoms) > 1 and atoms[-1] in _ATOM.findall(opening)[:2]:
            closer = closer.removesuffix(atoms[-1]).strip()
        if not closer and (tag := LEADING_TAG.match(gap)) and tag[0].strip() not in opening:
            closer = tag[0].strip()
        rest = last.strip().removeprefix(closer).strip()
        trailer = rest if header.rstrip().endswith(rest) else ""
        return Ending(closer, opening, trailer, closes_nothing=not last.strip(" "))


@dataclass(frozen=True)
class Ending:
    """`closer` ends a reply, `opening` precedes the first message, and `trailer` is a header that ends every text.

    A template `closes_nothing` if only spaces follow the last reply. A model can stop at a newline, but not at those.
    """

    closer: str
    opening: str = ""
    trailer: str = ""
    closes_nothing: bool = False

    @cached_property
    def opening_tags(self) -> tuple[str, ...]:
        """A BOS and the first header's tag, as a rule."""
        return tuple(re.findall(TAG, self.opening)[:2])

    @cached_property
    def closing_tags(self) -> tuple[str, ...]:
        return tuple(re.findall(TAG, self.closer))


@dataclass(frozen=True)
class Marked:
    """A rendering with its markers taken out: marker `numbers[i]` stood at `places[i]` in `text`."""

    text: str
    numbers: list[int]
    places: list[int]

    @classmethod
    def parse(cls, rendering: str) -> Marked:
        """Take the markers out. One in a function's name counts only once, since the tool's answer may quote it."""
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


class RenderError(ChatError):
    """The template raised."""


class ToolCallError(ChatError):
    """The template leaves out tool calls. Training on that would teach a model to say nothing in their place."""

    def __init__(self, calls: int) -> None:
        super().__init__(
            "the chat template does not render this conversation's tool calls. "
            "Give a chat_template that has tools, such as Qwen2.5's"
        )
        self.calls = calls


def marker(number: int, *, in_name: bool = False) -> str:
    return f"{_SALT}{int(in_name)}{number:08}"


def shared_start(text: str, other: str | None) -> int:
    """The length of the common prefix, which never ends inside a tag or word in which the two differ."""
    length = shared_length(text, other or "")
    if length < min(len(text), len(other or "")):
        for atom in _ATOM.finditer(text, max(length - 64, 0)):
            if atom.end() > length:
                return min(atom.start(), length)
    return length


def _with_text_arguments(message: Message) -> Message:
    calls = [
        call
        | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _with_reasoning(message: Message) -> Message:
    reasoning = next(message[name] for name in REASONING_FIELDS if name in message)
    return {"thinking": reasoning, **message, "reasoning_content": reasoning}


# Jinja, set up as transformers sets it up.


@cache
def variables_read(source: str) -> frozenset[str]:
    """The variables that a template reads. Raises a `TemplateError` if it does not compile."""
    _compile(source)
    return frozenset(meta.find_undeclared_variables(_environment().parse(source)))


@cache
def _compile(source: str) -> Template:
    template = _environment().from_string(source)
    template.globals = dict(template.globals)  # Every rendering copies them, which is slow for a ChainMap.
    return template


@cache
def _environment() -> ImmutableSandboxedEnvironment:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise_exception, dict=_DictMaker(), namespace=_PublicNamespace)
    return environment


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, which spends most of a rendering on deciding the same few look-ups again."""

    _DICT_ATTRIBUTES = frozenset(dir(dict))
    _LOOP_COUNTERS = frozenset({"first", "last", "index", "index0", "revindex", "revindex0", "length"})

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._allowed: set[tuple[type, str]] = set()

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in self._DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in self._LOOP_COUNTERS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if (type(obj), attr) in self._allowed:
            return True
        is_safe = super().is_safe_attribute(obj, attr, value)
        # For these types the answer depends on the name alone.
        if is_safe and type(obj) in (LoopContext, _PublicNamespace, str, dict, list):
            self._allowed.add((type(obj), attr))
        return is_safe


class _GenerationTag(Extension):
    """Renders the body of `{% generation %}`. Turns are found alike with and without the tag."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _DictMaker:
    """Stands for `dict`, whose class would hand a template, which may come from anyone, its mutating methods."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **items: Any) -> dict[Any, Any]:
        return dict(*args, **items)


class _PublicNamespace(Namespace):
    """A namespace without private names. A template that could set `__html__` would have Python call its value."""

    def __init__(self, /, *args: Any, **items: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*args, **items).items():
            _PublicNamespace.__setitem__(self, name, value)

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name!r}")
        Namespace.__setitem__(self, name, value)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
