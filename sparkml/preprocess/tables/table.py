"""A table that has been read, and the names that its columns usually have."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import pyarrow as pa

from sparkml.labels.cells import Column, as_text
from sparkml.preprocess.items import EXTRA
from sparkml.preprocess.regrouping import is_unique
from sparkml.preprocess.rows import Rows, has
from sparkml.preprocess.tables.arrow_types import with_plain_types

ROW = "sparkml:row"  # a row's number, as an editor shows it
_Answer = TypeVar("_Answer")

# In `plain_name` form, and likeliest first.
PATH_NAMES = (
    *("imagepath", "filepath", "imageuri", "path", "imagefilename", "filename", "imagefile", "imagename", "file"),
    *("image", "img", "imgpath", "imgname", "photo", "picture", "uri", "origin"),
)
ID_NAMES = ("imageid", "imgid", "id", "idcode", "name", "key")
IMAGE_NAMES = (*PATH_NAMES, *ID_NAMES)
LABEL_TIERS = (
    ("label", "labels"),
    ("imageclasstext", "classname", "labelname"),
    ("class", "classes", "cls", "category", "target", "tag", "tags", "imageclasslabel", "imagelabel", "classid", "y"),
)
LABEL_NAMES = tuple(name for tier in LABEL_TIERS for name in tier)


@dataclass(frozen=True)
class Table:
    """A table with a row for each image.

    Attributes:
        rows: Its cells, in columns whose names start with EXTRA. It may also have ROW, and the columns of items.
        where: Its name, for errors.
        is_text: Whether all its cells were read as text, so that their types have yet to be told.
    """

    rows: Rows
    where: str
    is_text: bool = False

    @property
    def names(self) -> list[str]:
        """The names of the user's columns."""
        return [name.removeprefix(EXTRA) for name in self.rows.names if name.startswith(EXTRA)]

    def type_of(self, name: str) -> pa.DataType:
        """The type of a column."""
        return self.rows.schema.field(EXTRA + name).type

    def ask(self, name: str, question: Callable[[Column], _Answer]) -> list[_Answer]:
        """The answer of each part of a column. It has to be a small JSON value."""
        return self.rows.ask(lambda table: question(table[EXTRA + name]))

    def texts(self, name: str) -> Rows:
        """A table whose one column, `text`, has the cells of this column that are not empty."""
        return self.rows.map(lambda table: pa.table({"text": as_text(table[EXTRA + name])})).where(has("text"))

    def is_unique(self, name: str) -> bool:
        """Whether each cell of a column has a text, and no two the same."""
        return is_unique(self.rows, lambda table: as_text(table[EXTRA + name]))


def as_cells(table: pa.Table) -> pa.Table:
    """A user's table, with its columns named as `Table.rows` has them."""
    names = [name if name == ROW else EXTRA + name for name in table.column_names]
    return with_plain_types(pa.table(table.columns, names))


def plain_name(name: str) -> str:
    """A column's name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def likeliest(names: Iterable[str], known: Sequence[str]) -> list[str]:
    """Those of the names whose plain form is known, in the order of the known ones."""
    return sorted((name for name in names if plain_name(name) in known), key=lambda name: known.index(plain_name(name)))
