"""The seam between `prepare` and the many ways in which people keep images."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import pyarrow.compute as pc
import xxhash

from sparkml.errors import SparkMLError
from sparkml.preprocess.items import GROUP, Listing, with_ignored, with_labels
from sparkml.preprocess.options import DatasetOptions
from sparkml.preprocess.sources import folders, frames, idx, label_tables, packed, parquet, records
from sparkml.preprocess.tables.label_cells import read_labels
from sparkml.preprocess.tree import Tree, list_tree
from sparkml.preprocess.workspace import Workspace
from sparkml.storage import locate


class FileReader(Protocol):
    """One way in which people keep images in files. It knows nothing of splits that are yet to be cut, or of shards."""

    def __call__(self, tree: Tree, options: DatasetOptions, workspace: Workspace) -> Listing | None:
        """Returns None unless the listed files are its kind of source. Else it accounts for every one of them."""


# The first that answers wins. The last one takes any files.
FILE_READERS: list[FileReader] = [
    idx.read,
    records.read,
    parquet.read,
    packed.read,
    label_tables.read,
    folders.read,
]


@dataclass(frozen=True)
class Source:
    """A source that has been listed, and not read yet.

    Attributes:
        stamp: A digest that is cheap to make, and changes whenever the files do. None where only reading can tell.
        read: Accounts for every file, as an item or as ignored. It gives the same items on any cluster.
    """

    stamp: str | None
    read: Callable[[], Listing]


def open_source(source: Any, options: DatasetOptions, workspace: Workspace) -> Source:
    """Lists what `prepare` takes as its `source`."""
    if not isinstance(source, str | os.PathLike):
        return Source(None, lambda: _as_asked(frames.read(source, options, workspace), options))
    trees = [list_tree(locate(path), workspace) for path in filter(None, (source, options.images))]
    return Source(_stamp(trees), partial(_read_files, trees[0], options, workspace))


def _read_files(tree: Tree, options: DatasetOptions, workspace: Workspace) -> Listing:
    listing = next(filter(None, (reader(tree, options, workspace) for reader in FILE_READERS)))
    return _as_asked(with_ignored(listing, tree.ignored), options)


def _as_asked(listing: Listing, options: DatasetOptions) -> Listing:
    """Applies the options that a source without columns has had no use for."""
    items = listing.items
    if not listing.has_columns and len(items):
        for option in ("images", "image_column", "label_column"):
            if getattr(options, option):
                raise SparkMLError(
                    f"{option} is for tables, and this source has no columns. Give the table as the source."
                )
        if options.group_by not in (None, "folder"):
            raise SparkMLError(
                f"This source has no column {options.group_by!r}. Give a label table as the source, or pass "
                'group_by="folder" to keep the files of each innermost folder together.'
            )
        if options.group_by:
            # By name alone, because one patient's folder may stand under several classes.
            names = pc.struct_field(pc.extract_regex(items["id"], "(?P<name>[^/]+)/[^/]+$"), "name")
            listing = replace(listing, items=items.append_column(GROUP, names))
    if options.label_kind == "none":
        return replace(listing, label_kind=None)
    if listing.label_kind and options.kind not in (None, listing.label_kind):
        labels = read_labels(listing.items.select(["label"]), options.kind, "the source")
        return with_labels(listing, labels.values, labels.kind)
    return listing


def _stamp(trees: list[Tree]) -> str:
    digest = xxhash.xxh3_128()
    for tree in trees:
        for batch in tree.files.to_batches(50_000):
            for row in zip(*(batch[name].to_pylist() for name in ("path", "size", "modified")), strict=True):
                digest.update(b"%b\0%d\0%d\0" % row)
    return digest.hexdigest()
