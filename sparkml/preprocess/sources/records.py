"""TFRecord files of images, from any tool. sparkml's own datasets are among them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkml.dataset import manifest as manifests
from sparkml.dataset.manifest import Manifest
from sparkml.errors import SparkMLError, some
from sparkml.preprocess import id_paths
from sparkml.preprocess.formats import image_format
from sparkml.preprocess.images import wrap_pixels
from sparkml.preprocess.items import EXTRA, Listing, reasons, with_ignored, without_column
from sparkml.preprocess.options import DatasetOptions
from sparkml.preprocess.tables import embedded
from sparkml.preprocess.tables.table import likeliest
from sparkml.preprocess.tree import Tree
from sparkml.preprocess.workspace import Workspace
from sparkml.storage import Location
from sparkml.tfrecord import files as record_files
from sparkml.tfrecord.columns import ARROW_TYPES
from sparkml.tfrecord.example import BYTES, values_of

_ENDINGS = (".tfrecord", ".tfrecords", "_tfrecord", ".tfrec", ".record")


def read(tree: Tree, options: DatasetOptions, workspace: Workspace) -> Listing | None:
    """The `FileReader` for TFRecord files, those of a sparkml dataset among them."""
    own = None
    if not tree.is_file and (tree.root / manifests.NAME).exists() and len(tree.ending(".tfrecords")):
        own = Manifest.read(tree.root)
        files = tree.files.filter(pc.is_in(tree.files["id"], pa.array([shard.name for shard in own.shards])))
        if len(files) < len(own.shards):
            raise SparkMLError(f"{tree.root} lacks some of its shards. `sparkml verify` names them.")
    else:
        files = tree.containers(_ENDINGS, record_files.looks_like_records)
    if not len(files):
        return None
    names = files["id"].to_pylist()
    where = names[0] if tree.is_file else tree.root.name
    batches = (batch for path in files["path"].to_pylist() for batch in _batches(tree.location(path), own))
    sample = next(batches, None)
    if sample is None:
        raise SparkMLError(f"{where} has no records.")
    firsts = {name: [row[0] if row else None for row in sample[name].to_pylist()] for name in sample.schema.names}
    column = embedded.bytes_column(pa.table(firsts), options, where)
    if column is None:
        raise SparkMLError(f"No feature of {where} holds an image. Its features are: {some(sample.schema.names, 40)}.")

    def spool(path: Location, size: int, temporary: Location) -> pa.Table:
        return embedded.spool_rows(
            (_with_image(batch, column, own) for batch in _batches(path, own)), column, temporary
        )

    parts = list(map(id_paths.from_file, tree.map_files("Reading TFRecords", files, workspace, spool), names))
    if own:
        splits = {shard.name: shard.split for shard in own.shards}
        parts = [id_paths.with_split(part, splits[name]) for part, name in zip(parts, names, strict=True)]
        options = options.model_copy(update={"label_kind": options.label_kind or own.label_kind or "none"})
    listing = embedded.from_rows([_simplified(parts, where)], options, where)
    return with_ignored(listing, reasons(tree.without(files)["id"], "not a TFRecord file"))


def _batches(path: Location, own: Manifest | None) -> Iterator[pa.RecordBatch]:
    """Every column is a list, since a feature's length is only known when all records have been seen."""
    examples = record_files.read_examples(path)
    while batch := [example.context.feature for example in islice(examples, embedded.SAMPLE_ROWS)]:
        kinds = {name: kind for row in batch for name in row if (kind := row[name].WhichOneof("kind"))}
        arrays = {}
        for name in sorted(kinds):
            values = [values_of(row[name]) if name in row else None for row in batch]
            if own and own.classes and name == "label":
                kinds[name], values = BYTES, [[own.classes[index].encode() for index in row or ()] for row in values]
            try:
                arrays[name] = pa.array(values, pa.list_(ARROW_TYPES[kinds[name]]))
            except pa.ArrowException:
                raise SparkMLError(f"The feature {name!r} of {path} differs in type between records.") from None
        yield pa.RecordBatch.from_pydict(arrays or {"image": [None] * len(batch)})


def _with_image(batch: pa.RecordBatch, column: str, own: Manifest | None) -> pa.RecordBatch:
    """Bytes that are no image file may be bare pixels, where the record or the manifest gives their shape."""

    def first(name: str | None) -> list[Any]:
        rows = batch[name].to_pylist() if name in batch.schema.names else [None] * len(batch)
        return [row[0] if row else None for row in rows]

    def side(name: str) -> list[Any]:
        return first(next(iter(likeliest(batch.schema.names, (name, f"image{name}"))), None))

    images, is_raw = first(column), own is not None and own.encoding == "raw"
    sides = [own.shape[:2]] * len(batch) if own else zip(side("height"), side("width"), strict=True)
    for row, (data, (height, width)) in enumerate(zip(images, sides, strict=True)):
        fits = data and height and width and len(data) / (height * width) in (1, 3, 4)
        if fits and (is_raw or not image_format(data)):
            images[row] = wrap_pixels(np.frombuffer(data, np.uint8).reshape(height, width, -1))
    rest = without_column(batch, column)
    return pa.RecordBatch.from_pydict(
        {**dict(zip(rest.schema.names, rest.columns, strict=True)), column: pa.array(images, pa.binary())}
    )


def _simplified(parts: list[pa.Table], where: str) -> pa.Table:
    """Features that never have two values become plain columns, and bytes that are text become text."""
    try:
        rows = pa.concat_tables(parts, promote_options="permissive")
    except pa.ArrowException as error:
        raise SparkMLError(f"A feature of {where} differs in type between files ({error}).") from None
    for at, name in enumerate(rows.column_names):
        if not name.startswith(EXTRA):
            continue
        column = rows[name]
        if column.type == pa.list_(pa.binary()):
            with suppress(pa.ArrowInvalid):
                column = column.cast(pa.list_(pa.string()))
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        if lengths.max(initial=0) == 1:
            column = pc.list_flatten(column).take(pa.array(lengths.cumsum() - 1, mask=lengths == 0))
        rows = rows.set_column(at, name, column)
    return rows
