"""Prompts and answers of plain text, joined without a template, and what they share with chats."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from batchwright._engine.chat.reading import as_messages, as_transcript
from batchwright._engine.core.counters import Count, Counters
from batchwright._engine.core.errors import brief
from batchwright._engine.core.features import ANSWERS, IDS, LABEL, LOSS_MASK, Chunk, encode_values
from batchwright._engine.core.ragged import Ragged
from batchwright._engine.core.unused import Beside
from batchwright._engine.objectives.causal import count_targets
from batchwright._engine.readers.base import Records
from batchwright._engine.schemas.base import Context, Encoded, Roles, Schema, Supervise, read_each
from batchwright._engine.schemas.cells import Record, as_text, find_column, get_field, optional_field
from batchwright._engine.schemas.conversations import DIFFERENT_QUESTIONS
from batchwright._engine.schemas.mask_rules import Masks
from batchwright._engine.schemas.masks import Spans, framed, joined_spans, masked_bodies, spans_of
from batchwright._engine.schemas.text import without_doubled_bos, without_doubled_tokens
from batchwright._engine.schemas.unused import read_verdict
from batchwright._engine.tokenizer.encoder import repair_surrogates
from batchwright._engine.tokenizer.offsets import shared_length
from batchwright._engine.tokenizer.spec import Framing

CHAT_ROLES = frozenset({"history", "system", "tools", "template_args"})
Draft = TypeVar("Draft")


@dataclass(frozen=True)
class DraftedSchema(Schema, Generic[Draft]):
    """Each record is first laid out as text: a draft for each track. The drafts are then tokenised together.

    `supervise` is None for documents without targets.
    """

    beside: ClassVar[Beside] = "answers"
    obeys_marks = True

    supervise: Supervise | None

    @abstractmethod
    def draft(self, record: Record, roles: Roles, context: Context, counters: Counters) -> list[Draft]:
        """Nothing for an empty record. `counters` apply only if it is kept. Raises a ValueError to reject it."""

    @abstractmethod
    def tokenise(self, drafts: list[Draft], context: Context) -> dict[str, Ragged]:
        """The columns of one track."""

    def describe(self) -> dict[str, Any]:
        return super().describe() | ({"supervise": self.supervise} if self.supervise else {})

    def convert(self, records: Records, context: Context) -> Encoded:
        counters, of_record = context.counters, Counters()
        values = (field.name for field in self.features.values if not field.column)
        labelled = [name for name in values if name not in self.features.media_values]

        def read(record: Record) -> tuple[list[Draft], Any, Any] | None:
            of_record.counts.clear()
            of_record.names.clear()
            sides = self.draft(record, self.columns.of(record), context, of_record)
            if len(sides) == 2 and sides[0] == sides[1]:
                of_record.count(Count.IDENTICAL_PAIRS)
            label = self._label(record, of_record) if sides and labelled else None
            counted = (of_record.counts.copy(), of_record.ignored) if of_record.counts or of_record.names else None
            return (sides, counted, label) if sides else None

        drafts, numbers = read_each(records, counters, read)
        if not drafts:
            return Encoded(Chunk({}), [])
        tracks = {
            track.name: self.tokenise([sides[side] for sides, _, _ in drafts], context)
            for side, track in enumerate(self.features.tracks)
        }
        has_targets = np.ones(len(drafts), bool)
        for mask in (columns[LOSS_MASK] for columns in tracks.values() if LOSS_MASK in columns):
            has_targets &= count_targets(mask.offsets, mask.values) > 0
        kept = np.flatnonzero(has_targets)
        counters.count(Count.RECORDS_WITHOUT_TARGETS, len(drafts) - len(kept))
        for counted in filter(None, (drafts[index][1] for index in kept.tolist())):
            counters.add(*counted)
        chunk = Chunk(tracks, {name: encode_values([label for _, _, label in drafts]) for name in labelled})
        return Encoded(
            chunk if len(kept) == len(drafts) else chunk.take(kept), [numbers[index] for index in kept.tolist()]
        )

    def _label(self, record: Record, counters: Counters) -> Any:
        """A class, or else whether the answer is a good one."""
        if self.labels:
            return self.labels.of_record(record, self.columns, counters)
        return read_verdict(get_field(record, self.columns.roles[LABEL]), self.columns.roles[LABEL])


class Joined(NamedTuple):
    """A prompt with its answer, if it has one, and the spans of the user's masks."""

    text: str
    answer_start: int
    spans: Spans


class CompletionSchema(DraftedSchema[Joined]):
    def idle_roles(self) -> frozenset[str]:
        """Only a template renders these, but an instruction has a section for the system prompt."""
        return CHAT_ROLES - {"system"} if "instruction" in self.columns.roles else CHAT_ROLES

    def draft(self, record: Record, roles: Roles, context: Context, counters: Counters) -> list[Joined]:
        record = without_echoes(record, roles)
        prompt = _read_prompt(record, roles, self.masks, counters)
        return _join(*prompt, [_text(record, roles, "completion", counters)], counters)

    def tokenise(self, drafts: list[Joined], context: Context) -> dict[str, Ragged]:
        encoder, (texts, starts, spans) = context.encoder, zip(*drafts, strict=True)
        others = [[found[name] for found in spans] for name in self.masks]
        tokens = encoder.completions(texts, starts, context.counters, others)
        if self.supervise == "all":
            tokens.mask.values[:] = True
        else:
            context.counters.count(Count.MERGED_BOUNDARIES, int(tokens.straddles.sum()))
        masks = dict(zip(self.masks, tokens.others, strict=True))
        return without_doubled_tokens({IDS: tokens.ids, LOSS_MASK: tokens.mask} | masks, texts, encoder)


class TextPairSchema(CompletionSchema):
    def draft(self, record: Record, roles: Roles, context: Context, counters: Counters) -> list[Joined]:
        record = without_echoes(record, roles)
        answers = [_text(record, roles, side, counters) for side in ANSWERS]
        if roles.keys() & {"prompt", "instruction"}:
            return _join(*_read_prompt(record, roles, self.masks, counters), answers, counters)
        # Each side holds the prompt, which is the whole words that the two begin with.
        shared = answers[0][: shared_length(*answers)]
        if any(answer[len(shared) : len(shared) + 1].strip() for answer in answers):
            shared = shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)] if " " in shared else shared
        if "Assistant:" not in shared and all(map(as_transcript, answers)):
            raise ValueError(DIFFERENT_QUESTIONS)
        return _join(shared, spans_of(record, self.masks, shared), [text[len(shared) :] for text in answers], counters)


@dataclass(frozen=True)
class PromptSchema(CompletionSchema):
    """Its ids are those that a completion with this prompt begins with."""

    beside = "prompts"
    obeys_marks = False

    framing: Framing

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"framing": self.framing}

    def draft(self, record: Record, roles: Roles, context: Context, counters: Counters) -> list[Joined]:
        text, spans = _read_prompt(record, roles, self.masks, counters)
        return [Joined(text, len(text), spans)] if text else []

    def tokenise(self, drafts: list[Joined], context: Context) -> dict[str, Ragged]:
        texts, _, spans = zip(*drafts, strict=True)
        bodies, masks = masked_bodies(context.encoder, texts, spans, context.counters)
        ids = self.framing.ids([bodies])
        return without_doubled_bos({IDS: ids} | framed(ids, (self.framing.frame.opening, masks)), context.encoder)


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


def _read_prompt(record: Record, roles: Roles, masks: Masks, counters: Counters) -> tuple[str, Spans]:
    """A mask's offsets count within the prompt or instruction, and its substrings in every section."""
    is_instruction = "instruction" in roles
    asked = _text(record, roles, "instruction" if is_instruction else "prompt", counters)
    # The first records decide between plain text and chats, and a later one may differ.
    if not is_instruction and as_messages(asked):
        raise ValueError(
            f"column {roles['prompt']!r} holds the messages {brief(asked)}, but the first records hold plain text. To "
            "render all records as chats, give chat_template='default'"
        )
    if not is_instruction and "input" not in roles:
        return asked, spans_of(record, masks, asked) if masks else {}
    # An instruction would run into its answer, and here there is no template to part them.
    system = _text(record, roles, "system", counters) if is_instruction else ""
    text, placed = "", {}
    for title, body in {
        "System": system,
        "Instruction": asked,
        "Input": _text(record, roles, "input", counters),
    }.items():
        heading = f"### {title}:\n"
        placed[title] = len(text + heading), body
        text += body and f"{heading}{body}\n\n"
    spans = joined_spans(record, masks, [placed.pop("Instruction"), *placed.values()]) if masks else {}
    return text and f"{text}### Response:\n", spans


def _join(prompt: str, spans: Spans, answers: list[str], counters: Counters) -> list[Joined]:
    counters.count(Count.EMPTY_PROMPTS, not prompt.strip())
    counters.count(Count.EMPTY_REPLIES, sum(not answer.strip() for answer in answers))
    return [Joined(prompt + answer, len(prompt), spans) for answer in answers] if prompt or any(answers) else []


def _text(record: Record, roles: Roles, role: str, counters: Counters) -> str:
    column = roles.get(role, "")
    value = optional_field(record, column or None) if role in ("system", "input") else get_field(record, column)
    return repair_surrogates(as_text(value, column, numbers=True), counters)
