"""Numbers the classes, and turns a source's labels into the records' own."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkml.errors import SparkMLError, some


def in_label_order(names: Iterable[str]) -> list[str]:
    """Sorted, and by value where all are numbers."""
    ordered = sorted(names)
    try:
        if all(math.isfinite(float(name)) and "_" not in name for name in ordered):
            return sorted(ordered, key=float)
    except ValueError:
        pass
    return ordered


def number(
    labels: pa.ChunkedArray, kind: str, named: list[str] | None, known: list[str] | None
) -> tuple[pa.Array, list[str]]:
    """The labels as they are stored, and the classes.

    `named` are classes that count even if no image has them. `known` are another dataset's, which are kept.
    """
    column = labels.combine_chunks()
    if kind == "number":
        return column, []
    names = column if kind == "class" else column.flatten()
    classes = in_label_order(names.unique().to_pylist())
    if known is not None:
        if unknown := in_label_order(set(classes) - set(known)):
            raise SparkMLError(
                f"The source has classes that the `like` dataset lacks: {some(unknown)}. Its classes are "
                f"{some(known, 12)}. Rename or remove those, or leave `like` out."
            )
        classes = known
    elif named:
        classes = in_label_order(named)
    indices = pc.index_in(names, pa.array(classes, pa.string())).cast(pa.int64())
    if kind == "class":
        return indices, classes
    if kind == "multilabel":
        indices = indices.take(np.lexsort((indices.to_numpy(), pc.list_parent_indices(column).to_numpy())))
    offsets = np.concatenate([[0], np.cumsum(pc.list_value_length(column).to_numpy())]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, indices), classes


def strata(labels: pa.Array, kind: str | None) -> np.ndarray:
    """What each split should get its share of: a class, the rarest of an image's tags, or a band of a number."""
    if kind == "class":
        return labels.to_numpy()
    if kind == "number":
        values = labels.to_numpy()
        return np.searchsorted(np.quantile(values, np.linspace(0, 1, 11)[1:-1]), values)
    result = np.zeros(len(labels), np.int64)
    if kind == "multilabel":
        tags, owners = labels.flatten().to_numpy(), pc.list_parent_indices(labels).to_numpy()
        rarity = np.argsort(np.argsort(-np.bincount(tags), kind="stable"))
        np.maximum.at(result, owners, rarity[tags] + 1)
    return result
