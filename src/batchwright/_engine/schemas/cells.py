"""Looking at records: one record's cells, and what the first records show of each column.

The functions that read a record raise a ValueError, whose text is the reason to reject it.
"""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from batchwright._engine.chat.formats import parse_python
from batchwright._engine.chat.reading import as_messages
from batchwright._engine.core.errors import brief
from batchwright._engine.core.unused import is_filled, is_prose, repeats
from batchwright._engine.readers.base import column_key

Record = dict[Any, Any]

_IDENTIFIER = re.compile(r"[\w.:/#-]*\d[\w.:/#-]*", re.ASCII)


def keys_of(names: Iterable[Any]) -> frozenset[str]:
    return frozenset(map(column_key, names))


def find_column(record: Mapping[Any, Any], name: str) -> Any | None:
    """The record's spelling of a column's name."""
    if name in record:
        return name
    key = column_key(name)
    return next((spelling for spelling in record if column_key(spelling) == key), None)


def get_field(record: Record, name: str) -> Any:
    if (spelling := find_column(record, name)) is None:
        raise ValueError(f"there is no column {name!r}; the columns are {brief(list(record), 300)}")
    return record[spelling]


def optional_field(record: Record, name: str | None) -> Any:
    """A record's cell, or None where the schema or the record has no such column."""
    spelling = None if name is None else find_column(record, name)
    return None if spelling is None else record[spelling]


def as_text(value: Any, name: str, *, numbers: bool = False) -> str:
    """The text in a cell of the column `name`. Null is empty. With `numbers`, a whole number is its digits."""
    if value is None or isinstance(value, str):
        return value or ""
    if numbers and isinstance(value, int) and not isinstance(value, bool):
        return str(int(value))
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise ValueError(f"column {name!r} holds the bytes {brief(value)}, which are not UTF-8") from None
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        raise ValueError(
            f"column {name!r} holds {brief(value)}, which is not text but a list of texts. For a document of each, "
            f"name it as {name + '[]'!r} in columns"
        )
    raise ValueError(f"column {name!r} holds {brief(value)}, which is not text")


def as_list(cell: Any, *, split: bool = False, arrays: bool = False) -> Any:
    """The list or object that a cell holds or spells, None for an empty cell, and any other cell as it is.

    With `split`, plain text lists its words. With `arrays`, an array stays one.
    """
    if type(cell) is list:
        return cell
    if isinstance(cell, str | float) and not is_filled(cell):
        return None
    if isinstance(cell, str):
        parsed = parse_cell(cell) if cell.lstrip().startswith(("[", "{")) else cell
        return cell.split() if split and parsed is cell else parsed
    if hasattr(cell, "tolist") and not arrays:
        return cell.tolist()
    return list(cell) if isinstance(cell, tuple) else cell


def parse_cell(cell: Any) -> Any:
    """The list or object that a table's cell spells, in JSON or as Python prints it. Any other cell stays as it is."""
    for parse in (json.loads, parse_python) if isinstance(cell, str) else ():
        with suppress(ValueError, RecursionError):
            return parse(cell)
    return cell


@dataclass(frozen=True)
class Sample:
    """The first records of the input."""

    records: list[Record]

    @cached_property
    def names(self) -> list[Any]:
        return list({name: None for record in self.records for name in record})

    @cached_property
    def _spellings(self) -> dict[Any, Any]:
        return {column_key(name): name for name in reversed(self.names)} | {name: name for name in self.names}

    def find(self, name: str) -> Any | None:
        """The records' spelling of a column's name."""
        return self._spellings.get(name, self._spellings.get(column_key(name)))

    def without(self, names: Iterable[Any]) -> "Sample":
        keys = keys_of(names)
        hidden = {name for name in self.names if column_key(name) in keys}
        return Sample([{name: record[name] for name in record if name not in hidden} for record in self.records])

    def column(self, name: str | None) -> list[Any]:
        """Each record's cell, or None."""
        return [optional_field(record, name) for record in self.records]

    def cells(self, name: Any) -> list[Any]:
        """A column's filled cells."""
        spelling = self.find(name)
        return [record[spelling] for record in self.records if is_filled(record.get(spelling))]

    def holds_scalars(self, name: Any) -> bool:
        """Whether a column holds only numbers and plain texts, and no list."""
        cells = self.cells(name)
        return bool(cells) and all(
            isinstance(cell, int | float | str) and not str(cell).lstrip().startswith("[") for cell in cells
        )

    def holds_words(self, name: Any) -> bool:
        """Whether a column holds text, and not mostly numbers or ids."""
        cells = self.cells(name)
        return 2 * sum(isinstance(cell, str) and not _IDENTIFIER.fullmatch(cell) for cell in cells) > len(cells)

    def holds_lists_of_texts(self, name: Any) -> bool:
        cells = [cell for cell in map(as_list, self.cells(name)) if cell != []]
        return 2 * sum(isinstance(cell, list) and isinstance(cell[0], str) for cell in cells) > len(cells)

    def holds_prose(self, name: Any) -> bool:
        """Whether a column's texts are sentences, and not the names of a few classes."""
        cells = [cell for cell in self.cells(name) if isinstance(cell, str)]
        plain = {cell for cell in cells if not cell.startswith(("{", "[")) or parse_cell(cell) is cell}
        return 4 * sum(is_prose(cell) or len(cell.split(maxsplit=3)) > 2 for cell in plain) > len(cells)

    def holds_messages(self, name: Any) -> bool:
        cells = [cell for cell in self.cells(name) if not isinstance(cell, str) or cell.lstrip().startswith("[")]
        if 2 * len(cells) <= len(self.cells(name)):
            return False
        try:
            messages = as_messages(cells[0])
        except (ValueError, RecursionError):
            return False
        return any(isinstance(message, dict) and bool(message.keys() & {"role", "from"}) for message in messages or ())

    def adds_text(self, name: Any, used: Iterable[str]) -> bool:
        """Whether a column holds words or messages that the columns `used` do not."""
        if not self.holds_words(name) and not any(isinstance(cell, list) for cell in self.cells(name)):
            return False
        rows = zip(self.column(name), *map(self.column, used), strict=True)
        return any(is_filled(cell) and not repeats(cell, others) for cell, *others in rows)
