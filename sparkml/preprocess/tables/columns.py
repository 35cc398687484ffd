"""Finds which of a table's columns hold the images' names, the labels, the split and the group."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from sparkml.errors import SparkMLError, some
from sparkml.labels import cells
from sparkml.logs import log
from sparkml.preprocess.formats import named_like_an_image
from sparkml.preprocess.items import EXTRA
from sparkml.preprocess.options import DEFAULT_SPLITS, DatasetOptions, split_name, tag_value
from sparkml.preprocess.tables.table import (
    ID_NAMES,
    IMAGE_NAMES,
    LABEL_NAMES,
    LABEL_TIERS,
    PATH_NAMES,
    Table,
    likeliest,
    plain_name,
)
from sparkml.tfrecord.columns import is_list

SAMPLE_ROWS = 50
_SPLIT_NAMES = ("split", "set", "subset", "partition", "usage", "dataset", "fold", "phase", "stage")
_NEVER_LABELS = re.compile(r"(image)?(height|width|depth|channels|format|colorspace|shape)")
_INDEX_NAMES = re.compile(r"(unnamed\d+|indexlevel\d+|index|idx|row|no|nr|)")


class Roles(NamedTuple):
    """What a table's columns are for, beside the one with the images.

    Attributes:
        group: The column of `group_by`.
        split: The column that names each row's split.
        labels: The column with the labels, or several with a 0 or a 1 for each class.
        extras: The other columns, which travel into the records. Each maps to the name that it has there.
    """

    group: str | None
    split: str | None
    labels: list[str]
    extras: dict[str, str]


def find_roles(table: Table, used: Sequence[str], options: DatasetOptions, has_labels: bool) -> Roles:
    """Finds what each column is for.

    Args:
        table: The table.
        used: The columns that hold or name the images.
        options: They may name columns.
        has_labels: Whether the images' folders give labels, so that none of the columns has to.
    """
    names, where = table.names, table.where
    free = [name for name in names if name not in used and not is_index(table, name)]
    group = find_column(names, options.group_by, "group_by", where) if options.group_by else None
    labels = [find_column(names, name, "label_column", where) for name in options.label_columns]
    split = _split_column(table, [name for name in free if name not in (*labels, group)])
    if split:
        free.remove(split)
    if not labels and options.label_kind != "none":
        labels = _label_columns(table, [name for name in free if name != group], has_labels, options.tag_values or ())

    extras: dict[str, str] = {}
    taken = {"image", "label", "id"}
    for name in sorted(set(free) - set(labels)):
        stored = name
        while stored in taken or (stored != name and stored in free):
            stored = f"source_{stored}"
        taken.add(stored)
        extras[name] = stored
    return Roles(group, split, labels, extras)


def find_column(names: Sequence[str], wanted: str, option: str, where: str) -> str:
    """The column that the user named, in any letter case."""
    for spelling in (str, str.casefold, plain_name):
        matches = [name for name in names if spelling(name) == spelling(wanted.strip())]
        if len(matches) == 1:
            return matches[0]
    raise SparkMLError(f"{where} has no column {wanted!r}. Its columns are: {some(names, 40)}. Pass one as {option}.")


def ask(where: str, what: str, names: Sequence[str], option: str, example: str, more: str = "") -> SparkMLError:
    """The error that asks the user which column has `what`, and to name it with `option`."""
    return SparkMLError(
        f"It is not clear which column of {where} has the {what}. Its columns are: {some(names, 40)}. "
        f'Pass {option}="{example}", or whichever it is{more}.'
    )


def is_index(table: Table, name: str) -> bool:
    """Whether a column has the row numbers that pandas, R and spreadsheets add."""
    if not _INDEX_NAMES.fullmatch(plain_name(name)) or is_list(table.type_of(name)):
        return False
    are_digits = table.ask(name, lambda column: pc.all(pc.utf8_is_digit(cells.as_text(column)), min_count=0).as_py())
    return all(are_digits) and table.is_unique(name)


def _some_split_names(column: cells.Column) -> list[str]:
    """The usual names of splits that are in a column, and one of its other values."""
    values = set(map(split_name, cells.distinct(cells.as_text(column))))
    return [*values.intersection(DEFAULT_SPLITS), *list(values.difference(DEFAULT_SPLITS))[:1]]


def _split_column(table: Table, free: list[str]) -> str | None:
    """One named `split`, or one with a like name whose values are the names of splits."""
    for name in likeliest(free, _SPLIT_NAMES):
        values = {value for answer in table.ask(name, _some_split_names) for value in answer}
        if values and (values <= set(DEFAULT_SPLITS) or "train" in values):
            return name
        if values and plain_name(name) == "split":
            log.warning(f"The column {name!r} has no value `train`, so it is kept as data and is not the split.")
    return None


def _holds_flags(table: Table, name: str, meanings: Iterable[str]) -> bool:
    """-1 counts too, which may be a 0 or may stand for doubt."""
    answers = table.ask(name, lambda column: cells.distinct(cells.as_text(column))[:SAMPLE_ROWS])
    others = [text for answer in answers for text in answer if tag_value(text) not in ("-1", *meanings)]
    return cells.as_flags(pa.chunked_array([others], pa.string())) is not None


def _label_columns(table: Table, free: list[str], has_labels: bool, meanings: Iterable[str]) -> list[str]:
    names, where = table.names, table.where
    for tier in LABEL_TIERS:
        found = likeliest(free, tier)
        if len(found) > 1:
            raise ask(where, "labels", names, "label_column", found[0])
        if found:
            return found
    if has_labels:
        return []
    others = [
        name for name in free if not _NEVER_LABELS.fullmatch(plain_name(name)) and plain_name(name) not in ID_NAMES
    ]
    others = [name for name in others if any(table.ask(name, lambda column: column.null_count < len(column)))]
    if len(others) > 1 and not all(_holds_flags(table, name, meanings) for name in others):
        more = ', a list of 0/1 columns, or label_kind="none" for no labels'
        raise ask(where, "labels", names, "label_column", others[0], more)
    if others:
        log.info(f"The labels are taken from: {some(others, 8)}.")
    return others


def path_candidates(table: Table, options: DatasetOptions) -> list[str]:
    """The columns that may name the image files, likeliest first."""
    names, where = table.names, table.where
    if options.image_column:
        return [find_column(names, options.image_column, "image_column", where)]
    others = {plain_name(name) for name in options.label_column or ()} | set(LABEL_NAMES)
    usable = [name for name in names if plain_name(name) not in others and not pa.types.is_nested(table.type_of(name))]
    head = table.rows.head(1000)

    def has_file_names(name: str) -> bool:
        sample = cells.as_text(head[EXTRA + name]).drop_null()[:SAMPLE_ROWS].to_pylist()
        return sum(map(named_like_an_image, sample)) * 2 > len(sample)

    found = list(filter(has_file_names, usable)) or likeliest(usable, IMAGE_NAMES)
    found = found or [name for name in usable if not is_index(table, name)] or usable
    if not found:
        raise ask(where, "images", names, "image_column", next(iter(names), "image"))
    return list(dict.fromkeys(likeliest(found, IMAGE_NAMES) + found))


def path_column(
    table: Table, candidates: list[str], name_a_file: Callable[[list[str]], bool], root: object, is_named: bool
) -> str:
    """The one of the candidates that names the image files.

    Args:
        table: The table.
        candidates: From `path_candidates`.
        name_a_file: Whether any of some texts is the name of a file below `root`.
        root: The folder with the images, for errors.
        is_named: Whether the user has named the column.
    """

    def has_hits(name: str) -> bool:
        return name_a_file(table.texts(name).head(SAMPLE_ROWS)["text"].to_pylist())

    found = list(filter(has_hits, candidates)) if len(candidates) > 1 else candidates
    known = likeliest(found, PATH_NAMES) or likeliest(found, ID_NAMES)
    if len(found) != 1 and len(known) != 1:
        more = "" if found else f". None names files in {root}; images= says where they are"
        raise ask(table.where, "images", table.names, "image_column", (found or candidates)[0], more)
    column = found[0] if len(found) == 1 else known[0]
    if table.is_text and not is_named and not known and name_a_file([column]):
        raise SparkMLError(
            f"{table.where} has no header: its first row names the file {column}. Add one, like image,label."
        )
    return column
