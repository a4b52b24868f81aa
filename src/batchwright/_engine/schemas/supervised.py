"""The schemas of prompts and answers: how they are recognised, and how those of plain text are joined.

`chat.py` has the schema of those that a chat template renders.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from batchwright._engine.chat.reading import as_messages, as_reply, as_transcript
from batchwright._engine.core.columns import DESIRABLE
from batchwright._engine.core.counters import Count, Counters
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.core.features import (
    ANSWERS,
    LABEL,
    LOSS_MASK,
    MAIN,
    PROMPT,
    Chunk,
    Features,
    Field,
    encode_values,
)
from batchwright._engine.core.unused import VERDICTS, is_filled
from batchwright._engine.objectives.causal import count_targets
from batchwright._engine.readers.base import Records, column_key
from batchwright._engine.schemas.base import (
    Context,
    Detected,
    Encoded,
    Layout,
    Names,
    Roles,
    Schema,
    SchemaType,
    Supervise,
    read_each,
)
from batchwright._engine.schemas.cells import Record, Sample, as_text, find_column, get_field, optional_field
from batchwright._engine.schemas.masks import Spans, find_spans
from batchwright._engine.schemas.text import (
    TokenColumns,
    framed,
    framed_track,
    tokenise_answered,
    tokenise_bare,
    without_doubled_bos,
)
from batchwright._engine.schemas.unused import read_verdict
from batchwright._engine.tokenizer.encoder import repair_surrogates, shared_length
from batchwright._engine.tokenizer.spec import Framing

Draft = TypeVar("Draft")

DIFFERENT_QUESTIONS = "the two sides differ before a reply does, so they answer different questions"
QUESTIONS = ("prompt", "question", "query", "problem", "instruction", "input", "inputs", "q")
REPLIES = ("completion", "response", "answer", "output", "solution", "reply", "outputs", "a")

_CHAT_ROLES = frozenset({"history", "system", "tools", "template_args"})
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
    """A layout of prompts, answers or messages."""

    proven: str | None = None  # A role whose column must be seen to hold messages, since its names have other uses.

    def fits(self, roles: Roles, sample: Sample) -> bool:
        return self.proven is None or sample.holds_messages(roles[self.proven])

    def is_doubtful(self, roles: Roles, sample: Sample) -> bool:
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
    tokenizer, supervise = detected.required_tokenizer(), detected.options.supervise
    features = Features(detected.tracks(ANSWERS if detected.name == "preference" else [MAIN], loss_mask="bool"))
    if detected.name == "unpaired_preference":
        features = replace(features, values=(Field(DESIRABLE),))
    if _wants_template(detected):
        from batchwright._engine.schemas.chat import build_chats  # Only chats need Jinja.

        # A verdict judges the last reply. Earlier ones are its context.
        if features.values and supervise == "assistant" and detected.columns.roles.keys() & {"messages", "history"}:
            supervise = "last_turn"
        return build_chats(detected, features, supervise, beside="answers")
    if tokenizer.eos_id is None and not tokenizer.suffix:
        raise ArgumentError(
            f"The tokenizer {tokenizer.name} names no EOS, so no answer would teach a model to stop. Give eos_token."
        )
    return CompletionSchema(detected.columns, features, supervise, beside="answers")


def _build_prompts(detected: Detected) -> Schema:
    tokenizer = detected.required_tokenizer()
    if _wants_template(detected):
        from batchwright._engine.schemas.chat import build_chats

        return build_chats(detected, Features(detected.tracks([PROMPT])), None, beside="prompts")
    # An encoder was trained on texts that end in the EOS. A decoder would take it for the end of the document.
    suffix = tuple(token for token in tokenizer.suffix if tokenizer.is_for_seq2seq or token != tokenizer.eos_id)
    framing = Framing((tokenizer.prefix, suffix))
    features = Features((framed_track(detected, PROMPT, framing, detected.options.masks),))
    return PromptSchema(detected.columns, features, None, framing, beside="prompts")


def _wants_template(detected: Detected) -> bool:
    """Plain strings are joined as they are, unless the options or the other columns speak of a chat."""
    roles, options, sample = detected.columns.roles, detected.options, detected.sample
    if detected.name == "chat" or "messages" in roles or options.processor:
        return True
    if options.schema == "completion":
        return False
    has_template = bool(detected.required_tokenizer().chat_template)
    if options.chat_template is not None or (has_template and "instruction" in roles):
        return True
    # columns={"prompt": ..., "completion": ...} always means a completion, whatever else the records hold.
    plainly_asked = options.columns.keys() == {"prompt", "completion"}
    context = (cell for role in _CHAT_ROLES for cell in sample.column(roles.get(role)))
    if has_template and not plainly_asked and any(map(is_filled, context)):
        return True
    readers = {"prompt": as_messages, "completion": as_reply, **dict.fromkeys(ANSWERS, as_messages)}
    return any(read(cell) for role, read in readers.items() for cell in sample.column(roles.get(role)))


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


@dataclass(frozen=True)
class DraftedSchema(Schema, Generic[Draft]):
    """Lays each record out as text, with a draft for each track, and then tokenises the drafts together."""

    supervise: Supervise | None  # None for documents without targets.

    @abstractmethod
    def draft(self, record: Record, roles: Roles, context: Context, counters: Counters) -> list[Draft]:
        """A record's drafts, or none if it is empty. `counters` apply only if it is kept. A ValueError rejects it."""

    @abstractmethod
    def tokenise(self, drafts: list[Draft], context: Context) -> TokenColumns:
        """The columns of one track."""

    def describe(self) -> dict[str, Any]:
        return super().describe() | ({"supervise": self.supervise} if self.supervise else {})

    def convert(self, records: Records, context: Context) -> Encoded:
        counters, of_record = context.counters, Counters()
        labelled = [field.name for field in self.features.values if field.name in (LABEL, DESIRABLE)]

        def read(record: Record) -> tuple[list[Draft], Any, Any] | None:
            of_record.counts.clear()
            of_record.names.clear()
            if not (sides := self.draft(record, self.columns.of(record), context, of_record)):
                return None
            if len(sides) == 2 and sides[0] == sides[1]:
                of_record.count(Count.IDENTICAL_PAIRS)
            label = self._label(record, of_record) if labelled else None
            counted = (of_record.counts.copy(), of_record.ignored) if of_record.counts or of_record.names else None
            return sides, label, counted

        rows, numbers = read_each(records, counters, read)
        if not rows:
            return Encoded(Chunk({}), [])
        drafts, labels, counts = zip(*rows, strict=True)
        tracks, has_targets = {}, np.ones(len(rows), bool)
        for side, track in enumerate(self.features.tracks):
            columns = tracks[track.name] = self.tokenise([sides[side] for sides in drafts], context)
            if LOSS_MASK in columns:
                has_targets &= count_targets(columns[LOSS_MASK].offsets, columns[LOSS_MASK].values) > 0
        kept = np.flatnonzero(has_targets).tolist()
        counters.count(Count.RECORDS_WITHOUT_TARGETS, len(rows) - len(kept))
        for counted in filter(None, (counts[index] for index in kept)):
            counters.add(*counted)
        return Encoded(Chunk(tracks, {name: encode_values(labels) for name in labelled}), numbers).keep(kept)

    def _label(self, record: Record, counters: Counters) -> Any:
        """A record's class, or else whether its answer is a good one."""
        if self.labels:
            return self.labels.of_record(record, self.columns, counters)
        return read_verdict(get_field(record, self.columns.roles[LABEL]), self.columns.roles[LABEL])


class Joined(NamedTuple):
    """A prompt with its answer, if it has one, and the spans of the user's masks."""

    text: str
    answer_start: int
    spans: Spans


class CompletionSchema(DraftedSchema[Joined]):
    """A prompt of plain text, directly followed by its answer, or by each of the two answers of a pair."""

    def idle_roles(self) -> frozenset[str]:
        """Only a template renders these, but an instruction has a section for the system prompt."""
        return _CHAT_ROLES - {"system"} if "instruction" in self.columns.roles else _CHAT_ROLES

    def draft(self, record: Record, roles: Roles, context: Context, counters: Counters) -> list[Joined]:
        record, sides = without_echoes(record, roles), ANSWERS if self.name == "preference" else ("completion",)
        answers = [_text(record, roles, side, counters) for side in sides]
        if "prompt" in roles or "instruction" in roles:
            prompt, spans = self._read_prompt(record, roles, counters)
        else:
            prompt = _shared_prompt(answers)
            answers, [spans] = [answer[len(prompt) :] for answer in answers], find_spans(record, self.masks, [prompt])
        counters.count(Count.EMPTY_PROMPTS, not prompt.strip())
        counters.count(Count.EMPTY_REPLIES, sum(not answer.strip() for answer in answers))
        return [Joined(prompt + answer, len(prompt), spans) for answer in answers] if prompt or any(answers) else []

    def tokenise(self, drafts: list[Joined], context: Context) -> TokenColumns:
        texts, answer_starts, spans = zip(*drafts, strict=True)
        columns, straddling = tokenise_answered(texts, answer_starts, spans, context)
        if self.supervise == "all":
            columns[LOSS_MASK].values[:] = True
        else:
            context.counters.count(Count.MERGED_BOUNDARIES, straddling)
        return columns

    def _read_prompt(self, record: Record, roles: Roles, counters: Counters) -> tuple[str, Spans]:
        """The prompt, and its spans. Offsets count within the question, and substrings in every section."""
        is_instruction = "instruction" in roles
        asked = _text(record, roles, "instruction" if is_instruction else "prompt", counters)
        # The first records decide between plain text and chats, and a later one may differ.
        if not is_instruction and as_messages(asked):
            raise ValueError(
                f"column {roles['prompt']!r} holds the messages {brief(asked)}, but the first records hold plain text. "
                "To render all records as chats, give chat_template='default'"
            )
        if not is_instruction and "input" not in roles:
            return asked, find_spans(record, self.masks, [asked])[0] if self.masks else {}
        # An instruction would run into its answer, and here there is no template to part them.
        system = _text(record, roles, "system", counters) if is_instruction else ""
        addition = _text(record, roles, "input", counters)
        found = find_spans(record, self.masks, [asked, system, addition], ["user", "system", "user"])
        sections = ("System", system, found[1]), ("Instruction", asked, found[0]), ("Input", addition, found[2])
        prompt = ""
        spans: Spans = {name: [] for name in self.masks}
        for title, body, in_body in sections:
            if body:
                prompt += f"### {title}:\n"
                for name in spans:
                    spans[name] += [(len(prompt) + start, len(prompt) + stop) for start, stop in in_body[name]]
                prompt += f"{body}\n\n"
        return prompt and f"{prompt}### Response:\n", spans


@dataclass(frozen=True)
class PromptSchema(CompletionSchema):
    """A prompt of plain text. Its ids are those that a completion with this prompt begins with."""

    framing: Framing

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"framing": self.framing}

    def draft(self, record: Record, roles: Roles, context: Context, counters: Counters) -> list[Joined]:
        text, spans = self._read_prompt(record, roles, counters)
        return [Joined(text, len(text), spans)] if text else []

    def tokenise(self, drafts: list[Joined], context: Context) -> TokenColumns:
        texts, _, spans = zip(*drafts, strict=True)
        body = tokenise_bare(texts, spans, context.encoder, context.counters)
        return without_doubled_bos(framed(self.framing, [body]), context.encoder)


def without_echoes(record: Record, roles: Roles, *, in_chat: bool = False) -> Record:
    """If each answer begins with the words of the prompt and goes on, a copy with only what follows. Else `record`."""
    prompt = optional_field(record, roles.get("prompt"))
    names = [find_column(record, roles[role]) for role in ("completion", *ANSWERS) if role in roles]
    if not (names and isinstance(prompt, str) and (words := prompt.rstrip())):
        return record
    rests = {}
    for name in names:
        if not (isinstance(answer := record.get(name), str) and answer.startswith(words)):
            return record
        rest = answer.removeprefix(prompt if answer.startswith(prompt) else words)
        border = answer[len(words) - 1 : len(words) + 1]
        if not rest.strip() or (border.isascii() and border.isalnum()):
            return record
        rests[name] = rest.lstrip() if in_chat else rest
    return record | rests


def _shared_prompt(sides: list[str]) -> str:
    """The prompt of a pair whose sides each hold it: the whole words that the two begin with."""
    shared = sides[0][: shared_length(*sides)]
    if " " in shared and any(side[len(shared) : len(shared) + 1].strip() for side in sides):
        shared = shared[: max(shared.rfind(" "), shared.rfind("\n"))]
    if "Assistant:" not in shared and all(map(as_transcript, sides)):
        raise ValueError(DIFFERENT_QUESTIONS)
    return shared


def _text(record: Record, roles: Roles, role: str, counters: Counters) -> str:
    column = roles.get(role, "")
    value = optional_field(record, column or None) if role in ("system", "input") else get_field(record, column)
    return repair_surrogates(as_text(value, column, numbers=True), counters)
