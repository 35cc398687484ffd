"""Brings Arrow's many ways of holding texts, bytes and lists to the plain ones, which all its functions take."""

from __future__ import annotations

import pyarrow as pa


def _plain(kind: pa.DataType) -> pa.DataType:
    name = str(kind).partition("<")[0]  # by name, since older versions of Arrow lack these types
    if name in ("string_view", "binary_view"):
        return pa.string() if name == "string_view" else pa.large_binary()
    if name in ("list_view", "large_list_view"):
        return pa.list_(_plain(kind.value_type))
    if name in ("list", "large_list") and _plain(kind.value_type) != kind.value_type:
        return pa.list_(_plain(kind.value_type))
    if name in ("dictionary", "run_end_encoded"):
        return _plain(kind.value_type)
    if name == "struct" and any(_plain(field.type) != field.type for field in kind):
        return pa.struct([field.with_type(_plain(field.type)) for field in kind])
    return kind


def with_plain_types(table: pa.Table) -> pa.Table:
    """The same cells."""
    for at, field in enumerate(table.schema):
        if (kind := _plain(field.type)) != field.type:
            column = table.column(at)
            is_flat = not pa.types.is_nested(field.type) and not pa.types.is_dictionary(field.type)
            table = table.set_column(
                at, field.name, column.cast(kind) if is_flat else pa.array(column.to_pylist(), kind)
            )
    return table
