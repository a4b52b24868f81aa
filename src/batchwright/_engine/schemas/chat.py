"""The `chat` schema, and preference pairs of conversations: what the chat template renders."""

from dataclasses import dataclass
from typing import Any

from batchwright._engine.core.ledger import Ledger
from batchwright._engine.core.notices import Notice
from batchwright._engine.core.ragged import Ragged
from batchwright._engine.schemas import supervised
from batchwright._engine.schemas.base import Context
from batchwright._engine.schemas.conversations import read_chat, read_pair
from batchwright._engine.schemas.templating import Templating
from batchwright._engine.text.chat.encoder import ChatEncoder, ChatText
from batchwright._engine.text.chat.messages import Conversation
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
        drafts, conversations = [], self._read(record, columns)
        if conversations:  # The sides of a pair share their prompt.
            counts.count(
                Notice.EMPTY_PROMPTS, sum(m["role"] == "user" and _is_blank(m) for m in conversations[0].messages)
            )
        for conversation in conversations:
            if self.supervise == "last_turn":
                conversation.trained = _last_turn(conversation)
            try:
                drafts.append(self._encoder(context).render(conversation, counts))
            except ToolCallError as error:
                context.ledger.count(Notice.UNRENDERED_TOOL_CALLS, error.calls)
                raise
            counts.count(Notice.EMPTY_REPLIES, sum(_is_blank(conversation.messages[i]) for i in conversation.trained))
        return drafts

    def tokenise(self, drafts: list[ChatText], context: Context) -> tuple[Ragged, Ragged]:
        return self._encoder(context).encode(drafts, context.ledger)

    def _read(self, record: dict[Any, Any], columns: dict[str, str]) -> list[Conversation]:
        conversation = read_chat(record, columns)
        return [conversation] if conversation.messages else []

    def _encoder(self, context: Context) -> ChatEncoder:
        """It is kept with all that it has learnt about the template."""
        if "chats" not in context.kept:
            templates, args, everything = self.templating.templates, self.templating.args, self.supervise == "all"
            context.kept["chats"] = ChatEncoder(context.encoder, templates, args, context.started, everything)
        chats: ChatEncoder = context.kept["chats"]
        return chats


class ChatPairSchema(ChatSchema):
    name = "preference"

    def _read(self, record: dict[Any, Any], columns: dict[str, str]) -> list[Conversation]:
        return read_pair(record, columns)


def _is_blank(message: Message) -> bool:
    if "tool_calls" in message:
        return False
    content = message["content"]
    return not (content if isinstance(content, str) else "".join(part["text"] for part in content)).strip()


def _last_turn(conversation: Conversation) -> list[int]:
    """The last assistant message, unless its weight is 0."""
    replies = [index for index, message in enumerate(conversation.messages) if message["role"] == "assistant"]
    return [index for index in replies[-1:] if index in conversation.trained]
