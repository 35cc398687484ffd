"""Makes a table of rows of text: it finds the header among them, and checks that the rest fit it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import islice

import pyarrow as pa

from sparkml.errors import SparkMLError
from sparkml.preprocess.formats import named_like_an_image
from sparkml.preprocess.tables.table import ROW, plain_name
from sparkml.storage import Location

SAMPLE_ROWS = 100
Row = tuple[int, list[str]]  # its number as an editor shows it, and its cells


def clean_cell(cell: str) -> str:
    """A cell's text, without the spaces and marks that programs put around it."""
    cell = cell.strip().strip("\ufeff\u200b").strip()
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell  # how Excel is told to keep zeros


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _header_index(rows: list[Row], known: set[str]) -> int | None:
    """Titles and notes may stand above the header. None if the table has no header."""
    usual = Counter(_filled(cells) for _, cells in rows[len(rows) // 2 :]).most_common(1)[0][0]
    is_wide = [_filled(cells) >= max(min(2, usual), usual - 1) for _, cells in rows]
    top = rows[0][1]
    is_wide[0] |= len(top) == usual == 2 and not top[0]  # pandas leaves an index without a name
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


def from_rows(rows: Iterator[Row], path: Location, known: set[str]) -> pa.Table:
    """Finds the header among the first rows, and makes a table of the rest. `known` are names that it may have."""
    start = list(islice(rows, SAMPLE_ROWS))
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
    return table_of(named, numbers, path)


def table_of(columns: list[tuple[str, pa.Array]], numbers: list[int], path: Location) -> pa.Table:
    """A table of these columns, with each row's number in its file. Repeated names and no rows are refused."""
    for name, count in Counter(name for name, _ in columns).items():
        if count > 1:
            raise SparkMLError(f"{path} has {count} columns named {name!r}. Rename all but one.")
    if not numbers:
        raise SparkMLError(f"{path} has a header, but no rows below it.")
    return pa.table({**dict(columns), ROW: numbers})
