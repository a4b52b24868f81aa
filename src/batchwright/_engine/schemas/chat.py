"""The `chat` schema, and preference pairs of conversations: what the chat template renders."""

from dataclasses import dataclass
from typing import Any

from batchwright._engine.core.ledger import Ledger
from batchwright._engine.core.notices import Notice
from batchwright._engine.core.ragged import Ragged
from batchwright._engine.schemas import supervised
from batchwright._engine.schemas.base import Context
from batchwright._engine.schemas.conversations import read_chat
from batchwright._engine.schemas.pairs import read_pair
from batchwright._engine.schemas.templating import Templating
from batchwright._engine.text.chat.encoder import ChatEncoder, ChatText
from batchwright._engine.text.chat.messages import Conversation, text_of
from batchwright._engine.text.chat.renderer import ToolCallError
from batchwright._engine.text.chat.template import Message


@dataclass(frozen=True)
class ChatSchema(supervised.SupervisedSchema[ChatText]):
    name = "chat"

    templating: Templating

    def describe(self) -> dict[str, Any]:
        return super().describe() | self.templating.describe()

    def draft(
        self, record: dict[Any, Any], columns: dict[str, str], context: Context, counts: Ledger
    ) -> list[ChatText]:
        drafts, conversations = [], self._read(record, columns, counts)
        if conversations:  # The sides of a pair share their prompt.
            _count_empty_prompts(conversations[0], counts)
        for conversation in conversations:
            if self.supervise == "last_turn":
                conversation.trained = _last_turn(conversation)
            try:
                drafts.append(self._encoder(context).render(conversation, counts))
            except ToolCallError as error:
                context.ledger.count(Notice.UNRENDERED_TOOL_CALLS, error.calls)
                raise
            for index in conversation.trained:
                if _is_blank(conversation.messages[index]):
                    counts.count(Notice.EMPTY_REPLIES)
        return drafts

    def tokenise(self, drafts: list[ChatText], context: Context) -> tuple[Ragged, Ragged]:
        return self._encoder(context).encode(drafts, context.ledger)

    def _read(self, record: dict[Any, Any], columns: dict[str, str], counts: Ledger) -> list[Conversation]:
        conversation = read_chat(record, columns)
        return [conversation] if conversation.messages else []

    def _encoder(self, context: Context) -> ChatEncoder:
        return _kept_encoder(self.templating, context, everything=self.supervise == "all")


class ChatPairSchema(ChatSchema):
    name = "preference"

    def _read(self, record: dict[Any, Any], columns: dict[str, str], counts: Ledger) -> list[Conversation]:
        return read_pair(record, columns, counts)


def render_prompt(
    record: dict[Any, Any], columns: dict[str, str], templating: Templating, context: Context, counts: Ledger
) -> ChatText | None:
    """The conversation up to the header of a new reply; None for an empty record. Raises a ValueError to reject it."""
    conversation = read_chat(record, columns)
    if not conversation.messages:
        return None
    length = len(conversation.messages)
    while length and conversation.messages[length - 1]["role"] == "assistant":
        length -= 1
    if not length:
        raise ValueError("the conversation has only replies, so it is no prompt")
    counts.count(Notice.REMOVED_REPLIES, length < len(conversation.messages))
    _count_empty_prompts(conversation, counts)
    try:
        return _kept_encoder(templating, context).render(conversation.prompt(length), counts, prompt=True)
    except ToolCallError as error:
        context.ledger.count(Notice.UNRENDERED_TOOL_CALLS, error.calls)
        raise


def encode_prompts(drafts: list[ChatText], templating: Templating, context: Context) -> Ragged:
    return _kept_encoder(templating, context).encode(drafts, context.ledger)[0]


def _kept_encoder(templating: Templating, context: Context, *, everything: bool = False) -> ChatEncoder:
    """It is kept with all that it has learnt about the template."""
    if "chats" not in context.kept:
        templates, args = templating.templates, templating.args
        context.kept["chats"] = ChatEncoder(context.encoder, templates, args, context.started, everything)
    chats: ChatEncoder = context.kept["chats"]
    return chats


def _count_empty_prompts(conversation: Conversation, counts: Ledger) -> None:
    for message in conversation.messages:
        if message["role"] == "user" and _is_blank(message):
            counts.count(Notice.EMPTY_PROMPTS)


def _is_blank(message: Message) -> bool:
    return "tool_calls" not in message and not text_of(message).strip()


def _last_turn(conversation: Conversation) -> list[int]:
    """The last assistant message, unless it is marked as not for training."""
    replies = [index for index, message in enumerate(conversation.messages) if message["role"] == "assistant"]
    return [index for index in replies[-1:] if index in conversation.trained]
