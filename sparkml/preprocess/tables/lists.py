"""Reads lists in which each line is a file's name and then, after spaces, what it shows. The names may have spaces."""

from __future__ import annotations

import re

from sparkml.preprocess.formats import IMAGE_ENDINGS
from sparkml.preprocess.tables.rows import Row

_ENDINGS = "|".join(map(re.escape, IMAGE_ENDINGS))
_LINE = re.compile(rf'(?i)([^\t;|"]*?(?:{_ENDINGS}))(?: +([^,;|:\s].*))?')
_MOST_LINES_ABOVE = 2  # a count of the images, and a header
_NUMBERED = re.compile(r"(\d+)\s+(\S.*)")


def _lines(text: str) -> list[tuple[int, str]]:
    return [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def read_rows(text: str) -> list[Row] | None:
    """The rows of such a list, with its header if it has one. None if the text is anything else."""
    start = _lines(text[:20_000])[: _MOST_LINES_ABOVE + 1]
    if not any((found := _LINE.fullmatch(line)) and found[2] for _, line in start):
        return None
    above: list[Row] = []
    rows: list[Row] = []
    for number, line in _lines(text):
        if found := _LINE.fullmatch(line):
            rows.append((number, [found[1], *(found[2] or "").split()]))
        elif rows or len(above) == _MOST_LINES_ABOVE:
            return None
        else:
            above.append((number, line.split()))
    if all(re.match(r"\S+[ ,]", cells[0]) and cells[0][0].isdigit() for _, cells in rows):
        return None  # another column comes before the names
    widths = {len(cells) for _, cells in rows}
    if len(widths) > 1:  # several tags, or names of classes that have spaces
        rows, widths = [(number, [cells[0], " ".join(cells[1:])]) for number, cells in rows], {2}
    width = widths.pop()
    for number, names in above[-1:]:
        if len(names) == width or (len(names) == width - 1 and not names[0].isdigit()):
            return [(number, ["image"] * (width - len(names)) + names), *rows]
    return rows


def numbered_values(text: str) -> dict[str, str] | None:
    """The values of a list in which each line has a number of its own and then a value. None for any other text."""
    found = [_NUMBERED.fullmatch(line) for _, line in _lines(text)]
    values = {each[1]: each[2] for each in found if each}
    return values if values and len(values) == len(found) else None
