"""Gives items what their rows say: their labels, splits and groups, and the columns that travel into the records."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkml.errors import SparkMLError
from sparkml.labels import cells
from sparkml.labels.cells import Column
from sparkml.preprocess.items import EXTRA, GROUP, Listing, reasons, with_ignored, with_labels
from sparkml.preprocess.options import DatasetOptions, tag_value
from sparkml.preprocess.rows import with_columns
from sparkml.preprocess.tables.columns import find_roles
from sparkml.preprocess.tables.label_cells import with_label_column
from sparkml.preprocess.tables.table import Table
from sparkml.tfrecord.columns import feature_kind, is_list

_Conversion = Callable[[Column], Any]
_EXACT = r"-?(0|[1-9]\d{0,17})(\.\d+([eE][-+]?\d+)?|[eE][-+]\d+)?"


def with_facts(listing: Listing, table: Table, used: Sequence[str], options: DatasetOptions) -> Listing:
    """The table's rows are the listing's items. `used` are the columns that held or named the images."""
    roles = find_roles(table, used, options, has_labels=listing.label_kind is not None)
    conversions = {name: (_typing if table.is_text else _storing)(table, name) for name in roles.extras}

    def step(rows: pa.Table) -> pa.Table:
        named = {GROUP: roles.group, "split": roles.split}
        facts = {role: cells.as_text(rows[EXTRA + name]) for role, name in named.items() if name}
        facts |= {EXTRA + stored: conversions[name](rows[EXTRA + name]) for name, stored in roles.extras.items()}
        return with_columns(rows.select([name for name in rows.column_names if not name.startswith(EXTRA)]), facts)

    if not roles.labels or options.label_kind == "none":
        return replace(listing, items=table.rows.map(step), has_columns=True)
    rows = table.rows
    if options.tag_values:
        columns = [EXTRA + name for name in roles.labels]
        rows = rows.map(partial(_with_meanings, columns, dict(options.tag_values))).stored()
        listing = with_ignored(listing, reasons(rows.where(partial(_is_skipped, columns)), "tag_values skips its row"))
        rows = rows.unless(partial(_is_skipped, columns))
        if not rows.count():
            raise SparkMLError(f"tag_values skips every row of {table.where}. Name fewer columns as label_column.")
    labelled = with_label_column(rows, {EXTRA + name: name for name in roles.labels}, options.kind, table.where)
    listing = replace(listing, items=labelled.rows.map(step), has_columns=True, classes=labelled.classes)
    return with_labels(listing, labelled.kind)


def _with_meanings(columns: list[str], meanings: dict[str, int | str], rows: pa.Table) -> pa.Table:
    def meaning(cell: str) -> str | None:
        return str(meanings.get(tag_value(cell), cell)) or None

    texts = {name: cells.as_text(rows[name]).fill_null("") for name in columns}
    return with_columns(rows, {name: cells.convert_each(text, meaning, pa.string()) for name, text in texts.items()})


def _is_skipped(columns: list[str], rows: pa.Table) -> pa.ChunkedArray:
    return reduce(pc.or_kleene, (pc.equal(rows[name], "skip") for name in columns))


def _as_it_is(column: Column) -> Column:
    return column


def _typing(table: Table, name: str) -> _Conversion:
    """A text table's column becomes numbers, where that loses nothing: `007` and `1e3` stay text."""
    if is_list(table.type_of(name)):
        return _without_gaps
    numbers = cells.plain_numbers([text for texts in table.ask(name, _one_of_each_form) for text in texts])
    if not numbers or not all(re.fullmatch(_EXACT, number) for number in numbers.values()):
        return _as_it_is
    return partial(_as_numbers, all(number.lstrip("-").isdigit() for number in numbers.values()))


def _one_of_each_form(column: Column) -> list[str]:
    """A few of a column's texts, which are read as numbers, or as whole ones, just if all of its texts are."""
    forms = {}
    for text in cells.distinct(column):
        if text.lower() not in cells.NO_NUMBER:
            number = cells.as_python_writes(text)
            if not re.fullmatch(_EXACT, number):
                return [text]
            forms["," in text, "." in text, cells.may_be_thousands(text), number.lstrip("-").isdigit()] = text
    return list(forms.values())


def _as_numbers(are_whole: bool, column: Column) -> Column:
    def number(text: str) -> float | None:
        return None if text.lower() in cells.NO_NUMBER else (int if are_whole else float)(cells.as_python_writes(text))

    return cells.convert_each(column, number, pa.int64() if are_whole else pa.float64())


def _without_gaps(column: Column) -> Column:
    return pa.chunked_array([[each and list(filter(None, each)) for each in column.to_pylist()]], cells.TEXT_LISTS)


def _storing(table: Table, name: str) -> _Conversion:
    """Dates, decimals and anything nested become text, as do lists with gaps: a feature holds none of them."""
    kind = table.type_of(name)
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if not feature_kind(kind) or (
        is_list(kind) and any(table.ask(name, lambda each: pc.list_flatten(each).null_count))
    ):
        return _written_out
    if kind == pa.uint64() and max(table.ask(name, _largest)) > np.iinfo(np.int64).max:
        return lambda column: column.cast(kind).cast(pa.string())
    return lambda column: column.cast(kind)


def _largest(column: Column) -> int:
    return pc.max(column.cast(pa.uint64())).as_py() or 0


def _written_out(column: Column) -> pa.Array:
    write = (lambda value: json.dumps(value, default=str)) if pa.types.is_nested(column.type) else str
    return pa.array([None if value is None else write(value) for value in column.to_pylist()], pa.string())
