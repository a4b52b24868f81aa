"""Conversations to ids and loss masks, with a check that the template loses nothing that matters."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from batchwright._engine.chat.assistant_mask import Rendered, Renderer, find_excerpts
from batchwright._engine.chat.formats import ChatError, Message, map_strings, strings_in
from batchwright._engine.chat.messages import Conversation, Excerpt, text_of
from batchwright._engine.chat.template import ChatTemplate, variables_read
from batchwright._engine.core.counters import Count, Counters
from batchwright._engine.core.errors import brief
from batchwright._engine.core.unused import Kept, in_words, is_filled, is_lost, kind_of, stem
from batchwright._engine.tokenizer.encoder import CharacterSpan, Encoder, Masked, repair_surrogates
from batchwright._engine.tokenizer.reference import any_of

# What a template may leave out: in words, and the name under which `columns` accepts the loss.
_OMISSIONS = {
    Count.UNRENDERED_SYSTEM_PROMPTS: ("system prompt", "system"),
    Count.UNRENDERED_TOOLS: ("tools", "tools"),
    Count.UNRENDERED_REASONING: ("last reply's reasoning", "reasoning"),
}

_WRAPPED = re.compile(r"\s*+<(tool_\w+)>(.*)</\1>\s*", re.S)


class ChatText(NamedTuple):
    """A rendered conversation: `spans` are its targets, and `masks` the spans of other masks.

    A `literal` text is for the literal backend.
    """

    text: str
    spans: list[CharacterSpan]
    literal: bool
    masks: Sequence[list[CharacterSpan]] = ()


class ChatEncoder:
    """Renders conversations, and tokenises their texts. With `everything`, all tokens are targets.

    `templates` holds a "default" and may hold one for "tool_use". The user accepts the loss of what is `dismissed`:
    keys of messages, or "system", "tools" and "reasoning".
    """

    template_type = ChatTemplate

    def __init__(
        self,
        encoder: Encoder,
        templates: Mapping[str, str],
        args: Mapping[str, Any],
        now: datetime,
        everything: bool,
        dismissed: Collection[str] = (),
    ) -> None:
        self._dismissed = set(map(stem, dismissed))
        self.encoder, self._everything, self._always_tools = encoder, everything, bool(args.get("tools"))
        variables = {**encoder.spec.named_tokens, **args}
        self._renderers = {name: Renderer(self.template_type(text, variables, now)) for name, text in templates.items()}
        guarded = encoder.special_tokens == "text" and encoder.aliases
        self._guard = ControlGuard(encoder.aliases) if guarded else None
        self._uncounted = Counters()
        self._takes_plain = "default" in templates and not (everything or self._always_tools)

    def render(
        self,
        conversation: Conversation,
        counters: Counters,
        *,
        prompt: bool = False,
        masks: Sequence[list[Excerpt]] = (),
    ) -> ChatText:
        """A conversation's text and spans, or a `ChatError`. A `prompt` ends in the header of a new reply."""
        if self._takes_plain and not (prompt or masks) and (chat := self._render_plain(conversation, counters)):
            return chat
        has_tools = self._always_tools or "tools" in conversation.variables
        renderer = self._renderers.get("tool_use" if has_tools else "default") or self._renderers.get("default")
        if renderer is None:
            raise ChatError("the tokenizer has a chat template only for tools; give a chat_template")
        template, everything = renderer.template, self._everything or prompt
        conversation, strings = _repair(conversation, template, counters)
        guard = self._guard if self._guard and self._guard.spelled_in(conversation, strings) else None

        def disguised(plain: Conversation) -> Conversation:
            return guard.disguise(plain) if guard else plain

        def render_again(changed: Conversation) -> str:
            changed = disguised(changed)
            return template.render_fitted(changed.messages, changed.variables, prompt=prompt)[1]

        rendered = renderer.render(disguised(_whole_turns(conversation)), everything=everything, prompt=prompt)
        if self._guard:
            self._guard.check(rendered)
        text = rendered.text
        find = partial(find_excerpts, conversation=conversation, text=text, render=render_again, tags=template.tags)
        spans = rendered.spans if everything else _apply_marks(rendered.spans, conversation, find)
        others = [find(excerpts) for excerpts in masks]
        for place, key, value in _unused_keys(conversation, template, text, render_again):
            self._check_unused_key(conversation, place, key, value, counters)
        if guard:
            others = [guard.for_literal_backend(text, mask)[1] for mask in others]
            text, spans = guard.for_literal_backend(text, spans)
        omits_tools = has_tools and "tools" not in variables_read(template.source)
        self._check_omissions({**rendered.omitted, Count.UNRENDERED_TOOLS: int(omits_tools)}, counters)
        counters.count(Count.CONTROL_TOKEN_DOCUMENTS, guard is not None)
        counters.count(Count.NULL_ARGUMENT_CALLS, conversation.findings.nulls_removed)
        counters.count(Count.RENDERED_MESSAGES, _is_rendered(conversation, template))
        return ChatText(text, spans, guard is not None, others)

    def masked(self, chats: Sequence[ChatText], counters: Counters) -> Masked:
        """Tokenise rendered conversations, with their masks. A template prints its BOS and EOS, so none is added."""
        texts, spans = [chat.text for chat in chats], [chat.spans for chat in chats]
        literal = np.flatnonzero([chat.literal for chat in chats])
        others = list(zip(*(chat.masks for chat in chats), strict=True))
        return self.encoder.with_spans(texts, spans, counters, literal=literal, others=others)

    def _render_plain(self, conversation: Conversation, counters: Counters) -> ChatText | None:
        """The quick way for the usual conversation, whose texts have nothing to repair, disguise or report."""
        if not conversation.is_plain or conversation.variables or conversation.partly:
            return None
        texts = [message["content"] for message in conversation.messages]
        strings = "\n".join(texts)
        if conversation.findings.leftovers or self._any_tag.search(strings):
            return None
        if repair_surrogates(strings, self._uncounted) is not strings:
            return None
        if (rendered := self._renderers["default"].render_plain(conversation, texts)) is None:
            return None
        if self._guard and any(map(self._guard.may_join, rendered.glue)):
            self._guard.check(rendered)
        self._check_omissions(rendered.omitted, counters)
        return ChatText(rendered.text, rendered.spans, False)

    @cached_property
    def _any_tag(self) -> re.Pattern[str]:
        """A pattern for all that makes a text more than plain. One search is quicker than several."""
        template = self._renderers["default"].template
        ending = template.ending
        return any_of({*self.encoder.aliases, *template.tag_texts, *ending.opening_tags, *ending.closing_tags})

    def _check_omissions(self, omitted: Mapping[Count, int], counters: Counters) -> None:
        """Count what a rendering left out, and refuse a loss that the user has not accepted."""
        for kind, count in omitted.items():
            if count and kind is Count.UNRENDERED_TURNS:
                raise ChatError("the chat template leaves out a message's text. Give a chat_template that has its role")
            if count and kind in _OMISSIONS and _OMISSIONS[kind][1] not in self._dismissed:
                what, name = _OMISSIONS[kind]
                raise ChatError(
                    f"the chat template does not render this conversation's {what}. Give a chat_template that does, or "
                    f"accept the loss with columns={{{name!r}: None}}"
                )
            counters.count(kind, count)

    def _check_unused_key(
        self, conversation: Conversation, place: str, key: str, value: Any, counters: Counters
    ) -> None:
        """Refuse a key whose loss would change what the targets mean, and name any other."""
        if not is_filled(value) or (kind := kind_of(key, [value], "answers")) == "bookkeeping":
            return
        kept = Kept("answers", [text_of(message) for message in conversation.messages])
        if stem(key) not in self._dismissed and is_lost(kind, key, value, kept):
            raise ChatError(
                f"the {place} key {key!r} holds {brief(value)}: {in_words(kind)}. It would be left out. To accept the "
                f"loss, give columns={{{key!r}: None}}"
            )
        counters.ignore(place, key)


def _repair(conversation: Conversation, template: ChatTemplate, counters: Counters) -> tuple[Conversation, str]:
    """A copy without doubled tags around tools' answers and without lone surrogates, and all its strings as one."""
    messages, variables = [_unwrapped(message, template) for message in conversation.messages], conversation.variables
    strings = "\n".join(strings_in([messages, variables]))
    if repair_surrogates(strings, counters) is not strings:
        messages, variables = map_strings([messages, variables], lambda text: repair_surrogates(text, Counters()))
    return replace(conversation, messages=messages, variables=variables), strings


def _unwrapped(message: Message, template: ChatTemplate) -> Message:
    """A tool's answer without the tags that the template puts around it. Those between two answers stay."""
    if message["role"] != "tool" or not (wrapped := _WRAPPED.fullmatch(text_of(message))):
        return message
    is_added = {f"<{wrapped[1]}>", f"</{wrapped[1]}>"} <= template.tag_texts
    return message | {"content": wrapped[2].strip()} if is_added else message


def _whole_turns(conversation: Conversation) -> Conversation:
    """The conversation without the targets of those replies in which only excerpts are trained on."""
    if not conversation.partly:
        return conversation
    excerpted = {index for index, reply in conversation.partly.items() if reply.only}
    return replace(conversation, trained=[index for index in conversation.trained if index not in excerpted])


def _apply_marks(
    turns: list[CharacterSpan],
    conversation: Conversation,
    find: Callable[[list[Excerpt]], list[CharacterSpan]],
) -> list[CharacterSpan]:
    """Cut the excerpts that are no targets out of `turns`, and add those that alone are targets."""
    marked = [reply for index, reply in conversation.partly.items() if index in conversation.trained]
    if not marked:
        return turns
    if any(reply.calls_lost for reply in marked):
        raise ChatError("some tool calls of a reply are marked for training, and some not. Give them the same mark")
    holes = find([excerpt for reply in marked if not reply.only for excerpt in reply.excerpts])
    for low, high in holes:
        halves = [half for start, end in turns for half in ((start, min(end, low)), (max(start, high), end))]
        turns = [(start, end) for start, end in halves if start < end]
    return sorted(turns + find([excerpt for reply in marked if reply.only for excerpt in reply.excerpts]))


def _is_rendered(conversation: Conversation, template: ChatTemplate) -> bool:
    """Whether a message begins as the template begins one, or a reply ends as it ends one."""
    texts, ending = [(message["role"], text_of(message).strip()) for message in conversation.messages], template.ending
    replies = (text for role, text in texts if role == "assistant")
    return any(text.startswith(ending.opening_tags) for _, text in texts) or any(
        text.endswith(ending.closing_tags) for text in replies
    )


def _unused_keys(
    conversation: Conversation, template: ChatTemplate, text: str, render: Callable[[Conversation], str]
) -> Iterator[tuple[str, str, Any]]:
    """The place, name and value of each key without which `render` would give the same `text`."""

    def is_used(place: str, key: str) -> bool:
        # A template may print a call whole, without naming its keys.
        if place != "tool call" and key not in template.source:
            return False
        remove = _without_key if place == "message" else _without_call_key
        try:
            return render(replace(conversation, messages=[remove(each, key) for each in conversation.messages])) != text
        except ChatError:
            return True

    leftovers = conversation.findings.leftovers
    used = {found for found in {(left.place, left.key) for left in leftovers if left.passed} if is_used(*found)}
    for place, key, value, passed in leftovers:
        if not (passed and (place, key) in used):
            yield place, key, value
    for key, value in conversation.variables.items():
        if key != "tools" and key not in template.source:
            yield "template argument", key, value


def _without_key(fields: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name != key}


def _without_call_key(message: Message, key: str) -> Message:
    calls = [
        _without_key(call, key) | {"function": _without_key(call["function"], key)}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


class ControlGuard:
    """Keeps the control tokens that messages spell apart from those that the template prints.

    Messages are rendered with aliases for what they spell. Swapping the two gives the literal backend's text.
    """

    def __init__(self, aliases: Mapping[str, str]) -> None:
        self._swaps = {**aliases, **{alias: spelling for spelling, alias in aliases.items()}}
        self._spellings, self._either = any_of(aliases), any_of(self._swaps)
        self.may_join = lru_cache(maxsize=1024)(partial(_may_join, tuple(aliases)))

    def spelled_in(self, conversation: Conversation, strings: str) -> bool:
        """Whether a conversation, all of whose strings are in `strings`, spells a control token."""
        if self._spellings.search(strings):
            return True
        return any(self._split_over_parts(message) for message in conversation.messages)

    def disguise(self, conversation: Conversation) -> Conversation:
        messages = [m | {"content": text_of(m)} if self._split_over_parts(m) else m for m in conversation.messages]
        messages, variables = map_strings([messages, conversation.variables], self.swap)
        return replace(conversation, messages=messages, variables=variables)

    def check(self, rendered: Rendered) -> None:
        """Refuse texts that are harmless apart, but spell a token once the template has joined or changed them."""
        if len(self._spellings.findall(rendered.text)) > len(self._spellings.findall("\n".join(rendered.glue))):
            raise ChatError(
                "the template joins pieces of the messages into a control token; special_tokens='parse' allows that"
            )

    def for_literal_backend(self, text: str, spans: list[CharacterSpan]) -> tuple[str, list[CharacterSpan]]:
        cuts = sorted({0, len(text), *(place for span in spans for place in span)})
        swapped, moved = "", {0: 0}
        for start, end in pairwise(cuts):
            swapped += self.swap(text[start:end])
            moved[end] = len(swapped)
        if swapped != self.swap(text):
            raise ChatError("a turn begins or ends inside a control token; check the chat_template")
        return swapped, [(moved[start], moved[end]) for start, end in spans]

    def swap(self, text: str) -> str:
        return self._either.sub(lambda match: self._swaps[match[0]], text)

    def _split_over_parts(self, message: Message) -> bool:
        return isinstance(message.get("content"), list) and bool(self._spellings.search(text_of(message)))


def _may_join(spellings: Sequence[str], glue: str) -> bool:
    """Whether a control token could lie partly in this text of the template's, and partly beside it."""
    return any(
        glue in spelling[1:-1] or glue.endswith(spelling[:cut]) or glue.startswith(spelling[cut:])
        for spelling in spellings
        for cut in range(1, len(spelling))
    )
