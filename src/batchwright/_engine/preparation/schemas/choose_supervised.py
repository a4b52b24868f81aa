"""Whether prompts and answers go through a chat template, or are joined as they are."""

from collections.abc import Sized
from typing import Any

from batchwright._engine.core.errors import warn
from batchwright._engine.preparation.schemas.base import Schema, SchemaOptions, optional_field
from batchwright._engine.preparation.schemas.chat import ChatPairSchema, ChatSchema
from batchwright._engine.preparation.schemas.completion import CompletionSchema, TextPairSchema
from batchwright._engine.preparation.schemas.conversations import as_messages
from batchwright._engine.preparation.schemas.templating import resolve_templating
from batchwright._engine.text.spec import TokenizerSpec

_CHAT_ROLES = {"history", "system", "tools", "template_args"}


def choose_supervised(
    name: str, columns: dict[str, str], options: SchemaOptions, tokenizer: TokenizerSpec, records: list[dict[Any, Any]]
) -> Schema:
    if name == "chat" or (options.schema != "completion" and _wants_template(columns, options, tokenizer, records)):
        chat = ChatPairSchema if name == "preference" else ChatSchema
        return chat(columns, tokenizer, options.supervise, resolve_templating(options, tokenizer))
    options.refuse_chat_options(name, ("assistant", "all"))
    unusable = _CHAT_ROLES - ({"system"} if "instruction" in columns else set())
    if lost := [columns[role] for role in _filled_chat_roles(columns, records) if role in unusable]:
        warn(f"Only a chat template can render the columns {lost}, so they are left out. Use schema='chat' for them.")
    columns = {role: column for role, column in columns.items() if role not in unusable}
    return (TextPairSchema if name == "preference" else CompletionSchema)(columns, tokenizer, options.supervise)


def _wants_template(
    columns: dict[str, str], options: SchemaOptions, tokenizer: TokenizerSpec, records: list[dict[Any, Any]]
) -> bool:
    """Plain strings are joined as they are, unless the options or the other columns speak of a chat."""
    if options.chat_template is not None or (tokenizer.chat_template and "instruction" in columns):
        return True
    # columns={"prompt": ..., "completion": ...} always means a completion, whatever else the records hold.
    plainly_asked = options.columns.keys() == {"prompt", "completion"}
    if tokenizer.chat_template and not plainly_asked and _filled_chat_roles(columns, records):
        return True
    turns = [columns[role] for role in ("prompt", "completion", "chosen", "rejected") if role in columns]
    return any(as_messages(optional_field(record, column)) for record in records for column in turns)


def _filled_chat_roles(columns: dict[str, str], records: list[dict[Any, Any]]) -> list[str]:
    roles = [role for role in columns if role in _CHAT_ROLES]
    cells = {role: [optional_field(record, columns[role]) for record in records] for role in roles}
    return [role for role in roles if any(isinstance(cell, Sized) and len(cell) for cell in cells[role])]
