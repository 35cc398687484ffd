"""Reads shards into NumPy arrays, without TensorFlow."""

import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any

import numpy as np

from sparkml import resources
from sparkml.dataset import pixels
from sparkml.dataset.manifest import Manifest, Shard
from sparkml.errors import SparkMLError
from sparkml.storage import Location
from sparkml.tfrecord.example import Example
from sparkml.tfrecord.framing import read_records


def require_whole(folder: Location, shard: Shard) -> None:
    """A shard cut between two records would otherwise read as a shorter, healthy one."""
    entry = (folder / shard.name).stat()
    if entry is None or entry.size != shard.bytes:
        found = f"has {entry.size:,} bytes, not {shard.bytes:,}" if entry else "is missing"
        raise SparkMLError(
            f"{folder / shard.name} {found}. If its version has been pruned, open the dataset again. Otherwise copy "
            "the dataset again, or prepare it with overwrite=True, which after any update chooses the splits anew."
        )


def features(folder: Location, shard: Shard) -> Iterator[Any]:
    """Each record's map from name to Feature."""
    require_whole(folder, shard)
    path = folder / shard.name
    for record in read_records(io.BytesIO(path.read()), path):
        yield Example.FromString(record).features.feature


def load(folder: Location, manifest: Manifest, shards: list[Shard]) -> tuple[np.ndarray, np.ndarray | None]:
    """The images of these shards as one uint8 array, and their labels, or None where there are none."""
    starts = [0, *accumulate(shard.records for shard in shards)]
    images = np.empty((starts[-1], *manifest.shape), np.uint8)
    labels: list[Any] = [None] * starts[-1]

    holder = _label_holder(manifest)

    def load_shard(shard: Shard, start: int) -> None:
        for row, record in enumerate(features(folder, shard), start):
            images[row] = pixels.decode(record["image"].bytes_list.value[0], manifest.encoding, manifest.shape)
            labels[row] = getattr(record["label"], holder).value[:]

    # Decoders release the GIL. Copying raw bytes does not, and threads would only contend for it.
    with ThreadPoolExecutor(1 if manifest.encoding == "raw" else resources.cores()) as pool:
        list(pool.map(load_shard, shards, starts))
    return images, label_array(labels, manifest)


def _label_holder(manifest: Manifest) -> str:
    return "float_list" if manifest.kind and not manifest.kind.has_classes else "int64_list"


def label_of(record: Any, manifest: Manifest) -> list[Any]:
    """The values of a record's feature `label`."""
    return getattr(record["label"], _label_holder(manifest)).value[:]


def label_array(rows: list[Any], manifest: Manifest) -> np.ndarray | None:
    """A batch of labels, from the values of each record's feature. None for a dataset without labels."""
    return manifest.kind.to_array(rows, len(manifest.classes)) if manifest.kind else None
