"""A table that has been read, and the names that its columns usually have."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pyarrow as pa

ROW = "sparkml:row"  # a row's number, as an editor shows it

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
        rows: Its cells. It may have the column ROW.
        where: Its name, for errors.
        is_text: Whether all its cells were read as text, so that their types have yet to be told.
    """

    rows: pa.Table
    where: str
    is_text: bool = False

    @property
    def names(self) -> list[str]:
        """The names of the user's columns."""
        return [name for name in self.rows.column_names if name != ROW]

    def row_numbers(self) -> list[int]:
        """Each row's number, as an editor shows it."""
        return self.rows[ROW].to_pylist() if ROW in self.rows.column_names else list(range(len(self.rows)))


def plain_name(name: str) -> str:
    """A column's name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def likeliest(names: Iterable[str], known: Sequence[str]) -> list[str]:
    """Those of the names whose plain form is known, in the order of the known ones."""
    return sorted((name for name in names if plain_name(name) in known), key=lambda name: known.index(plain_name(name)))
