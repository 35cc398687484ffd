"""Checks every byte of a dataset against its manifest."""

from __future__ import annotations

import io
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import xxhash

from sparkml import resources
from sparkml.dataset import versions
from sparkml.dataset.manifest import Manifest, Shard
from sparkml.errors import SparkMLError
from sparkml.storage import Location
from sparkml.tfrecord.framing import read_records


def shard_fault(path: Location, shard: Shard) -> str | None:
    """A sentence on what is wrong with a shard, or None if it is sound."""
    try:
        data = path.read()
        records = sum(1 for _ in read_records(io.BytesIO(data), path))
    except FileNotFoundError:
        return f"{path} is missing."
    except SparkMLError as error:
        return str(error)
    if records != shard.records:
        return f"{path} ends at offset {len(data)} with {records:,} records, and should have {shard.records:,}."
    if xxhash.xxh3_64_hexdigest(data) != shard.checksum:
        return f"{path} has sound records from offset 0 on, but they are not the ones that were written."
    return None


def _file_fault(path: Location, checksum: str) -> str | None:
    try:
        return None if xxhash.xxh3_64_hexdigest(path.read()) == checksum else f"{path} fails its checksum."
    except FileNotFoundError:
        return f"{path} is missing."


def faults(folder: Location, manifest: Manifest) -> list[str]:
    """Reads every file of a dataset, and gives a sentence for each one that is missing or damaged."""
    with ThreadPoolExecutor(min(4, resources.cores())) as pool:
        found = list(pool.map(lambda shard: shard_fault(folder / shard.name, shard), manifest.shards))
    found += [_file_fault(folder / name, known["checksum"]) for name, known in manifest.files.items()]
    return list(filter(None, found))


def faults_of_all_versions(folder: Location, newest: Manifest) -> list[str]:
    """`faults`, also of the earlier versions. A file that several versions share is read once."""
    shards, files = {shard.name: shard for shard in newest.shards}, dict(newest.files)
    for version in versions.earlier(folder, newest):
        manifest = versions.read_earlier(folder, version)
        shards |= {shard.name: shard for shard in manifest.shards}
        files = manifest.files | files
    return faults(folder, replace(newest, shards=list(shards.values()), files=files))
