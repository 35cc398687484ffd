"""Turns finished shards into a dataset. The manifest is written last: until then, readers see the old one or none."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from pyarrow import parquet

from sparkml.dataset.manifest import Manifest, Shard
from sparkml.preprocess.items import EXTRA
from sparkml.preprocess.plan import Plan
from sparkml.preprocess.shards import Receipt
from sparkml.preprocess.workspace import SCRATCH, Workspace

# Every name with a dataset's token in it, whether the manifest lists it or an interrupted call left it.
_OURS = re.compile(r"[a-z0-9_]+-[0-9a-f]{8}(-\d{5,}-of-\d{5,}\.tfrecords(\.idx)?|\.parquet)")


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    label_kind: str | None
    receipts: list[Receipt]  # one for each of the plan's shards
    rejected: pa.Table
    ignored: pa.Table


def publish(outcome: Outcome, request: dict[str, Any], workspace: Workspace) -> Manifest:
    plan, output = outcome.plan, workspace.output
    written = [(split, each) for (split, _), each in zip(plan.shards, outcome.receipts, strict=True) if each.lengths]
    items = plan.items.filter(pc.invert(pc.is_in(plan.items["id"], outcome.rejected["id"].combine_chunks())))
    tables = {"rejected": outcome.rejected, "ignored": outcome.ignored, "duplicates": _duplicates(items, plan.classes)}
    fingerprint = xxhash.xxh3_128_hexdigest(repr((plan.classes, [(s, each.checksum) for s, each in written])).encode())

    # Names follow from content, so nothing that the old manifest lists is ever replaced by something else.
    shards, totals, numbers = [], Counter(split for split, _ in written), Counter[str]()
    for split, receipt in written:
        name = f"{split}-{fingerprint[:8]}-{numbers[split]:05}-of-{totals[split]:05}.tfrecords"
        numbers[split] += 1
        shards.append(Shard(name, split, len(receipt.lengths), sum(receipt.lengths), receipt.checksum))

    files: dict[str, Any] = {}

    def keep(name: str, data: bytes) -> str:
        (output / name).write(data, durable=True)
        files[name] = {"bytes": len(data), "checksum": xxhash.xxh3_64_hexdigest(data)}
        return name

    table_files = {}
    for title, table in tables.items():
        sink = pa.BufferOutputStream()
        parquet.write_table(table, sink)
        data = sink.getvalue().to_pybytes()
        table_files[title] = keep(f"{title}-{xxhash.xxh3_64_hexdigest(data)[:8]}.parquet", data)

    geometry = plan.geometry
    sums = np.sum([receipt.channel_sums for _, receipt in written], axis=0)
    manifest = Manifest(
        encoding=plan.encoding,
        shape=(geometry.height, geometry.width, geometry.channels),
        resize=geometry.resize,
        label_kind=outcome.label_kind,
        classes=plan.classes,
        class_counts={split: _class_counts(items, split, len(plan.classes)) for split in totals},
        columns={f.name.removeprefix(EXTRA): str(f.type) for f in items.schema if f.name.startswith(EXTRA)},
        channel_means=(sums / (len(items) * geometry.height * geometry.width)).round(3).tolist(),
        shards=shards,
        files=files,
        tables=table_files,
        fingerprint=fingerprint,
        request=request,
    )
    for shard, (_, receipt) in zip(shards, written, strict=True):
        (workspace.shards / receipt.file).move_to(output / shard.name)
    manifest.write(output)
    sweep(manifest, workspace)
    return manifest


def sweep(manifest: Manifest, workspace: Workspace) -> None:
    """Removes what an earlier dataset or an interrupted call left. The user's own files stay."""
    current = {*manifest.files, *(shard.name for shard in manifest.shards)}
    for name in workspace.output.names():
        if _OURS.fullmatch(name) and name not in current:
            (workspace.output / name).delete()
    (workspace.output / SCRATCH).delete()


def _class_counts(items: pa.Table, split: str, classes: int) -> list[int]:
    if not classes:
        return []
    labels = items["label"].filter(pc.equal(items["split"], split))
    flat = pc.list_flatten(labels) if pa.types.is_list(labels.type) else labels
    return np.bincount(flat.to_numpy(), minlength=classes).tolist()


def _duplicates(items: pa.Table, classes: list[str]) -> pa.Table:
    codes = items["digest"].combine_chunks().dictionary_encode().indices.to_numpy()
    rows = np.flatnonzero(np.bincount(codes)[codes] > 1)
    rows = rows[np.argsort(codes[rows], kind="stable")]
    twins, groups = items.select(["id", "label", "split"]).take(rows), np.unique(codes[rows], return_inverse=True)[1]

    def text(label: Any) -> str | None:
        if isinstance(label, list):
            return ", ".join(classes[index] for index in label)
        return None if label is None else classes[label] if classes else str(label)

    labels = pa.array(map(text, twins["label"].to_pylist()), pa.string())
    label_codes = labels.fill_null("").dictionary_encode().indices.to_numpy()
    conflicts = np.isin(groups, groups[1:][(np.diff(groups) == 0) & (np.diff(label_codes) != 0)])
    return pa.table(
        {"group": groups, "id": twins["id"], "label": labels, "split": twins["split"], "conflict": conflicts}
    )
