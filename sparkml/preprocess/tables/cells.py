"""What the cells of a column mean: labels of each kind, flags and numbers."""

from __future__ import annotations

import ast
import math
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkml.errors import SparkMLError, some
from sparkml.logs import log
from sparkml.tfrecord.columns import is_list

Column: TypeAlias = pa.ChunkedArray
_TAGS = pa.list_(pa.string())
_FLAGS = {
    **dict.fromkeys(("1", "1.0", "1,0", "true", "yes"), True),
    **dict.fromkeys(("0", "0.0", "0,0", "false", "no"), False),
}
_NO_VALUE = ("na", "n/a", "#n/a", "nan", "null", "none", "-")  # only ever among numbers
_FORMULA_ERRORS = ("#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!")
_DECIMAL = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"


def as_text(column: Column) -> Column:
    """Trimmed, and null where empty."""
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    try:
        text = pc.utf8_trim_whitespace(column.cast(pa.string()))
    except pa.ArrowException:
        text = pa.chunked_array([[None if value is None else str(value) for value in column.to_pylist()]], pa.string())
    return pc.if_else(pc.equal(text, ""), None, text)


def _each(text: Column, convert: Callable[[str], Any], kind: pa.DataType) -> Column:
    """Converts each distinct value once."""
    values = text.drop_null().unique()
    return pa.chunked_array([pa.array(map(convert, values.to_pylist()), kind)]).take(pc.index_in(text, values))


def _distinct(text: Column) -> list[str]:
    return text.drop_null().unique().to_pylist()


def as_flags(column: Column) -> np.ndarray | None:
    """A column of 0 and 1, where an empty cell is 0. None if it is anything else."""
    text = pc.utf8_lower(as_text(column))
    if set(_distinct(text)) == {"-1", "1"}:
        return pc.equal(text, "1").fill_null(False).to_numpy()
    if not set(_distinct(text)) <= _FLAGS.keys():
        return None
    return _each(text, _FLAGS.get, pa.bool_()).fill_null(False).to_numpy()


def _with_points(values: list[str]) -> dict[str, str] | None:
    """Each number as Python writes it. None unless all are numbers, and it is sure what their commas mean."""
    numbers = {value: value.replace("\N{MINUS SIGN}", "-") for value in values if value.lower() not in _NO_VALUE}
    if any("," in value for value in numbers):
        could_group = all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", each) for each in numbers.values() if "," in each)
        if could_group or any("." in value for value in numbers):
            return None
        numbers = {value: number.replace(",", ".") for value, number in numbers.items()}
    return numbers if numbers and all(re.fullmatch(_DECIMAL, number) for number in numbers.values()) else None


def typed(column: Column) -> Column:
    """A text table's column as numbers, where that loses nothing: `007` and `1e3` stay text."""
    if is_list(column.type):
        return pa.chunked_array([[each and list(filter(None, each)) for each in column.to_pylist()]], _TAGS)
    numbers = _with_points(_distinct(column))
    exact = r"-?(0|[1-9]\d{0,17})(\.\d+([eE][-+]?\d+)?|[eE][-+]\d+)?"
    if not numbers or not all(re.fullmatch(exact, number) for number in numbers.values()):
        return column
    whole = all(number.lstrip("-").isdigit() for number in numbers.values())
    values = {text: (int if whole else float)(number) for text, number in numbers.items()}
    return _each(column, values.get, pa.int64() if whole else pa.float64())


def read_labels(table: pa.Table, kind: str | None, where: str) -> tuple[Column, str, list[str] | None]:
    """The labels in `table`'s columns, their kind, and the classes if the columns name them."""
    if table.num_columns > 1:
        return _one_hot(table, kind, where)
    name, column = table.column_names[0], table.column(0)
    what = f"The column {name!r} of {where}"
    if is_list(column.type):
        return _from_lists(column, kind, what)
    if pa.types.is_nested(column.type):
        raise SparkMLError(f"{what} holds structs or vectors. Give each row a name, a number, or a list of names.")
    text = as_text(column)
    text = pc.if_else(pc.is_in(text, pa.array(_FORMULA_ERRORS)), None, text)
    values = _distinct(text)
    guessed = kind is None
    kind = kind or _guess_kind(name, values, what)
    if kind == "number":
        return _numbers(text, values, what), kind, None
    if kind == "class":
        if guessed and all(re.fullmatch(r"-?\d+(\.0)?", value) for value in values):
            text = pc.replace_substring_regex(text, r"\.0$", "")  # pandas writes 1.0 once a column has a gap
        return _one_spelling(text) if guessed else text, kind, None
    if kind == "sequence":
        return _each(text, lambda value: _bracketed(value) or list(value), _TAGS), kind, None
    separator = next((mark for mark in "|;," if any(mark in value for value in values)), None)

    def tags(value: str) -> list[str]:
        parts = _bracketed(value)
        return sorted({part.strip() for part in (value.split(separator) if parts is None else parts)} - {""})

    return _each(text, tags, _TAGS), kind, None


def _bracketed(value: str) -> list[str] | None:
    """A list as pandas or JSON wrote it into a cell."""
    if value[0] + value[-1] == "[]":
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return [str(part) for part in ast.literal_eval(re.sub(r"(?<=['\d])\s+(?=['\d])", ",", value))]
    return None


def _guess_kind(name: str, values: list[str], what: str) -> str:
    if name.strip().lower() == "tags" or (values and all(_bracketed(value) is not None for value in values)):
        _refuse_soft([part for value in values for part in _bracketed(value) or ()], what)
        return "multilabel"
    if any("|" in value.strip("|") or ";" in value.strip(";") for value in values):
        return "multilabel"
    numbers = _with_points(values)
    if numbers and any(math.isfinite(float(each)) and not float(each).is_integer() for each in numbers.values()):
        if not any("," in value for value in numbers):
            log.info(f'{what} has fractions, so it is read as numbers. For classes, pass label_kind="class".')
            return "number"
        example = next(value for value in numbers if "," in value)
        if any(re.search(r",(0|\d\d)", value) for value in numbers) or len(numbers) > 20:
            return "number"
        raise SparkMLError(f'{what} has values like {example!r}. Pass label_kind="number" or "multilabel".')
    known = set(values)
    for value in values:
        if len(parts := re.split(r"\s*,\s*|\s+", value)) > 1 and (known.issuperset(parts) or "".join(parts).isdigit()):
            raise SparkMLError(
                f"{what} has values like {value!r}, which may be one class or several tags. "
                'Pass label_kind="class" or label_kind="multilabel".'
            )
    return "class"


def _refuse_soft(parts: list[str], what: str) -> None:
    numbers = _with_points(parts)
    if numbers and not all(float(number).is_integer() for number in numbers.values()):
        raise SparkMLError(
            f"{what} has several fractions in each row, as soft labels and boxes do. An image's label can be one "
            'class, tags, one number or a sequence. Use the likeliest class, or pass label_kind="none".'
        )


def _numbers(text: Column, values: list[str], what: str) -> Column:
    numbers = _with_points(values)
    if numbers is None:
        odd = [value for value in values if not re.fullmatch(_DECIMAL, value) and value.lower() not in _NO_VALUE]
        raise SparkMLError(
            f"{what} should hold numbers, but has: {some(map(repr, odd or values))}. "
            "Write them like 1234.5, with no units and no thousands separator."
        )
    finite = {value: float(number) for value, number in numbers.items() if abs(float(number)) < 3e38}
    return _each(text, finite.get, pa.float64())


def _one_spelling(text: Column) -> Column:
    """`Cat` and `cat` are one class, spelled the commoner way. `A` and `a`, or `Aa` and `aa`, are two."""
    spellings = defaultdict(list)
    for row in pc.value_counts(text.drop_null()).to_pylist():
        spellings[row["values"].casefold()].append((row["counts"], row["values"]))
    mixed = {key: max(found)[1] for key, found in spellings.items() if len(found) > 1 and len(key) > 2}
    if not mixed:
        return text
    log.warning(
        f"Labels that differ only in letter case are read as one: {some(mixed.values())}. "
        'To keep them apart, pass label_kind="class".'
    )
    return _each(text, lambda value: mixed.get(value.casefold(), value), pa.string())


def _one_hot(table: pa.Table, kind: str | None, where: str) -> tuple[Column, str, list[str]]:
    flags = {name: as_flags(table[name]) for name in table.column_names}
    if odd := [name for name, column in flags.items() if column is None]:
        raise SparkMLError(f"Several label columns should each hold 0 or 1, but in {where} these do not: {some(odd)}.")
    names = sorted(flags)
    return (*_from_hot(np.column_stack([flags[name] for name in names]), names, kind, where), names)  # type: ignore[misc]


def _from_hot(hot: np.ndarray, names: list[str], kind: str | None, where: str) -> tuple[Column, str]:
    counts = hot.sum(axis=1)
    kind = kind or ("class" if (counts == 1).all() else "multilabel")
    if kind == "multilabel":
        offsets = np.concatenate([[0], counts.cumsum()]).astype(np.int32)
        return pa.chunked_array([pa.ListArray.from_arrays(offsets, pa.array(names).take(hot.nonzero()[1]))]), kind
    if kind != "class" or counts.max() > 1:
        raise SparkMLError(f'The 0/1 labels of {where} cannot be read as {kind!r}. Pass label_kind="multilabel".')
    return pa.chunked_array([pa.array(names).take(pa.array(hot.argmax(axis=1), mask=counts == 0))]), kind


def _from_lists(column: Column, kind: str | None, what: str) -> tuple[Column, str, list[str] | None]:
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    flat = as_text(pc.list_flatten(column))
    if kind != "sequence" and lengths.min() == lengths.max() > 1 and (flags := as_flags(flat)) is not None:
        names = [str(index) for index in range(lengths[0])]
        return (*_from_hot(flags.reshape(len(column), -1), names, kind, what), names)
    if kind is None:
        _refuse_soft(_distinct(flat), what)
        kind = "multilabel"
    if kind in ("class", "number"):
        if lengths.max() > 1:
            raise SparkMLError(f'{what} has several labels in a row. Pass label_kind="multilabel" or "sequence".')
        first = flat.take(pa.array(lengths.cumsum() - 1, mask=lengths == 0))
        return read_labels(pa.table({"label": first}), kind, what)
    # A space is a symbol of a sequence, so only tags are trimmed.
    parts = (pc.list_flatten(column).cast(pa.string()) if kind == "sequence" else flat).to_pylist()
    gaps = (None, "", "-1") if pa.types.is_integer(column.type.value_type) else (None, "")  # -1 pads an array
    rows = [
        [part for part in parts[end - size : end] if part not in gaps]
        for size, end in zip(lengths, lengths.cumsum(), strict=True)
    ]
    tidy = [row or None if kind == "sequence" else sorted(set(row)) for row in rows]
    return pa.chunked_array([tidy], _TAGS), kind, None
