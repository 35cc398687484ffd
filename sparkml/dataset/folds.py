"""A copy of a dataset in which each fold has shards of its own. docs/formats.md describes it.

A fold's dataset is then only another manifest over those files. So every reader works on it as on any dataset.
"""

from __future__ import annotations

import io
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from sparkml.dataset.manifest import NAME, TRANSFORM, Manifest, Shard
from sparkml.dataset.stored import StoredDataset
from sparkml.errors import SparkMLError
from sparkml.storage import Local, Location
from sparkml.storage.ledger import File, Ledger
from sparkml.tfrecord.framing import frame, read_records

if TYPE_CHECKING:
    from sparkml.dataset.fold_plan import FoldPlan

FOLDER = "folds"  # in a search's folder
LEDGER = "folds"
_SHARD_BYTES = 64 * 2**20


def view(folds: StoredDataset, fold: int | None) -> StoredDataset:
    """The dataset with this fold as `validation`, and the others as `train`. With None, all are `train`."""
    manifest, about = folds.manifest, folds.manifest.request["folds"]
    shards = []
    for shard in manifest.shards:
        own = about["shards"].get(shard.name)
        shards.append(shard if own is None else replace(shard, split="validation" if own == fold else "train"))
    others = [counts for own, counts in enumerate(about["class_counts"]) if own != fold]
    class_counts = manifest.class_counts | {"train": list(map(sum, zip(*others, strict=True)))}
    if fold is not None:
        class_counts["validation"] = about["class_counts"][fold]
    fingerprint = xxhash.xxh3_128_hexdigest(f"{about['of']} {fold} of {len(about['class_counts'])}".encode())
    return StoredDataset(
        folds.folder, replace(manifest, shards=shards, class_counts=class_counts, fingerprint=fingerprint)
    )


def write(data: StoredDataset, plan: FoldPlan, folder: Location) -> StoredDataset:
    """Makes the copy, unless it is there and whole. Its own manifest is that of fold 0."""
    ledger = Ledger.read(folder, LEDGER)
    with suppress(SparkMLError, KeyError):
        present = Manifest.read(folder)
        about = present.request["folds"]
        is_same = (about["of"], about["class_counts"]) == (data.manifest.fingerprint, plan.class_counts)
        if is_same and ledger.files and not ledger.faults():
            return StoredDataset(folder, present)

    original = data.manifest
    untouched = [shard for shard in original.shards if shard not in plan.shards]
    kept = {name: each for name, each in original.files.items() if name in (TRANSFORM, *original.tables.values())}
    with tempfile.TemporaryDirectory(prefix="sparkml-folds-") as scratch:
        local, fold_of, shards = Local(scratch), {}, []
        for fold, records, content in _fold_shards(data, plan):
            checksum = xxhash.xxh3_64_hexdigest(content)
            shards.append(Shard(f"fold-{fold}-{checksum}.tfrecords", "train", records, len(content), checksum))
            fold_of[shards[-1].name] = fold
            Path(scratch, shards[-1].name).write_bytes(content)
        about = {"of": original.fingerprint, "shards": fold_of, "class_counts": plan.class_counts}
        request = original.request | {"folds": about}
        whole = replace(original, shards=shards + untouched, files=kept, request=request, catalog=None, departed=None)
        first = view(StoredDataset(folder, whole), 0)
        first.manifest.write(local)

        sources = {name: local / name for name in fold_of}
        copied = {name: data.folder / name for name in (*(shard.name for shard in untouched), *kept)}
        contents: dict[str, Location] = {**sources, **copied, NAME: local / NAME}  # the manifest goes last
        files = [File.like(name, source) for name, source in contents.items()]
        # A shard's name holds its digest, so a damaged one is still ours to replace.
        ledger.adopt(File(name) for name in fold_of)
        ledger.announce(files)
        for name, source in contents.items():
            source.copy_to(folder / name)
        ledger.commit(files)
    return first


def _fold_shards(data: StoredDataset, plan: FoldPlan) -> Iterator[tuple[int, int, bytes]]:
    """The fold, the number of records and the content of each shard."""
    waiting: dict[int, list[bytes]] = {fold: [] for fold in range(len(plan.class_counts))}
    sizes, folds = dict.fromkeys(waiting, 0), iter(plan.folds.tolist())
    for path in (data.folder / shard.name for shard in plan.shards):
        for record in read_records(io.BytesIO(path.read()), path):
            fold = next(folds)
            waiting[fold].append(frame(record))
            sizes[fold] += len(record)
            if sizes[fold] > _SHARD_BYTES:
                yield fold, len(waiting[fold]), b"".join(waiting[fold])
                waiting[fold], sizes[fold] = [], 0
    yield from ((fold, len(records), b"".join(records)) for fold, records in waiting.items() if records)
