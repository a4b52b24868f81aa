"""The schema of all that a chat template renders: chats, and the pairs and prompts that are conversations."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateSyntaxError

from batchwright._engine.chat.encoder import ChatEncoder, ChatText
from batchwright._engine.chat.formats import Message
from batchwright._engine.chat.messages import Conversation, text_of
from batchwright._engine.chat.reading import as_messages
from batchwright._engine.chat.template import ChatTemplate, ToolCallError, variables_read
from batchwright._engine.core.columns import LOSS_WEIGHTS, Column, document_value
from batchwright._engine.core.counters import Count, Counters
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.core.features import IDS, LOSS_MASK, Features
from batchwright._engine.core.hashing import hash_json
from batchwright._engine.core.ragged import Ragged
from batchwright._engine.core.unused import LOSS_SCALES
from batchwright._engine.media.sources import Medium
from batchwright._engine.readers.base import column_key
from batchwright._engine.schemas.base import Context, Detected, Roles, Schema, Supervise
from batchwright._engine.schemas.cells import Record, Sample, optional_field, parse_cell
from batchwright._engine.schemas.conversations import RESERVED_VARIABLES, read_chat, read_pair
from batchwright._engine.schemas.extras import is_weight
from batchwright._engine.schemas.masks import chat_excerpts
from batchwright._engine.schemas.supervised import DraftedSchema, without_echoes
from batchwright._engine.schemas.text import TokenColumns
from batchwright._engine.tokenizer.spec import TokenizerSpec


def build_chats(detected: Detected, features: Features, supervise: Supervise | None, **others: Any) -> Schema:
    """Find the template, and refuse one that cannot work. The `others` are fields of the schema."""
    tokenizer, records = detected.required_tokenizer(), detected.sample.records
    tokenizer.check_parses_control_tokens("a chat template")
    templates = _find_templates(detected.options.chat_template, tokenizer)
    args = _checked_args(detected.options.template_args, templates)
    if supervise and "default" in templates:
        _check_turn_tokens(templates["default"], args, tokenizer)
    named_tokens = {name: str(token) for name, token in tokenizer.named_tokens.items()}
    # One reply may quote its question, but where most do, the file holds the prompt in its answers too.
    echoes = 2 * sum(without_echoes(record, detected.columns.roles) is not record for record in records) > len(records)
    name = "chat" if detected.name == "completion" else detected.name
    return ChatSchema(detected.columns, features, supervise, templates, args, named_tokens, echoes, name=name, **others)


class ChatDraft(NamedTuple):
    """A rendered chat. `weighted` holds it again for each weight, with only the replies of that weight as targets."""

    text: ChatText
    weighted: Sequence[tuple[float, ChatText]] = ()
    pictures: Sequence[Medium] = ()


@dataclass(frozen=True)
class ChatSchema(DraftedSchema[ChatDraft]):
    templates: dict[str, str]  # A "default", and perhaps one for "tool_use".
    template_args: dict[str, Any]
    named_tokens: dict[str, str]
    echoes: bool  # Whether answers of plain text begin with their prompt.

    def describe(self) -> dict[str, Any]:
        # As text, since a template prints an argument's keys in their order.
        args = json.dumps(sorted(self.template_args.items()))
        template = {"chat_template": hash_json([self.templates, self.named_tokens]), "template_args": hash_json(args)}
        return super().describe() | template | ({"echoes": True} if self.echoes else {})

    def draft(self, record: Record, roles: Roles, context: Context, counters: Counters) -> list[ChatDraft]:
        record = without_echoes(record, roles, in_chat=True) if self.echoes else record
        conversations = self._read(record, roles, counters)
        for message in conversations[0].messages if conversations else ():  # The sides of a pair share their prompt.
            if message["role"] == "user" and _is_blank(message):
                counters.count(Count.EMPTY_PROMPTS)
        return [self._render(conversation, record, roles, context, counters) for conversation in conversations]

    def tokenise(self, drafts: list[ChatDraft], context: Context) -> TokenColumns:
        tokens = self._encoder(context).masked([draft.text for draft in drafts], context.counters)
        if self.supervise == "all":
            tokens.mask.values[:] = True
        masks = dict(zip(self.masks, tokens.others, strict=True))
        columns = {IDS: tokens.ids} | ({LOSS_MASK: tokens.mask} if self.supervise else {}) | masks
        if weighted := [(index, *pair) for index, draft in enumerate(drafts) for pair in draft.weighted]:
            weights = columns[LOSS_WEIGHTS] = Ragged(np.ones(len(tokens.ids.values), np.float32), tokens.ids.offsets)
            replies = self._encoder(context, replies=True).masked([text for _, _, text in weighted], Counters()).mask
            for number, (index, weight, _) in enumerate(weighted):
                weights[index][replies[number]] = weight
        return columns

    def has_weights(self, sample: Sample) -> bool:
        for record in sample.records if self.supervise else ():
            with suppress(ValueError, RecursionError):  # The job rejects this record, with its place.
                conversations = self._read(record, self.columns.of(record), Counters())
                if any(self._weight_keys(conversation) for conversation in conversations):
                    return True
        return False

    def _read(self, record: Record, roles: Roles, counters: Counters) -> list[Conversation]:
        """A conversation for each track, or none for an empty record. A prompt loses its final replies."""
        if self.name == "preference":
            return read_pair(record, roles)
        if not (conversation := read_chat(record, roles)).messages:
            return []
        if self.name != "prompt":
            return [conversation]
        others = [index for index, message in enumerate(conversation.messages) if message["role"] != "assistant"]
        if not others:
            raise ValueError("the conversation has only replies, so it is no prompt")
        counters.count(Count.REMOVED_REPLIES, others[-1] + 1 < len(conversation.messages))
        return [conversation.prompt(others[-1] + 1)]

    def _render(
        self, conversation: Conversation, record: Record, roles: Roles, context: Context, counters: Counters
    ) -> ChatDraft:
        messages, excerpts = conversation.messages, []
        if self.supervise == "last_turn":
            replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
            conversation.trained = [index for index in replies[-1:] if index in conversation.trained]
        if self.masks:
            prompt = optional_field(record, roles.get("instruction") or roles.get("prompt"))
            question = prompt if as_messages(prompt) is None else None
            excerpts = [chat_excerpts(record, mask, conversation, question) for mask in self.masks.values()]
        weights = self._take_weights(conversation) if conversation.findings.leftovers and self.supervise else {}
        try:
            chat = self._encoder(context).render(conversation, counters, prompt=self.name == "prompt", masks=excerpts)
        except ToolCallError as error:
            context.counters.count(Count.UNRENDERED_TOOL_CALLS, error.calls)
            raise
        for index in conversation.trained:
            if _is_blank(messages[index]):
                counters.count(Count.EMPTY_REPLIES)
        weighted = []
        for weight, replies in weights.items():
            partly = {index: parts for index, parts in conversation.partly.items() if index in replies}
            alone = replace(conversation, trained=replies, partly=partly)
            weighted.append((weight, self._encoder(context, replies=True).render(alone, Counters())))
        return ChatDraft(chat, weighted)

    def _weight_keys(self, conversation: Conversation) -> list[tuple[int, str]]:
        """Each message that has a weight other than 0 or 1, with that key."""
        return [
            (index, key)
            for index, message in enumerate(conversation.messages)
            for key in message
            if column_key(key) in LOSS_SCALES - self.columns.dismissed and is_weight(message[key])
        ]

    def _take_weights(self, conversation: Conversation) -> dict[float, list[int]]:
        """Group the replies that are targets by their weight, unless that is 1. Those keys then count as used."""
        weights: dict[float, list[int]] = {}
        keys, findings = self._weight_keys(conversation), conversation.findings
        for index, key in keys:
            cell = conversation.messages[index][key]
            if not any(extra.name == LOSS_WEIGHTS for extra in self.extras):
                raise ValueError(
                    f"message {index + 1} has the {key} {brief(cell)}, and the first records have no such weights. To "
                    f"apply them, give extra_columns={[LOSS_WEIGHTS]}"
                )
            try:
                weight = document_value(LOSS_WEIGHTS, Column(dtype="float32"), parse_cell(cell))
            except ValueError as error:
                raise ValueError(f"the {key} of message {index + 1} {error}") from None
            if index in conversation.trained:
                weights.setdefault(weight, []).append(index)
        taken = {("message", key) for _, key in keys}
        findings.leftovers = [left for left in findings.leftovers if (left.place, left.key) not in taken]
        return weights

    def _encoder(self, context: Context, *, replies: bool = False) -> ChatEncoder:
        """The worker's encoder, with all that it has learnt about the template. With `replies`, it must find those."""
        everything = not replies and (self.supervise == "all" or self.labels is not None)
        if (key := f"chats {everything}") not in context.cache:
            context.cache[key] = self._encoder_type()(
                context.encoder, self.templates, self.template_args, context.started, everything, self.columns.absent
            )
        encoder: ChatEncoder = context.cache[key]
        return encoder

    def _encoder_type(self) -> Callable[..., ChatEncoder]:
        return ChatEncoder


def _is_blank(message: Message) -> bool:
    return "tool_calls" not in message and not text_of(message).strip()


def _find_templates(given: str | None, tokenizer: TokenizerSpec) -> dict[str, str]:
    """`given` is Jinja text, a file, or the name of one of the tokenizer's templates."""
    published = tokenizer.chat_template or {}
    named = {"default": published} if isinstance(published, str) else published
    if given is None or given == "default":
        if usual := {name: text for name, text in named.items() if name in ("default", "tool_use")}:
            return usual
        others = f" by default, only {sorted(named)}" if named else ""
        raise ArgumentError(
            f"The tokenizer {tokenizer.name} has no chat template{others}. Give chat_template, as Jinja text or "
            "a file, or use the tokenizer of an instruction-tuned model."
        )
    if given in named:
        return {"default": named[given]}
    if "{{" in given or "{%" in given:
        return {"default": given}
    try:
        text = Path(given).expanduser().read_text(encoding="utf-8-sig")
        return {"default": str(json.loads(text)["chat_template"]) if given.endswith(".json") else text}
    except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise ArgumentError(
            f"chat_template is {brief(given, 200)}, which is neither Jinja text nor a file that holds a template "
            f"({getattr(error, 'strerror', None) or repr(error)})."
        ) from None


def _checked_args(given: dict[str, Any], templates: dict[str, str]) -> dict[str, Any]:
    """The user's `template_args` in JSON's types, if the templates are valid and read them all."""
    try:
        read = frozenset().union(*map(variables_read, templates.values()))
    except TemplateSyntaxError as error:
        raise ArgumentError(f"The chat template is not valid Jinja: line {error.lineno}: {error.message}") from None
    if "messages" not in read:
        raise ArgumentError("The chat template never reads `messages`; give a chat_template that prints them.")
    if reserved := RESERVED_VARIABLES & given.keys():
        raise ArgumentError(f"template_args sets {min(reserved)!r}, which each record decides; leave it out.")
    try:
        args: dict[str, Any] = json.loads(json.dumps(given))
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"template_args is {brief(given)}: {error}. Give JSON values.") from None
    if unread := sorted(args.keys() - read):
        known = sorted(read - RESERVED_VARIABLES)
        near = get_close_matches(unread[0], known, 1)
        raise ArgumentError(
            f"template_args sets {unread[0]!r}, which the chat template does not read; it reads {known}. "
            + (f"Write {near[0]!r}." if near else "Leave it out.")
        )
    return args


def _check_turn_tokens(source: str, args: dict[str, Any], tokenizer: TokenizerSpec) -> None:
    """Refuse a template that ends a reply without a token to stop at, as one for another tokenizer may."""
    variables = tokenizer.named_tokens | args
    ending = ChatTemplate(source, variables, datetime.now()).ending
    has_control = any(token in ending.closer for token in tokenizer.control_tokens.values())
    if not has_control and "eos_token" in variables_read(source) and not variables.get("eos_token"):
        raise ArgumentError(
            f"The chat template prints eos_token, but the tokenizer {tokenizer.name} names no EOS, so no reply "
            "would teach a model to stop. Give eos_token."
        )
    if ending.closes_nothing:
        raise ArgumentError(
            "The chat template ends a reply with nothing, so no reply would teach a model to stop. Give a "
            "chat_template that prints a stop token, such as {{ eos_token }}, after each reply."
        )
    tags = ending.closing_tags
    if tags and not has_control and not any(_is_one_token(tag, tokenizer) for tag in tags):
        raise ArgumentError(
            f"The chat template ends each reply with {tags[-1]!r}, which is no token of the tokenizer "
            f"{tokenizer.name}. It would become pieces of plain text, at which no model stops. Add it to the tokenizer "
            "as a special token, or give a chat_template made for this tokenizer."
        )


def _is_one_token(text: str, tokenizer: TokenizerSpec) -> bool:
    if tokenizer.python_tokenizer is not None:
        return text in tokenizer.python_tokenizer.get_vocab()
    # The tokenizer "bytes" has no pipeline, and nobody expects turn tokens of it.
    return tokenizer.pipeline is None or json.dumps(text, ensure_ascii=False).encode() in tokenizer.pipeline
