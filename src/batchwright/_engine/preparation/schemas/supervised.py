"""What the chat, completion and preference schemas share."""

from abc import abstractmethod
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from batchwright._engine.core.errors import brief
from batchwright._engine.core.ledger import Ledger
from batchwright._engine.core.ragged import Ragged, offsets_of
from batchwright._engine.preparation.schemas.base import DOUBTFUL, Context, Encoded, Schema, Supervise, optional_field
from batchwright._engine.readers.model import Records
from batchwright._engine.store.columns import token_type
from batchwright._engine.store.manifest import ColumnType
from batchwright._engine.text.spec import TokenizerSpec

Draft = TypeVar("Draft")
SIDES = ("chosen", "rejected")


class SupervisedSchema(Schema, Generic[Draft]):
    """Each record gives a draft for each stored prefix: one, or the two sides of a pair."""

    prefixes: ClassVar[tuple[str, ...]] = ("",)

    def __init__(self, columns: dict[str, str], tokenizer: TokenizerSpec, supervise: Supervise) -> None:
        stored: dict[str, ColumnType] = {}
        for prefix in self.prefixes:
            stored |= {f"{prefix}input_ids": token_type(tokenizer.vocabulary_size - 1), f"{prefix}loss_mask": "bool"}
        super().__init__(columns, stored)
        self.supervise = supervise

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"supervise": self.supervise}

    @abstractmethod
    def draft(self, record: dict[Any, Any], columns: dict[str, str], context: Context, counts: Ledger) -> list[Draft]:
        """Nothing for an empty record. `counts` hold if the record is kept. Raises a ValueError to reject it."""

    @abstractmethod
    def tokenise(self, drafts: list[Draft], context: Context) -> tuple[Ragged, Ragged]:
        """Ids and masks."""

    def encode(self, records: Records, context: Context) -> Encoded:
        ledger, counts, numbers, noted = context.ledger, Ledger(), [], {}
        drafts: list[list[Draft]] = []
        for record, number in zip(records.values, records.numbers, strict=True):
            counts.counts.clear()
            try:
                if not isinstance(record, dict):
                    raise ValueError(f"the record is {brief(record)}, not an object with {list(self.columns.values())}")
                own = self.columns_of(record)
                sides = self.draft(record, own, context, counts)
                if DOUBTFUL in own and _is_lost(record, own):
                    counts.count("unused_texts")
            except (ValueError, RecursionError) as error:
                ledger.reject(number, str(error) if isinstance(error, ValueError) else "it is nested too deeply")
                continue
            if not sides:
                ledger.count("empty_records")
                continue
            if len(sides) == 2 and sides[0] == sides[1]:
                counts.count("identical_pairs")
            if counts.counts:
                noted[len(drafts)] = counts.counts.copy()
            drafts.append(sides)
            numbers.append(number)
        if not drafts:
            return Encoded({name: Ragged.from_arrays([], kind) for name, kind in self.stored.items()}, [])
        columns: dict[str, Ragged] = {}
        for side, prefix in enumerate(self.prefixes):
            ids, mask = self.tokenise([sides[side] for sides in drafts], context)
            if self.supervise == "all":
                mask.values[:] = True
            columns |= {f"{prefix}input_ids": ids, f"{prefix}loss_mask": mask}
        encoded, kept = _with_targets(columns, numbers, ledger)
        for index in noted.keys() & kept:
            ledger.counts.update(noted[index])
        return encoded


def _is_lost(record: dict[Any, Any], columns: dict[str, str]) -> bool:
    """Many files repeat a part of the prompt, or the last reply, in a column of its own."""
    text = record[columns[DOUBTFUL]]
    used = [optional_field(record, column) for role, column in columns.items() if role != DOUBTFUL]
    return not (isinstance(text, str) and _holds(used, text.strip()))


def _holds(value: Any, text: str) -> bool:
    if isinstance(value, str):
        return text in value
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return any(_holds(part, text) for part in parts)


def _with_targets(columns: dict[str, Ragged], numbers: list[int], ledger: Ledger) -> tuple[Encoded, list[int]]:
    """Leave out and count the documents that have a mask without a target. Also return the indices of the rest."""
    useful = np.ones(len(numbers), bool)
    for name, mask in columns.items():
        if name.endswith("loss_mask"):
            before = offsets_of(mask.values)
            # Nothing predicts a document's first token.
            useful &= before[mask.offsets[1:]] > before[np.minimum(mask.offsets[:-1] + 1, mask.offsets[1:])]
    kept = np.flatnonzero(useful)
    if len(kept) < len(numbers):
        ledger.count("records_without_targets", len(numbers) - len(kept))
        columns, numbers = {name: column.take(kept) for name, column in columns.items()}, [numbers[i] for i in kept]
    return Encoded(columns, numbers), kept.tolist()
