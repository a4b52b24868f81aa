"""`Column`: what travels beside the ids, and how values become one, also as people write them in tables.

The functions that read values raise a ValueError whose text follows the column's name.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal, Self, get_args

import numpy as np

from batchwright._engine.core.errors import ArgumentError, brief, check_choice
from batchwright._engine.core.ragged import Array

Alignment = Literal["input", "target", "document"]
DTYPES = ("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "int64", "float16", "float32", "float64")

# Signals that are carried without being named.
LOSS_WEIGHTS, MARGIN = "loss_weights", "margin"
# Of token classification: each token's word, and whether it is the first token of that word.
WORD_IDS, WORD_STARTS = "word_ids", "word_starts"
# Of question answering: each token's characters in the context, and the answer's first and last token.
OFFSETS, ANSWER_SPAN = "offset_mapping", "answer_span"
DESIRABLE = "desirable"  # Of unpaired preferences.

COLUMN_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
ID_LIMIT = 2**31
# The keys of every batch, and then those of some tasks, with the values that tell a store's task.
_BATCH_KEYS = {"input_ids", "loss_mask", "labels", "targets", "position_ids", "segment_ids", "attention_mask"}
_RESERVED = {
    *_BATCH_KEYS,
    *("label", "row_mask", "label_mask", "start_positions", "end_positions", "completion_mask", "num_targets"),
    *("first_length", WORD_STARTS, ANSWER_SPAN, DESIRABLE),
}

# What R, pandas, databases and spreadsheets write for a missing value.
NO_VALUE = frozenset({"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "\\N"})
# These mean the same where the other cells are numbers.
_NO_NUMBER = {word.lower() for word in NO_VALUE} | {
    *("none", "nil", "missing", "unknown", "undefined", "n.a.", "-nan", "(null)"),
    *("-", "--", "\u2013", "\u2014", "?", ".", "#div/0!", "#value!", "#num!", "#null!"),
}
_WHOLE = re.compile(r"[-+]?[0-9]{1,19}")
_DECIMAL = re.compile(r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf|infinity)", re.I)
_GROUPING = "'\u00a0\u202f"
# By the decimal mark.
_GROUPED = {
    ".": re.compile(rf"[-+]?[1-9][0-9]{{0,2}}(?:[,{_GROUPING}][0-9]{{3}}){{1,5}}(?:\.[0-9]+)?"),
    ",": re.compile(
        rf"[-+]?(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[.{_GROUPING}][0-9]{{3}}){{1,5}})(?:,[0-9]+(?:[eE][-+]?[0-9]+)?)?"
    ),
}


@dataclass(frozen=True, kw_only=True)
class Column:
    """Describes one of `extra_columns`. What is left as None is read from the first records.

    Args:
        dtype: The NumPy type in which it is stored and batched, such as `"float16"`.
        shape: The shape of one token's value, such as `(64,)` for a top-64. That of a number is `()`.
        pad_value: What stands on padding, and for the sources of a mixture that lack the column.
        aligns_with: `"input"` has a value for each token. So has `"target"`, whose value is about that token as a
            target, and moves with the targets under `shift=True`. `"document"` has one value for each document.

    Examples:
        >>> extra_columns = {"topk_logprobs": bw.Column(dtype="float16", aligns_with="target")}
    """

    dtype: Any = None
    shape: tuple[int, ...] | None = None
    pad_value: int | float = 0
    aligns_with: Alignment | None = None

    def __post_init__(self) -> None:
        check_choice("aligns_with", self.aligns_with, (*get_args(Alignment), None))
        if self.dtype is not None:
            # A type of NumPy's, of torch's, or its name.
            name = getattr(self.dtype, "__name__", str(self.dtype)).removeprefix("torch.")
            object.__setattr__(self, "dtype", {"int": "int64", "float": "float32"}.get(name, name))
            check_choice("dtype", self.dtype, DTYPES)
        if self.shape is not None:
            sizes = self.shape if isinstance(self.shape, list | tuple) else [self.shape]
            if not all(isinstance(size, Integral) and size > 0 for size in sizes):
                raise ArgumentError(f"shape is {brief(self.shape)}; give the sizes of one token's value, as in (64,).")
            object.__setattr__(self, "shape", tuple(map(int, sizes)))
        if not isinstance(self.pad_value, Real) or self.pad_value != self.pad_value:
            raise ArgumentError(f"pad_value is {brief(self.pad_value)}; give a number, such as 0 or -100.")
        number = float(self.pad_value)
        object.__setattr__(self, "pad_value", int(self.pad_value) if number.is_integer() else number)
        if self.dtype is not None and not _holds(self.dtype, np.asarray([self.pad_value])).all():
            raise ArgumentError(f"pad_value is {self.pad_value}, which {self.dtype} cannot hold; give another dtype.")

    @property
    def numpy_type(self) -> str:
        """The dtype with the shape, as `np.dtype` reads it: `(64,)float16`. One item of it is one token's value."""
        return f"{self.shape}{self.dtype}".replace(" ", "") if self.shape else str(self.dtype)


def parse_extra_columns(given: Any) -> dict[str, Column | None]:
    """Check the argument `extra_columns`. A dict stands for a `Column`'s arguments, as in JSON or YAML."""
    is_names = (
        isinstance(given, Sequence) and not isinstance(given, str) and all(isinstance(name, str) for name in given)
    )
    if not (given is None or is_names or isinstance(given, Mapping)):
        raise ArgumentError(
            f"extra_columns is {brief(given)}; give a list of names, or a dict from names to bw.Column."
        )
    columns = dict.fromkeys(given) if is_names else dict(given or {})
    for name, column in columns.items():
        check_name(name)
        if isinstance(column, Mapping) and column.keys() <= Column.__annotations__.keys():
            columns[name] = Column(**column)
        elif not isinstance(column, Column | None):
            raise ArgumentError(f"extra_columns[{name!r}] is {brief(column)}; give a bw.Column, or None.")
    return columns


def check_name(name: object, reserved: Collection[str] = _RESERVED) -> None:
    """Refuse a column's name unless it can be a key of batches and a part of a file's name."""
    if not isinstance(name, str) or not COLUMN_NAME.fullmatch(name):
        raise ArgumentError(f"A column is named {brief(name)}; use letters, digits and underscores.")
    if name in reserved:
        raise ArgumentError(f"A column is named {name!r}, which batches use already; give it another name.")


def check_token_column(name: object) -> None:
    """Check the name of a mask or another column of tokens, which must not pass for a side of a pair."""
    is_side = isinstance(name, str) and name.startswith(("chosen_", "rejected_"))
    check_name(name, {str(name)} if is_side else {*_BATCH_KEYS, WORD_STARTS})


def token_type(largest_id: int) -> str:
    return "uint16" if largest_id < 2**16 else "int32"


def check_ids(ids: Array, limit: int = ID_LIMIT) -> None:
    if len(ids) == 0:
        return
    if ids.dtype.kind not in "iu":
        raise ValueError(f"holds {ids.dtype} values such as {ids[0]}; token ids are whole numbers")
    if ids.min() < 0 or ids.max() >= limit:
        raise ValueError(f"holds the id {ids.min() if ids.min() < 0 else ids.max()}, outside 0 to {limit - 1}")


def described(name: str, column: Column, cells: Iterable[Any]) -> Column:
    """`column`, with what it leaves open read from some of its cells. A list of numbers follows the tokens."""
    arrays = []
    for cell in cells:
        with suppress(ValueError):  # It is text, or a bad record.
            arrays += [array] if is_list(cell) and (array := as_array(cell)).size else []
    alignment = column.aligns_with or ("target" if name == LOSS_WEIGHTS else "input" if arrays else "document")
    is_float = name in (LOSS_WEIGHTS, MARGIN) or isinstance(column.pad_value, float)
    if alignment == "document" and not math.isfinite(column.pad_value):
        raise ValueError(f"has one value for each document, whose pad_value must be finite and not {column.pad_value}")
    if alignment == "document" and not arrays:
        return replace(column, aligns_with=alignment, dtype=column.dtype or ("float32" if is_float else None))
    shapes = Counter(array.shape[alignment != "document" :] for array in arrays)
    shape = column.shape if column.shape is not None else shapes.most_common(1)[0][0] if shapes else ()
    if alignment == "document" and len(shape) > 1:
        raise ValueError(f"has the shape {shape}, and a document's value is a number, a text or a flat list")
    dtype = column.dtype or _narrowest(arrays, column.pad_value, is_float=is_float)
    return replace(column, aligns_with=alignment, shape=shape, dtype=dtype)


def token_values(name: str, column: Column, cell: Any, tokens: int) -> Array:
    """One document's values of a column that follows its tokens. One weight stands for all of them."""
    values, shape = as_array(cell), column.shape or ()
    if values.ndim == 0 and name == LOSS_WEIGHTS:
        values = np.full(tokens, values)
    if values.ndim == 0:
        raise ValueError(f"is {brief(cell)}, not a list of numbers")
    if len(values) != tokens:
        other = "" if name in _RESERVED or name == LOSS_WEIGHTS else ", or give its bw.Column aligns_with='document'"
        raise ValueError(f"has {len(values)} values for {tokens} tokens; give one for each token{other}")
    if tokens and values.shape[1:] != shape:
        raise ValueError(f"has values of the shape {values.shape[1:]}, where the column's is {shape}")
    return _stored(name, values.reshape(tokens, *shape), column.dtype)


def document_value(name: str, column: Column, cell: Any) -> Any:
    """One document's value, in JSON's types. None if it has none."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell) and name not in (LOSS_WEIGHTS, MARGIN)):
        return None
    if column.dtype is None and isinstance(cell, str):
        return str.__str__(cell)
    if column.dtype is None and is_list(cell) and all(isinstance(item, str) for item in cell):
        return list(map(str.__str__, cell))
    values = as_array(cell)
    if values.shape != (column.shape or ()):
        expected = f"{column.shape[0]} numbers" if column.shape else "one number"
        raise ValueError(f"holds {brief(cell)}, where the column has {expected}")
    if not np.isfinite(values).all():
        raise ValueError(f"holds {brief(cell)}; give a finite number")
    stored = _stored(name, values, column.dtype or values.dtype.name)
    # As it was given, so that 0.1 does not become 0.10000000149.
    return (values.astype(np.float64) if stored.dtype.kind == "f" else stored).tolist()


def is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0


def as_array(cell: Any, *, flat: bool = False) -> Array:
    """Make an array of a number, or of lists, an array or a tensor of numbers."""
    try:
        if hasattr(cell, "detach"):  # NumPy has no bfloat16, and float32 holds it exactly.
            cell = cell.detach().cpu().float() if "bfloat16" in str(cell.dtype) else cell.detach().cpu()
        array = np.asarray(cell)
        if array.dtype == object and array.ndim == 1:  # pandas holds a list of lists as an array of arrays.
            array = np.asarray(list(array))
    except (ValueError, TypeError, RuntimeError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf" or (flat and array.ndim != 1):
        expected = "a flat list of numbers" if flat else "a number, or equally long lists of numbers"
        raise ValueError(f"is {brief(cell)}, not {expected}")
    return array


def _narrowest(arrays: Sequence[Array], pad_value: float, *, is_float: bool) -> str:
    """The type that the arrays have. Python's own numbers have 64 bits, and get 32 if that holds them."""
    dtype = np.result_type(*{array.dtype for array in arrays}) if arrays else np.dtype(np.float32)
    if dtype.kind == "f" or is_float:
        return "float16" if dtype == np.float16 else "float32"
    kinds = [dtype.name] * (dtype.itemsize < 4) + ["int32"]
    values = [*arrays, np.asarray([pad_value])]
    return next((kind for kind in kinds if all(_holds(kind, array).all() for array in values)), "int64")


def _stored(name: str, values: Array, dtype: str) -> Array:
    if values.dtype.kind == "f" and (bad := ~np.isfinite(values) if name == LOSS_WEIGHTS else np.isnan(values)).any():
        raise ValueError(f"holds {values[bad].flat[0]}, which would spoil the loss; give a finite number")
    if values.dtype != dtype and not (held := _holds(dtype, values)).all():
        wider = "float32" if values.dtype.kind == "f" else "int64"
        step = f"the column is {dtype}. Describe it in extra_columns with bw.Column(dtype={wider!r})"
        raise ValueError(f"holds {values[~held].flat[0]}; {'use 0 and 1' if dtype == 'bool' else step}")
    return values.astype(dtype, copy=False)


def _holds(dtype: str, values: Array) -> Array:
    """Which values survive being stored as `dtype`. A float may be rounded, but not become infinite."""
    with np.errstate(invalid="ignore", over="ignore"):
        stored = values.astype(dtype)
    return np.asarray(np.isinf(stored) == np.isinf(values) if stored.dtype.kind == "f" else stored == values)


class DeclaredClass:
    """A cell of a column that declares its classes' `names`. It stays the number or text that it was."""

    names: tuple[str, ...]

    def among(self, names: tuple[str, ...]) -> Self:
        self.names = names
        return self


class ClassNumber(int, DeclaredClass):
    """A class's number, as in a `ClassLabel` of datasets, where -1 stands for no label."""


class ClassName(str, DeclaredClass):
    """A class's name, as in an ordered dictionary of Arrow, or an ordered `Categorical` of pandas."""


@dataclass(frozen=True)
class Notation:
    """How a column writes its numbers. `decimal_mark` is None unless its cells show it."""

    decimal_mark: str | None = None

    @classmethod
    def of(cls, cells: Iterable[object]) -> "Notation":
        readings = [_readings(cell) for cell in cells if isinstance(cell, str)]
        marks = {mark for reading in readings if len(reading) == 1 for mark in reading}
        return cls(marks.pop() if len(marks) == 1 else None)

    def number(self, text: str) -> int | float | None:
        """The number that a text spells, or None. Raises a ValueError if it may be either of two."""
        if _WHOLE.fullmatch(text):
            return int(text)
        readings = _readings(text)
        if len(set(readings.values())) < 2:
            return next(iter(readings.values()), None)
        if self.decimal_mark is None and "," in text:
            raise ValueError(
                f"holds {brief(text)}, which may be {readings['.']} or {readings[',']}. Make a number of it with a "
                "transform"
            )
        return readings[self.decimal_mark or "."]


def is_number(text: str) -> bool:
    return bool(_readings(text))


def is_no_number(text: str) -> bool:
    """Whether a text says that a number is missing."""
    return text.strip().lower() in _NO_NUMBER


def as_truth(text: str) -> bool | None:
    return {"true": True, "false": False}.get(text.strip().lower())


def _readings(text: str) -> dict[str, int | float]:
    """The number that a text is with each decimal mark that fits it."""
    text = text.strip().replace("\u2212", "-")
    readings = {".": _as_number(text)} if _DECIMAL.fullmatch(text) else {}
    for mark, pattern in _GROUPED.items():
        # Several points alone are an address or a version.
        if pattern.fullmatch(text) and (text.count(".") < 2 or "," in text):
            readings[mark] = _as_number(re.sub(f"[^-+0-9eE{mark}]", "", text).replace(",", "."))
    return readings


def _as_number(text: str) -> int | float:
    return int(text) if _WHOLE.fullmatch(text) else float(text)


TAGGING_COLUMNS = {WORD_IDS: Column(dtype="int32", shape=(), pad_value=-1), WORD_STARTS: Column(dtype="bool", shape=())}
