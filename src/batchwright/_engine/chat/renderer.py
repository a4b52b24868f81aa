"""A conversation to its text, with the characters that the assistant wrote and those of any excerpt of a message."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from batchwright._engine.chat.assistant_mask import (
    Ending,
    Marked,
    Prober,
    Scaffold,
    Skeleton,
    SpanError,
    TurnFinder,
    marker,
    omissions,
    tags_in,
)
from batchwright._engine.chat.formats import ChatError, Message
from batchwright._engine.chat.messages import Conversation, Excerpt
from batchwright._engine.chat.template import ChatTemplate, RenderError, variables_read
from batchwright._engine.core.counters import Count
from batchwright._engine.tokenizer.encoder import CharacterSpan
from batchwright._engine.tokenizer.reference import any_of

_CACHED_CHARACTERS = 1 << 23

# What gets markers, of a text from a start to an end, given the tags that the template looks for.
Narrowing = Callable[[str, int, int, re.Pattern[str]], Iterator[CharacterSpan]]


class Rendered(NamedTuple):
    """`counts` holds what the template left out, and `glue` the pieces of `text` that no message's text is in."""

    text: str
    spans: list[CharacterSpan]
    counts: Mapping[Count, int]
    glue: list[str]


class Renderer:
    """The text is always one rendering of the whole conversation. Other renderings only find places in it."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self.tag_texts = tags_in(template.source) | template.marks
        self.tags = any_of(self.tag_texts)
        self.reads_tools = "tools" in variables_read(template.source)
        self._needs_parts = not self._shows("user", marker(0)) and self._shows("user", _parts(marker(0)))
        self._probe = Prober(template, self._needs_parts)
        self._scaffolds: dict[Hashable, Scaffold] = {}
        self._cached = 0

    def render(self, conversation: Conversation, *, everything: bool = False, prompt: bool = False) -> Rendered:
        """With `everything` the whole text is one span, and no turn is looked for. A `prompt` needs that too."""
        variables = conversation.variables
        messages, text = self._text([self._fit(message) for message in conversation.messages], variables, prompt)
        if everything:
            skeleton = Skeleton(messages, self.tags)
            marked = self._probe(skeleton.messages, variables)
            rendered = Rendered(text, [(0, len(text))], +omissions(skeleton, marked) if marked.numbers else {}, [text])
        else:
            rendered = self._locate(messages, conversation, text)
        if calls := rendered.counts.get(Count.UNRENDERED_TOOL_CALLS):
            raise ToolCallError(calls)
        return rendered

    def text(self, conversation: Conversation, *, prompt: bool = False) -> str:
        return self._text([self._fit(message) for message in conversation.messages], conversation.variables, prompt)[1]

    def render_plain(self, conversation: Conversation, texts: list[str]) -> Rendered | None:
        """What `render` gives for a plain conversation whose `texts` hold none of `tags`, or None.

        Its skeleton follows from its roles and whitespace, so need not be built. The check is the same.
        """
        cores, messages = [text.strip() for text in texts], conversation.messages
        if self._needs_parts or not all(cores):
            return None
        edges = () if cores == texts else [text.partition(core)[::2] for text, core in zip(texts, cores, strict=True)]
        key = (*[message["role"] for message in messages], *conversation.trained, *edges)
        try:
            if (scaffold := self._scaffolds.get(key)) is None:
                scaffold = self._scaffold(Skeleton(messages, self.tags), conversation)
                self._cache(key, scaffold, len(repr(key)))
            text = self._template.render(messages, {})
        except ChatError:
            return None
        spans = scaffold.fill(cores, text)
        return None if spans is None else Rendered(text, spans, scaffold.counts, scaffold.glue)

    def mentions(self, key: str) -> bool:
        return key in self._template.source

    def _locate(self, messages: list[Message], conversation: Conversation, text: str) -> Rendered:
        try:
            return self._locate_by(messages, conversation, text, only_assistant=False)
        except SpanError:
            # The template may act on what the other turns say, as with a switch in the system prompt.
            return self._locate_by(messages, conversation, text, only_assistant=True)

    def _locate_by(
        self, messages: list[Message], conversation: Conversation, text: str, *, only_assistant: bool
    ) -> Rendered:
        skeleton = Skeleton(messages, self.tags, only_assistant=only_assistant)
        scaffold = self._scaffold(skeleton, conversation)
        spans, glue = scaffold.fill([said for _, _, said in skeleton.marks], text), scaffold.glue
        if spans is None and Count.UNRENDERED_TOOL_CALLS not in scaffold.counts:
            bracketed = Skeleton(messages, self.tags, only_assistant=only_assistant, bracket=True)
            spans, glue = scaffold.align(self._probe(bracketed.messages, conversation.variables), text)
        return Rendered(text, spans or [], scaffold.counts, glue)

    def _scaffold(self, skeleton: Skeleton, conversation: Conversation) -> Scaffold:
        variables = conversation.variables
        key = repr((skeleton.messages, [not text for _, _, text in skeleton.marks], conversation.trained, variables))
        if (scaffold := self._scaffolds.get(key)) is None:
            calls = {number for number, (_, kind, _) in enumerate(skeleton.marks) if kind == "call"}
            try:
                marked = Marked.parse(self._template.render(skeleton.messages, variables))
            except RenderError:
                raise SpanError("the template accepts only certain texts") from None
            finder = TurnFinder(self._probe, self.ending, skeleton, marked, variables)
            trained = conversation.trained if calls <= set(marked.numbers) else []
            if trained and not any(
                skeleton.messages[skeleton.marks[n][0]]["role"] == "assistant" for n in marked.numbers
            ):
                raise SpanError("the template prints none of the replies")
            scaffold = Scaffold.of(skeleton, marked, finder.runs(trained))
            self._cache(key, scaffold, len(key) + len(marked.text))
        return scaffold

    def _cache(self, key: Hashable, scaffold: Scaffold, size: int) -> None:
        self._cached += size
        if self._cached > _CACHED_CHARACTERS:
            self._scaffolds, self._cached = {}, 0
        self._scaffolds[key] = scaffold

    @cached_property
    def ending(self) -> Ending:
        return Ending.learn(self._probe)

    def _text(self, messages: list[Message], variables: Mapping[str, Any], prompt: bool) -> tuple[list[Message], str]:
        """The first spelling of the messages that the template takes, and its rendering."""
        try:
            return messages, self._template.render(messages, variables, prompt=prompt)
        except RenderError:
            if not (calls := sum(len(message.get("tool_calls", ())) for message in messages)):
                raise
        # Some templates need content beside a tool call, and some need its arguments as JSON text.
        filled = [self._fit({"content": ""} | message) for message in messages]
        errors = []
        for spelling in (filled, *([_with_text_arguments(m) for m in each] for each in (messages, filled))):
            try:
                return spelling, self._template.render(spelling, variables, prompt=prompt)
            except RenderError as error:
                errors.append(error)
        raise errors[0] if "tool_calls" in self._template.source else ToolCallError(calls)

    def _fit(self, message: Message) -> Message:
        """Content as text or as parts, whichever the template reads."""
        content = message.get("content")
        if isinstance(content, list) and not (self._needs_parts or message["role"] in self._roles_with_parts):
            return message | {"content": "".join(part["text"] for part in content)}
        return message | {"content": _parts(content)} if self._needs_parts and isinstance(content, str) else message

    @cached_property
    def _roles_with_parts(self) -> set[str]:
        return {role for role in ("system", "user", "assistant") if self._shows(role, _parts(marker(0), marker(1)))}

    def _shows(self, role: str, content: Any) -> bool:
        """Whether the template prints the texts of this content, rather than nothing or a list."""
        other = "x" if isinstance(content, str) else _parts("x")
        roles = ("system", "user", "assistant") if role == "system" else ("user", "assistant")
        chat = [{"role": each, "content": content if each == role else other} for each in roles]
        for candidate in (
            chat,
            [message if message["role"] == role else message | {"content": "x"} for message in chat],
        ):
            marked = Prober(self._template, False)(candidate, {})
            if len(set(marked.numbers)) == (1 if isinstance(content, str) else len(content)):
                return not marked.gap(0).endswith(("'text': '", '"text": "'))
        return False


class ToolCallError(ChatError):
    """Training on such a turn would teach a model to say nothing where it should call a tool."""

    def __init__(self, calls: int) -> None:
        super().__init__(
            "the chat template does not render this conversation's tool calls. "
            "Give a chat_template that has tools, such as Qwen2.5's"
        )
        self.calls = calls


def _parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _with_text_arguments(message: Message) -> Message:
    calls = [
        call
        | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def locate(
    excerpts: list[Excerpt],
    conversation: Conversation,
    text: str,
    render: Callable[[Conversation], str],
    tags: re.Pattern[str],
) -> list[CharacterSpan]:
    """Where the excerpts are in `text`, which is what `render` gives. What the template leaves out has no span.

    Markers go around each excerpt. They must change nothing else, so they move inside what the template trims.
    """
    if not excerpts:
        return []
    for narrow in (_whole, _inside_edges, _stripped, _between_tags):
        try:
            marked = Marked.parse(render(_with_markers(conversation, excerpts, narrow, tags)))
        except RenderError:
            continue
        if marked.text == text and marked.numbers[::2] == marked.numbers[1::2]:
            return list(zip(marked.places[::2], marked.places[1::2], strict=True))
    raise ChatError(f"the chat template rewrites message {excerpts[0].message + 1}, so a part of it cannot be marked")


def without(spans: list[CharacterSpan], holes: list[CharacterSpan]) -> list[CharacterSpan]:
    for low, high in holes:
        halves = [half for start, end in spans for half in ((start, min(end, low)), (max(start, high), end))]
        spans = [(start, end) for start, end in halves if start < end]
    return spans


def _with_markers(
    conversation: Conversation, excerpts: list[Excerpt], narrow: Narrowing, tags: re.Pattern[str]
) -> Conversation:
    messages, wanted = list(conversation.messages), dict[tuple[int, str], list[CharacterSpan]]()
    for excerpt in sorted(excerpts):
        spans = wanted.setdefault((excerpt.message, excerpt.key), [])
        if spans and excerpt.start <= spans[-1][1]:
            spans[-1] = (spans[-1][0], max(spans[-1][1], excerpt.end))
        else:
            spans.append((excerpt.start, excerpt.end))
    for (index, key), spans in wanted.items():
        content, offset, texts = messages[index][key], 0, []
        for text in [content] if isinstance(content, str) else [part["text"] for part in content]:
            within = [(max(start - offset, 0), min(end - offset, len(text))) for start, end in spans]
            texts.append(_bracketed(text, [span for a, b in within if a < b for span in narrow(text, a, b, tags)]))
            offset += len(text)
        parts = [{"type": "text", "text": text} for text in texts]
        messages[index] = messages[index] | {key: texts[0] if isinstance(content, str) else parts}
    return replace(conversation, messages=messages)


def _bracketed(text: str, spans: list[CharacterSpan]) -> str:
    pieces, done = [], 0
    for start, end in spans:
        if start < end:
            sign = marker(start)
            pieces += [text[done:start], sign, text[start:end], sign]
            done = end
    return "".join(pieces) + text[done:]


def _whole(text: str, start: int, end: int, tags: re.Pattern[str]) -> Iterator[CharacterSpan]:
    yield start, end


def _inside_edges(text: str, start: int, end: int, tags: re.Pattern[str]) -> Iterator[CharacterSpan]:
    yield max(start, len(text) - len(text.lstrip())), min(end, len(text.rstrip()))


def _stripped(text: str, start: int, end: int, tags: re.Pattern[str]) -> Iterator[CharacterSpan]:
    yield end - len(text[start:end].lstrip()), start + len(text[start:end].rstrip())


def _between_tags(text: str, start: int, end: int, tags: re.Pattern[str]) -> Iterator[CharacterSpan]:
    for tag in tags.finditer(text, start, end):
        yield from _stripped(text, start, tag.start(), tags)
        start = tag.end()
    yield from _stripped(text, start, end, tags)
