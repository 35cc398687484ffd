"""`report.html`, for seeing at a glance whether a dataset is what it should be."""

from __future__ import annotations

from collections import Counter
from typing import Any

from sparkml.dataset import pixels
from sparkml.dataset.manifest import Manifest
from sparkml.pages import inline_image, render
from sparkml.preprocess.contents import Contents
from sparkml.preprocess.drafts import Drafts
from sparkml.preprocess.rows import Rows

# The most that the page shows.
_ROWS = 200  # of each table
_CLASSES = 1000


def dataset_report(manifest: Manifest, contents: Contents, tables: dict[str, Rows], drafts: Drafts) -> bytes:
    """The page. `tables` are `rejected`, `ignored` and `duplicates`, and `drafts` has the pixels of the samples."""
    counts: Counter[str] = Counter()
    for shard in manifest.shards:
        counts[shard.split] += shard.records
    rows = list(zip(*manifest.class_counts.values(), strict=True))
    largest = max(map(sum, rows), default=1) or 1
    classes = [
        {"name": each, "counts": row, "share": sum(row) / largest}
        for each, row in zip(manifest.classes, rows, strict=True)
    ]

    sheets: dict[str | None, list[dict[str, str]]] = {}
    for sample, stored in zip(contents.samples.to_pylist(), drafts.images_of(contents.samples), strict=True):
        image = pixels.to_pillow(pixels.decode(stored, manifest.encoding, manifest.shape))
        image.thumbnail((96, 96))
        title = None if sample["class"] is None else manifest.classes[sample["class"]]
        sheets.setdefault(title, []).append({"id": sample["id"], "address": inline_image(image)})

    return render(
        "dataset.html",
        title=f"Dataset {drafts.output.name}",
        manifest=manifest,
        counts=counts,
        classes=classes[:_CLASSES],
        sheets=sheets,
        sizes=contents.sizes,
        enlarged=contents.enlarged,
        **{key: {"total": table.count(), "rows": _first_rows(table)} for key, table in tables.items()},
    )


def _first_rows(table: Rows) -> list[dict[str, Any]]:
    """Duplicates whose labels conflict come first."""
    if "conflict" in table.names:
        table = table.where(lambda rows: rows["conflict"]).plus(table.unless(lambda rows: rows["conflict"]))
    return table.head(_ROWS).to_pylist()
