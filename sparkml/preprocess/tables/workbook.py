"""Reads the rows of an xlsx file with openpyxl, each cell as the sheet shows it."""

from __future__ import annotations

import datetime
import io
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

from sparkml.compat.openpyxl import sheet_xml
from sparkml.errors import SparkMLError
from sparkml.preprocess.expansion import check_expansion
from sparkml.preprocess.formats import named_like_an_image
from sparkml.preprocess.tables.rows import SAMPLE_ROWS, Row, clean_cell
from sparkml.preprocess.tables.table import LABEL_NAMES, plain_name
from sparkml.storage import Location


def _cell_text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if type(value) in (int, float) and value == int(value):
        zeros = len(cell.number_format) if re.fullmatch("0+", cell.number_format or "") else 0
        return str(int(value)).zfill(zeros)  # as the sheet shows it
    return clean_cell(str(value))


def _merged_down(sheet: Any, path: Location) -> dict[int, list[tuple[int, int]]]:
    """For each row in which a merged cell begins, that cell's column index and last row."""
    from openpyxl.utils import range_boundaries

    xml = sheet_xml(sheet)
    if blank := re.search(rb'<c r="(\w+)"(?: s="\d+")?><f>[^<]*</f>(?:<v ?/>|<v></v>)?</c>', xml):
        raise SparkMLError(
            f"{path} has a formula in {blank[1].decode()} but not its result. Open it in a spreadsheet, and save it."
        )
    merged = defaultdict(list)
    for cells in re.findall(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"', xml):
        column, first, _, last = range_boundaries(cells.decode())
        merged[first].append((column - 1, last))
    return merged


def read_rows(data: bytes, path: Location, known: set[str]) -> Iterator[Row]:
    """The rows of the one sheet in an xlsx file that names images. `known` are names that its header may have."""
    try:
        yield from _rows_of_book(data, path, known)
    except SparkMLError:
        raise
    except Exception as error:  # openpyxl lets through whatever zipfile, zlib and the XML parser raise
        raise SparkMLError(f"{path} is not a readable .xlsx file ({error}). Save it again, or as .csv.") from None


def _rows_of_book(data: bytes, path: Location, known: set[str]) -> Iterator[Row]:
    import openpyxl

    def rows(sheet: Any, merged: dict[int, list[tuple[int, int]]] | None = None) -> Iterator[Row]:
        sheet.reset_dimensions()  # some programs store wrong ones
        carried: dict[int, tuple[int, str]] = {}  # a merged cell's text is stored in its first row alone
        for number, row in enumerate(sheet.iter_rows(), 1):
            cells = list(map(_cell_text, row))
            if any(cells):
                for at, (last, text) in carried.items():
                    if number <= last:
                        cells += [""] * (at + 1 - len(cells))
                        cells[at] = text
                starting = merged.get(number, ()) if merged else ()
                carried |= {at: (last, cells[at]) for at, last in starting if at < len(cells)}
                yield number, cells

    def names_images(sheet: Any) -> bool:
        cells = [cell for _, row in islice(rows(sheet), SAMPLE_ROWS) for cell in row]
        return any(named_like_an_image(cell) or plain_name(cell) in known - set(LABEL_NAMES) for cell in cells)

    check_expansion(path, len(data), sum(each.file_size for each in zipfile.ZipFile(io.BytesIO(data)).infolist()))
    book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
    sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible" and next(rows(sheet), None)]
    if len(sheets) > 1:
        sheets = list(filter(names_images, sheets)) or sheets
    if len(sheets) > 1:
        titles = ", ".join(sheet.title for sheet in sheets)
        raise SparkMLError(f"{path} has several sheets that could hold the labels: {titles}. Keep or show only one.")
    return rows(sheets[0], _merged_down(sheets[0], path)) if sheets else iter(())
