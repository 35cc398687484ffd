"""Loose image files, whose folders give their classes and perhaps their splits."""

from __future__ import annotations

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from sparkml.errors import some
from sparkml.labels import CLASS
from sparkml.logs import log
from sparkml.preprocess import id_paths
from sparkml.preprocess.formats import named_like_an_image
from sparkml.preprocess.items import Listing, examine_files, reasons, with_labels
from sparkml.preprocess.options import DatasetOptions
from sparkml.preprocess.tree import Tree
from sparkml.preprocess.workspace import Workspace


def read(tree: Tree, options: DatasetOptions, workspace: Workspace) -> Listing:
    """The `FileReader` for loose images. It takes any files, so it is tried last."""
    return replace(from_layout(examine_files(tree.files, tree.root, workspace), options), root=tree.root)


def only_images(files: pa.Table) -> Listing:
    """A file that is no image is a reject if its name says that it should be one, and is otherwise ignored."""
    bad = files.filter(pc.is_valid(files["problem"]))
    others = pa.array([name for name in bad["id"].to_pylist() if not named_like_an_image(name)], pa.string())
    return Listing(files.filter(pc.invert(pc.is_in(files["id"], others))), ignored=reasons(others, "not an image"))


def from_layout(files: pa.Table, options: DatasetOptions) -> Listing:
    """Makes items of files that have been examined, with the labels and splits that their folders give."""
    listing = only_images(files)
    if not len(listing.items):
        return listing
    ids, labels, splits = id_paths.read_paths(listing.items["id"], options)
    items = listing.items.set_column(0, "id", ids)
    items = items if splits is None else items.append_column("split", splits)
    if len(labels.drop_null().unique()) < 2 and options.label_kind != "none":
        others = listing.ignored["id"]
        tables = others.filter(pc.match_substring_regex(others, r"(?i)\.(csv|tsv|xlsx|jsonl|parquet)$")).to_pylist()
        if tables:
            log.warning(
                f"The folders do not sort the images into classes. If a table does ({some(tables)}), give it as the "
                "source. One that is inside an archive has to be unpacked first."
            )
    return with_labels(replace(listing, items=items), labels, CLASS, "it is not in a class folder")
