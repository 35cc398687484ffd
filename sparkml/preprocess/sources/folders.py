"""Loose image files, whose folders give their classes and perhaps their splits."""

from __future__ import annotations

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from sparkml.labels import CLASS
from sparkml.preprocess import id_paths, loose
from sparkml.preprocess.formats import IMAGE_ENDINGS, ends_with
from sparkml.preprocess.items import Listing, reasons, with_labels
from sparkml.preprocess.options import DatasetOptions
from sparkml.preprocess.rows import Rows
from sparkml.preprocess.tree import Tree
from sparkml.preprocess.workspace import Workspace


def read(tree: Tree, options: DatasetOptions, workspace: Workspace) -> Listing:
    """The `FileReader` for loose images. It takes any files, so it is tried last."""
    return replace(from_layout(loose.as_items(tree.files, tree.root), options), root=tree.root, layout="loose files")


def is_other_file(items: pa.Table) -> pa.ChunkedArray:
    """A file that is no image is a reject if its name says that it should be one. This is true of the others."""
    has_problem = items["problem"].is_valid()
    if items["problem"].null_count == len(items):
        return has_problem
    return pc.and_(has_problem, pc.invert(ends_with(items["id"], IMAGE_ENDINGS)))


def only_images(files: Rows) -> Listing:
    """Ignores the files that neither are images nor are named like them."""
    files = files.stored()
    others = reasons(files.where(is_other_file), "not an image").stored()
    return Listing(files.unless(is_other_file) if others.count() else files, left_out=(others,))


def from_layout(files: Rows, options: DatasetOptions) -> Listing:
    """Gives the items of loose or unpacked files the labels and splits that their folders say."""
    listing = only_images(files)
    if not listing.items.count():
        return listing
    layout = id_paths.read_layout(listing.items, options)
    listing = replace(listing, items=id_paths.without_start(layout.items, layout.wrapping))
    if options.label_kind == "none":
        return replace(listing, items=listing.items.drop("label"))
    return with_labels(listing, CLASS, "it is not in a class folder")
