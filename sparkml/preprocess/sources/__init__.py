"""The seam between `prepare` and the many ways in which people keep images."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow.compute as pc
import xxhash

from sparkml.errors import SparkMLError
from sparkml.preprocess.items import GROUP, Listing, with_ignored, with_labels
from sparkml.preprocess.options import PrepareOptions
from sparkml.preprocess.sources import folders, frames, idx, packed, parquet, records, tables
from sparkml.preprocess.tables import cells
from sparkml.preprocess.tree import Tree, list_tree
from sparkml.preprocess.workspace import Workspace
from sparkml.storage import locate

# Each looks at the listed files, and returns None unless they are its kind of source. The first that answers wins.
_FILE_READERS: list[Callable[[Tree, PrepareOptions, Workspace], Listing | None]] = [
    idx.read,
    records.read,
    parquet.read,
    packed.read,
    tables.read,
    folders.read,
]


@dataclass(frozen=True)
class Source:
    """`read` accounts for every file, as an item or as ignored, and gives the same items on any cluster.

    `stamp` is cheap, and changes whenever the files do. It is None where only reading can tell.
    """

    stamp: str | None
    read: Callable[[], Listing]


def open_source(source: Any, options: PrepareOptions, workspace: Workspace) -> Source:
    if not isinstance(source, str | os.PathLike):
        return Source(None, lambda: _as_asked(frames.read(source, options, workspace), options))
    trees = [list_tree(locate(path), workspace) for path in filter(None, (source, options.images))]
    return Source(_stamp(trees), partial(_read_files, trees[0], options, workspace))


def _read_files(tree: Tree, options: PrepareOptions, workspace: Workspace) -> Listing:
    listing = next(filter(None, (reader(tree, options, workspace) for reader in _FILE_READERS)))
    return _as_asked(with_ignored(listing, tree.ignored), options)


def _as_asked(listing: Listing, options: PrepareOptions) -> Listing:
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
    if listing.label_kind and options.label_kind not in (None, listing.label_kind):
        labels, kind, _ = cells.read_labels(listing.items.select(["label"]), options.label_kind, "the source")
        return with_labels(listing, labels, kind)
    return listing


def _stamp(trees: list[Tree]) -> str:
    digest = xxhash.xxh3_128()
    for tree in trees:
        for batch in tree.files.to_batches(50_000):
            for row in zip(*(batch[name].to_pylist() for name in ("path", "size", "modified")), strict=True):
                digest.update(b"%b\0%d\0%d\0" % row)
    return digest.hexdigest()
