"""Reads the labels in a table's label columns, and tells their kind where the user has not."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkml.errors import SparkMLError, some
from sparkml.labels import CLASS, KINDS, MULTILABEL, NUMBER, SEQUENCE, LabelKind, cells
from sparkml.labels.cells import Column
from sparkml.logs import log
from sparkml.preprocess import hashing
from sparkml.preprocess.options import tag_value
from sparkml.preprocess.regrouping import COUNT, lookup, tally
from sparkml.preprocess.rows import Rows
from sparkml.tfrecord.columns import is_list

_CELLS = "sparkml:cells"  # a digest of a row's label cells


class Labels(NamedTuple):
    """A named label for each row, their kind, and the classes where the table's columns name them."""

    values: Column
    kind: LabelKind
    classes: list[str] | None = None


class Labelled(NamedTuple):
    """Rows with a named `label` each, the kind of those, and the classes where the table's columns name them."""

    rows: Rows
    kind: LabelKind
    classes: list[str] | None


def with_label_column(rows: Rows, columns: dict[str, str], kind: LabelKind | None, where: str) -> Labelled:
    """Reads each row's label. What a cell means can depend on all the others, so one task sees each distinct one.

    Args:
        rows: The table.
        columns: Its label columns, each with the name that the user knows it by.
        kind: The kind of label, if the user has named one.
        where: The table's name, for errors.
    """

    def read(distinct: pa.Table) -> tuple[pa.Table, tuple[str, list[str] | None]]:
        table = distinct.select(list(columns)).rename_columns(list(columns.values()))
        labels = _read_labels(table, distinct[COUNT], kind, where)
        return pa.table({_CELLS: distinct[_CELLS], "label": labels.values}), (labels.kind.name, labels.classes)

    rows = rows.with_column(_CELLS, lambda table: hashing.of_rows(table.select(list(columns)))).stored()
    labels, (found, classes) = tally(rows.select(_CELLS, *columns), _CELLS).whole(read)
    return Labelled(lookup(rows, labels, _CELLS).drop(_CELLS), KINDS[found], classes)


def _read_labels(table: pa.Table, counts: Column, kind: LabelKind | None, where: str) -> Labels:
    """The labels in a table that has only label columns. `counts` says how often each of its rows occurs."""
    if table.num_columns > 1:
        return _from_flag_columns(table, kind, where)
    name, column = table.column_names[0], table.column(0)
    what = f"The column {name!r} of {where}"
    if is_list(column.type):
        return _from_lists(column, kind, what)
    if pa.types.is_nested(column.type):
        raise SparkMLError(f"{what} holds structs or vectors. Give each row a name, a number, or a list of names.")
    text = cells.as_label_text(column)
    if kind is None:
        kind = _guess_kind(name, cells.distinct(text), what)
        if kind is CLASS:
            text = _one_spelling(_without_point_zero(text), counts)
    return Labels(kind.from_text(text, what), kind)


def _from_flag_columns(table: pa.Table, kind: LabelKind | None, where: str) -> Labels:
    found = {name: cells.as_flags(table[name]) for name in table.column_names}
    flags = {name: column for name, column in found.items() if column is not None}
    values = {name: set(map(tag_value, cells.distinct(cells.as_text(table[name])))) for name in found}
    if (
        doubted := [name for name in found if "-1" in values[name]]
        if any("0" in each for each in values.values())
        else []
    ):
        raise SparkMLError(
            f"The label columns of {where} have -1 beside 0 and 1: {some(doubted)}. Say what it means, with "
            'tag_values={-1: 0}, {-1: 1} or {-1: "skip"}. An empty cell is 0, unless that has "blank" too.'
        )
    if odd := [name for name in found if name not in flags]:
        raise SparkMLError(
            f"Several label columns should each hold 0 or 1, but in {where} these do not: {some(odd)}. tag_values can "
            "say what other values mean."
        )
    classes = sorted(flags)
    return _from_flags(np.column_stack([flags[name] for name in classes]), classes, kind, where)


def _from_flags(flags: np.ndarray, classes: list[str], kind: LabelKind | None, what: str) -> Labels:
    if kind is None:
        kind = CLASS if (flags.sum(axis=1) == 1).all() else MULTILABEL
    return Labels(kind.from_flags(flags, classes, what), kind, classes)


def _from_lists(column: Column, kind: LabelKind | None, what: str) -> Labels:
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    flat = cells.as_text(pc.list_flatten(column))
    may_be_flags = kind is not SEQUENCE and lengths.min() == lengths.max() > 1
    flags = cells.as_flags(flat) if may_be_flags else None
    if flags is not None:
        return _from_flags(flags.reshape(len(column), -1), [str(index) for index in range(lengths[0])], kind, what)
    if kind is None:
        _refuse_soft(cells.distinct(flat), what)
        kind = MULTILABEL
    return Labels(kind.from_lists(column, what), kind)


def _guess_kind(name: str, values: list[str], what: str) -> LabelKind:
    if name.strip().lower() == "tags" or (values and all(cells.bracketed_list(value) is not None for value in values)):
        _refuse_soft([part for value in values for part in cells.bracketed_list(value) or ()], what)
        return MULTILABEL
    if any("|" in value.strip("|") or ";" in value.strip(";") for value in values):
        return MULTILABEL
    numbers = cells.plain_numbers(values)
    if numbers and any(math.isfinite(float(each)) and not float(each).is_integer() for each in numbers.values()):
        if not any("," in value for value in numbers):
            log.info(f'{what} has fractions, so it is read as numbers. For classes, pass label_kind="class".')
            return NUMBER
        example = next(value for value in numbers if "," in value)
        if any(re.search(r",(0|\d\d)", value) for value in numbers) or len(numbers) > 20:
            return NUMBER
        raise SparkMLError(f'{what} has values like {example!r}. Pass label_kind="number" or "multilabel".')
    known = set(values)
    for value in values:
        parts = re.split(r"\s*,\s*|\s+", value)
        if len(parts) > 1 and (known.issuperset(parts) or "".join(parts).isdigit()):
            raise SparkMLError(
                f"{what} has values like {value!r}, which may be one class or several tags. "
                'Pass label_kind="class" or label_kind="multilabel".'
            )
    return CLASS


def _refuse_soft(parts: list[str], what: str) -> None:
    numbers = cells.plain_numbers(parts)
    if numbers and not all(float(number).is_integer() for number in numbers.values()):
        raise SparkMLError(
            f"{what} has several fractions in each row, as soft labels and boxes do. An image's label can be one "
            'class, tags, one number or a sequence. Use the likeliest class, or pass label_kind="none".'
        )


def _without_point_zero(text: Column) -> Column:
    """pandas writes the class 1 as `1.0` once its column has a gap."""
    if all(re.fullmatch(r"-?\d+(\.0)?", value) for value in cells.distinct(text)):
        return pc.replace_substring_regex(text, r"\.0$", "")
    return text


def _one_spelling(text: Column, counts: Column) -> Column:
    """`Cat` and `cat` are one class, spelled the commoner way. `A` and `a`, or `Aa` and `aa`, are two."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for value, count in zip(text.to_pylist(), counts.to_pylist(), strict=True):
        if value is not None:
            spellings[value.casefold()][value] += count
    mixed = {
        key: max((count, value) for value, count in found.items())[1]
        for key, found in spellings.items()
        if len(found) > 1 and len(key) > 2
    }
    if not mixed:
        return text
    log.warning(
        f"Labels that differ only in letter case are read as one: {some(mixed.values())}. "
        'To keep them apart, pass label_kind="class".'
    )
    return cells.convert_each(text, lambda value: mixed.get(value.casefold(), value), pa.string())
