"""Records that are in memory already: lists, generators, data frames, `datasets` and Arrow's batches.

pandas, polars, pyarrow and datasets are not imported at the start: if an input is theirs, they are loaded already.
Cells of a column that declares its classes are given the classes' names.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from batchwright._engine.core.columns import ClassName, ClassNumber, DeclaredClass
from batchwright._engine.core.counters import Count, Counters
from batchwright._engine.core.errors import ArgumentError, InputError, brief
from batchwright._engine.core.hashing import hash_chunks, hash_json
from batchwright._engine.readers.base import Records
from batchwright._engine.readers.json import as_record

Rows = Iterator[dict[Any, Any]]
Convert = Callable[[Any], Any]  # Of one cell.

UNREADABLE_VALUE = (ValueError, OverflowError)
_ROWS = 256
_SPLITS = {"train", "validation", "valid", "dev", "eval", "test"}


@dataclass(frozen=True)
class _Table:
    """Records that can be read again and again."""

    table: Any
    rows: Callable[[Any], Rows]

    def __iter__(self) -> Rows:
        return self.rows(self.table)


def as_records(given: Any) -> Any:
    """A table's rows. Anything that is no table stays as it is."""
    if _is(given, "pandas", "DataFrame"):
        return _Table(given, _pandas_rows)
    if _is(given, "polars", "LazyFrame"):
        given = given.collect()
    if _is(given, "polars", "DataFrame"):
        return _Table(given, lambda frame: _arrow_rows(frame.to_arrow().to_batches()))
    if _is(given, "pyarrow", "RecordBatch"):
        return _Table([given], _arrow_rows)
    if _is(given, "pyarrow", "Table") or _is(given, "pyarrow.dataset", "Dataset"):
        return _Table(given, lambda table: _arrow_rows(table.to_batches()))
    if _is(given, "pyarrow", "RecordBatchReader"):
        return _arrow_rows(given)
    if isinstance(given, Mapping):
        _check_columns(given)
        return _Table(given, _zipped)
    return given


def identify(records: Iterable[Any]) -> str | None:
    """A hash that changes when the records do, or None where there can be none."""
    if _is(records, "datasets", "Dataset"):
        dataset: Any = records
        # A transform that is applied on access is no part of the fingerprint.
        if dataset.format["type"] == "custom":
            return None
        return hash_json([dataset._fingerprint, dataset.format["columns"], len(dataset)])
    if isinstance(records, list | tuple | _Table):
        encoder = msgspec.msgpack.Encoder(enc_hook=_encodable)
        try:
            return hash_chunks(map(encoder.encode, records))
        except (AttributeError, TypeError, ValueError, OverflowError, RecursionError):
            return None
    return None


def _encodable(cell: Any) -> Any:
    return [str(cell), cell.names] if isinstance(cell, DeclaredClass) else cell.tolist()


def iterate(records: Iterable[Any]) -> Iterator[Any]:
    """The records one by one, with the names of the classes that a dataset declares."""
    dataset: Any = records
    # What a function makes of a dataset's rows on access may differ from what its features declare.
    is_stored = _is(records, "datasets", "Dataset") and dataset.format["type"] != "custom"
    if is_stored:
        rows = _dataset_rows(dataset)
    else:  # A generator may fill one dict again and again.
        rows = (dict(record) if isinstance(record, Mapping) else as_record(record) for record in records)
    has_features = (is_stored or _is(records, "datasets", "IterableDataset")) and dataset.features
    namers = _class_namers(dataset.features.to_dict()) if has_features else {}
    return (_with_class_names(row, namers) for row in rows) if namers else rows


def _dataset_rows(dataset: Any) -> Rows:
    # Arrays and tensors would only have to become Python's values again.
    columns = None if dataset.format["output_all_columns"] else dataset.format["columns"]
    dataset = dataset.with_format(None, columns) if dataset.format["type"] or columns is None else dataset
    restorers = {field.name: _restorer(field.type, Counters(), decode_json=False) for field in dataset.data.schema}
    for batch in dataset.iter(_ROWS):  # Row by row, a Dataset is several times slower.
        for name in batch:
            if restore := restorers.get(name):
                batch[name] = list(map(restore, batch[name]))
        yield from (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))


def undecoded(dataset: Any) -> Any:
    """A dataset's pictures and clips as their files' bytes, unless a function of the user's expects them decoded."""
    if _is(dataset, "datasets", "IterableDataset"):
        # Decoding audio would need torchcodec.
        has_audio = any(_is(feature, "datasets", "Audio") for feature in _media_in(dataset.features))
        return dataset.decode(False) if has_audio and hasattr(dataset, "decode") else dataset
    if not _is(dataset, "datasets", "Dataset") or dataset.format["type"] == "custom":
        return dataset
    dataset = deepcopy(dataset)  # It shares the table.
    for feature in _media_in(dataset.info.features):
        feature.decode = False
    return dataset


def with_files(value: Any, depth: int = 6) -> Any:
    """A copy with the file's bytes for each PIL image that was only opened. A cut one could not be sent to a worker."""
    if depth and isinstance(value, dict):
        return {key: with_files(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list):
        return [with_files(item, depth - 1) for item in value]
    is_opened = _is(value, "PIL.ImageFile", "ImageFile") and value.tile and value.fp and not value.fp.closed
    if is_opened and not value.tell() and not value.decoderconfig:  # It was neither sought nor drafted.
        value.fp.seek(0)
        return value.fp.read()
    return value


def _media_in(feature: Any) -> Iterator[Any]:
    if isinstance(feature, dict | list):
        for inner in feature.values() if isinstance(feature, dict) else feature:
            yield from _media_in(inner)
    elif hasattr(feature, "feature"):
        yield from _media_in(feature.feature)
    elif hasattr(feature, "decode"):
        yield feature


def chunks(records: Iterable[Any], target_bytes: int) -> Iterator[Records]:
    """Cut records into runs of about `target_bytes`, numbered from 1."""
    values: list[Any] = []
    size = number = 0
    for number, record in enumerate(records, 1):
        values.append(record)
        size += weight(record)
        if size >= target_bytes:
            yield Records(values, list(range(number - len(values) + 1, number + 1)), number, size)
            values, size = [], 0
    if values:
        yield Records(values, list(range(number - len(values) + 1, number + 1)), number, size)


def weight(value: Any, depth: int = 5) -> int:
    """About the bytes that a value holds."""
    if isinstance(value, str | bytes):
        return len(value) + 16
    if depth and isinstance(value, dict):
        return 16 + sum(weight(item, depth - 1) for item in value.values())
    if isinstance(value, list | tuple):
        nested = depth and value and not isinstance(value[0], int | float)
        return sum(weight(item, depth - 1) for item in value) if nested else 8 * len(value)
    return int(3 * value.width * value.height if hasattr(value, "getexif") else getattr(value, "nbytes", 8))


def _is(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _check_columns(columns: Mapping[Any, Any]) -> None:
    if columns.keys() <= _SPLITS or not all(map(_is_column, columns.values())):
        raise ArgumentError(
            f"inputs is a mapping with the keys {brief(list(columns))}; give one split, records, or a list of cells "
            "for each column."
        )
    lengths = {name: len(cells) for name, cells in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ArgumentError(f"The columns of inputs differ in length: {brief(lengths, 200)}. Give equally long lists.")


def _is_column(cells: Any) -> bool:
    is_table = hasattr(cells, "column_names") or hasattr(cells, "columns")
    return isinstance(cells, Sized) and not isinstance(cells, str | bytes | Mapping | set) and not is_table


def _zipped(columns: Mapping[Any, Any]) -> Rows:
    cells = [map(_as_python, column) for column in columns.values()]
    return (dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True))


def _as_python(cell: Any) -> Any:
    """A cell of NumPy or Arrow as Python's value."""
    if hasattr(cell, "as_py"):
        return cell.as_py()
    is_halves = getattr(cell, "ndim", 0) > 0 and "float16" in str(cell.dtype)  # A list would not tell its type.
    return cell.tolist() if hasattr(cell, "tolist") and not is_halves else cell


def _pandas_rows(frame: Any) -> Rows:
    """A frame's rows, with None for each of pandas' marks of a missing cell. An index with a name is a column."""
    check_column_names(map(str, frame.columns), "inputs")
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    for start in range(0, len(frame), _ROWS):
        part = frame.iloc[start : start + _ROWS]
        columns = {str(name): _pandas_cells(part.index.get_level_values(name)) for name in levels}
        yield from _zipped(columns | {str(name): _pandas_cells(column) for name, column in part.items()})


def _pandas_cells(column: Any) -> list[Any]:
    cells = column.astype(str) if column.dtype.kind in "Mm" else column
    listed = cells.tolist()
    if getattr(column.dtype, "ordered", False):
        listed = map(_category_namer(column.dtype.categories.tolist()), listed)
    return [None if is_missing else cell for cell, is_missing in zip(listed, column.isna(), strict=True)]


def _arrow_rows(batches: Any) -> Rows:
    for batch in batches:
        check_column_names(batch.schema.names, "inputs")
        for start in range(0, batch.num_rows, _ROWS):
            try:
                yield from as_rows(batch.slice(start, _ROWS), Counters())
            except UNREADABLE_VALUE as error:
                raise InputError(f"A value of the table cannot be read ({brief(str(error), 120)}).") from None


def check_column_names(names: Iterable[str], table: str) -> None:
    """Refuse columns of one name, of which a record could hold only one."""
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ArgumentError(f"{table} has several columns named {brief(repeated[0])}; rename or drop all but one.")


def as_rows(batch: Any, counters: Counters) -> list[dict[str, Any]]:
    """The rows of an Arrow batch. Raises one of `UNREADABLE_VALUE`."""
    import pyarrow

    columns = {}
    for field, column in zip(batch.schema, batch.columns, strict=True):
        # Python's dates have a smaller range and precision, and no schema reads them.
        is_time = pyarrow.types.is_timestamp(field.type) or pyarrow.types.is_date(field.type)
        columns[field.name] = (column.cast(pyarrow.string()) if is_time else column).to_pylist()
    namers = _namers_in_batch(batch)
    for field in batch.schema:
        for convert in filter(None, (_restorer(field.type, counters, decode_json=True), namers.get(field.name))):
            columns[field.name] = list(map(convert, columns[field.name]))
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _restorer(kind: Any, counters: Counters, *, decode_json: bool) -> Convert | None:
    """A function that gives a value of this Arrow type the form in which it was written. None if it has that form.

    Arrow gives every object of a column all the keys that any of them has, as nulls, which a chat template would print.
    """
    import pyarrow

    def inner(nested: Any) -> Convert | None:
        return _restorer(nested, counters, decode_json=decode_json)

    if pyarrow.types.is_struct(kind):
        fields = {field.name: restore for field in kind if (restore := inner(field.type))}

        def restore_object(value: Any) -> Any:
            if not isinstance(value, dict):
                return value
            kept = {
                key: fields[key](item) if key in fields else item for key, item in value.items() if item is not None
            }
            counters.count(Count.NULL_FIELDS, len(value) - len(kept))
            return kept

        return restore_object
    if pyarrow.types.is_map(kind):
        item = inner(kind.item_type) or (lambda value: value)
        return lambda pairs: None if pairs is None else {key: item(value) for key, value in pairs}
    leaf = kind
    while hasattr(leaf := getattr(leaf, "storage_type", leaf), "value_type"):
        leaf = leaf.value_type
    if leaf is not kind and pyarrow.types.is_float16(leaf):
        return _as_halves
    if pyarrow.types.is_nested(kind) and hasattr(kind, "value_type") and (each := inner(kind.value_type)):
        return lambda values: list(map(each, values)) if isinstance(values, list) else values
    if decode_json and getattr(kind, "extension_name", None) == "arrow.json":
        return _decode_json
    return None


def _as_halves(values: Any) -> Any:
    """The values as an array, since Python's floats would not tell that they are to be stored in 16 bits."""
    try:
        return values if values is None else np.array(values, np.float16)
    except ValueError:
        return values


def _decode_json(text: str | None) -> Any:
    try:
        return text and msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return text


def _class_namers(features: Any) -> dict[str, Convert]:
    """A function for each column with classes, which makes `ClassNumber`s of a cell. `features` are in JSON's form."""
    found = {column: _namer(feature) for column, feature in features.items()} if isinstance(features, dict) else {}
    return {column: namer for column, namer in found.items() if namer}


def _namers_in_batch(batch: Any) -> dict[str, Convert]:
    """A function for each column that declares classes, in the features of `datasets` or as ordered categories."""
    namers = dict(_declared_namers((batch.schema.metadata or {}).get(b"huggingface")))
    for field, column in zip(batch.schema, batch.columns, strict=True):
        if getattr(field.type, "ordered", False):
            namers[field.name] = _category_namer(column.dictionary.to_pylist())
        elif getattr(getattr(field.type, "value_type", None), "ordered", False):
            namers[field.name] = _category_namer(column.values.dictionary.to_pylist())
    return namers


def _category_namer(categories: list[Any]) -> Convert:
    names = tuple(name for name in categories if isinstance(name, str))
    cells = {name: ClassName(name).among(names) for name in names}
    return lambda cell: [cells.get(item, item) for item in cell] if isinstance(cell, list) else cells.get(cell, cell)


@lru_cache(maxsize=4)
def _declared_namers(description: bytes | None) -> dict[str, Convert]:
    try:
        return _class_namers(msgspec.json.decode(description)["info"]["features"]) if description else {}
    except (ValueError, LookupError, TypeError, RecursionError):
        return {}  # The file's cells are whole without it.


def _namer(feature: Any) -> Convert | None:
    if isinstance(feature, list):
        feature = {"_type": "List", "feature": feature[0]}
    if not isinstance(feature, dict):
        return None
    if feature.get("_type") == "ClassLabel":
        return _class_namer(tuple(map(str, feature.get("names") or ())))
    if "_type" not in feature and (fields := _class_namers(feature)):
        return lambda cell: _with_class_names(cell, fields) if isinstance(cell, dict) else cell
    if "_type" in feature and (inner := _namer(feature.get("feature"))):
        return lambda cell: list(map(inner, cell)) if isinstance(cell, list) else inner(cell)
    return None


def _class_namer(names: tuple[str, ...]) -> Convert | None:
    if names == tuple(map(str, range(len(names)))):
        return None  # As `ClassLabel(num_classes=...)` makes them up.
    cells = {number: ClassNumber(number).among(names) for number in range(-1, len(names))}

    def name(cell: Any) -> Any:
        plain = cell.tolist() if hasattr(cell, "tolist") else cell
        if isinstance(plain, list):
            return list(map(name, plain))
        return cells.get(plain, cell) if type(plain) is int else cell

    return name


def _with_class_names(record: dict[str, Any], namers: dict[str, Convert]) -> dict[str, Any]:
    return record | {column: namer(record[column]) for column, namer in namers.items() if column in record}
