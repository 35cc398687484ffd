"""Puts a dataset's classes in order, and says which of them look like slips."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator

import pyarrow as pa

from sparkml.dataset.manifest import Manifest
from sparkml.errors import SparkMLError, some
from sparkml.labels import Classifying, LabelKind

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


def choose_classes(labels: pa.Array, kind: LabelKind, named: list[str] | None, known: list[str] | None) -> list[str]:
    """A dataset's classes, in label order.

    Args:
        labels: Its named labels.
        kind: Their kind.
        named: Classes that count even if no image has them.
        known: The classes of another dataset, which are kept as they are.
    """
    if not kind.has_classes:
        return []
    found = kind.flattened(labels).unique().to_pylist()
    if known is None:
        return in_label_order(named or found)
    if unknown := in_label_order(set(found) - set(known)):
        raise SparkMLError(
            f"The source has classes that the `like` dataset lacks: {some(unknown)}. Its classes are "
            f"{some(known, 12)}. Rename or remove those, or leave `like` out."
        )
    return known


def doubts(manifest: Manifest) -> Iterator[str]:
    """Classes that can be right, but more often come from a slip in the source."""
    if not isinstance(manifest.kind, Classifying):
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
