"""A dataset as it lies in its folder. This stands behind `Dataset`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from sparkml.dataset.manifest import Manifest, Shard
from sparkml.errors import SparkMLError, did_you_mean
from sparkml.storage import Location


@dataclass(frozen=True)
class StoredDataset:
    """A dataset's folder, and its manifest as it was when that was read."""

    folder: Location
    manifest: Manifest

    def shards(self, split: str) -> list[Shard]:
        """The shards of a split. It raises a SparkMLError if there is no such split."""
        shards = [shard for shard in self.manifest.shards if shard.split == split]
        if not shards:
            known = dict.fromkeys(shard.split for shard in self.manifest.shards)
            raise SparkMLError(f"{self.folder} has no split {split!r}. {did_you_mean(split, known, 'Its splits are')}")
        return shards

    def table(self, name: str) -> Any:
        """The table `rejected`, `ignored` or `duplicates`, in Arrow."""
        from pyarrow import parquet

        with (self.folder / self.manifest.tables[name]).open() as file:
            return parquet.ParquetFile(file).read()

    def label_spread(self) -> tuple[float, float]:
        """The mean and the standard deviation of labels that are numbers, in the first training shard."""
        import numpy as np

        from sparkml.dataset import arrays

        records = arrays.features(self.folder, self.shards("train")[0])
        labels = np.array([arrays.label_of(record, self.manifest) for record in records])
        return float(labels.mean()), float(labels.std()) or 1.0
