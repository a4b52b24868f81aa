"""Whether prompts and answers go through a chat template, or are joined as they are."""

from typing import Any

from batchwright._engine.preparation.schemas.base import Schema, SchemaOptions, is_filled, optional_field
from batchwright._engine.preparation.schemas.chat import ChatPairSchema, ChatSchema
from batchwright._engine.preparation.schemas.completion import CHAT_ROLES, CompletionSchema, TextPairSchema
from batchwright._engine.preparation.schemas.conversations import as_messages
from batchwright._engine.preparation.schemas.templating import resolve_templating
from batchwright._engine.text.spec import TokenizerSpec


def choose_supervised(
    name: str, columns: dict[str, str], options: SchemaOptions, tokenizer: TokenizerSpec, records: list[dict[Any, Any]]
) -> Schema:
    if name == "chat" or (options.schema != "completion" and _wants_template(columns, options, tokenizer, records)):
        chat = ChatPairSchema if name == "preference" else ChatSchema
        return chat(columns, tokenizer, options.supervise, resolve_templating(options, tokenizer))
    options.refuse_chat_options(name, ("assistant", "all"))
    return (TextPairSchema if name == "preference" else CompletionSchema)(columns, tokenizer, options.supervise)


def _wants_template(
    columns: dict[str, str], options: SchemaOptions, tokenizer: TokenizerSpec, records: list[dict[Any, Any]]
) -> bool:
    """Plain strings are joined as they are, unless the options or the other columns speak of a chat."""
    if options.chat_template is not None or (tokenizer.chat_template and "instruction" in columns):
        return True
    # columns={"prompt": ..., "completion": ...} always means a completion, whatever else the records hold.
    plainly_asked = options.columns.keys() == {"prompt", "completion"}
    cells = (optional_field(record, columns[role]) for role in CHAT_ROLES & columns.keys() for record in records)
    if tokenizer.chat_template and not plainly_asked and any(map(is_filled, cells)):
        return True
    turns = [columns[role] for role in ("prompt", "completion", "chosen", "rejected") if role in columns]
    return any(as_messages(optional_field(record, column)) for record in records for column in turns)
