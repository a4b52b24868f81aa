"""Columns that a schema leaves unused, and those that say that a record is not to be trained on.

`core/unused.py` has the rule for one cell. Here it is applied to batches of records.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from batchwright._engine.core import unused as rule
from batchwright._engine.core.columns import DESIRABLE, LOSS_WEIGHTS, MARGIN
from batchwright._engine.core.counters import Count, Counters, RecordError
from batchwright._engine.core.errors import brief
from batchwright._engine.core.features import IDS, LABEL, TOKEN_TYPES, Field
from batchwright._engine.core.unused import FORBIDS, LOSS_SCALES, PERMITS, VERDICTS, WEIGHTS, Kind, as_truth, is_filled
from batchwright._engine.readers.base import Records, column_key, without_texts
from batchwright._engine.schemas.cells import Record, keys_of

if TYPE_CHECKING:
    from batchwright._engine.schemas.base import Columns, Schema

_JUDGEMENTS = {"desirable": True, "undesirable": False}
# By key, the columns that are carried unasked if the first records hold them.
_CARRIED = dict.fromkeys(LOSS_SCALES, LOSS_WEIGHTS) | {column_key(name): name for name in (MARGIN, TOKEN_TYPES)}
_JUDGED_CELLS, _MOST_LISTED = 100, 20


class Finding(NamedTuple):
    """What an unused column holds. A column of splits has the `side` of its first cell."""

    kind: Kind | None
    side: bool | None = None


class Loss(NamedTuple):
    """The first cell of a column that may not be left out."""

    row: int
    name: Any
    kind: Kind | None


class Usage:
    """Accounts for the columns that a schema does not use: it refuses a loss, and names the others."""

    def __init__(self, schema: Schema) -> None:
        columns, idle = schema.columns, schema.idle_roles()
        roles = [*((column_key(column), role) for role, column in columns.roles.items()), *columns.late.items()]
        self.marks, self._columns, self._beside = Marks.of(schema), columns, schema.beside
        # The main column comes first: the ids, or the text.
        self._used = [key for key, role in sorted(roles, key=lambda pair: pair[1] != IDS) if role not in idle]
        self._findings = columns.findings | {key: Finding("input") for key, role in roles if role in idle}
        self._unnests = schema.unnest is not None

    def survey(self, first: list[Record]) -> Columns:
        """The schema's columns, with what the first records hold in the unused ones, and which of those to read."""
        names = set().union(*first)
        filled, used = _rows_that_fill(first, self._unused(names)), self._used_among(names)
        findings = {column_key(name): self._judge(name, rows, first, used) for name, rows in filled.items()}
        # A corpus is large, and what the user has dismissed may be, or may be impossible to send to a worker.
        if self._unnests or (self._beside != "text" and not self._columns.absent and all(map(_is_plain, first))):
            return replace(self._columns, findings=findings)
        kinds = rule.KINDS | {key: finding.kind for key, finding in findings.items() if finding.kind}
        may_be_lost = {key for key, kind in kinds.items() if rule.may_be_lost(kind, self._beside)}
        empty = keys_of(names) - findings.keys()
        # A picture's address is judged by the page's.
        pages = keys_of(name for record in first for name, cell in record.items() if rule.is_address(cell))
        return replace(self._columns, findings=findings, watched=empty | pages | may_be_lost)

    def lost_columns(self, records: Sequence[Record]) -> list[Any]:
        """The columns that would be lost, among the records that no mark leaves out."""
        names = set().union(*records)
        marks = self.marks.among(names)
        records = [row for row in records if all(self.marks.says(name, row.get(name)) is not False for name in marks)]
        return [loss.name for loss in self._losses(records, names, _rows_that_fill(records, self._unused(names)))]

    def check(self, batch: Records, converted: list[int], names: Collection[Any], counters: Counters) -> None:
        """Refuse what is lost, and count the rest. The records with the numbers `converted` became documents."""
        if not (unused := self._unused(names)):
            return
        outlines, kept = without_texts(batch.values), set(converted)
        rows = [row for row, record in enumerate(outlines) if isinstance(record, dict)]
        if counters.on_skip:  # The others may be bad records.
            rows = [row for row in rows if batch.numbers[row] in kept]
        records = batch.values if len(rows) == len(outlines) else [batch.values[row] for row in rows]
        numbers = [batch.numbers[row] for row in rows]
        filled = _rows_that_fill([outlines[row] for row in rows], unused)
        empty = {row for row, number in enumerate(numbers) if number not in kept}
        if losses := sorted(self._losses(records, names, filled, empty), key=lambda loss: loss.row):
            raise RecordError(numbers[losses[0].row], self._refusal(losses, records), skippable=False)
        for name, rows in filled.items():
            if column_key(name) in self.marks.keys:
                rows = [row for row in rows if self.marks.says(name, records[row][name]) is None]
            counters.ignore("column", str(name), len(rows))

    def _unused(self, names: Iterable[Any]) -> list[Any]:
        taken = {*self._used, *self._columns.settled}
        return sorted((name for name in names if column_key(name) not in taken), key=str)

    def _used_among(self, names: Iterable[Any]) -> list[Any]:
        used = [name for name in names if column_key(name) in self._used]
        return sorted(used, key=lambda name: self._used.index(column_key(name)))

    def _judge(self, name: Any, rows: list[int], records: Sequence[Record], used: list[Any]) -> Finding:
        judged = [records[row] for row in rows[:_JUDGED_CELLS]]
        cells = [record[name] for record in judged]
        kind = rule.kind_of(str(name), cells, self._beside)
        if kind == "split":
            return Finding(kind, next(side for side in map(rule.side_of, cells) if side is not None))
        # Beside plain text, what is shorter than it describes it.
        if kind == "prose" and self._beside == "text":
            is_longer = sum(len(str(cell)) for cell in cells) > sum(len(str(row.get(used[0]))) for row in judged)
            return Finding(kind if is_longer else None)
        return Finding(kind)

    def _losses(
        self, records: Sequence[Record], names: Iterable[Any], filled: dict[Any, list[int]], empty: Collection[int] = ()
    ) -> Iterator[Loss]:
        """The rows that are `empty` gave no document."""
        used = self._used_among(names)
        for name, rows in filled.items():
            if column_key(name) in self._columns.dismissed:
                continue
            finding = self._findings.get(column_key(name))
            # Corpora are too varied for one batch to overrule the first records.
            if finding is None or not (self._beside == "text" or rule.may_be_lost(finding.kind, self._beside)):
                finding = self._judge(name, rows, records, used)
            if not rule.may_be_lost(finding.kind, self._beside):
                continue
            # A record that gave no document loses nothing, unless its text is in another column.
            holds_text = finding.kind in ("input", "answer", "prose")
            for row in rows:
                if (holds_text or row not in empty) and self._is_lost(finding, name, records[row], used):
                    yield Loss(row, name, finding.kind)
                    break

    def _is_lost(self, finding: Finding, name: Any, record: Record, used: list[Any]) -> bool:
        if finding.kind == "split":
            return rule.side_of(record[name]) not in (None, finding.side)
        cells = [record[column] for column in used if column in record]
        kept = rule.Kept(self._beside, cells, self._columns.chosen, record)
        return rule.is_lost(finding.kind, str(name), record[name], kept)

    def _refusal(self, losses: list[Loss], records: Sequence[Record]) -> str:
        (row, name, kind), names = losses[0], [str(loss.name) for loss in losses[:_MOST_LISTED]]
        cell, what, advice = records[row][name], rule.in_words(kind), self._columns.advice
        accepting = f"give columns={self._columns.given | dict.fromkeys(names)}"
        if kind == "split":
            return (
                f"column {name!r} holds {brief(cell)}: {what}. One store would hold both. To keep it, and then choose "
                f"a side with store.select, give metadata={[str(name)]}. To accept that, {accepting}"
            )
        if self._beside == "texts" and isinstance(cell, list) and kind in ("input", "prose"):
            what = "a list of texts that no role takes"
        carried = _CARRIED.get(column_key(name))
        if not advice and carried and (carried != TOKEN_TYPES or self._beside == "ids"):
            advice = f"To keep it, give extra_columns={[carried]}. "
        if not advice and kind == "media":
            advice = f"{rule.MEDIA_ADVICE}. "
        also = f", and so would {brief(names[1:], 400)}" if names[1:] else ""
        is_verdict = kind == "label" and self._beside == "answers"
        purpose = "Only if it does not judge the answer" if is_verdict else "To accept the loss"
        problem = f"column {name!r} holds {brief(cell)}: {what}. It would be left out{also}"
        return f"{problem}. {advice}{purpose}, {accepting}"


@dataclass(frozen=True)
class Marks:
    """The `keys` of the columns that may say that a record is not to be trained on, or that its answer is bad."""

    keys: frozenset[str] = frozenset()
    verdict: str | None = None  # That of the column which the user named to judge the answers.

    @classmethod
    def of(cls, schema: Schema) -> Marks:
        """Only answers obey marks. Pairs have no verdicts, and unpaired preferences store theirs."""
        if schema.beside != "answers":
            return cls()
        columns, features = schema.columns, schema.features
        keys = (PERMITS | WEIGHTS | FORBIDS) - columns.dismissed
        if Field(DESIRABLE) in features.values or len(features.tracks) > 1:
            return cls(keys)
        if LABEL not in columns.roles:
            return cls(keys | (VERDICTS - columns.dismissed))
        verdict = column_key(columns.roles[LABEL])
        return cls(keys | {verdict}, verdict)

    def among(self, names: Iterable[Any]) -> list[Any]:
        return sorted((name for name in names if column_key(name) in self.keys), key=str)

    def says(self, name: Any, cell: Any) -> bool | None:
        """Whether to train. None for a cell that means something else, such as a weight of 0.5 or a class."""
        key = column_key(name)
        # A label of 0 or 1 may be the class that the answer spells out, and a loss may be a model's on the record.
        is_doubtful = key in ("label", "loss") and key != self.verdict
        if is_doubtful and str(cell).strip().casefold() not in ("true", "false", *_JUDGEMENTS):
            return None
        truth = _as_verdict(cell)
        return None if truth is None else truth != (key in FORBIDS)

    def admit(self, records: Records, names: Iterable[Any], counters: Counters) -> Records:
        """The records that no mark refuses. `names` are their columns."""
        if not (marks := self.among(names)):
            return records
        kept = []
        for index, (record, number) in enumerate(zip(records.values, records.numbers, strict=True)):
            try:
                refusal = self._refusal(record, marks) if isinstance(record, dict) else None
            except ValueError as error:
                counters.reject(number, str(error))
                continue
            if refusal:
                counters.count(refusal)
            else:
                kept.append(index)
        return replace(records, values=[records.values[i] for i in kept], numbers=[records.numbers[i] for i in kept])

    def _refusal(self, record: Record, marks: list[Any]) -> Count | None:
        """What a record that a mark refuses is counted as. Raises a ValueError to reject it."""
        refusal = None
        for name in marks:
            key, cell = column_key(name), record.get(name)
            if key in LOSS_SCALES and isinstance(cell, float) and cell != cell:
                raise ValueError(f"column {name!r} holds nan; give a finite number")
            if key == self.verdict and is_filled(cell):
                read_verdict(cell, name)
            if refusal is None and self.says(name, cell) is False:
                refusal = Count.UNDESIRABLE_ANSWERS if key == self.verdict or key in VERDICTS else Count.MARKED_RECORDS
        return refusal


def read_verdict(cell: Any, column: str) -> bool:
    """Whether an answer is a good one. Raises a ValueError to reject the record."""
    if (verdict := _as_verdict(cell)) is None:
        raise ValueError(f"column {column!r} holds {brief(cell)}, a label that is neither true nor false")
    return verdict


def _as_verdict(cell: Any) -> bool | None:
    return _JUDGEMENTS.get(cell.strip().casefold(), as_truth(cell)) if isinstance(cell, str) else as_truth(cell)


def _rows_that_fill(records: Sequence[Record], names: list[Any]) -> dict[Any, list[int]]:
    """For each of these columns that some record fills, those records' indices."""
    rows: dict[Any, list[int]] = {name: [] for name in names}
    for row, record in enumerate(records):
        for name in record:
            if name in rows and is_filled(record[name]):
                rows[name].append(row)
    return {name: found for name, found in rows.items() if found}


def _is_plain(value: Any, depth: int = 8) -> bool:
    """Whether a value is in JSON's types. A list is judged by its start."""
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value[:4]
        return depth > 0 and all(_is_plain(item, depth - 1) for item in inner)
    return value is None or isinstance(value, str | int | float | np.ndarray)
