"""Folders of images that each have a Parquet file of their own name beside them, as img2dataset writes with `files`."""

from __future__ import annotations

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from sparkml.preprocess.items import EXTRA, Listing
from sparkml.preprocess.options import DatasetOptions
from sparkml.preprocess.sources import columnar, parquet
from sparkml.preprocess.tables import named_files
from sparkml.preprocess.tables.table import Table
from sparkml.preprocess.tree import Tree
from sparkml.preprocess.workspace import Workspace


def read(tree: Tree, options: DatasetOptions, workspace: Workspace) -> Listing | None:
    """The `FileReader` for such folders. They are shards and not classes, so the labels come from the tables."""
    files = tree.ending(*parquet.ENDINGS).collect()
    names = files["id"].to_pylist()
    if tree.is_file or not names or not all((tree.root / name.rpartition(".")[0]).exists() for name in names[:10]):
        return None
    rows = columnar.cells_of(tree, files, parquet.FORMAT, [None] * len(files))
    if not {EXTRA + "key", EXTRA + "status"} <= set(rows.names):
        return None

    def was_fetched(table: pa.Table) -> pa.ChunkedArray:
        return pc.equal(table[EXTRA + "status"], "success")

    table = Table(rows.where(was_fetched).stored(), f"the tables in {tree.root.name}")
    options = options.model_copy(update={"image_column": options.image_column or "key"})
    listing = named_files.listing_of(table, tree.root, options, images=tree)
    return replace(listing, layout="folders of images, each with a Parquet file", tables=tuple(names))
