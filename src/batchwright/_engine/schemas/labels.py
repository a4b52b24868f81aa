"""From a cell to a label: a whole number, a score, a name, or a list of them."""

import math
import re
from dataclasses import dataclass
from typing import Any

from batchwright._engine.core.contents import IGNORE, LABEL, Field
from batchwright._engine.core.errors import brief
from batchwright._engine.core.ledger import Ledger
from batchwright._engine.core.notices import Notice
from batchwright._engine.schemas.base import Detected, as_text, optional_field
from batchwright._engine.schemas.cells import parse_cell

_WHOLE = re.compile(r"[-+]?[0-9]{1,18}")
_DECIMAL = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_LARGEST = 2**63 - 1


@dataclass(frozen=True)
class Labels:
    """`names` are the user's. `signed` labels are scores that go below zero, so -1 is one of them."""

    names: tuple[str, ...] | None
    signed: bool = False

    @classmethod
    def of(cls, detected: Detected) -> "Labels":
        names, column = detected.options.label_names, detected.columns.roles.get(LABEL)
        sampled = [_value(optional_field(record, column)) for record in detected.records]
        numbers = [value for value in sampled if type(value) in (int, float)]
        has_scores = any(type(value) is float for value in numbers)
        return cls(names, has_scores and any(value < 0 and value not in (-1, IGNORE) for value in numbers))

    @property
    def field(self) -> Field:
        return Field(LABEL, names=self.names)

    def read(self, cell: Any, column: str | None, counts: Ledger) -> Any:
        """None for a row without a label. Raises a ValueError to reject the record."""
        label = self._item(as_text(cell, str(column)) if isinstance(cell, bytes) else cell)
        if type(label) is list:
            items = [self._item(item) for item in label]
            if not all(map(_is_scalar, items)):
                raise ValueError(f"column {column!r} holds {brief(cell)}; a list of labels holds numbers or names")
            return list(map(float, items)) if self._marks_each_class(items) else items
        if label is not None and not _is_scalar(label):
            raise ValueError(f"column {column!r} holds {brief(cell)}; a label is a number, a name or a list of them")
        if label is None or (label in (-1, IGNORE) and not self.signed):
            counts.count(Notice.UNLABELLED_RECORDS)
            counts.count(Notice.MINUS_ONE_LABELS, label == -1)
            return None
        if type(label) is int and label < 0 and not self.signed:
            raise ValueError(
                f"column {column!r} holds {label}, and classes are numbered from 0. List the classes in label_names, "
                f"as in ['{label}', ...], or write scores as {label}.0"
            )
        return label

    def _marks_each_class(self, items: list[Any]) -> bool:
        """Beside names, other lists of whole numbers are the numbers of classes."""
        return self.names is not None and len(items) == len(self.names) and all(item in (0, 1) for item in items)

    def _item(self, cell: Any) -> Any:
        # Stars from 1 to 5 are names, if the user lists them.
        if self.names is not None and isinstance(cell, str | int) and str(cell) in self.names:
            return str(cell)
        return _value(cell)


def _value(cell: Any) -> Any:
    """The cell in JSON's types, with what a table spells as text parsed."""
    value = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(value, str):
        text = value.strip()
        if _WHOLE.fullmatch(text):
            return int(text)
        if _DECIMAL.fullmatch(text):
            return float(text)
        value = parse_cell(text) if text.startswith("[") else text or None
    if isinstance(value, float) and math.isnan(value):
        return None
    return int(value) if isinstance(value, bool) else list(value) if isinstance(value, tuple) else value


def _is_scalar(value: Any) -> bool:
    if type(value) is str:
        return value.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in value)
    return type(value) in (int, float) and abs(value) <= _LARGEST
