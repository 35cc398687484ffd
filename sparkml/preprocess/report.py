"""`report.html`, for seeing at a glance whether a dataset is what it should be."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from sparkml.dataset import pixels
from sparkml.dataset.manifest import Manifest
from sparkml.labels import Classifying
from sparkml.pages import inline_image, render
from sparkml.preprocess.shards import Receipt
from sparkml.tfrecord.example import Example

NAME = "report.html"
# The most that the page shows.
_ROWS = 200  # of each table
_CLASSES = 1000
_SHEETS = 100  # of samples, one for each class
_PER_SHEET = 10
_SIZES = 10


def dataset_report(
    name: str,
    manifest: Manifest,
    tables: dict[str, pa.Table],
    receipts: list[Receipt],
    labels: pa.ChunkedArray,
    record_at: Callable[[int], bytes],
) -> bytes:
    """`labels` are in stored order, and `record_at` fetches a record by its place in that order."""
    counts: Counter[str] = Counter()
    for shard in manifest.shards:
        counts[shard.split] += shard.records
    rows = list(zip(*manifest.class_counts.values(), strict=True))
    largest = max(map(sum, rows), default=1) or 1
    classes = [
        {"name": each, "counts": row, "share": sum(row) / largest}
        for each, row in zip(manifest.classes, rows, strict=True)
    ]

    sizes: Counter[str] = Counter()
    for receipt in receipts:
        sizes.update(receipt.source_sizes)
    shown = sizes.most_common(_SIZES)
    if others := sizes.total() - sum(number for _, number in shown):
        shown.append((f"{len(sizes) - _SIZES:,} other sizes", others))
    height, width = manifest.shape[:2]
    enlarged = sum(
        number for size, number in sizes.items() if np.less(list(map(int, size.split("x"))), (width, height)).all()
    )

    def thumbnail(place: int) -> dict[str, str]:
        features = Example.FromString(record_at(place)).features.feature
        image = pixels.to_pillow(
            pixels.decode(features["image"].bytes_list.value[0], manifest.encoding, manifest.shape)
        )
        image.thumbnail((96, 96))
        return {"id": features["id"].bytes_list.value[0].decode(), "address": inline_image(image)}

    tables = {
        **tables,
        "duplicates": tables["duplicates"].sort_by([("conflict", "descending"), ("group", "ascending")]),
    }
    return render(
        "dataset.html",
        title=f"Dataset {name}",
        manifest=manifest,
        counts=counts,
        classes=classes[:_CLASSES],
        sheets={title: list(map(thumbnail, places)) for title, places in _samples(manifest, labels).items()},
        sizes=shown,
        enlarged=enlarged,
        **{key: {"total": len(table), "rows": table.slice(0, _ROWS).to_pylist()} for key, table in tables.items()},
    )


def _samples(manifest: Manifest, labels: pa.ChunkedArray) -> dict[str | None, Any]:
    kind = manifest.kind
    if not isinstance(kind, Classifying):
        return {None: range(min(len(labels), 3 * _PER_SHEET))}
    values, places = kind.members(labels.combine_chunks())
    return {manifest.classes[label]: places[values == label][:_PER_SHEET] for label in np.unique(values)[:_SHEETS]}
