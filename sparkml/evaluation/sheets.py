"""Writes tables as one Parquet or CSV file, a part at a time."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Iterable
from itertools import chain
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from sparkml.storage import Location

ENDINGS = (".csv", ".parquet")


def _cell(value: Any) -> Any:
    """A spreadsheet would run text such as `=1+1`, so that gets the apostrophe that keeps it text."""
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False, default=bytes.hex)
    if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) and not re.fullmatch(r"[-+][\d.]+", value):
        return f"'{value}"
    return value.hex() if isinstance(value, bytes) else value


def write_sheet(path: Location, tables: Iterable[pa.Table]) -> None:
    rest = iter(tables)
    first = next(rest)
    with path.writer() as file:
        if path.name.lower().endswith(".parquet"):
            with parquet.ParquetWriter(file, first.schema) as writer:
                for table in chain([first], rest):
                    writer.write_table(table)
            return
        text = io.TextIOWrapper(file, "utf-8", newline="")
        rows = csv.writer(text)
        rows.writerow(map(_cell, first.column_names))
        for table in chain([first], rest):
            rows.writerows(zip(*(map(_cell, column.to_pylist()) for column in table.columns), strict=True))
        text.detach()
