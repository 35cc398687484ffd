"""Parquet files, with a column of images or of paths. Folders such as `split=train` give columns, as in Spark."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from sparkml.errors import SparkMLError
from sparkml.preprocess import id_paths
from sparkml.preprocess.items import Listing, reasons, with_ignored
from sparkml.preprocess.options import DatasetOptions
from sparkml.preprocess.tables import embedded, named_files
from sparkml.preprocess.tables.table import Table
from sparkml.preprocess.tree import Tree
from sparkml.preprocess.workspace import Workspace
from sparkml.storage import Location

_BATCH_ROWS = 128


@contextmanager
def _opened(path: Location) -> Iterator[parquet.ParquetFile]:
    with path.open() as file:
        try:
            yield parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)  # a row group may be gigabytes
        except pa.ArrowInvalid as error:
            raise SparkMLError(f"{path} is damaged, or is not Parquet ({error}). Copy or write it again.") from None


def _batches(path: Location, root: Location) -> Iterator[pa.RecordBatch]:
    folder_names = path.path.removeprefix(root.path).split("/")[:-1]
    keys = {
        unquote(key): unquote(value) for key, is_key, value in (name.partition("=") for name in folder_names) if is_key
    }
    with _opened(path) as file:
        class_names = _class_names(file)
        for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
            columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            for name in class_names.keys() & columns.keys():
                indices = columns[name]
                columns[name] = pa.array(class_names[name]).take(pc.if_else(pc.less(indices, 0), None, indices))
            for key, value in keys.items():
                if key not in columns:
                    text = pa.scalar(None if value == "__HIVE_DEFAULT_PARTITION__" else value, pa.string())
                    columns[key] = pa.repeat(text, len(batch))
            yield pa.RecordBatch.from_pydict(columns)


def _class_names(file: parquet.ParquetFile) -> dict[str, list[str]]:
    """Hugging Face stores a class as an index, or -1 for none, and keeps the names in the file's metadata."""
    described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {})
    return {name: each["names"] for name, each in features.items() if isinstance(each, dict) and each.get("names")}


def read(tree: Tree, options: DatasetOptions, workspace: Workspace) -> Listing | None:
    """The `FileReader` for Parquet files that hold images, or their paths."""
    files = tree.containers((".parquet", ".pq"), lambda head: head.startswith(b"PAR1"))
    if not len(files):
        return None
    root, names, paths = tree.root, files["id"].to_pylist(), list(map(tree.location, files["path"].to_pylist()))
    where = names[0] if tree.is_file else root.name
    sample = next((batch for path in paths for batch in _batches(path, root)), None)
    if sample is None:
        raise SparkMLError(f"{where} has no rows.")
    if column := embedded.bytes_column(pa.Table.from_batches([sample]), options, where):

        def spool(path: Location, size: int, temporary: Location) -> pa.Table:
            return embedded.spool_rows(_batches(path, root), column, temporary)

        parts = tree.map_files("Reading Parquet", files, workspace, spool)
        listing = embedded.from_rows(list(map(id_paths.from_file, parts, names)), options, where)
    else:
        rows = [pa.Table.from_batches([batch]) for path in paths for batch in _batches(path, root)]
        table = pa.concat_tables(rows, promote_options="permissive").combine_chunks()
        listing = named_files.listing_of(Table(table, where), root if tree.is_file else root.parent, options, workspace)
    return with_ignored(listing, reasons(tree.without(files)["id"], "not a Parquet file"))
