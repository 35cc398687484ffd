"""Reads a table from JSON: an object on each line, a list of objects, or pandas's object of columns."""

from __future__ import annotations

import json
import re
from typing import Any

import pyarrow as pa

from sparkml.errors import SparkMLError
from sparkml.preprocess.tables.annotations import as_plain_rows
from sparkml.preprocess.tables.rows import clean_cell, table_of
from sparkml.storage import Location

_VALUE_START = re.compile(r"[^\s\ufeff]")


def from_json(text: str, path: Location) -> pa.Table:
    """A table of JSON Lines, or of a JSON list of objects. `path` names it in errors."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
    rows, position = [], 0
    line, counted = 1, 0
    try:
        while start := _VALUE_START.search(text, position):
            position = start.start()
            line, counted = line + text.count("\n", counted, position), position
            value, position = decoder.raw_decode(text, position)
            rows += list(enumerate(value, 1)) if isinstance(value, list) else [(line, value)]
    except json.JSONDecodeError as error:
        raise SparkMLError(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}.") from None
    except RecursionError:
        raise SparkMLError(f"{path} is nested too deeply to be a table.") from None
    if plain := as_plain_rows([row for _, row in rows], path):
        rows = list(enumerate(plain, 1))
    whole = rows[0][1] if len(rows) == 1 else None
    if isinstance(whole, dict) and {*map(type, whole.values())} == {dict}:
        keys = dict.fromkeys(key for column in whole.values() for key in column)  # pandas writes column by column
        rows = [(at, {name: column.get(key) for name, column in whole.items()}) for at, key in enumerate(keys, 1)]
    for number, row in rows:
        if not isinstance(row, dict):
            raise SparkMLError(f"{path}, row {number}, should be a JSON object, with a key for each column.")
    objects = [row for _, row in rows]
    return table_of(json_columns(objects, keys_of(objects)), [number for number, _ in rows], path)


def keys_of(rows: list[dict[str, Any]]) -> dict[str, bool]:
    """Each key that occurs in these objects, and whether any of its values is a list."""
    is_list: dict[str, bool] = {}
    for row in rows:
        for key, value in row.items():
            is_list[key] = is_list.get(key, False) or isinstance(value, list)
    return is_list


def json_columns(rows: list[dict[str, Any]], keys: dict[str, bool]) -> list[tuple[str, pa.Array]]:
    """The name and the values of a column for each of the keys, which are as `keys_of` gives them."""

    def text(value: Any) -> str | None:
        if isinstance(value, str):
            return clean_cell(value) or None
        return None if value is None else json.dumps(value)

    columns = []
    for name, is_list in keys.items():
        values = [row.get(name) for row in rows]
        if is_list:
            lists = [value if value is None or isinstance(value, list) else [value] for value in values]
            array = pa.array([each and list(map(text, each)) for each in lists], pa.list_(pa.string()))
        else:
            array = pa.array(list(map(text, values)), pa.string())
        columns.append((name.strip(), array))
    return columns
