"""From a cell to a label: a whole number, a score, a name, or a list of them.

The first records decide how cells are read. A column that can be read in two ways is refused once all of it is known.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from batchwright._engine.core.columns import (
    NO_VALUE,
    ClassNumber,
    DeclaredClass,
    Notation,
    as_truth,
    is_no_number,
    is_number,
)
from batchwright._engine.core.counters import Count, Counters
from batchwright._engine.core.errors import InputError, brief, counted
from batchwright._engine.core.features import IGNORE, LABEL, Field, shallow
from batchwright._engine.schemas.base import Columns, Detected
from batchwright._engine.schemas.cells import Record, as_text, optional_field, parse_cell

_LARGEST = 2**63 - 1
_SEPARATORS = ",;|"
_TAG = re.compile(r"O|[BIESLU]-\w\S*")


@dataclass(frozen=True)
class Labels:
    """How the cells of a column of labels are read."""

    column: str
    names: tuple[str, ...] | None  # The user's. They are empty if the user said that the labels are scores.
    declared: tuple[str, ...] = ()  # The classes that the input itself names.
    notation: Notation = Notation()  # noqa: RUF009
    blanks: frozenset[str] | None = None  # The words for no label. None stands for all that may be among numbers.
    separator: str | None = None  # What parts several classes in one cell.
    has_fractions: bool = False  # Whether floats are scores, and not the numbers of `names`.
    signed: bool = False  # Whether -1 is a score, and not the mark of a missing label.

    @classmethod
    def of(cls, detected: Detected) -> "Labels":
        names, roles = detected.options.label_names, detected.columns.roles
        column = roles.get(LABEL, LABEL)
        cells = detected.sample.column(roles.get(LABEL))
        items = (item for cell in cells for item in (cell if isinstance(cell, list) else [cell]))
        declared = next((item.names for item in items if isinstance(item, DeclaredClass)), ())
        texts = {cell.strip() for cell in cells if isinstance(cell, str) and not declared} - {""}
        words = {text for text in texts if not is_number(text)}
        has_numbers = len(words) < len(texts) or any(isinstance(cell, int | float) and cell == cell for cell in cells)
        blanks = None if has_numbers and all(map(is_no_number, words)) else _blanks(words, names)
        separator = _number_separator(texts, names, column) or _name_separator(words - set(names or ()), words, names)
        # The sample's floats must stay as they are, to show whether they are scores.
        labels = cls(column, names, declared, Notation.of(texts), blanks, separator, has_fractions=True)
        values = [labels._sampled(cell) for cell in cells]
        if "text" in roles and detected.name == "classification":
            _refuse_tags(column, values, detected.sample.column(roles["text"]))
        if names is None:
            _refuse_class_numbers(column, [value for value in values if type(value) is list and value])
        scores = [value for value in values if type(value) is float]
        is_negative = any(type(value) in (int, float) and value < 0 and value not in (-1, IGNORE) for value in values)
        signed = bool(scores) and (is_negative or names == ())
        return replace(labels, has_fractions=not all(map(float.is_integer, scores)), signed=signed)

    @property
    def field(self) -> Field:
        return Field(LABEL, names=self.names or None)

    def describe(self) -> dict[str, Any]:
        """What the first records decided, where that is not the usual. An update may put other records first."""
        decided = {"signed": self.signed, "commas": self.notation.decimal_mark == ",", "separator": self.separator}
        return {name: value for name, value in decided.items() if value}

    def of_record(self, record: Record, columns: Columns, counters: Counters) -> Any:
        """A record's label, or None if it has none. Raises a ValueError to reject it."""
        column = columns.roles.get(LABEL) or columns.of(record).get(LABEL)
        cell = optional_field(record, column)
        cell = as_text(cell, str(column)) if isinstance(cell, bytes) else cell
        try:
            label = self._label(cell)
        except ValueError as error:
            raise ValueError(f"column {column!r} {error}") from None
        if label is None or (label in (-1, IGNORE) and not self.signed):
            counters.count(Count.UNLABELLED_RECORDS)
            counters.count(Count.MINUS_ONE_LABELS, label == -1)
            return None
        if type(label) is int and label < 0 and not self.signed:
            raise ValueError(
                f"column {column!r} holds {label}, and classes are numbered from 0. List the classes in label_names, "
                f"as in ['{label}', ...], or write scores as {label}.0"
            )
        return label

    def check(self, field: Field, numbers: Collection[float], counts: Mapping[Count, int]) -> None:
        """Refuse a column that has two readings. `numbers` are its distinct ones, with a half for any fraction."""
        if field.kind == "text" and not self.names:
            self._check_names([name for name in field.names or () if name not in self.declared])
        elif numbers:
            minus_ones, blanks = (counts.get(kind, 0) for kind in (Count.MINUS_ONE_LABELS, Count.UNLABELLED_RECORDS))
            if field.kind == "int" and minus_ones:
                self._check_minus_one(sorted(map(int, numbers)), minus_ones)
            elif field.kind == "float" and self.names is None:
                self._check_scores(sorted(numbers), minus_ones, blanks)

    def _check_names(self, names: list[str]) -> None:
        spellings: dict[str, str] = {}
        for name in names:
            spellings.setdefault(_folded(name), name)
        classes = list(spellings.values())
        if other := next((name for name in names if spellings[_folded(name)] != name), None):
            raise self._ambiguous(
                f"both {brief(spellings[_folded(other)])} and {brief(other)}",
                f"Give {_option(classes)} to make them one class, or list both there.",
            )
        if blank := next((name for name in names if name in NO_VALUE), None):
            raise self._ambiguous(
                f"{blank!r}, which may be a class or mean no label",
                f"Give {_option(classes)}, without {blank!r} if it is no class.",
            )
        if names and all(map(is_number, names)):
            raise self._ambiguous(
                f"numbers such as {brief(names[0])}, though its first cells hold none",
                f"Make numbers of them with a transform, or give {_option(classes)} if they are classes.",
            )
        if not self.separator and (separator := _name_separator(names, names, None)):
            raise self._ambiguous(
                f"{brief(next(name for name in names if separator in name))}, though its first cells hold one class",
                f"Make a list of each cell with a transform. If that is one class, give {_option(classes)}.",
            )

    def _check_minus_one(self, numbers: list[int], count: int) -> None:
        """Beside the classes 0, 1, 2 and so on, -1 is the usual mark of a row without a label."""
        if self.names:
            is_unclear = len(self.names) == len(numbers) + 1 and numbers in ([1], [0, 1])
            step = "Give them as names with a transform, and None where there is no label."
        else:
            is_unclear = numbers[0] > 0 or numbers[-1] <= 1
            step = (
                f"Give {_option([-1, *numbers])} if -1 is a class, or {_option(range(max(numbers[-1] + 1, 2)))} if it "
                "means no label."
            )
        if is_unclear:
            raise self._ambiguous(f"-1 in {counted(count, 'record')}, beside {brief(numbers)}", step)

    def _check_scores(self, numbers: list[float], minus_ones: int, blanks: int) -> None:
        if blanks and all(number.is_integer() for number in numbers):
            classes = sorted([-1] * bool(minus_ones) + list(map(int, numbers)))
            raise self._ambiguous(
                f"only whole numbers, such as {numbers[-1]}, and {counted(blanks, 'record')} with -1 or no label. "
                "That is how pandas saves classes",
                f"Give {_option(classes)} for classes, or label_names=[] for scores.",
            )
        if minus_ones and (numbers[0] < 0 or numbers[-1] <= 1):
            raise self._ambiguous(
                f"-1 in {counted(minus_ones, 'record')}, beside scores that it may be one of",
                "Give label_names=[] if it is a score, or make it None with a transform.",
            )

    def _ambiguous(self, what: str, step: str) -> InputError:
        return InputError(f"Column {self.column!r} holds {what}. {step}")

    def _sampled(self, cell: Any) -> Any:
        """A cell's label, or None for a bad one, which the job rejects with its place."""
        try:
            return self._label(cell)
        except ValueError:
            return None

    def _label(self, cell: Any) -> Any:
        """A cell's label or list of labels. Raises a ValueError whose text follows the column's name."""
        is_parted = self.separator and isinstance(cell, str) and self._name(cell) is None and self.separator in cell
        label = [part for part in cell.split(self.separator) if part.strip()] if is_parted else self._item(cell)
        if self.separator and label is not None and type(label) is not list:
            label = [label]
        if type(label) is list:
            items = [self._item(item) for item in label]
            if not all(map(_is_scalar, items)):
                raise ValueError(f"holds {brief(shallow(cell))}; a list of labels holds numbers or names")
            return list(map(float, items)) if self._marks_each_class(items) else items
        if label is not None and not _is_scalar(label):
            raise ValueError(f"holds {brief(shallow(cell))}; a label is a number, a name or a list of them")
        if type(label) is float and self.names and not self.has_fractions:
            if not label.is_integer():
                raise ValueError(f"holds the score {label}, where the first records hold classes of label_names")
            return self._item(int(label))
        return label

    def _marks_each_class(self, items: list[Any]) -> bool:
        """Whether a list has a 0 or 1 for each name. Other lists of whole numbers are the numbers of classes."""
        is_vector = self.names and not self.separator and len(items) == len(self.names)
        return bool(is_vector) and all(item in (0, 1) for item in items)

    def _item(self, cell: Any) -> Any:
        """The cell in JSON's types, with what a table spells as text parsed."""
        if isinstance(cell, ClassNumber):
            return None if cell < 0 else self._name(cell.names[cell]) or cell.names[cell]
        if isinstance(cell, DeclaredClass):
            return self._name(str(cell)) or str.__str__(cell)
        value = cell.tolist() if hasattr(cell, "tolist") else cell
        # Stars from 1 to 5 are names, if the user lists them.
        if isinstance(value, str | int | float) and (name := self._name(str(value))) is not None:
            return name
        if isinstance(value, str):
            value = self._parsed(value.strip())
        if isinstance(value, float) and math.isnan(value):
            return None
        return int(value) if isinstance(value, bool) else list(value) if isinstance(value, tuple) else value

    def _parsed(self, text: str) -> Any:
        if not text or (is_no_number(text) if self.blanks is None else text in self.blanks):
            return None
        if text.startswith("["):
            return parse_cell(text)
        if self.names and (truth := as_truth(text)) is not None:
            return truth
        # Among names, "1,000" and "Infinity" are names too.
        may_be_number = self.blanks is None or self.separator or ("," not in text and not text[-1].isalpha())
        number = self.notation.number(text) if may_be_number else None
        return text if number is None else number

    def _name(self, text: str) -> str | None:
        """The user's spelling of a class."""
        spellings = self._spellings
        return spellings.get(text) or spellings.get(_folded(text)) if spellings else None

    @cached_property
    def _spellings(self) -> dict[str, str]:
        names = self.names or ()
        counts = Counter(map(_folded, names))
        return {_folded(name): name for name in names if counts[_folded(name)] == 1} | {name: name for name in names}


def _blanks(words: set[str], names: Sequence[str] | None) -> frozenset[str]:
    """The words for no label among names. One that is written as the classes are may be a class."""
    classes = set(names or words) - NO_VALUE
    blanks = set(NO_VALUE)
    if not names and classes and all(map(str.isupper, classes)):
        blanks.remove("NA")
    if names or (classes - {"None"} and not any(name[0].isupper() for name in classes - {"None"})):
        blanks.add("None")
    symbols = {name for name in classes if not any(map(str.isalnum, name))}
    if names or classes == {"?"} or (len(symbols) <= 1 and classes - symbols):
        blanks |= {"-", "?"}
    return frozenset(blanks)


def _name_separator(cells: Collection[str], classes: Collection[str], names: Sequence[str] | None) -> str | None:
    """The character that parts several classes in some of these cells, and is no mere part of a name."""
    alone = set(map(_folded, names or classes))
    for separator in _SEPARATORS:
        parted = {cell: list(map(_folded, cell.split(separator))) for cell in cells if separator in cell}
        uses = Counter(part for parts in parted.values() for part in parts)
        for cell, parts in parted.items():
            if not cell.startswith(("[", "(", "{")) and all(part[:1].isalpha() for part in parts):
                is_tight = separator == "," and ", " not in cell
                if is_tight or not alone.isdisjoint(parts) or all(uses[part] > 1 for part in parts):
                    return separator
    return None


def _number_separator(cells: Collection[str], names: Sequence[str] | None, column: str) -> str | None:
    """A comma, if the other cells or the user show that a cell such as `4,5` lists classes, and is no score."""
    lists = {
        cell: list(map(int, cell.split(",")))
        for cell in cells
        if re.fullmatch(r"[0-9]{1,9}(, ?[0-9]{1,9})+", cell) and cell not in (names or ())
    }
    ascend = all(numbers == sorted(set(numbers)) for numbers in lists.values())
    are_expected = bool(names) or (names is None and column.lower() == "labels")
    return "," if not all(map(is_number, lists)) or (lists and ascend and are_expected) else None


def _refuse_tags(column: str, labels: list[Any], texts: list[Any]) -> None:
    lists = [label.split() if isinstance(label, str) else label for label in labels]
    rows = [(listed, text) for listed, text in zip(lists, texts, strict=True) if type(listed) is list and listed]
    tags = [tag for listed, _ in rows for tag in listed]
    lengths = {len(listed) for listed, _ in rows}
    is_tagged = all(type(tag) is str and _TAG.fullmatch(tag) for tag in tags) and "O" in tags and len(set(tags)) > 1
    follows_words = (
        all(type(label) is not str for label in labels)
        and all(len(listed) in _word_counts(text) for listed, text in rows)
        and (len(lengths) > 1 or all(type(tag) is str for tag in tags))
    )
    if (is_tagged and max(lengths) > 1) or (follows_words and max(lengths, default=0) > 2):
        raise InputError(
            f"Column {column!r} holds a tag for each word, as in {brief(rows[0][0])}, and classification takes labels "
            "of a whole text. Give schema='token_classification' with the roles 'words' and 'tags', name another "
            "column as the 'label', or give columns={'label': None}."
        )


def _word_counts(text: Any) -> tuple[int, ...]:
    if not isinstance(text, str):
        return (len(text),) if isinstance(text, list) else ()
    return len(text.split()), len(re.findall(r"\w+|[^\w\s]", text))


def _refuse_class_numbers(column: str, lists: list[list[Any]]) -> None:
    """Refuse lists of whole numbers unless they are clearly vectors: equally long, with repeats or only 0 and 1."""
    items = [item for listed in lists for item in listed]
    if not items or not all(type(item) is int and item >= 0 for item in items):
        return
    has_repeats = any(len(set(listed)) < len(listed) for listed in lists)
    if len(set(map(len, lists))) > 1 or not (has_repeats or max(items) <= 1):
        raise InputError(
            f"Column {column!r} holds lists of whole numbers, such as {brief(max(lists))}. Give label_names if they "
            "number classes, or label_names=[] if they are scores."
        )


def _option(classes: Collection[object]) -> str:
    return f"label_names={brief(list(map(str, classes)), 400)}"


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _is_scalar(value: Any) -> bool:
    if type(value) is str:
        return value.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in value)
    return type(value) in (int, float) and abs(value) <= _LARGEST
