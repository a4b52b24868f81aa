"""`tf.train.Example`, read through protobuf alone."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from batchwright._engine.core.checks import require
from batchwright._engine.core.errors import brief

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


@cache
def example_class() -> Any:
    require("Reading tf.train.Example", "grain", "google", "google.protobuf")
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

    # A pool of our own, which cannot clash with TensorFlow's in the same process.
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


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
