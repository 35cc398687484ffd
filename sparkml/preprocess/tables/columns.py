"""Finds which of a table's columns hold the label, the split and the group. The rest travel into the records."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkml.errors import SparkMLError, some
from sparkml.logs import log
from sparkml.preprocess.items import EXTRA, GROUP, Listing, with_labels
from sparkml.preprocess.options import DEFAULT_SPLITS, PrepareOptions, split_name
from sparkml.preprocess.sources import folders
from sparkml.preprocess.tables import cells
from sparkml.tfrecord.columns import feature_kind, is_list

ROW = "sparkml:row"  # a row's number, as an editor shows it

# In `plain_name` form, and likeliest first.
PATH_NAMES = (
    *("imagepath", "filepath", "imageuri", "path", "imagefilename", "filename", "imagefile", "imagename", "file"),
    *("image", "img", "imgpath", "imgname", "photo", "picture", "uri", "origin"),
)
ID_NAMES = ("imageid", "imgid", "id", "idcode", "name", "key")
IMAGE_NAMES = (*PATH_NAMES, *ID_NAMES)
_LABEL_TIERS = (
    ("label", "labels"),
    ("imageclasstext", "classname", "labelname"),
    ("class", "classes", "cls", "category", "target", "tag", "tags", "imageclasslabel", "imagelabel", "classid", "y"),
)
LABEL_NAMES = tuple(name for tier in _LABEL_TIERS for name in tier)
_SPLIT_NAMES = ("split", "set", "subset", "partition", "usage", "dataset", "fold", "phase", "stage")
_NEVER_LABELS = re.compile(r"(image)?(height|width|depth|channels|format|colorspace|shape)")
_INDEX_NAMES = re.compile(r"(unnamed\d+|indexlevel\d+|index|idx|row|no|nr|)")


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def find_column(names: Sequence[str], wanted: str, option: str, where: str) -> str:
    """The column that the user named, in any letter case."""
    for spelling in (str, str.casefold, plain_name):
        matches = [name for name in names if spelling(name) == spelling(wanted.strip())]
        if len(matches) == 1:
            return matches[0]
    raise SparkMLError(f"{where} has no column {wanted!r}. Its columns are: {some(names, 40)}. Pass one as {option}.")


def ask(where: str, what: str, names: Sequence[str], option: str, example: str, more: str = "") -> SparkMLError:
    return SparkMLError(
        f"It is not clear which column of {where} has the {what}. Its columns are: {some(names, 40)}. "
        f'Pass {option}="{example}", or whichever it is{more}.'
    )


def likeliest(names: Iterable[str], known: Sequence[str]) -> list[str]:
    return sorted((name for name in names if plain_name(name) in known), key=lambda name: known.index(plain_name(name)))


def is_index(name: str, column: pa.ChunkedArray) -> bool:
    """The row numbers that pandas, R and spreadsheets add."""
    if not _INDEX_NAMES.fullmatch(plain_name(name)) or is_list(column.type) or column.null_count:
        return False
    return len(column.unique()) == len(column) and pc.all(pc.utf8_is_digit(cells.as_text(column))).as_py()


def annotate(
    listing: Listing,
    table: pa.Table,
    used: Sequence[str],
    options: PrepareOptions,
    where: str,
    *,
    is_text: bool = False,
) -> Listing:
    """Gives the items what their rows of `table` say. `used` are the columns that held or named the image."""
    names = [name for name in table.column_names if name != ROW]
    free = [name for name in names if name not in used and not is_index(name, table[name])]
    items = listing.items
    group = options.group_by and find_column(names, options.group_by, "group_by", where)
    if group:
        items = items.append_column(GROUP, cells.as_text(table[group]))
    chosen = [find_column(names, name, "label_column", where) for name in options.label_column or ()]
    if split := _split_column(table, [name for name in free if name not in (*chosen, group)]):
        free.remove(split)
        items = folders.with_split(items, cells.as_text(table[split]))
    if not chosen and options.label_kind != "none":
        chosen = _label_columns(table, [name for name in free if name != group], names, where, listing.label_kind)

    taken = {"image", "label", "id"}
    for name in sorted(set(free) - set(chosen)):
        stored = name
        while stored in taken or (stored != name and stored in free):
            stored = f"source_{stored}"
        taken.add(stored)
        items = items.append_column(EXTRA + stored, cells.typed(table[name]) if is_text else _storable(table[name]))
    listing = replace(listing, items=items, has_columns=True)
    if not chosen:
        return listing
    labels, kind, classes = cells.read_labels(table.select(chosen), options.label_kind, where)
    return replace(with_labels(listing, labels, kind), classes=classes)


def _split_column(table: pa.Table, free: list[str]) -> str | None:
    """One named `split`, or one with a like name whose values are the names of splits."""
    for name in likeliest(free, _SPLIT_NAMES):
        values = {split_name(text) for text in cells.as_text(table[name]).drop_null().unique().to_pylist()}
        if values and (values <= set(DEFAULT_SPLITS) or "train" in values):
            return name
        if values and plain_name(name) == "split":
            log.warning(f"The column {name!r} has no value `train`, so it is kept as data and is not the split.")
    return None


def _label_columns(table: pa.Table, free: list[str], names: list[str], where: str, fallback: str | None) -> list[str]:
    for tier in _LABEL_TIERS:
        if len(found := likeliest(free, tier)) > 1:
            raise ask(where, "labels", names, "label_column", found[0])
        if found:
            return found
    if fallback:  # the images' folders give labels
        return []
    others = [
        name for name in free if not _NEVER_LABELS.fullmatch(plain_name(name)) and plain_name(name) not in ID_NAMES
    ]
    others = [name for name in others if table[name].null_count < len(table)]
    if len(others) > 1 and not all(cells.as_flags(table[name]) is not None for name in others):
        more = ', a list of 0/1 columns, or label_kind="none" for no labels'
        raise ask(where, "labels", names, "label_column", others[0], more)
    if others:
        log.info(f"The labels are taken from: {some(others, 8)}.")
    return others


def _storable(column: pa.ChunkedArray) -> pa.ChunkedArray | pa.Array:
    """Dates, decimals and anything nested become text, as do lists with gaps: a feature holds none of them."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if feature_kind(column.type) and not (is_list(column.type) and pc.list_flatten(column).null_count):
        too_large = column.type == pa.uint64() and (pc.max(column).as_py() or 0) > np.iinfo(np.int64).max
        return column.cast(pa.string()) if too_large else column
    write = (lambda value: json.dumps(value, default=str)) if pa.types.is_nested(column.type) else str
    return pa.array([None if value is None else write(value) for value in column.to_pylist()], pa.string())
