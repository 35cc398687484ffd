"""Label tables: each row names an image file, and says what it shows."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

from sparkml.preprocess import id_paths
from sparkml.preprocess.items import Listing
from sparkml.preprocess.options import DatasetOptions
from sparkml.preprocess.tables import named_files, sheets
from sparkml.preprocess.tables.table import Table, likeliest
from sparkml.preprocess.tree import Tree
from sparkml.preprocess.workspace import Workspace

_IN_FOLDERS = ("_classes.csv", "metadata.csv", "metadata.jsonl")  # as Roboflow and Hugging Face lay them out


def read(tree: Tree, options: DatasetOptions, workspace: Workspace) -> Listing | None:
    """The `FileReader` for a label table, or for a folder that holds such tables beside its images."""
    named = [*filter(None, [options.image_column]), *options.label_columns]
    if tree.is_file and (len(tree.ending(*sheets.ENDINGS)) or options.images or options.label_column):
        row = tree.files.to_pylist()[0]
        table = sheets.read_sheet(tree.location(row["path"]), row["size"], named)
        return named_files.listing_of(Table(table, row["id"], is_text=True), tree.root, options, workspace)

    tables, files = [], tree.files.to_pylist() if len(tree.ending(*_IN_FOLDERS)) else []
    for row in files:
        folder, _, name = row["id"].rpartition("/")
        if name in _IN_FOLDERS:
            table = sheets.read_sheet(tree.location(row["path"]), row["size"], named)
            column = next(iter(likeliest(table.column_names, ("filename",))), None)
            if column is None:
                return None
            paths = pc.binary_join_element_wise(folder or ".", table[column], "/")
            table = table.set_column(table.column_names.index(column), column, paths)
            split = id_paths.split_in(folder)
            if split and "split" not in table.column_names:
                table = table.append_column("split", pa.repeat(split, len(table)))
            tables.append(table)
    if not tables:
        return None
    joined = Table(pa.concat_tables(tables, promote_options="default"), f"the tables in {tree.root.name}", is_text=True)
    return named_files.listing_of(joined, tree.root, options, workspace, images=tree)
