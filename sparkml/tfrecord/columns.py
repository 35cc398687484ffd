"""How the values of an Arrow column become features."""

from __future__ import annotations

from typing import Any

import pyarrow as pa

from sparkml.tfrecord.example import BYTES, FLOAT, INT

ARROW_TYPES = {BYTES: pa.binary(), FLOAT: pa.float32(), INT: pa.int64()}


def is_list(kind: pa.DataType) -> bool:
    """Whether this is any of Arrow's list types."""
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def feature_kind(kind: pa.DataType) -> str | None:
    """The kind of feature that holds values of this type, or lists of them. None if there is none."""
    kind = kind.value_type if is_list(kind) else kind
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind) or pa.types.is_null(kind):
        return INT
    if pa.types.is_floating(kind):
        return FLOAT
    texts = (pa.types.is_string, pa.types.is_large_string, pa.types.is_binary, pa.types.is_large_binary)
    return BYTES if any(test(kind) for test in texts) else None


def feature_column(column: pa.ChunkedArray | pa.Array) -> tuple[str, list[list[Any] | None]]:
    """The kind of feature, and for each row its list of values, or None where the feature is absent."""
    kind = feature_kind(column.type)
    assert kind is not None
    stored = {BYTES: pa.large_binary(), FLOAT: pa.float64(), INT: pa.int64()}[kind]
    if is_list(column.type):
        return kind, column.cast(pa.large_list(stored)).to_pylist()
    return kind, [None if value is None else [value] for value in column.cast(stored).to_pylist()]


def describe_type(kind: pa.DataType) -> str:
    """`int`, `float`, `text` or `bytes`, with `[]` after it for a list."""
    if is_list(kind):
        return f"{describe_type(kind.value_type)}[]"
    is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
    return "text" if is_text else {INT: "int", FLOAT: "float"}.get(feature_kind(kind) or "", "bytes")


def described_type(described: str) -> pa.DataType:
    """The Arrow type for a manifest's word, such as `int` or `text[]`."""
    if described.endswith("[]"):
        return pa.list_(described_type(described.removesuffix("[]")))
    return {"int": pa.int64(), "float": pa.float32(), "text": pa.string(), "bytes": pa.binary()}[described]
