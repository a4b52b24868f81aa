"""`ChatEncoder`: conversations to ids and loss masks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import numpy as np

from batchwright._engine.core.ledger import Ledger
from batchwright._engine.core.notices import Notice
from batchwright._engine.core.ragged import Ragged
from batchwright._engine.text.chat.guard import ControlGuard
from batchwright._engine.text.chat.messages import Conversation, map_strings, strings_in
from batchwright._engine.text.chat.renderer import Renderer
from batchwright._engine.text.chat.template import ChatError, ChatTemplate
from batchwright._engine.text.encoder import Encoder, repair_surrogates
from batchwright._engine.text.offsets import CharacterSpan


@dataclass(frozen=True, slots=True)
class ChatText:
    """A `literal` text is for the literal engine."""

    text: str
    spans: list[CharacterSpan]
    literal: bool


class ChatEncoder:
    """`templates` holds a "default" and may hold one for "tool_use". With `everything`, all tokens are targets."""

    def __init__(
        self, encoder: Encoder, templates: Mapping[str, str], args: Mapping[str, Any], now: datetime, everything: bool
    ) -> None:
        self.encoder, self._everything, self._always_tools = encoder, everything, bool(args.get("tools"))
        variables = {**encoder.spec.named_tokens, **args}
        self._renderers = {name: Renderer(ChatTemplate(text, variables, now)) for name, text in templates.items()}
        guarded = encoder.special_tokens == "text" and encoder.aliases
        self._guard = ControlGuard(encoder.aliases) if guarded else None

    def render(self, conversation: Conversation, ledger: Ledger) -> ChatText:
        """Raises a `ChatError`."""
        strings = "\n".join(strings_in([conversation.messages, conversation.variables]))
        if repair_surrogates(strings, ledger) is not strings:
            given = [conversation.messages, conversation.variables]
            messages, variables = map_strings(given, lambda text: repair_surrogates(text, Ledger()))
            conversation = replace(conversation, messages=messages, variables=variables)
        has_tools = self._always_tools or "tools" in conversation.variables
        renderer = self._renderers.get("tool_use" if has_tools else "default") or self._renderers.get("default")
        if renderer is None:
            raise ChatError("the tokenizer has a chat template only for tools; give a chat_template")
        guard = self._guard
        literal = guard is not None and guard.spelled_in(conversation, strings)
        rendered = renderer.render(
            guard.disguise(conversation) if guard and literal else conversation, everything=self._everything
        )
        if guard:
            guard.check(rendered)
        text, spans = guard.for_literal_engine(rendered) if guard and literal else (rendered.text, rendered.spans)
        for name, count in rendered.counts.items():
            ledger.count(name, count)
        ledger.count(Notice.CONTROL_TOKEN_DOCUMENTS, literal)
        ledger.count(Notice.UNRENDERED_TOOLS, has_tools and not renderer.reads_tools)
        ledger.count(Notice.NULL_ARGUMENT_CALLS, conversation.nulls_removed)
        return ChatText(text, spans, literal)

    def encode(self, chats: Sequence[ChatText], ledger: Ledger) -> tuple[Ragged, Ragged]:
        """Ids and masks. A template prints its own BOS and EOS, so none is added."""
        texts, spans = [chat.text for chat in chats], [chat.spans for chat in chats]
        literal = np.flatnonzero([chat.literal for chat in chats])
        tokens = self.encoder.with_spans(texts, spans, ledger, literal=literal)
        return tokens.ids, tokens.mask
