"""The `chat` schema, and preference pairs of conversations: what the chat template renders."""

from typing import Any

from batchwright._engine.core.ledger import Ledger
from batchwright._engine.core.ragged import Ragged
from batchwright._engine.preparation.schemas import supervised
from batchwright._engine.preparation.schemas.base import Context, Supervise
from batchwright._engine.preparation.schemas.conversations import read_chat, read_pair
from batchwright._engine.preparation.schemas.templating import Templating
from batchwright._engine.store.manifest import PAIR_PREFIXES
from batchwright._engine.text.chat.encoder import ChatEncoder, ChatText
from batchwright._engine.text.chat.messages import Conversation
from batchwright._engine.text.chat.renderer import ToolCallError
from batchwright._engine.text.chat.template import Message
from batchwright._engine.text.spec import TokenizerSpec


class ChatSchema(supervised.SupervisedSchema[ChatText]):
    name = "chat"

    def __init__(
        self, columns: dict[str, str], tokenizer: TokenizerSpec, supervise: Supervise, templating: Templating
    ) -> None:
        super().__init__(columns, tokenizer, supervise)
        self._templating = templating
        self._chats: ChatEncoder | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_chats": None}

    def describe(self) -> dict[str, Any]:
        return super().describe() | self._templating.describe()

    def draft(
        self, record: dict[Any, Any], columns: dict[str, str], context: Context, counts: Ledger
    ) -> list[ChatText]:
        drafts, conversations = [], self._read(record, columns)
        if conversations:  # The sides of a pair share their prompt.
            counts.count("empty_prompts", sum(m["role"] == "user" and _is_blank(m) for m in conversations[0].messages))
        for conversation in conversations:
            if self.supervise == "last_turn":
                conversation.trained = _last_turn(conversation)
            try:
                drafts.append(self._encoder(context).render(conversation, counts))
            except ToolCallError as error:
                context.ledger.count("unrendered_tool_calls", error.calls)
                raise
            counts.count("empty_replies", sum(_is_blank(conversation.messages[i]) for i in conversation.trained))
        return drafts

    def tokenise(self, drafts: list[ChatText], context: Context) -> tuple[Ragged, Ragged]:
        return self._encoder(context).encode(drafts, context.ledger)

    def _read(self, record: dict[Any, Any], columns: dict[str, str]) -> list[Conversation]:
        conversation = read_chat(record, columns)
        return [conversation] if conversation.messages else []

    def _encoder(self, context: Context) -> ChatEncoder:
        """It lasts as long as the task's encoder, and so does what it has learnt about the template."""
        if self._chats is None or self._chats.encoder is not context.encoder:
            templates, args = self._templating.templates, self._templating.args
            self._chats = ChatEncoder(context.encoder, templates, args, context.started, self.supervise == "all")
        return self._chats


class ChatPairSchema(ChatSchema):
    name = "preference"
    prefixes = PAIR_PREFIXES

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
