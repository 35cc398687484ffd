"""Reads the rows of a CSV file, whatever its separator."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from sparkml.errors import SparkMLError
from sparkml.preprocess.formats import named_like_an_image
from sparkml.preprocess.tables.rows import SAMPLE_ROWS, Row, clean_cell
from sparkml.preprocess.tables.table import IMAGE_NAMES, plain_name
from sparkml.storage import Location


def _split(text: str, separator: str, strict: bool = False) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    for row in reader:
        cells = list(map(clean_cell, row))
        if any(cells):
            yield line, cells
        line = reader.line_num + 1


def _separator(text: str) -> str:
    """The one that cuts the most lines into the same number of cells, and leaves file names whole."""
    # csv.Sniffer and CleverCSV both cut a column of names such as "my cat.png" at the space, and neither reads
    # "a,1.png;cat" at the semicolon.

    def fit(separator: str) -> tuple[int, int, int]:
        try:
            rows = [cells for _, cells in islice(_split(text[:200_000], separator), SAMPLE_ROWS)]
        except csv.Error:
            return 0, 0, 0
        width, count = next(iter(Counter(len(cells) for cells in rows if len(cells) > 1).most_common(1)), (0, 0))
        if count * 2 < len(rows):
            return 0, 0, 0
        names = sum(plain_name(cell) in IMAGE_NAMES for cells in rows[:30] for cell in cells)
        return min(names, 1) + any(named_like_an_image(cell) for cells in rows for cell in cells), count, width

    best = max(",\t;|", key=fit)
    lines = text[:200_000].strip().split("\n")[1:SAMPLE_ROWS]
    if fit(best)[1] or all(named_like_an_image(line.strip()) for line in lines if line.strip()):
        return best
    return max(" :", key=fit) if fit(" ")[1] or fit(":")[1] else best


def read_rows(text: str, path: Location) -> Iterator[Row]:
    """Splits a delimited text into rows of cells, each with its line's number. `path` names it in errors."""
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
