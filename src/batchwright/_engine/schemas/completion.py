"""The `completion` schema, and preference pairs of plain text: a prompt and an answer, joined without a template."""

from typing import Any

from batchwright._engine.core.contents import ANSWERS
from batchwright._engine.core.ledger import Ledger
from batchwright._engine.core.notices import Notice
from batchwright._engine.core.ragged import Ragged
from batchwright._engine.schemas.base import Context, as_text, get_field, is_filled, optional_field
from batchwright._engine.schemas.supervised import SupervisedSchema
from batchwright._engine.text.encoder import repair_surrogates
from batchwright._engine.text.offsets import shared_length

# The joined text, and where its answer starts.
Joined = tuple[str, int]
CHAT_ROLES = frozenset({"history", "system", "tools", "template_args"})


class CompletionSchema(SupervisedSchema[Joined]):
    name = "completion"

    def draft(self, record: dict[Any, Any], columns: dict[str, str], context: Context, counts: Ledger) -> list[Joined]:
        _count_unrendered(record, columns, counts)
        return self._join(_prompt(record, columns, counts), [_text(record, columns, "completion", counts)], counts)

    def tokenise(self, drafts: list[Joined], context: Context) -> tuple[Ragged, Ragged]:
        texts, starts = zip(*drafts, strict=True)
        tokens = context.encoder.completions(texts, starts, context.ledger)
        if self.supervise != "all":
            context.ledger.count(Notice.MERGED_BOUNDARIES, int(tokens.straddles.sum()))
        return tokens.ids, tokens.mask

    def _join(self, prompt: str, answers: list[str], counts: Ledger) -> list[Joined]:
        counts.count(Notice.EMPTY_PROMPTS, not prompt.strip())
        counts.count(Notice.EMPTY_REPLIES, sum(not answer.strip() for answer in answers))
        return [(prompt + answer, len(prompt)) for answer in answers] if prompt or any(answers) else []


class TextPairSchema(CompletionSchema):
    name = "preference"

    def draft(self, record: dict[Any, Any], columns: dict[str, str], context: Context, counts: Ledger) -> list[Joined]:
        _count_unrendered(record, columns, counts)
        answers = [_text(record, columns, side, counts) for side in ANSWERS]
        if columns.keys() & {"prompt", "instruction"}:
            return self._join(_prompt(record, columns, counts), answers, counts)
        # Each side holds the prompt, which is the whole words that the two begin with.
        shared = answers[0][: shared_length(*answers)]
        if any(answer[len(shared) : len(shared) + 1].strip() for answer in answers):
            shared = shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)] if " " in shared else shared
        return self._join(shared, [answer[len(shared) :] for answer in answers], counts)


def _prompt(record: dict[Any, Any], columns: dict[str, str], counts: Ledger) -> str:
    if "instruction" not in columns:
        return _text(record, columns, "prompt", counts)
    # An instruction would run into its answer, and here there is no template to part them.
    sections = {role: _text(record, columns, role, counts) for role in ("system", "instruction", "input")}
    prompt = "".join(f"### {role.title()}:\n{text}\n\n" for role, text in sections.items() if text)
    return prompt and prompt + "### Response:\n"


def _text(record: dict[Any, Any], columns: dict[str, str], role: str, counts: Ledger) -> str:
    column = columns.get(role, "")
    value = optional_field(record, column or None) if role in ("system", "input") else get_field(record, column)
    return repair_surrogates(as_text(value, column, numbers=True), counts)


def _count_unrendered(record: dict[Any, Any], columns: dict[str, str], counts: Ledger) -> None:
    roles = columns.keys() & (CHAT_ROLES - {"system"} if "instruction" in columns else CHAT_ROLES)
    if any(is_filled(optional_field(record, columns[role])) for role in roles):
        counts.count(Notice.UNUSED_CHAT_COLUMNS)
