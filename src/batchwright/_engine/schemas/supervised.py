"""The schemas of prompts and answers: how they are recognised, and whether a chat template renders them.

`chat.py` has those that are rendered, and `completion.py` those that are joined as they are.
"""

from dataclasses import dataclass, replace

from batchwright._engine.chat.reading import as_messages, as_reply
from batchwright._engine.core.columns import DESIRABLE
from batchwright._engine.core.errors import ArgumentError
from batchwright._engine.core.features import ANSWERS, LABEL, MAIN, PROMPT, Features, Field
from batchwright._engine.core.unused import VERDICTS, is_filled
from batchwright._engine.readers.base import column_key
from batchwright._engine.schemas.base import Detected, Layout, Names, Roles, Schema, SchemaType
from batchwright._engine.schemas.cells import Sample, optional_field
from batchwright._engine.schemas.completion import (
    CHAT_ROLES,
    CompletionSchema,
    PromptSchema,
    TextPairSchema,
    without_echoes,
)
from batchwright._engine.schemas.labels import Labels
from batchwright._engine.schemas.text import check_eos
from batchwright._engine.tokenizer.spec import Framing

QUESTIONS = ("prompt", "question", "query", "problem", "instruction", "input", "inputs", "q")
REPLIES = ("completion", "response", "answer", "output", "solution", "reply", "outputs", "a")

_MESSAGES = ("messages", "conversations", "conversation")
_REJECTED = ("rejected_response", "rejected_messages")
_SIDES: Names = {
    "chosen": ("chosen", "chosen_messages", "chosen_response", "preferred_output"),
    "rejected": ("rejected", *_REJECTED, "non_preferred_output"),
}
_CONTEXT: Names = {
    "system": ("system", "system_prompt", "system_instruction"),
    "tools": ("tools", "functions", "tool_config"),
    "template_args": ("chat_template_kwargs",),
}
_RESPONSES: Names = {**_CONTEXT, "system": (*_CONTEXT["system"], "instructions")}  # OpenAI's Responses.
_ALPACA: Names = {"input": ("input", "context"), "history": ("history",), **_CONTEXT}
_VERDICT: Names = {LABEL: ()}  # Its usual names are found record by record, with the other marks.


@dataclass(frozen=True)
class _Turns(Layout):
    """The column of the role `proven` must be seen to hold messages, since its names also stand for other things."""

    proven: str | None = None

    def fits(self, roles: Roles, sample: Sample) -> bool:
        return self.proven is None or sample.holds_messages(roles[self.proven])

    def is_namesake(self, roles: Roles, sample: Sample) -> bool:
        """A column named "conversation" may only say which one a text is from, and "rejected_response" be empty."""
        if "rejected" in roles and column_key(roles["rejected"]) != "rejected" and not sample.cells(roles["rejected"]):
            return True
        return "messages" in roles and sample.holds_scalars(roles["messages"])

    def has_place_for(self, role: str, roles: Roles, sample: Sample) -> bool:
        """An input or a history joins a prompt of plain text. Sides that are whole conversations have no place."""
        if role == "prompt":
            return True
        if "prompt" not in roles or sample.holds_messages(roles["prompt"]):
            return False
        return not sample.holds_messages(roles["chosen"]) or sample.adds_text(roles["prompt"], [roles["chosen"]])


def _build_answers(detected: Detected) -> Schema:
    options, columns, is_pair = detected.options, detected.columns, detected.name == "preference"
    tokenizer = detected.required_tokenizer()
    features = Features(detected.tracks(ANSWERS if is_pair else [MAIN], loss_mask="bool"))
    supervise = options.supervise
    if detected.name == "unpaired_preference":
        features = replace(features, values=(Field(DESIRABLE),))
        # The label judges the last reply. Earlier ones are its context.
        if supervise == "assistant" and columns.roles.keys() & {"messages", "history"}:
            supervise = "last_turn"
    if not _wants_template(detected):
        options.refuse_chat_options(detected.name, ("assistant", "all"))
        check_eos(tokenizer, has_answers=True)
        return (TextPairSchema if is_pair else CompletionSchema)(columns, features, options.supervise)
    from batchwright._engine.schemas import chat  # Only chats need Jinja.

    templating = chat.resolve_templating(options, tokenizer, has_targets=True)
    # One reply may quote its question, but where most do, the file holds the prompt in its answers too.
    echoing = sum(without_echoes(record, columns.roles) is not record for record in detected.records)
    kind = chat.ChatPairSchema if is_pair else chat.ChatSchema
    name = "chat" if detected.name == "completion" else detected.name
    return kind(columns, features, supervise, templating, 2 * echoing > len(detected.records), name=name)


def build_labelled_chats(detected: Detected, labels: Labels) -> Schema:
    from batchwright._engine.schemas import chat

    if (supervise := detected.options.supervise) != "assistant":
        raise ArgumentError(f"supervise is {supervise!r}, but a chat with a class has no other target. Leave it out.")
    templating = chat.resolve_templating(detected.options, detected.required_tokenizer(), has_targets=False)
    features = Features(detected.tracks([MAIN]), (labels.field,))
    return chat.LabelledChatSchema(detected.columns, features, None, templating, labels=labels)


def _build_prompts(detected: Detected) -> Schema:
    options, tokenizer, [track] = detected.options, detected.required_tokenizer(), detected.tracks([PROMPT])
    if not _wants_template(detected):
        options.refuse_chat_options(detected.name)
        # An encoder was trained on texts that end in the EOS. A decoder would take it for the end of the document.
        suffix = tuple(token for token in tokenizer.suffix if tokenizer.is_for_seq2seq or token != tokenizer.eos_id)
        framing = Framing((tokenizer.prefix, suffix))
        return PromptSchema(detected.columns, Features((replace(track, frame=framing.frame),)), None, framing)
    from batchwright._engine.schemas import chat

    templating = chat.resolve_templating(options, tokenizer, has_targets=False)
    if options.supervise != "assistant":
        raise ArgumentError(f"supervise is {options.supervise!r}, but prompts have no targets. Leave it out.")
    return chat.ChatPromptSchema(detected.columns, Features((track,)), None, templating)


def _wants_template(detected: Detected) -> bool:
    """Plain strings are joined as they are, unless the options or the other columns speak of a chat."""
    columns, options, records = detected.columns.roles, detected.options, detected.records
    if detected.name == "chat" or "messages" in columns or options.processor:
        return True
    if options.schema == "completion":
        return False
    has_template = bool(detected.required_tokenizer().chat_template)
    if options.chat_template is not None or (has_template and "instruction" in columns):
        return True
    # columns={"prompt": ..., "completion": ...} always means a completion, whatever else the records hold.
    plainly_asked = options.columns.keys() == {"prompt", "completion"}
    cells = (optional_field(record, columns[role]) for role in CHAT_ROLES & columns.keys() for record in records)
    if has_template and not plainly_asked and any(map(is_filled, cells)):
        return True
    readers = {"prompt": as_messages, "completion": as_reply, **dict.fromkeys(ANSWERS, as_messages)}
    return any(read(optional_field(record, columns.get(role))) for role, read in readers.items() for record in records)


_JOINED = (
    _Turns({"instruction": ("instruction",), "completion": ("output", "response", "completion")}, _ALPACA, _VERDICT),
    _Turns(
        {"prompt": ("prompt",), "completion": ("completion", "response")},
        _CONTEXT,
        {"prompt": ("question", "input"), "completion": ("answer", "output"), "history": ("history",), **_VERDICT},
    ),
)
_REQUEST: Names = {"prompt": ("input",), "completion": ("output",)}


def labelled_chats(labels: Names, vague: Names) -> list[Layout]:
    """The layouts of conversations that have a class."""
    answered: Names = {"prompt": ("prompt",), "completion": ("completion", "response")}
    return [
        _Turns({"messages": _MESSAGES}, {**labels, **_CONTEXT}, vague, proven="messages"),
        _Turns(answered, {**labels, **_CONTEXT}, vague, proven="prompt"),
    ]


COMPLETION = SchemaType(
    "completion", "prompts and answers", _build_answers, [replace(layout, tried="first") for layout in _JOINED]
)
CHAT = SchemaType(
    "chat",
    "turns of a chat",
    _build_answers,
    [
        _Turns({"messages": _MESSAGES}, _CONTEXT, _VERDICT, tried="first"),
        *_JOINED,
        _Turns(_REQUEST, _RESPONSES, _VERDICT, tried="last", proven="prompt"),
        _Turns(_REQUEST, _RESPONSES, _VERDICT, tried="last", proven="completion"),
        _Turns({"messages": ("contents", "input")}, _RESPONSES, _VERDICT, tried="last", proven="messages"),
    ],
)
PREFERENCE = SchemaType(
    "preference",
    "preference pairs",
    _build_answers,
    [
        _Turns({"instruction": ("instruction",), **_SIDES}, _ALPACA, tried="first"),
        _Turns(
            _SIDES,
            {"prompt": ("prompt", *_MESSAGES, "question", "input"), **_CONTEXT},
            if_lost={"prompt": ("query", "problem"), "input": ("input", "context"), "history": ("history", *_MESSAGES)},
            tried="first",
        ),
        _Turns({"messages": _MESSAGES, "rejected": _REJECTED}, _CONTEXT, tried="first"),
    ],
)
UNPAIRED_PREFERENCE = SchemaType(
    "unpaired_preference",
    "answers that are called good or bad",
    _build_answers,
    [
        replace(layout, required={**layout.required, LABEL: ("label", *sorted(VERDICTS))}, tried="on request")
        for layout in CHAT.layouts
    ],
)
PROMPTS = SchemaType(
    "prompt",
    "prompts without answers",
    _build_prompts,
    [
        _Turns({"messages": _MESSAGES}, _CONTEXT),
        _Turns({"instruction": ("instruction",)}, _ALPACA),
        _Turns({"messages": ("contents", "input")}, _RESPONSES, proven="messages"),
        _Turns({"prompt": (*QUESTIONS, "text")}, _CONTEXT),
    ],
)
