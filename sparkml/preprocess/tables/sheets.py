"""Reads CSV, xlsx and JSON label tables as people save them. Every cell stays text: `007` is not 7, nor `NA` null."""

from __future__ import annotations

import gzip
import io
import re
import zlib
from collections.abc import Iterable

import pyarrow as pa

from sparkml.errors import SparkMLError
from sparkml.preprocess.tables import delimited, json_rows, rows, workbook
from sparkml.preprocess.tables.table import IMAGE_NAMES, LABEL_NAMES, plain_name
from sparkml.storage import Location
from sparkml.text import decode_text

ENDINGS = (".csv", ".tsv", ".txt", ".tab", ".psv", ".jsonl", ".ndjson", ".json", ".xlsx", ".xlsm", ".xls", ".ods")
LARGEST_TABLE = 2**30


def read_sheet(path: Location, size: int, named: Iterable[str] = ()) -> pa.Table:
    """Columns of text or of lists of text, null where empty, and ROW. `named` are columns that the user mentioned."""
    if size > LARGEST_TABLE:
        raise SparkMLError(f"{path} is past the limit of 1 GiB for a label table. Save it as Parquet.")
    data, known = path.read(), {*IMAGE_NAMES, *LABEL_NAMES, *map(plain_name, named)}
    if data.startswith(b"\x1f\x8b"):
        data = _gunzipped(data, path)
    if data.startswith(b"\xd0\xcf\x11\xe0") or path.name.lower().endswith(".ods"):
        raise SparkMLError(f"{path} is an old, encrypted or OpenDocument spreadsheet. Save it as .xlsx or .csv.")
    if data.startswith(b"PK\x03\x04"):
        return rows.from_rows(workbook.read_rows(data, path, known), path, known)
    text = decode_text(data, path)
    if re.match(r'\s*(\[\s*)?\{\s*"', text):
        return json_rows.from_json(text, path)
    return rows.from_rows(delimited.read_rows(text, path), path, known)


def _gunzipped(data: bytes, path: Location) -> bytes:
    try:
        plain = gzip.GzipFile(fileobj=io.BytesIO(data)).read(LARGEST_TABLE + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise SparkMLError(f"{path} is damaged or cut short ({error}). Copy or download it again.") from None
    if len(plain) > LARGEST_TABLE:
        raise SparkMLError(f"{path} unpacks past the limit of 1 GiB for a label table. Save it as Parquet.")
    return plain
