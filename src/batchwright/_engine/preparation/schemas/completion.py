"""The `completion` schema, and preference pairs of plain text: a prompt and an answer, joined without a template."""

from typing import Any

from batchwright._engine.core.ledger import Ledger
from batchwright._engine.core.ragged import Ragged
from batchwright._engine.preparation.schemas.base import Context, as_text, get_field, optional_field
from batchwright._engine.preparation.schemas.supervised import SIDES, SupervisedSchema
from batchwright._engine.text.encoder import repair_surrogates
from batchwright._engine.text.offsets import shared_length

# The joined text, and where its answer starts.
Joined = tuple[str, int]


class CompletionSchema(SupervisedSchema[Joined]):
    name = "completion"

    def draft(self, record: dict[Any, Any], context: Context, counts: Ledger) -> list[Joined]:
        return self._join(self._prompt(record, counts), [self._text(record, "completion", counts)], counts)

    def tokenise(self, drafts: list[Joined], context: Context) -> tuple[Ragged, Ragged]:
        texts, starts = zip(*drafts, strict=True)
        tokens = context.encoder.completions(texts, starts, context.ledger)
        if self.supervise != "all":
            context.ledger.count("merged_boundaries", int(tokens.straddles.sum()))
        return tokens.ids, tokens.mask

    def _join(self, prompt: str, answers: list[str], counts: Ledger) -> list[Joined]:
        counts.count("empty_replies", sum(not answer.strip() for answer in answers))
        return [(prompt + answer, len(prompt)) for answer in answers] if prompt or any(answers) else []

    def _prompt(self, record: dict[Any, Any], counts: Ledger) -> str:
        if "instruction" not in self.columns:
            return self._text(record, "prompt", counts)
        # An instruction would run into its answer, and here there is no template to part them.
        sections = {role: self._text(record, role, counts) for role in ("system", "instruction", "input")}
        prompt = "".join(f"### {role.title()}:\n{text}\n\n" for role, text in sections.items() if text)
        return prompt and prompt + "### Response:\n"

    def _text(self, record: dict[Any, Any], role: str, counts: Ledger) -> str:
        column = self.columns.get(role, "")
        value = optional_field(record, column or None) if role in ("system", "input") else get_field(record, column)
        return repair_surrogates(as_text(value, column, numbers=True), counts)


class TextPairSchema(CompletionSchema):
    name = "preference"
    prefixes = tuple(f"{side}_" for side in SIDES)

    def draft(self, record: dict[Any, Any], context: Context, counts: Ledger) -> list[Joined]:
        answers = [self._text(record, side, counts) for side in SIDES]
        if self.columns.keys() & {"prompt", "instruction"}:
            return self._join(self._prompt(record, counts), answers, counts)
        # Each side holds the prompt, which is the whole words that the two begin with.
        shared = answers[0][: shared_length(*answers)]
        if any(answer[len(shared) : len(shared) + 1].strip() for answer in answers):
            shared = shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)] if " " in shared else shared
        return self._join(shared, [answer[len(shared) :] for answer in answers], counts)
