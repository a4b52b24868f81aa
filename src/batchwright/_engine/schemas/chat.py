"""What a chat template renders: chats, and the pairs and prompts that are conversations."""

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
from batchwright._engine.chat.renderer import Renderer, ToolCallError
from batchwright._engine.chat.template import ChatTemplate, variables_read
from batchwright._engine.core.columns import LOSS_WEIGHTS, Column, document_value
from batchwright._engine.core.counters import Count, Counters
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.core.features import IDS, LOSS_MASK
from batchwright._engine.core.hashing import hash_json
from batchwright._engine.core.ragged import Ragged
from batchwright._engine.core.unused import LOSS_SCALES
from batchwright._engine.readers.base import column_key
from batchwright._engine.schemas.base import Context, Roles, SchemaOptions
from batchwright._engine.schemas.cells import Record, Sample, optional_field, parse_cell
from batchwright._engine.schemas.completion import DraftedSchema, without_echoes
from batchwright._engine.schemas.conversations import RESERVED_VARIABLES, read_chat, read_pair
from batchwright._engine.schemas.extras import is_weight
from batchwright._engine.schemas.masks import chat_excerpts
from batchwright._engine.tokenizer.spec import TokenizerSpec


class ChatDraft(NamedTuple):
    """`weighted` holds the same text again for each weight, with only the replies of that weight as targets."""

    text: ChatText
    weighted: Sequence[tuple[float, ChatText]] = ()
    pictures: Sequence[tuple[str, int, int]] = ()


@dataclass(frozen=True)
class ChatSchema(DraftedSchema[ChatDraft]):
    templating: "Templating"
    echoes: bool = False  # Whether answers of plain text begin with their prompt.

    def describe(self) -> dict[str, Any]:
        return super().describe() | self.templating.describe() | ({"echoes": True} if self.echoes else {})

    def read(self, record: Record, roles: Roles, counters: Counters) -> list[Conversation]:
        """A conversation for each track, or none for an empty record."""
        conversation = read_chat(record, roles)
        return [conversation] if conversation.messages else []

    def draft(self, record: Record, roles: Roles, context: Context, counters: Counters) -> list[ChatDraft]:
        record = without_echoes(record, roles, in_chat=True) if self.echoes else record
        conversations = self.read(record, roles, counters)
        for message in conversations[0].messages if conversations else ():  # The sides of a pair share their prompt.
            if message["role"] == "user" and _is_blank(message):
                counters.count(Count.EMPTY_PROMPTS)
        return [self._render(conversation, record, roles, context, counters) for conversation in conversations]

    def tokenise(self, drafts: list[ChatDraft], context: Context) -> dict[str, Ragged]:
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
                conversations = self.read(record, self.columns.of(record), Counters())
                if any(self._weight_keys(conversation) for conversation in conversations):
                    return True
        return False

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
        """The replies that are targets, by their weight, unless that is 1."""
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
                weight = document_value(
                    LOSS_WEIGHTS, Column(dtype="float32"), parse_cell(cell) if isinstance(cell, str) else cell
                )
            except ValueError as error:
                raise ValueError(f"the {key} of message {index + 1} {error}") from None
            if index in conversation.trained:
                weights.setdefault(weight, []).append(index)
        taken = {("message", key) for _, key in keys}
        findings.leftovers = [left for left in findings.leftovers if (left.place, left.key) not in taken]
        return weights

    def _encoder(self, context: Context, *, replies: bool = False) -> ChatEncoder:
        """A worker keeps it, with all that it has learnt about the template. With `replies`, it must find those."""
        everything = not replies and (self.supervise == "all" or self.labels is not None)
        if (key := f"chats {everything}") not in context.cache:
            templates, args = self.templating.templates, self.templating.args
            context.cache[key] = self._encoder_type()(
                context.encoder, templates, args, context.started, everything, self.columns.absent
            )
        encoder: ChatEncoder = context.cache[key]
        return encoder

    def _encoder_type(self) -> Callable[..., ChatEncoder]:
        return ChatEncoder


class LabelledChatSchema(ChatSchema):
    """A whole conversation, with a class or a score."""

    beside = "texts"
    obeys_marks = False


class ChatPairSchema(ChatSchema):
    def read(self, record: Record, roles: Roles, counters: Counters) -> list[Conversation]:
        return read_pair(record, roles)


class ChatPromptSchema(ChatSchema):
    """A conversation without its final reply, up to the header of a new one."""

    beside = "prompts"
    obeys_marks = False

    def read(self, record: Record, roles: Roles, counters: Counters) -> list[Conversation]:
        whole = read_chat(record, roles)
        if not whole.messages:
            return []
        others = [index for index, message in enumerate(whole.messages) if message["role"] != "assistant"]
        if not others:
            raise ValueError("the conversation has only replies, so it is no prompt")
        counters.count(Count.REMOVED_REPLIES, others[-1] + 1 < len(whole.messages))
        return [whole.prompt(others[-1] + 1)]


def _is_blank(message: Message) -> bool:
    return "tool_calls" not in message and not text_of(message).strip()


@dataclass(frozen=True)
class Templating:
    """The chat template and its arguments. `templates` holds a "default", and may hold one for "tool_use"."""

    templates: dict[str, str]
    args: dict[str, Any]
    named_tokens: dict[str, Any]

    def describe(self) -> dict[str, Any]:
        # As text, since a template prints an argument's keys in their order.
        args = json.dumps(sorted(self.args.items()))
        return {"chat_template": hash_json([self.templates, self.named_tokens]), "template_args": hash_json(args)}


def resolve_templating(options: SchemaOptions, tokenizer: TokenizerSpec, *, has_targets: bool) -> Templating:
    """Find the template, and refuse one that cannot work with this tokenizer or these arguments."""
    tokenizer.check_parses_control_tokens("a chat template")
    templates = _templates(options.chat_template, tokenizer)
    try:
        read = frozenset().union(*map(variables_read, templates.values()))
    except TemplateSyntaxError as error:
        raise ArgumentError(f"The chat template is not valid Jinja: line {error.lineno}: {error.message}") from None
    if "messages" not in read:
        raise ArgumentError("The chat template never reads `messages`; give a chat_template that prints them.")
    if reserved := RESERVED_VARIABLES & options.template_args.keys():
        raise ArgumentError(f"template_args sets {min(reserved)!r}, which each record decides; leave it out.")
    try:
        args = json.loads(json.dumps(options.template_args))
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"template_args is {brief(options.template_args)}: {error}. Give JSON values.") from None
    if unread := sorted(args.keys() - read):
        known = sorted(read - RESERVED_VARIABLES)
        near = get_close_matches(unread[0], known, 1)
        raise ArgumentError(
            f"template_args sets {unread[0]!r}, which the chat template does not read; it reads {known}. "
            + (f"Write {near[0]!r}." if near else "Leave it out.")
        )
    if has_targets and "default" in templates:
        _check_turn_tokens(templates["default"], args, tokenizer)
    return Templating(templates, args, {name: str(token) for name, token in tokenizer.named_tokens.items()})


def _check_turn_tokens(source: str, args: dict[str, Any], tokenizer: TokenizerSpec) -> None:
    """A model stops at one token. A template that was written for another tokenizer may end a reply without any."""
    variables = tokenizer.named_tokens | args
    ending = Renderer(ChatTemplate(source, variables, datetime.now())).ending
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
    if (
        not has_control
        and ending.closing_tags
        and not any(_is_one_token(tag, tokenizer) for tag in ending.closing_tags)
    ):
        raise ArgumentError(
            f"The chat template ends each reply with {ending.closing_tags[-1]!r}, which is no token of the tokenizer "
            f"{tokenizer.name}. It would become pieces of plain text, at which no model stops. Add it to the tokenizer "
            "as a special token, or give a chat_template made for this tokenizer."
        )


def _is_one_token(text: str, tokenizer: TokenizerSpec) -> bool:
    if tokenizer.python_tokenizer is not None:
        return text in tokenizer.python_tokenizer.get_vocab()
    # The tokenizer "bytes" has no pipeline, and nobody expects turn tokens of it.
    return tokenizer.pipeline is None or json.dumps(text, ensure_ascii=False).encode() in tokenizer.pipeline


def _templates(given: str | None, tokenizer: TokenizerSpec) -> dict[str, str]:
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
