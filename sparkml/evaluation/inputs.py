"""The images to predict on, in chunks that any task can read: a dataset's shards, or a source of `prepare`'s."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkml.card import Card
from sparkml.dataset import arrays, manifest, pixels
from sparkml.dataset.dataset import Dataset, as_dataset
from sparkml.dataset.manifest import Manifest, Shard
from sparkml.errors import SparkMLError, did_you_mean
from sparkml.handles import inside
from sparkml.logs import log
from sparkml.preprocess import viewing
from sparkml.preprocess.images import BadImage, Geometry
from sparkml.preprocess.items import EXTRA, Reader
from sparkml.preprocess.options import DatasetOptions, split_name
from sparkml.preprocess.parts import Part
from sparkml.preprocess.regrouping import distinct, sorted_by
from sparkml.preprocess.sources import open_source
from sparkml.preprocess.workspace import Workspace
from sparkml.rendering import Rendering
from sparkml.serving import Pixels, Predictor
from sparkml.storage import Location, locate
from sparkml.tfrecord.example import Example
from sparkml.tfrecord.files import read_examples
from sparkml.tfrecord.frames import decode_batch
from sparkml.tfrecord.framing import read_records


class DefaultSplit(str):
    """The split that is taken when none is named. Unlike a named one, a source without splits may stand for it."""


def dataset_in(source: Any) -> Dataset | None:
    """The dataset that a source is, or None if it is any other source."""
    if not isinstance(source, str | os.PathLike):
        return source if isinstance(source, Dataset) else None
    stored = locate(source) / manifest.NAME
    return as_dataset(source) if stored.exists() and b'"fingerprint"' in stored.read() else None


@dataclass(frozen=True)
class Shards:
    """A dataset's records as a model's input. Each shard is a chunk."""

    folder: Location
    manifest: Manifest
    shards: list[Shard]

    @classmethod
    def of(cls, data: Dataset, split: str | None, card: Card) -> Shards:
        """A split of a dataset, or with None all of it. It warns if that was not prepared as the model's was."""
        stored = inside(data).manifest
        pairs: dict[str, tuple[object, object]] = {
            "shape": (stored.shape, card.shape),
            "resize": (stored.resize, card.resize),
            "transform": (stored.transform_digest, card.transform),
        }
        if stored.rendering and card.rendering:
            pairs["bands"] = (stored.rendering.bands, card.rendering.bands)
            if stored.rendering.pixel_range and card.rendering.pixel_range:
                pairs["pixel range"] = (stored.rendering.pixel_range, card.rendering.pixel_range)
        if differing := [name for name, (ours, models) in pairs.items() if ours != models]:
            log.warning(
                f"{data.path} differs from the model's training data in its {' and '.join(differing)}, so scores may "
                "suffer. Give the original images instead, or prepare them with like= and the same transform."
            )
        return cls(
            inside(data).folder, stored, stored.shards if split is None else inside(data).shards(split_name(split))
        )

    @property
    def sizes(self) -> list[int]:
        """The number of images in each chunk."""
        return [shard.records for shard in self.shards]

    def read(self, index: int, predictor: Predictor) -> tuple[pa.Table, Iterator[Pixels]]:
        """A chunk's rows without their images, and those images as the predictor takes them."""
        shard, stored = self.shards[index], self.manifest
        arrays.require_whole(self.folder, shard)
        table = pa.Table.from_batches([decode_batch(list(read_examples(self.folder / shard.name)), stored.schema)])
        pictures = (pixels.decode(each, stored.encoding, stored.shape) for each in table["image"].to_pylist())
        return self._rows(table, shard), map(predictor.from_stored, pictures)

    def no_rows(self) -> pa.Table:
        """An empty table with the columns that `read` gives."""
        return self._rows(self.manifest.schema.empty_table(), self.shards[0])

    def _rows(self, table: pa.Table, shard: Shard) -> pa.Table:
        table, stored = table.drop_columns(["image"]), self.manifest
        if stored.kind:
            table = table.set_column(1, "label", stored.kind.named(table["label"].combine_chunks(), stored.classes))
        if len({each.split for each in self.shards}) > 1 and "split" not in table.column_names:
            table = table.append_column("split", pa.repeat(shard.split, len(table)))
        return table

    def picture(self, index: int, row: int) -> np.ndarray:
        """The pixels of one row of a chunk, for a report."""
        path = self.folder / self.shards[index].name
        offset = int((self.folder / f"{path.name}.idx").read().splitlines()[row].split()[0])
        with path.open() as file:
            file.seek(offset)
            data = Example.FromString(next(read_records(file, path))).features.feature["image"].bytes_list.value[0]
        return pixels.decode(data, self.manifest.encoding, self.manifest.shape)


@dataclass(frozen=True)
class Files:
    """Any other source as a model's input, in chunks of items."""

    chunks: list[Part]
    reader: Reader
    rendering: Rendering | None

    @classmethod
    def of(cls, source: Any, split: str | None, options: DatasetOptions, workspace: Workspace) -> Files:
        """Lists a source, takes one split of it or with None all, and stores the chunks in the workspace."""
        listing = open_source(source, options, workspace).read()
        workspace.trees.clear()
        items = listing.items.stored() if listing.label_kind else listing.items.drop("label").stored()
        spellings = distinct(items, lambda table: table["split"]) if "split" in items.names else []
        if not spellings:
            items = items.drop("split")
            if split is not None and not isinstance(split, DefaultSplit):
                raise SparkMLError(
                    f"The source has no splits, so it has no split {split!r}. Give the prepared dataset, whose splits "
                    "are those of training. Or leave split out, to take every image."
                )
        elif split is not None:
            wanted = [each for each in spellings if split_name(each) == split_name(split)]
            if not wanted:
                raise SparkMLError(f"The source has no split {split!r}. {did_you_mean(split, spellings, 'It has')}")
            items = items.where(lambda table: pc.is_in(table["split"], pa.array(wanted)))
        items = sorted_by(items, "id").stored()
        if not items.count():
            raise SparkMLError("The source has no images. Give a dataset, or anything that prepare takes.")
        return cls(items.chunks(fewest=100, most=2000), Reader(listing.root, workspace.temporary), options.rendering)

    @property
    def sizes(self) -> list[int]:
        """The number of images in each chunk."""
        return [chunk.rows for chunk in self.chunks]

    def read(self, index: int, predictor: Predictor) -> tuple[pa.Table, Iterator[Pixels]]:
        """A chunk's rows, and their images as the predictor takes them. A bad image is given as a BadImage."""
        items = self.chunks[index].read()
        data = self.reader.read(items.filter(pc.is_null(items["problem"])))
        files = (BadImage(problem) if problem else next(data) for problem in items["problem"].to_pylist())
        return self._rows(items), map(predictor.from_file, files)

    def no_rows(self) -> pa.Table:
        """An empty table with the columns that `read` gives."""
        return self._rows(self.chunks[0].read().slice(0, 0))

    @staticmethod
    def _rows(items: pa.Table) -> pa.Table:
        columns = {name: items[name] for name in ("id", "label", "split") if name in items.column_names}
        for name in (name.removeprefix(EXTRA) for name in items.column_names if name.startswith(EXTRA)):
            shown = "label" if name == "source_label" else name  # where labels were not asked for, that name is free
            columns[f"source_{shown}" if shown in columns else shown] = items[EXTRA + name]
        return pa.table(columns)

    def picture(self, index: int, row: int) -> np.ndarray:
        """A thumbnail of one row of a chunk, for a report."""
        [data] = self.reader.read(self.chunks[index].read().slice(row, 1))
        if isinstance(data, BadImage):
            raise data
        return viewing.prepared(data, Geometry(112, 112, 3, "pad"), None, self.rendering)
