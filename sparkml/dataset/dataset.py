"""`Dataset`, the handle on a prepared folder of shards."""

from __future__ import annotations

import math
import random
from functools import partial
from typing import TYPE_CHECKING, Any

from sparkml import resources
from sparkml.dataset.cache import Staging
from sparkml.dataset.manifest import Manifest, Shard, cut
from sparkml.errors import SparkMLError, UsageError, did_you_mean
from sparkml.storage import Local, Location, PathLike, locate
from sparkml.storage.causes import stopping_plainly

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

# A split is held twice while it is handed to TensorFlow, and the model needs room too.
_MEMORY_SHARE = 0.2


class Dataset:
    """Images of one shape, with their labels, in named splits. Get one from `prepare` or `open_dataset`."""

    def __init__(self, folder: Location, manifest: Manifest, store: Location | None = None) -> None:
        self._folder = folder
        self._manifest = manifest
        self._loaded: dict[tuple[Any, ...], tuple[np.ndarray, np.ndarray | None]] = {}
        self._store = store  # of Petastorm's
        self._staging = Staging(folder, manifest)

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self._folder, self._manifest, self._store)

    def __sparkml_content__(self) -> str:
        """What a trainer that captures this dataset depends on. The dataset may be moved or copied."""
        return self._manifest.fingerprint

    def __repr__(self) -> str:
        return f"Dataset({self.path!r}, shape={self.shape}, classes={len(self.classes)}, counts={self.counts})"

    @property
    def path(self) -> str:
        return str(self._folder)

    @property
    def classes(self) -> list[str]:
        """The names of the classes, in label order."""
        return list(self._manifest.classes)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Height, width and channels."""
        return self._manifest.shape

    @property
    def label_kind(self) -> str | None:
        """`"class"`, `"multilabel"`, `"number"`, `"sequence"`, or None where there are no labels."""
        return self._manifest.label_kind

    @property
    def counts(self) -> dict[str, int]:
        """The number of images in each split."""
        counts: dict[str, int] = {}
        for shard in self._manifest.shards:
            counts[shard.split] = counts.get(shard.split, 0) + shard.records
        return counts

    @property
    def rejected(self) -> pd.DataFrame:
        """The images that could not be used: `id` and `reason`."""
        return self._table("rejected")

    @property
    def ignored(self) -> pd.DataFrame:
        """The files that were not taken for images of the dataset: `id` and `reason`."""
        return self._table("ignored")

    @property
    def duplicates(self) -> pd.DataFrame:
        """A row for each file that has an identical twin: `group`, `id`, `label`, `split` and `conflict`."""
        return self._table("duplicates")

    def shards(self, split: str) -> list[str]:
        """The paths of a split's TFRecord files."""
        return [str(self._folder / shard.name) for shard in self._shards(split)]

    def numpy(self, split: str) -> tuple[np.ndarray, np.ndarray | None]:
        """All of a split, in stored order: uint8 NHWC images, and their labels."""
        from sparkml.dataset import arrays

        shards = self._shards(split)
        return arrays.load(self._staging.folder_with(shards), self._manifest, shards)

    def tf(
        self,
        split: str,
        *,
        batch_size: int = 32,
        shuffle: bool | None = None,
        seed: int | None = None,
        memory: bool | None = None,
        part: tuple[int, int] = (0, 1),
    ) -> Any:
        """One pass over a split, as a `tf.data.Dataset` of (uint8 images, labels) batches.

        `shuffle` gives every pass a new order, and is the default for `"train"` alone. `memory` holds the split in
        memory instead of streaming it, and is the default where it fits in a fifth of this process's budget.
        `part=(trial.rank, trial.workers)` gives one worker's records. Parts differ in size by at most one.
        """
        shards = self._shards(split)
        if isinstance(batch_size, bool) or not hasattr(batch_size, "__index__") or batch_size < 1:
            raise UsageError(f"batch_size should be a whole number of at least 1, but is {batch_size!r}.")
        from sparkml.dataset import arrays, tfdata

        if not (split == "train" if shuffle is None else shuffle):
            seed = None
        elif seed is None:
            seed = random.getrandbits(31)  # inside a trial, this follows the trial's seed
        if self._store:
            if part != (0, 1):
                raise SparkMLError("Petastorm's reader cannot give workers equal parts. Use the dataset's own shards.")
            from sparkml.dataset import petastorm

            petastorm.require_petastorm()
            source = partial(petastorm.batches, self._store / split, self._manifest, batch_size, seed is not None)
            return tfdata.from_generator(source, self._manifest, -(-self.counts[split] // batch_size))
        pieces = cut(shards, *part)
        shards, count = [piece.shard for piece in pieces], sum(piece.records for piece in pieces)
        if memory is None:
            memory = count * math.prod(self.shape) <= resources.memory() * _MEMORY_SHARE
        if memory or not count:
            if (split, part) not in self._loaded:
                rows = slice(pieces[0].first, pieces[0].first + count)
                images, labels = arrays.load(self._staging.folder_with(shards), self._manifest, shards)
                self._loaded[split, part] = images[rows], None if labels is None else labels[rows]
            return tfdata.from_memory(*self._loaded[split, part], batch_size, seed)
        folder = self._staging.folder_with(shards)
        for shard in shards if isinstance(folder, Local) else ():
            arrays.require_whole(folder, shard)
        return tfdata.from_shards(folder, pieces, self._manifest, batch_size, seed)

    def to_spark(self, split: str, *, spark: Any = None) -> Any:
        """A split as a DataFrame: `id`, `image` and `label` as they are stored, and the source's other columns.

        Every shard is checked first, so that a damaged one is named here and not in the middle of a later query.
        """
        from sparkml.dataset import frames

        return frames.of_shards(self._folder, self._manifest, self._shards(split), spark)

    def to_petastorm(self, path: PathLike, *, spark: Any = None) -> Dataset:
        """Writes a Petastorm store for each split, at `path/<split>`. The same call again does nothing.

        Returns this dataset, but with `tf`, and so any trainer, reading those stores through Petastorm's own reader.
        """
        from sparkml.dataset import petastorm

        petastorm.write(self._folder, self._manifest, locate(path), spark)
        return Dataset(self._folder, self._manifest, locate(path))

    def _repr_html_(self) -> str:
        from sparkml.pages import framed

        return framed((self._folder / "report.html").read())

    def _shards(self, split: str) -> list[Shard]:
        shards = [shard for shard in self._manifest.shards if shard.split == split]
        if not shards:
            hint = did_you_mean(split, self.counts, "Its splits are")
            raise SparkMLError(f"{self.path} has no split {split!r}. {hint}")
        return shards

    def _table(self, name: str) -> pd.DataFrame:
        return self._arrow_table(name).to_pandas()

    def _arrow_table(self, name: str) -> Any:
        from pyarrow import parquet

        with (self._folder / self._manifest.tables[name]).open() as file:
            return parquet.ParquetFile(file).read()


def open_dataset(path: PathLike) -> Dataset:
    """Opens a folder that `prepare` wrote."""
    folder = locate(path)
    with stopping_plainly(folder, "Then open it again."):
        return Dataset(folder, Manifest.read(folder))


def as_dataset(data: Dataset | PathLike) -> Dataset:
    return data if isinstance(data, Dataset) else open_dataset(data)
