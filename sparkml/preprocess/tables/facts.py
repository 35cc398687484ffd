"""Gives items what their rows say: their labels, splits and groups, and the columns that travel into the records."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkml.labels import cells
from sparkml.labels.cells import Column
from sparkml.preprocess import id_paths
from sparkml.preprocess.items import EXTRA, GROUP, Listing, with_labels
from sparkml.preprocess.options import DatasetOptions
from sparkml.preprocess.tables.columns import find_roles
from sparkml.preprocess.tables.label_cells import read_labels
from sparkml.preprocess.tables.table import Table
from sparkml.tfrecord.columns import feature_kind, is_list


def with_facts(listing: Listing, table: Table, used: Sequence[str], options: DatasetOptions) -> Listing:
    """The listing has an item for each row of the table. `used` are the columns that held or named the images."""
    roles = find_roles(table, used, options, has_labels=listing.label_kind is not None)
    items, rows = listing.items, table.rows
    if roles.group:
        items = items.append_column(GROUP, cells.as_text(rows[roles.group]))
    if roles.split:
        items = id_paths.with_split(items, cells.as_text(rows[roles.split]))
    for name, stored in roles.extras.items():
        items = items.append_column(EXTRA + stored, _typed(rows[name]) if table.is_text else _storable(rows[name]))
    listing = replace(listing, items=items, has_columns=True)
    if not roles.labels or options.label_kind == "none":
        return listing
    labels = read_labels(rows.select(roles.labels), options.kind, table.where)
    return replace(with_labels(listing, labels.values, labels.kind), classes=labels.classes)


def _typed(column: Column) -> Column:
    """A text table's column as numbers, where that loses nothing: `007` and `1e3` stay text."""
    if is_list(column.type):
        return pa.chunked_array([[each and list(filter(None, each)) for each in column.to_pylist()]], cells.TEXT_LISTS)
    numbers = cells.plain_numbers(cells.distinct(column))
    exact = r"-?(0|[1-9]\d{0,17})(\.\d+([eE][-+]?\d+)?|[eE][-+]\d+)?"
    if not numbers or not all(re.fullmatch(exact, number) for number in numbers.values()):
        return column
    whole = all(number.lstrip("-").isdigit() for number in numbers.values())
    values = {text: (int if whole else float)(number) for text, number in numbers.items()}
    return cells.convert_each(column, values.get, pa.int64() if whole else pa.float64())


def _storable(column: pa.ChunkedArray) -> pa.ChunkedArray | pa.Array:
    """Dates, decimals and anything nested become text, as do lists with gaps: a feature holds none of them."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if feature_kind(column.type) and not (is_list(column.type) and pc.list_flatten(column).null_count):
        too_large = column.type == pa.uint64() and (pc.max(column).as_py() or 0) > np.iinfo(np.int64).max
        return column.cast(pa.string()) if too_large else column
    write = (lambda value: json.dumps(value, default=str)) if pa.types.is_nested(column.type) else str
    return pa.array([None if value is None else write(value) for value in column.to_pylist()], pa.string())
