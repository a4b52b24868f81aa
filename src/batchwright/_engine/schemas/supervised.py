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
from batchwright._engine.schemas.base import Context, Encoded, Schema, Supervise

Draft = TypeVar("Draft")


@dataclass(frozen=True)
class SupervisedSchema(Schema, Generic[Draft]):
    """Each record gives a draft for each track: one, or the two sides of a pair."""

    obeys_marks = True

    supervise: Supervise

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"supervise": self.supervise}

    @abstractmethod
    def draft(self, record: dict[Any, Any], columns: dict[str, str], context: Context, counts: Ledger) -> list[Draft]:
        """Nothing for an empty record. `counts` hold if the record is kept. Raises a ValueError to reject it."""

    @abstractmethod
    def tokenise(self, drafts: list[Draft], context: Context) -> tuple[Ragged, Ragged]:
        """Ids and masks."""

    @abstractmethod
    def extra_masks(self, drafts: list[Draft], ids: Ragged, context: Context) -> dict[str, Ragged]:
        """The user's `masks`."""

    def track(self, drafts: list[Draft], context: Context) -> dict[str, Ragged]:
        """All columns of one track."""
        ids, mask = self.tokenise(drafts, context)
        if self.supervise == "all":
            mask.values[:] = True
        return {IDS: ids, LOSS_MASK: mask} | (self.extra_masks(drafts, ids, context) if self.masks else {})

    def convert(self, records: Records, context: Context) -> Encoded:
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
                sides = self.draft(record, self.columns.of(record), context, counts)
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
        tracks = {
            track.name: self.track([sides[side] for sides in drafts], context)
            for side, track in enumerate(self.contents.tracks)
        }
        encoded, kept = _with_targets(Chunk(tracks), numbers, ledger)
        for index in sorted(noted.keys() & kept):
            ledger.add(*noted[index])
        return encoded


def _with_targets(chunk: Chunk, numbers: list[int], ledger: Ledger) -> tuple[Encoded, list[int]]:
    """Leave out and count the documents that have a mask without a target. Also return the indices of the rest."""
    masks = [columns[LOSS_MASK] for columns in chunk.tracks.values()]
    kept = np.flatnonzero(np.all([count_targets(mask.offsets, mask.values) for mask in masks], axis=0))
    if len(kept) < len(numbers):
        ledger.count(Notice.RECORDS_WITHOUT_TARGETS, len(numbers) - len(kept))
        chunk, numbers = chunk.take(kept), [numbers[index] for index in kept]
    return Encoded(chunk, numbers), kept.tolist()
