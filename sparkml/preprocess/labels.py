"""Numbers the classes, and turns a source's labels into the records' own."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkml.dataset.manifest import Manifest
from sparkml.errors import SparkMLError, some

_LIKE_NO_VALUE = ("na", "n/a", "nan", "null", "none", "-1", "-", "?")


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


def doubts(manifest: Manifest) -> Iterator[str]:
    """Classes that can be right, but more often come from a slip in the source."""
    if manifest.label_kind not in ("class", "multilabel"):
        return
    classes, images = manifest.classes, sum(shard.records for shard in manifest.shards)
    if len(classes) == 1:
        yield f"There is only one class, {classes[0]!r}, so a model has nothing to tell apart."
    if len(classes) > max(10, images * 0.8):
        yield f"Nearly every image has a class of its own, such as {classes[0]!r}. Check label_column and label_kind."
    if odd := [name for name in classes if name.lower() in _LIKE_NO_VALUE]:
        yield f"These are kept as classes: {some(odd)}. If they mean that there is no label, leave those cells empty."
    spellings = Counter(name.casefold() for name in classes)
    if twins := [name for name in classes if len(name) > 2 and spellings[name.casefold()] > 1]:
        yield f"These classes differ only in letter case, and are kept apart: {some(twins)}."
    counts = manifest.class_counts.get("train", [1] * len(classes))
    if unseen := [name for name, count in zip(classes, counts, strict=True) if not count]:
        yield f"The train split has no image of: {some(unseen)}."
