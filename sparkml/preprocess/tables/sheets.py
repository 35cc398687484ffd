"""Reads CSV, xlsx and JSON label tables as people save them. Every cell stays text: `007` is not 7, nor `NA` null."""

from __future__ import annotations

import csv
import datetime
import gzip
import io
import json
import re
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import pyarrow as pa

from sparkml.errors import SparkMLError
from sparkml.preprocess.formats import named_like_an_image
from sparkml.preprocess.sources.archives import check_expansion
from sparkml.preprocess.tables.columns import IMAGE_NAMES, LABEL_NAMES, ROW, plain_name
from sparkml.storage import Location
from sparkml.text import decode_text

ENDINGS = (".csv", ".tsv", ".txt", ".tab", ".psv", ".jsonl", ".ndjson", ".json", ".xlsx", ".xlsm", ".xls", ".ods")
LARGEST_TABLE = 2**30
_SAMPLE_ROWS = 100
Row = tuple[int, list[str]]  # its number as an editor shows it, and its cells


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
        return _from_rows(_workbook_rows(data, path, known), path, known)
    text = decode_text(data, path)
    if re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _from_json(text, path)
    return _from_rows(_delimited_rows(text, path), path, known)


def _gunzipped(data: bytes, path: Location) -> bytes:
    try:
        plain = gzip.GzipFile(fileobj=io.BytesIO(data)).read(LARGEST_TABLE + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise SparkMLError(f"{path} is damaged or cut short ({error}). Copy or download it again.") from None
    if len(plain) > LARGEST_TABLE:
        raise SparkMLError(f"{path} unpacks past the limit of 1 GiB for a label table. Save it as Parquet.")
    return plain


def _clean(cell: str) -> str:
    cell = cell.strip().strip("\ufeff\u200b").strip()
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell  # how Excel is told to keep zeros


def _split(text: str, separator: str, strict: bool = False) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    for row in reader:
        if any(cells := list(map(_clean, row))):
            yield line, cells
        line = reader.line_num + 1


def _separator(text: str) -> str:
    """The one that cuts the most lines into the same number of cells, and leaves file names whole."""

    def fit(separator: str) -> tuple[int, int, int]:
        try:
            rows = [cells for _, cells in islice(_split(text[:200_000], separator), _SAMPLE_ROWS)]
        except csv.Error:
            return 0, 0, 0
        width, count = next(iter(Counter(len(cells) for cells in rows if len(cells) > 1).most_common(1)), (0, 0))
        if count * 2 < len(rows):
            return 0, 0, 0
        names = sum(plain_name(cell) in IMAGE_NAMES for cells in rows[:30] for cell in cells)
        return min(names, 1) + any(named_like_an_image(cell) for cells in rows for cell in cells), count, width

    best = max(",\t;|", key=fit)
    lines = text[:200_000].strip().split("\n")[1:_SAMPLE_ROWS]
    if fit(best)[1] or all(named_like_an_image(line.strip()) for line in lines if line.strip()):
        return best
    return max(" :", key=fit) if fit(" ")[1] or fit(":")[1] else best


def _delimited_rows(text: str, path: Location) -> Iterator[Row]:
    if declared := re.match(r'"?sep=(.)"?[,;\t]*\n', text, re.IGNORECASE):
        text = "\n" + text[declared.end() :]
    separator = declared[1] if declared else _separator(text)
    try:
        for _ in _split(text, separator, strict=True):
            pass
        tidy = True
    except csv.Error:
        tidy = False  # harmless if it is only a space after a closing quote
    line = 0
    try:
        for line, cells in _split(text, separator):
            if not tidy and any("\n" in cell for cell in cells):
                raise csv.Error("a quote is opened and never closed")
            yield line, cells
    except csv.Error as error:
        raise SparkMLError(f"{path} cannot be read at or after line {line}: {error}. Check its quotes.") from None


def _cell_text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if type(value) in (int, float) and value == int(value):
        zeros = len(cell.number_format) if re.fullmatch("0+", cell.number_format or "") else 0
        return str(int(value)).zfill(zeros)  # as the sheet shows it
    return _clean(str(value))


def _merged_down(sheet: Any, path: Location) -> dict[int, list[tuple[int, int]]]:
    """For each row in which a merged cell begins, that cell's column index and last row."""
    from openpyxl.utils import range_boundaries

    with sheet._get_source() as source:  # in its quick mode openpyxl tells neither of merged cells nor of formulas
        xml = source.read()
    if blank := re.search(rb'<c r="(\w+)"(?: s="\d+")?><f>[^<]*</f>(?:<v ?/>|<v></v>)?</c>', xml):
        raise SparkMLError(
            f"{path} has a formula in {blank[1].decode()} but not its result. Open it in a spreadsheet, and save it."
        )
    merged = defaultdict(list)
    for cells in re.findall(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"', xml):
        column, first, _, last = range_boundaries(cells.decode())
        merged[first].append((column - 1, last))
    return merged


def _workbook_rows(data: bytes, path: Location, known: set[str]) -> Iterator[Row]:
    import openpyxl

    def rows(sheet: Any, merged: dict[int, list[tuple[int, int]]] | None = None) -> Iterator[Row]:
        sheet.reset_dimensions()  # some programs store wrong ones
        carried: dict[int, tuple[int, str]] = {}  # a merged cell's text is stored in its first row alone
        for number, row in enumerate(sheet.iter_rows(), 1):
            if any(cells := list(map(_cell_text, row))):
                for at, (last, text) in carried.items():
                    if number <= last:
                        cells += [""] * (at + 1 - len(cells))
                        cells[at] = text
                starting = merged.get(number, ()) if merged else ()
                carried |= {at: (last, cells[at]) for at, last in starting if at < len(cells)}
                yield number, cells

    def names_images(sheet: Any) -> bool:
        cells = [cell for _, row in islice(rows(sheet), _SAMPLE_ROWS) for cell in row]
        return any(named_like_an_image(cell) or plain_name(cell) in known - set(LABEL_NAMES) for cell in cells)

    try:
        check_expansion(path, len(data), sum(each.file_size for each in zipfile.ZipFile(io.BytesIO(data)).infolist()))
        book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, ValueError, OSError) as error:
        raise SparkMLError(f"{path} is not a readable .xlsx file ({error}). Save it again, or as .csv.") from None
    sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible" and next(rows(sheet), None)]
    if len(sheets) > 1:
        sheets = list(filter(names_images, sheets)) or sheets
    if len(sheets) > 1:
        titles = ", ".join(sheet.title for sheet in sheets)
        raise SparkMLError(f"{path} has several sheets that could hold the labels: {titles}. Keep or show only one.")
    return rows(sheets[0], _merged_down(sheets[0], path)) if sheets else iter(())


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _header_index(rows: list[Row], known: set[str]) -> int | None:
    """Titles and notes may stand above the header. None if the table has no header."""
    usual = Counter(_filled(cells) for _, cells in rows[len(rows) // 2 :]).most_common(1)[0][0]
    is_wide = [_filled(cells) >= max(min(2, usual), usual - 1) for _, cells in rows]
    is_wide[0] |= len(top := rows[0][1]) == usual == 2 and not top[0]  # pandas leaves an index without a name
    with_files = (at for at, (_, cells) in enumerate(rows) if is_wide[at] and any(map(named_like_an_image, cells)))
    first_data = next(with_files, None)
    above = [at for at in range(len(rows) if first_data is None else first_data) if is_wide[at]]
    if not above:
        return None

    def names_known(at: int) -> int:
        return len({plain_name(cell) for cell in rows[at][1]} & known)

    if any(map(names_known, above)):
        return max(above, key=names_known)
    return next((at for at in above if _filled(rows[at][1]) >= usual), above[0]) if first_data is None else above[-1]


def _from_rows(rows: Iterator[Row], path: Location, known: set[str]) -> pa.Table:
    start = list(islice(rows, _SAMPLE_ROWS))
    if not start:
        raise SparkMLError(f"{path} is empty.")
    at = _header_index(start, known)
    if at is None:
        start = start[next(at for at, (_, cells) in enumerate(start) if any(map(named_like_an_image, cells))) :]
        header = [f"column_{number + 1}" for number in range(len(start[0][1]))]
    else:
        header, start = start[at][1], start[at + 1 :]
    repeated = header
    widths = {len(cells) for _, cells in start}
    if (
        widths == {len(header) + 1}
        and all(cells[0].isdigit() for _, cells in start)
        and any(cells[-1] for _, cells in start)
    ):
        header = ["", *header]  # R writes row numbers without a name above them

    numbers: list[int] = []
    columns: list[list[str | None]] = [[] for _ in header]
    for source in (start, rows):
        for number, cells in source:
            if cells == repeated:  # files that were joined
                continue
            if any(cells[len(header) :]):
                raise SparkMLError(
                    f"{path}, row {number}, has {len(cells)} cells, and the header has {len(header)}. "
                    "Put quotes around any value that has the separator in it."
                )
            numbers.append(number)
            for index, column in enumerate(columns):
                column.append(cells[index] or None if index < len(cells) else None)
    arrays = [(name, pa.array(column, pa.string())) for name, column in zip(header, columns, strict=True)]
    named = [
        (name or f"Unnamed: {at}", each)
        for at, (name, each) in enumerate(arrays)
        if name or each.null_count < len(each)
    ]
    return _table(named, numbers, path)


def _table(columns: list[tuple[str, pa.Array]], numbers: list[int], path: Location) -> pa.Table:
    for name, count in Counter(name for name, _ in columns).items():
        if count > 1:
            raise SparkMLError(f"{path} has {count} columns named {name!r}. Rename all but one.")
    if not numbers:
        raise SparkMLError(f"{path} has a header, but no rows below it.")
    return pa.table({**dict(columns), ROW: numbers})


def _from_json(text: str, path: Location) -> pa.Table:
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
    space = re.compile(r"[\s\ufeff]*")
    rows, position = [], 0
    line, counted = 1, 0
    try:
        while (position := space.match(text, position).end()) < len(text):  # type: ignore[union-attr]
            line, counted = line + text.count("\n", counted, position), position
            value, position = decoder.raw_decode(text, position)
            rows += list(enumerate(value, 1)) if isinstance(value, list) else [(line, value)]
    except json.JSONDecodeError as error:
        raise SparkMLError(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}.") from None
    if len(rows) == 1 and isinstance(whole := rows[0][1], dict) and {*map(type, whole.values())} == {dict}:
        keys = dict.fromkeys(key for column in whole.values() for key in column)  # pandas writes column by column
        rows = [(at, {name: column.get(key) for name, column in whole.items()}) for at, key in enumerate(keys, 1)]
    for number, row in rows:
        if not isinstance(row, dict):
            raise SparkMLError(f"{path}, row {number}, should be a JSON object, with a key for each column.")
    return _table(json_columns([row for _, row in rows]), [number for number, _ in rows], path)


def json_columns(rows: list[dict[str, Any]]) -> list[tuple[str, pa.Array]]:
    def text(value: Any) -> str | None:
        return None if value is None else (_clean(value) or None) if isinstance(value, str) else json.dumps(value)

    columns = []
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        array = None
        if any(isinstance(value, list) for value in values):
            lists = [value if value is None or isinstance(value, list) else [value] for value in values]
            with suppress(pa.ArrowException):
                array = pa.array([each and list(map(text, each)) for each in lists], pa.list_(pa.string()))
        columns.append((name.strip(), pa.array(map(text, values), pa.string()) if array is None else array))
    return columns
