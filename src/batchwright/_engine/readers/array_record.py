"""ArrayRecord files whose records are UTF-8 text, int32 tokens or `tf.train.Example`, which protobuf alone reads."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from itertools import islice
from typing import Any

import numpy as np

from batchwright._engine.core.errors import InputError, brief, require
from batchwright._engine.core.ragged import Array
from batchwright._engine.core.unused import UNREAD
from batchwright._engine.readers.base import (
    Bad,
    FileError,
    InputFile,
    Item,
    Reading,
    ReadOptions,
    RecordType,
    Span,
    even_spans,
)
from batchwright._engine.readers.files import is_plain_local, local_path

BYTES_LIST, INT64_LIST = "bytes_list", "int64_list"

# The wire format of TensorFlow's example.proto and feature.proto, as a FileDescriptorProto.
_SCHEMA = """
name: "example.proto"  syntax: "proto3"
message_type { name: "BytesList"  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "FloatList"  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Int64List"  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type {
  name: "Feature"  oneof_decl { name: "kind" }
  field { name: "bytes_list" number: 1 type: TYPE_MESSAGE type_name: ".BytesList" oneof_index: 0 }
  field { name: "float_list" number: 2 type: TYPE_MESSAGE type_name: ".FloatList" oneof_index: 0 }
  field { name: "int64_list" number: 3 type: TYPE_MESSAGE type_name: ".Int64List" oneof_index: 0 }
}
message_type {
  name: "Features"
  field { name: "feature" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: ".Features.FeatureEntry" }
  nested_type {
    name: "FeatureEntry"  options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type: TYPE_MESSAGE type_name: ".Feature" }
  }
}
message_type { name: "Example"  field { name: "features" number: 1 type: TYPE_MESSAGE type_name: ".Features" } }
"""

TOKEN_TYPE = np.dtype("<i4")
_SAMPLE_RECORDS = 64
# No vocabulary comes near this, and any four bytes of text spell a larger number.
_PLAUSIBLE_IDS = 1 << 21
# No threads and no read-ahead: the job's workers are the parallelism, and memory stays at one group of records.
_READER_OPTIONS = "readahead_buffer_size:0,max_parallelism:0"


def read(reading: Reading) -> Iterator[Item]:
    span, options = reading.span, reading.options
    with _opened(span.source, options) as reader:
        kind = _detect_type(reader) if options.record_type == "auto" else options.record_type
        indices = range(reader.num_records())[span.start : span.stop]
        for number, record in enumerate(_records(reader, indices), 1):
            reading.consumed = span.size * number // len(indices)
            yield number, _decode(record, kind, reading), len(record)


def split(source: InputFile, target_bytes: int, options: ReadOptions) -> list[Span]:
    if not is_plain_local(source):
        return []
    with _opened(source, options) as reader:
        return even_spans(source, reader.num_records(), target_bytes)


def records_before(span: Span, options: ReadOptions) -> int:
    return span.start


@contextmanager
def _opened(source: InputFile, options: ReadOptions) -> Iterator[Any]:
    require("Reading ArrayRecord files", "grain", "array_record")
    from array_record.python.array_record_module import ArrayRecordReader

    with local_path(source, options) as path:
        reader = ArrayRecordReader(path, _READER_OPTIONS)
        try:
            if not reader.ok():
                reader.close()  # Only closing tells what is wrong.
            yield reader
        except (RuntimeError, IndexError) as error:
            reason = brief(str(error).replace(path, source.path), 200)
            raise InputError(
                f"{source.path} is damaged or is no ArrayRecord file: {reason}. "
                "Check that its writer was closed and that it was copied whole."
            ) from None
        finally:
            with suppress(RuntimeError):  # It repeats the error of a failed read.
                reader.close()


def _records(reader: Any, indices: range) -> Iterator[bytes]:
    if indices:
        reader.seek(indices.start)
    return (reader.read() for _ in indices)


def _detect_type(reader: Any) -> RecordType:
    """What the file's first records hold. They decide wherever the span lies, so that all spans agree."""
    sample = islice(filter(None, _records(reader, range(reader.num_records()))), _SAMPLE_RECORDS)
    votes = Counter(map(_looks_like, sample))
    unknown = votes.pop(None, 0)
    if len(votes) <= 1 and unknown <= votes.total():
        return next(filter(None, votes), "text")
    found = [f"{count} like {kind!r}" for kind, count in votes.items()] + [f"{unknown} like none"] * bool(unknown)
    raise FileError(
        f"cannot tell what the records hold; of the first ones, there are {' and '.join(found)}. "
        "Give record_type: 'text' (UTF-8), 'tokens' (int32) or 'example' (tf.train.Example)"
    )


def _looks_like(record: bytes) -> RecordType | None:
    if record.startswith(b"\n"):  # The tag of an Example's only field.
        with suppress(ValueError):
            if any(feature.WhichOneof("kind") for feature in parse_features(record).values()):
                return "example"
    with suppress(ValueError):
        ids = decode_tokens(record)
        if ids.min() > -_PLAUSIBLE_IDS and ids.max() < _PLAUSIBLE_IDS:
            return "tokens"
    # Small ids are valid UTF-8 too, but full of NULs.
    return "text" if b"\0" not in record and isinstance(_text_if_valid(record), str) else None


def _decode(record: bytes, kind: RecordType, reading: Reading) -> dict[str, Any] | Bad:
    if len(record) > reading.options.max_record_bytes:
        return Bad(reading.options.too_large(f"the record of {len(record):,} bytes"))
    try:
        if kind == "text":
            return {"text": record.decode()}
        if kind == "tokens":
            return {"input_ids": decode_tokens(record)}
        features = parse_features(record)
    except UnicodeDecodeError as error:
        return Bad(f"the record is not UTF-8 text at byte {error.start} (is record_type right?)")
    except ValueError as error:
        return Bad(str(error))
    # Sorted, because a protobuf map has another order in every process.
    return {name: _column(features[name]) if reading.wants(name) else UNREAD for name in sorted(features)}


def decode_tokens(record: bytes) -> Array:
    """A record's ids. Raises a ValueError whose text is the reason to reject the record."""
    if len(record) % TOKEN_TYPE.itemsize:
        raise ValueError(f"the record has {len(record):,} bytes, which is no whole number of int32 tokens")
    return np.frombuffer(record, TOKEN_TYPE)


def _column(feature: Any) -> Any:
    """A feature's value. A lone string is unpacked, but numbers stay a list, since one id is a document too."""
    kind, values = feature_values(feature)
    if not values:
        return None
    if kind != BYTES_LIST:
        return values
    return _text_if_valid(values[0]) if len(values) == 1 else [_text_if_valid(value) for value in values]


def _text_if_valid(value: bytes) -> str | bytes:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value


def parse_features(record: bytes) -> Mapping[str, Any]:
    """A record's features by name. Raises a ValueError whose text is the reason to reject the record."""
    example = example_class()()
    from google.protobuf.message import DecodeError

    try:
        example.ParseFromString(record)
    except DecodeError:
        raise ValueError(f"the record {brief(record)} is not a tf.train.Example") from None
    features: Mapping[str, Any] = example.features.feature
    return features


def feature_values(feature: Any) -> tuple[str | None, list[Any]]:
    """The name of a feature's list, if it has one, and the list's values."""
    kind = feature.WhichOneof("kind")
    return kind, [] if kind is None else getattr(feature, kind).value[:]


@cache
def example_class() -> Any:
    require("Reading tf.train.Example", "grain", "google", "google.protobuf")
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

    # A pool of our own, which cannot clash with TensorFlow's in the same process.
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
