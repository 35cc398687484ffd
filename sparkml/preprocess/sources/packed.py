"""Archives as a source: class folders that were zipped or tarred, and WebDataset shards."""

from __future__ import annotations

import json
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkml.errors import SparkMLError
from sparkml.preprocess import id_paths
from sparkml.preprocess.items import Listing, reasons, with_ignored
from sparkml.preprocess.options import DatasetOptions
from sparkml.preprocess.sources import archives, folders
from sparkml.preprocess.tables.facts import with_facts
from sparkml.preprocess.tables.json_rows import json_columns
from sparkml.preprocess.tables.table import Table
from sparkml.preprocess.tree import Tree, without_litter
from sparkml.preprocess.workspace import Workspace


def read(tree: Tree, options: DatasetOptions, workspace: Workspace) -> Listing | None:
    """The `FileReader` for zip and tar archives, WebDataset's among them."""
    files = tree.containers(archives.ENDINGS, lambda head: head[257:262] == b"ustar")
    if not len(files):
        return None
    contents = tree.map_files("Reading archives", files, workspace, archives.spool_archive)
    names = files["id"].to_pylist()
    ignored = [reasons(tree.without(files)["id"], "not an archive")]
    for at, members in enumerate(contents):
        members, litter = without_litter(members)
        # Of members with the same name, the last is the one that unpacking would leave.
        last = list({name: row for row, name in enumerate(members["id"].to_pylist())}.values())
        replaced = members["id"].filter(~np.isin(np.arange(len(members)), last))
        contents[at] = members.take(pa.array(last, pa.int64()))
        ignored += [litter, reasons(replaced, "a later member has the same name")]
    listing = _webdataset(names, contents, options, tree.root.name if len(names) > 1 else names[0])
    return with_ignored(listing or _class_folders(names, contents, options), *ignored)


def _prefixed(members: pa.Table, folder: str) -> pa.Table:
    return members.set_column(0, "id", pc.binary_join_element_wise(folder, members["id"], "/"))


def _joined(names: list[str], contents: list[pa.Table]) -> pa.Table:
    """Where archives reuse each other's member names, the ids say which archive is meant."""
    members = pa.concat_tables(contents)
    if len(members["id"].unique()) == len(members):
        return members
    return pa.concat_tables(map(_prefixed, contents, names))


def _class_folders(names: list[str], contents: list[pa.Table], options: DatasetOptions) -> Listing:
    """Several archives may each be a split (`train.zip`), a class (`cat.tar`) or a part (`photos-001.zip`)."""
    contents = [members.drop_columns("note") for members in contents]
    if len(names) == 1:
        return folders.from_layout(contents[0], options)
    stems = [re.sub(r"(?i)(\.tar)?\.\w+$", "", name) for name in names]
    ids_of = [folders.only_images(members).items["id"] for members in contents]
    homes = [set(pc.replace_substring_regex(ids, "[^/]*$", "").unique().to_pylist()) for ids in ids_of]
    surely_splits = id_paths.splits_among(stems)
    for at, (stem, members) in enumerate(zip(stems, contents, strict=True)):
        tops = {home.partition("/")[0] for home in homes[at]}
        # Where every archive keeps its images in a folder of one name, that folder says nothing.
        is_flat = homes[at] <= {""} or len(set().union(*homes)) == 1
        split = id_paths.split_in(stem)
        if split and (stem in surely_splits or len(homes[at]) > 1):
            if not all(id_paths.split_in(top) == split for top in tops):
                contents[at] = _prefixed(members, split)
        elif is_flat and not re.search(r"(?i)shard|part|(^|[-_ ])\d{3,}$", stem):
            contents[at] = _prefixed(members, stem)
    listing = folders.from_layout(pa.concat_tables(contents), options)
    ids = listing.items["id"]
    if len(ids.unique()) < len(ids):
        counts = pc.value_counts(ids)
        twice = counts.field("values").filter(pc.greater(counts.field("counts"), 1))[0]
        raise SparkMLError(f"More than one of the archives has a file {twice}. Unpack them into folders of their own.")
    return listing


def _webdataset(names: list[str], contents: list[pa.Table], options: DatasetOptions, where: str) -> Listing | None:
    """In a WebDataset, the files of one sample share their name up to its first dot."""
    if not any(pc.any(pc.is_valid(members["note"])).as_py() for members in contents):
        return None
    members = _joined(names, list(map(id_paths.with_split, contents, map(id_paths.split_in, names))))
    notes = members.filter(pc.is_valid(members["note"]))
    listing = folders.only_images(members.filter(pc.is_null(members["note"])).drop_columns("note"))

    def key(name: str) -> str:
        folder, _, base = name.rpartition("/")
        return f"{folder}/{base.partition('.')[0]}"

    keys = list(map(key, listing.items["id"].to_pylist()))
    samples: dict[str, dict[str, Any]] = {}
    for name, text in zip(notes["id"].to_pylist(), notes["note"].to_pylist(), strict=True):
        samples.setdefault(key(name), {}).update(_fields(name, text))
    rows = [samples.get(each, {}) for each in keys]
    has_class = sum("cls" in row for row in rows) * 2 > len(rows)
    # Class folders often have a note beside each image too, such as a box or a caption.
    in_folders = pc.any(pc.match_substring(pa.concat_tables(contents)["id"], "/")).as_py()
    if not has_class and (sum(map(bool, rows)) * 2 <= len(rows) or (in_folders and not options.label_column)):
        return None
    if len(set(keys)) < len(keys):
        raise SparkMLError(f"The samples of {where} have more than one image each. Keep only the one to train on.")
    if has_class and not options.label_column and options.label_kind != "none":
        options = options.model_copy(update={"label_column": ["cls"]})
    used = set(keys)
    strays = [name for name in notes["id"].to_pylist() if key(name) not in used]
    listing = with_facts(listing, Table(pa.table(dict(json_columns(rows))), where, is_text=True), [], options)
    return with_ignored(listing, reasons(strays, "no image has its name"))


def _fields(name: str, text: str) -> dict[str, Any]:
    ending = name.rpartition("/")[2].partition(".")[2]
    if ending.endswith("json"):
        try:
            value = json.loads(text, parse_int=str, parse_float=str)
        except ValueError as error:
            raise SparkMLError(f"{name} is not valid JSON: {error}.") from None
        return value if isinstance(value, dict) else {ending: value}
    return {ending: text}
