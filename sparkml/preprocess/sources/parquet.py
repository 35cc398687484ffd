"""Parquet files, with a column of images or of paths. Folders such as `split=train` give columns, as in Spark."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from sparkml.errors import SparkMLError
from sparkml.preprocess import id_paths
from sparkml.preprocess.items import Listing, reasons, with_ignored
from sparkml.preprocess.options import DatasetOptions
from sparkml.preprocess.parts import joined
from sparkml.preprocess.rows import Rows
from sparkml.preprocess.tables import embedded, named_files
from sparkml.preprocess.tables.table import Table, as_cells
from sparkml.preprocess.tree import Share, Tree
from sparkml.preprocess.workspace import Workspace
from sparkml.storage import Location

_BATCH_ROWS, _BATCH_PATHS = 128, 2**16


@contextmanager
def _opened(path: Location) -> Iterator[parquet.ParquetFile]:
    with path.open() as file:
        try:
            yield parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)  # a row group may be gigabytes
        except pa.ArrowInvalid as error:
            raise SparkMLError(f"{path} is damaged, or is not Parquet ({error}). Copy or write it again.") from None


def _row_ranges(file: parquet.ParquetFile) -> list[range]:
    """The numbers of the rows in each row group."""
    sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
    return [range(end - size, end) for end, size in zip(accumulate(sizes), sizes, strict=True)]


def _batches(file: parquet.ParquetFile, name: str, rows: range, at_once: int) -> Iterator[pa.RecordBatch]:
    """Some rows of the file whose id is `name`. pandas writes a single row group, so they may begin inside one."""
    pairs = (folder.partition("=") for folder in name.split("/")[:-1])
    keys = {unquote(key): unquote(value) for key, is_key, value in pairs if is_key}
    class_names, groups = _class_names(file), _row_ranges(file)
    wanted = [at for at, group in enumerate(groups) if group.start < rows.stop and rows.start < group.stop]
    end = groups[wanted[0]].start if wanted else 0
    for whole in file.iter_batches(at_once, wanted, use_threads=False) if wanted else ():
        start, end = end, end + len(whole)
        if start >= rows.stop:
            return
        if end <= rows.start:
            continue
        batch = whole[max(0, rows.start - start) : rows.stop - start]
        columns = dict(zip(whole.schema.names, batch.columns, strict=True))
        for column in class_names.keys() & columns.keys():
            indices = columns[column]
            columns[column] = pa.array(class_names[column]).take(pc.if_else(pc.less(indices, 0), None, indices))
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
    names, paths = files["id"].to_pylist(), list(map(tree.location, files["path"].to_pylist()))
    where = names[0] if tree.is_file else tree.root.name
    sample = next(filter(None, map(_first_rows, paths, names)), None)
    if sample is None:
        raise SparkMLError(f"{where} has no rows.")
    if column := embedded.bytes_column(sample, options, where):

        def spool(share: Share) -> pa.Table:
            with _opened(share.path) as file:
                rows = share.among(file.metadata.num_rows)
                items = embedded.spool_rows(_batches(file, share.name, rows, _BATCH_ROWS), column, share.temporary)
            return id_paths.from_file(items, share.name, rows.start)

        rows = tree.read_shares("Reading Parquet", tree.shares(files, lambda path: True), spool)
        listing = embedded.from_rows(rows, options, where)
    else:
        near = tree.root if tree.is_file else tree.root.parent
        listing = named_files.listing_of(Table(_table_of_paths(tree, files, workspace), where), near, options)
    return with_ignored(listing, reasons(tree.without(names), "not a Parquet file"))


def _first_rows(path: Location, name: str) -> pa.Table | None:
    with _opened(path) as file:
        batch = next(_batches(file, name, range(min(_BATCH_ROWS, file.metadata.num_rows)), _BATCH_ROWS), None)
    return None if batch is None else pa.Table.from_batches([batch])


def _table_of_paths(tree: Tree, files: pa.Table, workspace: Workspace) -> Rows:
    def cells(share: Share) -> pa.Table:
        with _opened(share.path) as file:
            batches = list(_batches(file, share.name, share.among(file.metadata.num_rows), _BATCH_PATHS))
        return as_cells(pa.Table.from_batches(batches)) if batches else pa.table({})

    if pc.sum(files["size"]).as_py() <= named_files.DRIVER_TABLE_BYTES:
        return Rows.of(workspace, joined(map(cells, tree.whole_files(files))))
    shares = tree.shares(files, lambda path: True)
    copies = {path: workspace.reachable(path) for path in {share.path for share in shares}}
    return tree.read_shares("Reading Parquet", [share._replace(path=copies[share.path]) for share in shares], cells)
