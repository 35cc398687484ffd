"""What paths say: class folders, `label/file` or `split/label/file`, and the splits in the names of files."""

from __future__ import annotations

import re
from dataclasses import replace
from itertools import takewhile
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sparkml.errors import SparkMLError, some
from sparkml.messages import log
from sparkml.preprocess.formats import named_like_an_image
from sparkml.preprocess.items import Listing, examine_files, reasons, with_labels
from sparkml.preprocess.options import DEFAULT_SPLITS, PrepareOptions, split_name
from sparkml.preprocess.tree import Tree
from sparkml.preprocess.workspace import Workspace


def read(tree: Tree, options: PrepareOptions, workspace: Workspace) -> Listing:
    listing = from_layout(examine_files(tree.files, tree.root, workspace), options)
    classes = len(listing.items["label"].unique()) if listing.label_kind else 0
    if classes < 2 and len(listing.items) and options.label_kind != "none":
        for name in tree.ending(".csv", ".tsv", ".xlsx", ".jsonl", ".parquet")["id"][:1].to_pylist():
            log.warning(f"The folders do not sort the images into classes. If {name} does, give it as the source.")
    return replace(listing, root=tree.root)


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


def _read_paths(paths: pa.ChunkedArray, options: PrepareOptions) -> tuple[pa.ChunkedArray, pa.ChunkedArray, Any]:
    """The ids, the labels, and the splits or None."""
    known = {*DEFAULT_SPLITS, *options.splits}
    ids = unwrapped(paths, known)
    first, below = _first_folder(ids)
    if options.label_kind == "none":
        all_splits = {split_name(name) for name in first.drop_null().unique().to_pylist()} <= known
        return ids, pa.chunked_array([pa.nulls(len(ids), pa.string())]), first if all_splits else None
    return (ids, _first_folder(below)[0], first) if _are_splits(first, below, known) else (ids, first, None)


def from_layout(files: pa.Table, options: PrepareOptions) -> Listing:
    listing = only_images(files)
    if not len(listing.items):
        return listing
    ids, labels, splits = _read_paths(listing.items["id"], options)
    items = listing.items.set_column(0, "id", ids)
    items = items if splits is None else items.append_column("split", splits)
    return with_labels(replace(listing, items=items), labels, "class", "it is not in a class folder")


def labels_from_paths(listing: Listing, options: PrepareOptions) -> Listing | None:
    """For rows whose ids are paths. None unless those put every row in one of several class folders."""
    try:
        _, labels, splits = _read_paths(listing.items["id"], options)
    except SparkMLError:
        return None
    if labels.null_count or len(labels.unique()) < 2:
        return None
    items = listing.items if splits is None else with_split(listing.items, splits)
    return replace(listing, items=items.append_column("label", labels), label_kind="class")


def below_common_folder(paths: pa.ChunkedArray) -> pa.ChunkedArray:
    ends = pc.min_max(paths).as_py()
    pairs = zip(ends["min"].split("/")[:-1], ends["max"].split("/")[:-1], strict=False)
    return pc.utf8_slice_codeunits(
        paths, sum(len(name) + 1 for name, _ in takewhile(lambda two: two[0] == two[1], pairs))
    )


def split_in(name: str) -> str | None:
    """The split that a name such as `cats-train-001.tar` or `Split-val/data.gz` mentions."""
    words = {split_name(word) for word in re.split(r"[^a-z]+", name.lower().replace("t10k", "test"))}
    found = words & DEFAULT_SPLITS.keys()
    return found.pop() if len(found) == 1 else None


def with_split(items: pa.Table, split: Any) -> pa.Table:
    column = split if isinstance(split, pa.ChunkedArray) else pa.repeat(pa.scalar(split, pa.string()), len(items))
    return items.drop_columns(["split"] * ("split" in items.column_names)).append_column("split", column)


def numbered(items: pa.Table, prefix: str) -> pa.Table:
    return items.set_column(0, "id", pa.array((f"{prefix}{row}" for row in range(len(items))), pa.string()))


def from_file(items: pa.Table, name: str) -> pa.Table:
    """The rows of a file of many images take their ids and their split from its name."""
    return with_split(numbered(items, f"{name}/"), split_in(name))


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
