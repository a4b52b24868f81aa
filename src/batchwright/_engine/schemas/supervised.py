"""What the chat, completion and preference schemas share."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from batchwright._engine.batch.causal import count_targets
from batchwright._engine.core.contents import IDS, LOSS_MASK, Chunk
from batchwright._engine.core.errors import brief
from batchwright._engine.core.ledger import Ledger
from batchwright._engine.core.notices import Notice
from batchwright._engine.core.ragged import Ragged
from batchwright._engine.readers.model import Records
from batchwright._engine.schemas.base import DOUBTFUL, Context, Encoded, Schema, Supervise, optional_field

Draft = TypeVar("Draft")


@dataclass(frozen=True)
class SupervisedSchema(Schema, Generic[Draft]):
    """Each record gives a draft for each track: one, or the two sides of a pair."""

    supervise: Supervise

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
            counts.names.clear()
            try:
                if not isinstance(record, dict):
                    raise ValueError(
                        f"the record is {brief(record)}, not an object with {list(self.columns.roles.values())}"
                    )
                own = self.columns.of(record)
                sides = self.draft(record, own, context, counts)
                if DOUBTFUL in own and _is_lost(record, own):
                    counts.count(Notice.UNUSED_TEXTS)
            except (ValueError, RecursionError) as error:
                ledger.reject(number, str(error) if isinstance(error, ValueError) else "it is nested too deeply")
                continue
            if not sides:
                ledger.count(Notice.EMPTY_RECORDS)
                continue
            if len(sides) == 2 and sides[0] == sides[1]:
                counts.count(Notice.IDENTICAL_PAIRS)
            if counts.counts or counts.names:
                noted[len(drafts)] = (counts.counts.copy(), counts.ignored)
            drafts.append(sides)
            numbers.append(number)
        if not drafts:
            return Encoded(Chunk({}), [])
        tracks = {}
        for side, track in enumerate(self.contents.tracks):
            ids, mask = self.tokenise([sides[side] for sides in drafts], context)
            if self.supervise == "all":
                mask.values[:] = True
            tracks[track.name] = {IDS: ids, LOSS_MASK: mask}
        encoded, kept = _with_targets(Chunk(tracks), numbers, ledger)
        for index in sorted(noted.keys() & kept):
            ledger.add(*noted[index])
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


def _with_targets(chunk: Chunk, numbers: list[int], ledger: Ledger) -> tuple[Encoded, list[int]]:
    """Leave out and count the documents that have a mask without a target. Also return the indices of the rest."""
    masks = [columns[LOSS_MASK] for columns in chunk.tracks.values()]
    kept = np.flatnonzero(np.all([count_targets(mask.offsets, mask.values) for mask in masks], axis=0))
    if len(kept) < len(numbers):
        ledger.count(Notice.RECORDS_WITHOUT_TARGETS, len(numbers) - len(kept))
        chunk, numbers = chunk.take(kept), [numbers[index] for index in kept]
    return Encoded(chunk, numbers), kept.tolist()
