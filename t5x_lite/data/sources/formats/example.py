"""Parses `tf.train.Example`, the record of TFRecord files and of TFDS, without TensorFlow."""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from t5x_lite.data.sources.document import Fault

_SCHEMA = """
name: "example.proto"
syntax: "proto3"
message_type { name: "Bytes" field { name: "value" number: 1 type: TYPE_BYTES label: LABEL_REPEATED } }
message_type { name: "Floats" field { name: "value" number: 1 type: TYPE_FLOAT label: LABEL_REPEATED } }
message_type { name: "Integers" field { name: "value" number: 1 type: TYPE_INT64 label: LABEL_REPEATED } }
message_type {
  name: "Feature"
  oneof_decl { name: "kind" }
  field { name: "bytes" number: 1 type: TYPE_MESSAGE type_name: ".Bytes" oneof_index: 0 }
  field { name: "floats" number: 2 type: TYPE_MESSAGE type_name: ".Floats" oneof_index: 0 }
  field { name: "integers" number: 3 type: TYPE_MESSAGE type_name: ".Integers" oneof_index: 0 }
}
message_type {
  name: "Features"
  nested_type {
    name: "NamedEntry"
    options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type: TYPE_MESSAGE type_name: ".Feature" }
  }
  field { name: "named" number: 1 type: TYPE_MESSAGE type_name: ".Features.NamedEntry" label: LABEL_REPEATED }
}
message_type { name: "Example" field { name: "features" number: 1 type: TYPE_MESSAGE type_name: ".Features" } }
"""


def parse_example(serialized: bytes) -> dict[str, Any] | Fault:
    """The features by name. One that has a single value is that value, and any other is a list."""
    try:
        features = _example_class().FromString(serialized).features.named
    except DecodeError:
        return Fault("the record is not a tf.train.Example")
    fields = {}
    for name in sorted(features):
        feature = features[name]
        values = list(feature.bytes.value or feature.integers.value or feature.floats.value)
        fields[name] = values[0] if len(values) == 1 else values
    return fields


@cache
def _example_class() -> Any:
    # A pool of our own, so that nothing clashes where TensorFlow is installed too.
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
