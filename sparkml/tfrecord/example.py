"""`tf.train.Example` and `SequenceExample` as protobuf classes of our own, since TensorFlow's take 8 s to import."""

from collections.abc import Iterable
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# What a feature holds: the name of its list in the `Feature` message.
BYTES, FLOAT, INT = "bytes_list", "float_list", "int64_list"


def _build_classes() -> tuple[Any, Any]:
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", package="tfrecord", syntax="proto3")

    def add(message: Any, name: str, kind: int | str, *, repeated: bool = False, **more: Any) -> None:
        typed = {"type": field.TYPE_MESSAGE, "type_name": kind} if isinstance(kind, str) else {"type": kind}
        label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
        message.field.add(name=name, number=len(message.field) + 1, label=label, **typed, **more)

    def add_map(owner: str, name: str, entry_name: str, kind: str) -> None:
        message = file.message_type.add(name=owner)
        entry = message.nested_type.add(name=entry_name)
        entry.options.map_entry = True
        add(entry, "key", field.TYPE_STRING)
        add(entry, "value", kind)
        add(message, name, entry_name, repeated=True)

    feature = file.message_type.add(name="Feature")
    feature.oneof_decl.add(name="kind")
    for name, list_name, kind in (
        (BYTES, "BytesList", field.TYPE_BYTES),
        (FLOAT, "FloatList", field.TYPE_FLOAT),
        (INT, "Int64List", field.TYPE_INT64),
    ):
        add(file.message_type.add(name=list_name), "value", kind, repeated=True)
        add(feature, name, list_name, oneof_index=0)
    add(file.message_type.add(name="FeatureList"), "feature", "Feature", repeated=True)
    add_map("Features", "feature", "FeatureEntry", "Feature")
    add_map("FeatureLists", "feature_list", "FeatureListEntry", "FeatureList")
    add(file.message_type.add(name="Example"), "features", "Features")
    sequence = file.message_type.add(name="SequenceExample")
    add(sequence, "context", "Features")
    add(sequence, "feature_lists", "FeatureLists")

    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    find = pool.FindMessageTypeByName
    return (
        message_factory.GetMessageClass(find("tfrecord.Example")),
        message_factory.GetMessageClass(find("tfrecord.SequenceExample")),
    )


Example, SequenceExample = _build_classes()


def fill(feature: Any, kind: str, values: Iterable[Any]) -> None:
    """Puts values into a `Feature`. `kind` is the name of its list, such as `int64_list`."""
    holder = getattr(feature, kind)
    holder.SetInParent()  # an empty list still says what kind it is
    holder.value.extend(values)


def encode(features: Iterable[tuple[str, str, Iterable[Any]]]) -> bytes:
    """An Example from (name, kind, values). The same features always give the same bytes."""
    example = Example()
    by_name = example.features.feature
    for name, kind, values in features:
        fill(by_name[name], kind, values)
    return example.SerializeToString(deterministic=True)


def values_of(feature: Any) -> list[Any]:
    """The values in a `Feature`, of whichever kind it is."""
    kind = feature.WhichOneof("kind")
    return list(getattr(feature, kind).value) if kind else []
