"""Entering the columns that a schema leaves unused in the account."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from batchwright._engine.core.account import COLUMN_NOTICES, UNREAD, is_filled, kind_of_cells, permits_training
from batchwright._engine.core.column_names import Kind, kind_of, stem
from batchwright._engine.core.ledger import Ledger
from batchwright._engine.core.notices import Notice
from batchwright._engine.readers.model import column_key
from batchwright._engine.schemas.cells import repeats
from batchwright._engine.schemas.marks import Marks

Record = dict[Any, Any]

_JUDGED_CELLS = 15
_NUMBER = re.compile(r"\s*[-+]?[0-9.]+\s*")
_CHAT_SPEAKERS = frozenset({"system", "user", "human", "prompter", "assistant", "gpt", "bot", "model", "tool"})


@dataclass(frozen=True)
class Usage:
    """What a schema does with each column, by `column_key`.

    It reads the `used`. The `settled` are kept elsewhere, and the user has `dismissed` others. `kinds` overrules what a
    name says, and columns of the `harmless` kinds are named without a warning.
    """

    used: Collection[str]
    settled: Collection[str]
    dismissed: Collection[str]
    kinds: Mapping[str, Kind]
    harmless: Collection[Kind]
    marks: Marks | None

    def unused(self, names: Iterable[Any]) -> list[Any]:
        """Those that may carry something."""
        keyed = ((name, column_key(name)) for name in names)
        others = [(name, key) for name, key in keyed if key not in self.used and key not in self.settled]
        return sorted((name for name, key in others if key in self.kinds or kind_of(str(name)) != "nothing"), key=str)

    def enter(self, records: list[Record], names: Collection[Any], ledger: Ledger) -> None:
        """`records` have become documents, and `names` are all their columns."""
        used = [name for name in names if column_key(name) in self.used]
        concerned: defaultdict[Notice, set[int]] = defaultdict(set)
        for name, rows in _filling(records, self.unused(names)).items():
            kind = self._kind(name, [records[row][name] for row in rows[:_JUDGED_CELLS]])
            if self.marks and self.marks.among([name]):
                rows = [row for row in rows if self.marks.says(name, records[row][name]) is None]
            notice = COLUMN_NOTICES.get(kind)
            if notice:
                rows = [row for row in rows if _adds_something(kind, name, records[row], used)]
                lost = [row for row in rows if _is_content(kind, name, records[row][name])]
                if lost:
                    ledger.name_ignored("column", str(name), notice, len(lost))
                    concerned[notice].update(lost)
                    continue
            if rows:
                ledger.ignore("column", str(name), None, len(rows))
        for notice, own in concerned.items():
            ledger.count(notice, len(own))

    def _kind(self, name: Any, cells: list[Any]) -> Kind | None:
        key = column_key(name)
        kind = self.kinds.get(key) or kind_of(str(name)) or kind_of_cells(cells)
        return None if key in self.dismissed or kind in self.harmless else kind


def _filling(records: list[Record], names: list[Any]) -> dict[Any, list[int]]:
    """For each name, the records that fill it."""
    if len(names) <= _JUDGED_CELLS:
        return {name: [row for row, own in enumerate(records) if is_filled(own.get(name))] for name in names}
    # Where each record has keys of its own, a pass for each name would take quadratic time.
    rows: dict[Any, list[int]] = {name: [] for name in names}
    for row, record in enumerate(records):
        for name in record.keys() & rows.keys():
            if is_filled(record[name]):
                rows[name].append(row)
    return rows


def _adds_something(kind: Kind | None, name: Any, record: Record, used: list[Any]) -> bool:
    cell = record[name]
    if kind in ("text", "answer", "chat", "rejected"):
        return cell is UNREAD or not repeats(cell, (record.get(own) for own in used))
    if kind == "mark":
        return not permits_training(str(name), cell)
    return True


def _is_content(kind: Kind | None, name: Any, cell: Any) -> bool:
    """Whether the cell is what its name suggests."""
    is_number = isinstance(cell, int | float) or (isinstance(cell, str) and bool(_NUMBER.fullmatch(cell)))
    if kind in ("text", "chat", "rejected", "media"):
        return not is_number  # That only says which one it is, or how many there are.
    if kind == "speaker":
        return isinstance(cell, str) and cell.casefold() in _CHAT_SPEAKERS
    if kind == "mark":
        return not (is_number and stem(str(name)) == "loss")  # That is a model's loss on the record.
    return True
