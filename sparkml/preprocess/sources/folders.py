"""Class folders, `label/file` or `split/label/file`, on disk or inside an archive."""

from __future__ import annotations

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from sparkml.errors import SparkMLError, some
from sparkml.messages import log
from sparkml.preprocess.formats import named_like_an_image
from sparkml.preprocess.items import REASONS, Listing, examine_files, reasons, with_ignored
from sparkml.preprocess.options import DEFAULT_SPLITS, PrepareOptions, split_name
from sparkml.preprocess.tree import Tree
from sparkml.preprocess.workspace import Workspace


def read(tree: Tree, options: PrepareOptions, workspace: Workspace) -> Listing:
    return replace(from_layout(examine_files(tree.files, tree.root, workspace), options), root=tree.root)


def only_images(files: pa.Table) -> Listing:
    """A file that is no image is a reject if its name says that it should be one, and is otherwise ignored."""
    bad = files.filter(pc.is_valid(files["problem"]))
    others = pa.array([name for name in bad["id"].to_pylist() if not named_like_an_image(name)], pa.string())
    return Listing(files.filter(pc.invert(pc.is_in(files["id"], others))), ignored=reasons(others, "not an image"))


def _first_folder(paths: pa.ChunkedArray) -> tuple[pa.ChunkedArray, pa.ChunkedArray]:
    """The first folder of each path, and the rest. Both are null for a path without a folder."""
    parts = pc.extract_regex(paths, r"(?s)^(?P<first>[^/]+)/(?P<rest>.+)$")
    return pc.struct_field(parts, "first"), pc.struct_field(parts, "rest")


def unwrapped(ids: pa.ChunkedArray, split_names: set[str]) -> pa.ChunkedArray:
    """Sees through a folder that merely wraps all the others."""
    while True:
        first, rest = _first_folder(ids)
        names = first.unique().to_pylist()
        wraps = len(names) == 1 and names[0] is not None and split_name(names[0]) not in split_names
        if not (wraps and pc.any(pc.match_substring(rest, "/")).as_py()):
            return ids
        ids = rest


def from_layout(files: pa.Table, options: PrepareOptions) -> Listing:
    listing = only_images(files)
    items = listing.items
    if not len(items):
        return listing
    known = {*DEFAULT_SPLITS, *options.splits}
    items = items.set_column(0, "id", unwrapped(items["id"], known))
    labels, below = _first_folder(items["id"])
    ignored = REASONS.empty_table()

    if _are_splits(labels, below, known):
        splits, labels = labels, _first_folder(below)[0]
        items = items.append_column("split", splits)
        labelled = splits.filter(pc.is_valid(labels)).unique()
        if len(labelled):
            # Competitions ship their test images without labels.
            bare = pc.and_(pc.is_valid(splits), pc.invert(pc.is_in(splits, labelled)))
            for name in splits.filter(bare).unique().to_pylist():
                log.warning(f"{name}/ has no class folders, so its images have no labels and are left out.")
            ignored = reasons(items["id"].filter(bare), "its split has no labels")
            items, labels = items.filter(pc.invert(bare)), labels.filter(pc.invert(bare))

    if labels.null_count == len(labels):
        return with_ignored(replace(listing, items=items), ignored)
    loose = pc.if_else(pc.is_null(labels), "it is not in a class folder", None)
    items = items.set_column(items.schema.get_field_index("problem"), "problem", pc.coalesce(items["problem"], loose))
    return with_ignored(replace(listing, items=items.append_column("label", labels), label_kind="class"), ignored)


def _are_splits(folders: pa.ChunkedArray, below: pa.ChunkedArray, known: set[str]) -> bool:
    """`train` beside `bus` and `car` is a class. It is a split where it holds class folders, or all are splits."""
    names = sorted(folders.drop_null().unique().to_pylist())
    others = [name for name in names if split_name(name) not in known]
    if not others:
        return bool(names)
    flat = folders.filter(pc.invert(pc.match_substring(below, "/"))).unique().to_pylist()
    splits = [name for name in names if name not in others and name not in flat]
    if splits:
        raise SparkMLError(
            f"The source has split folders ({some(splits)}) beside others that are not ({some(others)}). "
            f"Move the others away, name them in splits, or give {splits[0]}/ alone as the source."
        )
    return False
