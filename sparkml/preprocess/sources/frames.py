"""Sources that are already in the program: Spark and pandas DataFrames, and NumPy arrays."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from sparkml.compat.spark import to_arrow
from sparkml.dataset.frames import CLASSES, LABEL_KIND, RAW_SHAPE
from sparkml.errors import SparkMLError, UsageError
from sparkml.labels import LabelKind, label_kind
from sparkml.preprocess import id_paths
from sparkml.preprocess.deep.ranges import choose_range, levels_of
from sparkml.preprocess.deep.samples import scaled, wrap_samples
from sparkml.preprocess.images import pixels_head, wrap_pixels
from sparkml.preprocess.items import ITEM, Listing
from sparkml.preprocess.options import DatasetOptions
from sparkml.preprocess.parts import write_parts
from sparkml.preprocess.rows import Rows
from sparkml.preprocess.tables import embedded, named_files
from sparkml.preprocess.tables.table import Table, as_cells
from sparkml.preprocess.workspace import Workspace
from sparkml.rendering import Range, Rendering

_BATCH_ROWS = 256


def read(source: Any, options: DatasetOptions, workspace: Workspace) -> Listing:
    """Lists a source that is in memory or in Spark: a DataFrame, an array of images, or a pair of arrays."""
    if hasattr(source, "mapInArrow"):
        return _from_spark(source, options, workspace)
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        return _from_pandas(source, options, workspace)
    arrays = source if isinstance(source, tuple | list) else (source,)
    if len(arrays) in (1, 2) and isinstance(arrays[0], np.ndarray):
        return _from_arrays(arrays[0], arrays[1] if len(arrays) == 2 else None, options, workspace)
    raise UsageError(
        "source should be a path, a Spark or pandas DataFrame, an array of images, or a pair of arrays "
        f"(images, labels), but is {type(source).__name__}."
    )


def _from_spark(frame: Any, options: DatasetOptions, workspace: Workspace) -> Listing:
    where, folder, temporary = "the DataFrame", workspace.folder_for_parts(), workspace.temporary
    most = workspace.part_size
    session = workspace.session  # first, since it tells Spark which Python to use
    frame, options = _decoded(frame, options)
    sample = workspace.finish(
        "Reading the DataFrame", session.start_action(lambda: to_arrow(frame.limit(8)), "sparkml: sample")
    )
    column = embedded.bytes_column(sample, options, where)

    def task(batches: Iterator[pa.RecordBatch]) -> bytes:
        if column:
            tables = [embedded.spool_rows(batches, column, temporary)]
        else:
            tables = [as_cells(pa.Table.from_batches(rows)) for rows in [list(batches)] if rows]
        return json.dumps(write_parts(folder.path, tables, most)).encode()

    job = session.start_on_rows(frame, task, "sparkml: read the DataFrame")
    results = map(json.loads, workspace.finish("Reading the DataFrame", job))
    rows = Rows.in_folder(workspace, folder, (file for result in results for file in result))
    if not rows.count():
        return Listing(Rows.of(workspace, ITEM.empty_table()))
    return (
        embedded.from_rows(rows, options, where)
        if column
        else named_files.listing_of(Table(rows, where), None, options)
    )


def _decoded(frame: Any, options: DatasetOptions) -> tuple[Any, DatasetOptions]:
    """Gives the columns from `Dataset.to_spark` their meaning: a shape to bare pixels, and names to labels."""
    from pyspark.sql import functions as F

    columns = []
    for field in frame.schema:
        column = F.col("`" + field.name.replace("`", "``") + "`")
        if shape := field.metadata.get(RAW_SHAPE):
            column = F.concat(F.lit(bytearray(pixels_head(shape))), column)
        elif kind := field.metadata.get(LABEL_KIND):
            column = _named(column, label_kind(kind), field.metadata[CLASSES])
            if options.label_kind is None and options.label_columns in ([], [field.name]):
                options = options.model_copy(update={"label_kind": kind})
        columns.append(column.alias(field.name))
    is_ours = any(RAW_SHAPE in field.metadata or LABEL_KIND in field.metadata for field in frame.schema)
    return frame.select(columns) if is_ours else frame, options


def _named(labels: Any, kind: LabelKind, classes: list[str]) -> Any:
    from pyspark.sql import functions as F

    if not kind.has_classes:
        return labels

    def name(index: Any) -> Any:
        return F.get(F.array(*map(F.lit, classes)), index.cast("int"))

    return F.transform(labels, name) if kind.is_list else name(labels)


def _as_bytes(value: Any, pixel_range: Range = (0, 255), rendering: Rendering | None = None) -> Any:
    if isinstance(value, Image.Image):
        if rendering and value.mode in ("I", "F", "I;16B", "I;16L"):
            return wrap_samples(np.asarray(value))
        buffer = io.BytesIO()
        (value if value.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else value.convert("RGB")).save(
            buffer, "PNG", compress_level=0, exif=value.getexif()
        )
        return buffer.getvalue()
    if not isinstance(value, np.ndarray):
        return bytes(value) if isinstance(value, bytes | bytearray | memoryview) else None
    pixels, has_bands = np.atleast_3d(value), rendering is not None and rendering.bands is not None
    if (
        value.ndim not in (2, 3)
        or not (has_bands or pixels.shape[2] <= 4)
        or not pixels.size
        or value.dtype.kind not in "buif"
    ):
        raise SparkMLError(
            f"An image should be numbers shaped (height, width) or (height, width, 1 to 4 channels), but one is "
            f"{value.dtype} {value.shape}. If its channels come first, move them last with np.moveaxis. If it has "
            "more, choose some with bands."
        )
    if pixels.dtype.kind == "f" and not has_bands and not np.isfinite(pixels).all():
        return None
    if has_bands:
        return wrap_samples(pixels)
    return wrap_pixels(
        pixels if pixels.dtype == np.uint8 else scaled(pixels, (0, 1) if pixels.dtype == bool else pixel_range)
    )


def _range_of(images: Any, rendering: Rendering | None) -> Range | None:
    """One range for all arrays of more than 8 bits, or a dark image would be brightened. None if there are none."""
    kinds = "uif" if rendering else "buif"
    deep = [
        each for each in images if isinstance(each, np.ndarray) and each.dtype != np.uint8 and each.dtype.kind in kinds
    ]
    if not deep or (rendering and rendering.bands):  # then the range is chosen when the bands have been
        return None
    if rendering is None:
        return 0, _first_white(deep)
    if rendering.pixel_range:
        return rendering.pixel_range
    lows, highs, are_whole = zip(*map(levels_of, deep), strict=True)
    return choose_range(lows, highs, all(are_whole))


def _first_white(deep: list[np.ndarray]) -> float:
    """The first release's choice, which its datasets and models keep."""
    finite = [each for each in deep if np.isfinite(each).all()]
    low, top = (
        min((each.min(initial=0) for each in finite), default=0),
        max((each.max(initial=0) for each in finite), default=0),
    )
    if low < 0 or top > 65535:
        raise SparkMLError(f"The pixels run from {low:g} to {top:g}. Give them as uint8, or as floats from 0 to 1.")
    if top <= 1 and deep[0].dtype.kind in "bf":
        return 1
    return 255 if top <= 255 else 65535


def _spooled(images: Any, table: pa.Table, options: DatasetOptions, where: str, workspace: Workspace) -> Listing:
    rendering, name = options.rendering, "sparkml:image"
    pixel_range = _range_of(images, rendering)

    def batches() -> Iterator[pa.RecordBatch]:
        for start in range(0, len(images), _BATCH_ROWS):
            files = [
                _as_bytes(each, pixel_range or (0, 255), rendering) for each in images[start : start + _BATCH_ROWS]
            ]
            data = pa.array(files, pa.large_binary())
            rest = {key: table[key].slice(start, _BATCH_ROWS).combine_chunks() for key in table.column_names}
            yield pa.RecordBatch.from_pydict({name: data, **rest})

    items = id_paths.numbered(embedded.spool_rows(batches(), name, workspace.temporary), "")
    return replace(embedded.from_rows(Rows.of(workspace, items), options, where), pixel_range=pixel_range)


def _arrow(values: Any) -> pa.Array:
    import pandas as pd

    if isinstance(getattr(getattr(values, "dtype", None), "categories", None), pd.IntervalIndex):
        values = values.cat.rename_categories(str) if hasattr(values, "cat") else values.rename_categories(str)
    if getattr(values, "dtype", object) == object:  # noqa: E721
        values = [sorted(each, key=str) if isinstance(each, set | frozenset) else each for each in values]
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # mixed types, or paths

        def text(value: Any) -> str | None:
            if isinstance(value, os.PathLike):
                return os.fspath(value)
            return None if pd.isna(value) is True else str(value)

        return pa.array(map(text, values), pa.string())


def _from_pandas(frame: Any, options: DatasetOptions, workspace: Workspace) -> Listing:
    where = "the DataFrame"
    if all(frame.index.names) and not set(frame.index.names) & set(frame.columns):
        frame = frame.reset_index()
    frame = frame.rename(columns=lambda name: str(name).strip())
    if frame.empty or not frame.columns.is_unique:
        raise SparkMLError("The DataFrame is empty." if frame.empty else "The DataFrame has two columns of one name.")

    def holds_images(name: str) -> bool:
        is_there = frame[name].notna().to_numpy()
        value = frame[name].iloc[is_there.argmax()] if is_there.any() else None
        return isinstance(value, bytes | bytearray | Image.Image) or getattr(value, "ndim", 0) >= 2

    held = list(filter(holds_images, frame.columns))
    head = frame.head(embedded.SAMPLE_ROWS)
    sample = {
        name: pa.array([_as_bytes(each, rendering=options.rendering) for each in head[name]], pa.binary())
        if name in held
        else pa.nulls(len(head))
        for name in frame
    }
    column = embedded.bytes_column(pa.table(sample), options, where)
    table = pa.table({name: _arrow(frame[name]) for name in frame if name != column})
    if column:
        return _spooled(frame[column].tolist(), table, options, where, workspace)
    return named_files.listing_of(Table(Rows.of(workspace, as_cells(table)), where), None, options)


def _from_arrays(images: np.ndarray, labels: Any, options: DatasetOptions, workspace: Workspace) -> Listing:
    if images.ndim not in (3, 4) and images.dtype != object:
        raise SparkMLError(f"The images should be shaped (count, height, width[, channels]), but are {images.shape}.")
    table = pa.table({})
    if labels is not None:
        if len(labels) != len(images):
            raise SparkMLError(f"There are {len(images):,} images, but {len(labels):,} labels.")
        if isinstance(labels, np.ndarray) and labels.ndim > 1:
            labels = labels[:, 0] if labels.shape[1] == 1 else list(labels)
        table = pa.table({"label": _arrow(labels)})
    return _spooled(images, table, options, "the arrays", workspace)
