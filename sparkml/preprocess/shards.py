"""Writes one shard, in a Spark task, and leaves a receipt for it."""

from __future__ import annotations

import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from sparkml.dataset import pixels
from sparkml.preprocess import images
from sparkml.preprocess.images import BadImage, Geometry
from sparkml.preprocess.items import EXTRA, Reader
from sparkml.shipping.bundle import CodeBundle
from sparkml.storage import Location
from sparkml.tfrecord import example
from sparkml.tfrecord.columns import feature_column
from sparkml.tfrecord.framing import frame, read_records


@dataclass
class Receipt:
    """What a task wrote. Its file has a name of its own, so a retried or speculative task disturbs nothing."""

    file: str
    checksum: str = ""
    lengths: list[int] = field(default_factory=list)  # of each framed record
    rejected: list[list[str]] = field(default_factory=list)  # id and reason
    channel_sums: list[int] = field(default_factory=list)
    source_sizes: dict[str, int] = field(default_factory=dict)  # "WxH" to a count
    colour_lost: int = 0

    @classmethod
    def find(cls, folder: Location, key: str) -> Receipt | None:
        """The receipt of a shard that is finished and still whole."""
        try:
            receipt = cls(**(folder / f"{key}.json").read_json())
        except (FileNotFoundError, ValueError, TypeError):
            return None
        entry = (folder / receipt.file).stat()
        return receipt if entry and entry.size == sum(receipt.lengths) else None


def read_record(folder: Location, receipts: list[Receipt], place: int) -> bytes:
    """A record by its place among all those of these shards."""
    for receipt in receipts:
        if place < len(receipt.lengths):
            with (folder / receipt.file).open() as file:
                file.seek(sum(receipt.lengths[:place]))
                return next(read_records(file, receipt.file))
        place -= len(receipt.lengths)
    raise IndexError(place)


@dataclass(frozen=True)
class ShardWriter:
    """What a Spark task needs to turn items into a shard in `folder`."""

    reader: Reader
    folder: Location
    geometry: Geometry
    encoding: str
    label_kind: str | None
    transform: CodeBundle | None

    def key(self, items: pa.Table) -> str:
        """Names a shard by all that decides its content, so that a finished one can be reused."""
        code = self.transform and (self.transform.code, self.transform.captured)
        content = items.drop_columns(["path", "offset", "size"]).to_pydict()
        return xxhash.xxh3_128_hexdigest(repr((self.geometry, self.encoding, self.label_kind, code, content)).encode())

    def __call__(self, items: pa.Table) -> pa.Table:
        """Writes these items as one shard, and then its receipt. The table's metadata has the shard's key."""
        key = items.schema.metadata[b"key"].decode()
        receipt = Receipt(f"{key}-{uuid.uuid4().hex[:8]}.shard")
        checksum = xxhash.xxh3_64()
        # Once glibc has seen a block this large freed, it keeps smaller ones for reuse. Otherwise it gives each image's
        # buffers back to the kernel, and faulting them in again takes a third of the time.
        np.empty(2**24, np.uint8)
        opened = self.transform.opened() if self.transform else nullcontext()
        with opened as transform, (self.folder / receipt.file).writer(durable=True) as file:
            for record in map(frame, self._records(items, transform, receipt)):
                file.write(record)
                checksum.update(record)
                receipt.lengths.append(len(record))
        receipt.checksum = checksum.hexdigest()
        (self.folder / f"{key}.json").write_json(vars(receipt))
        return pa.table({"key": [key]})

    def _records(self, items: pa.Table, transform: Any, receipt: Receipt) -> Iterator[bytes]:
        target = self.geometry
        sums = np.zeros(target.width * target.channels, np.int64)
        sizes: Counter[tuple[int, int]] = Counter()
        extras = [
            (name.removeprefix(EXTRA), *feature_column(items[name]))
            for name in items.column_names
            if name.startswith(EXTRA)
        ]
        label_kind, labels = feature_column(items["label"])
        for row, (image_id, data) in enumerate(zip(items["id"].to_pylist(), self.reader.read(items), strict=True)):
            try:
                if isinstance(data, BadImage):
                    raise data
                original, picture, fitted = images.prepared(data, target, transform)
            except BadImage as bad:
                receipt.rejected.append([image_id, str(bad)])
                continue
            sizes[original.size] += 1
            sums += fitted.reshape(target.height, -1).sum(axis=0, dtype=np.uint32)
            receipt.colour_lost += picture.pixels.shape[2] > target.channels
            features: list[tuple[str, str, Any]] = [
                ("image", example.BYTES, [pixels.encode(fitted, self.encoding)]),
                ("id", example.BYTES, [image_id.encode()]),
                ("label", label_kind, labels[row]),
                *((name, kind, values[row]) for name, kind, values in extras),
            ]
            yield example.encode(feature for feature in features if feature[2] is not None)
        receipt.channel_sums = sums.reshape(-1, target.channels).sum(axis=0).tolist()
        receipt.source_sizes = {f"{width}x{height}": count for (height, width), count in sizes.items()}
