"""Keeping the control tokens that messages spell apart from those that the template prints."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

from batchwright._engine.text.chat.messages import Conversation, text_of
from batchwright._engine.text.chat.renderer import Rendered
from batchwright._engine.text.chat.spellings.values import map_strings
from batchwright._engine.text.chat.template import ChatError, Message
from batchwright._engine.text.literal import any_of
from batchwright._engine.text.offsets import CharacterSpan


class ControlGuard:
    """Messages are rendered with aliases for what they spell. Swapping the two gives the literal engine's text."""

    def __init__(self, aliases: Mapping[str, str]) -> None:
        self._swaps = {**aliases, **{alias: spelling for spelling, alias in aliases.items()}}
        self._spellings, self._either = any_of(aliases), any_of(self._swaps)

    def spelled_in(self, conversation: Conversation, strings: str) -> bool:
        """`strings` holds all of the conversation's."""
        if self._spellings.search(strings):
            return True
        return any(self._split_over_parts(message) for message in conversation.messages)

    def disguise(self, conversation: Conversation) -> Conversation:
        messages = [m | {"content": text_of(m)} if self._split_over_parts(m) else m for m in conversation.messages]
        messages, variables = map_strings([messages, conversation.variables], self._swap)
        return replace(conversation, messages=messages, variables=variables)

    def check(self, rendered: Rendered) -> None:
        """Texts that are harmless apart may spell a token once the template has joined or changed them."""
        if len(self._spellings.findall(rendered.text)) > len(self._spellings.findall("\n".join(rendered.glue))):
            raise ChatError(
                "the template joins pieces of the messages into a control token; special_tokens='parse' allows that"
            )

    def for_literal_engine(self, text: str, spans: list[CharacterSpan]) -> tuple[str, list[CharacterSpan]]:
        cuts = sorted({0, len(text), *(place for span in spans for place in span)})
        swapped, moved = "", {0: 0}
        for start, end in pairwise(cuts):
            swapped += self._swap(text[start:end])
            moved[end] = len(swapped)
        if swapped != self._swap(text):
            raise ChatError("a turn begins or ends inside a control token; check the chat_template")
        return swapped, [(moved[start], moved[end]) for start, end in spans]

    def _swap(self, text: str) -> str:
        return self._either.sub(lambda match: self._swaps[match[0]], text)

    def _split_over_parts(self, message: Message) -> bool:
        return isinstance(message.get("content"), list) and bool(self._spellings.search(text_of(message)))
