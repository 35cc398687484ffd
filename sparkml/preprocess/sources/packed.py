"""Archives as a source: class folders that were zipped or tarred, and WebDataset shards."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkml.errors import SparkMLError
from sparkml.preprocess import id_paths
from sparkml.preprocess.items import ITEM, Listing, reasons, with_ignored
from sparkml.preprocess.options import DatasetOptions
from sparkml.preprocess.parts import fetched
from sparkml.preprocess.regrouping import COUNT, by_key, lookup, tally
from sparkml.preprocess.rows import Rows, has, with_columns
from sparkml.preprocess.sources import archives, folders, tar_shares, webdataset
from sparkml.preprocess.tree import Outer, Share, Tree, without_litter
from sparkml.preprocess.workspace import Workspace
from sparkml.storage import Location

_KEY, _IS_LAST = "sparkml:key", "sparkml:is last"


def read(tree: Tree, options: DatasetOptions, workspace: Workspace) -> Listing | None:
    """The `FileReader` for zip and tar archives, WebDataset's among them."""
    files = tree.containers(archives.ENDINGS, tar_shares.is_header)
    if not len(files):
        return None
    names = files["id"].to_pylist()
    where, others = tree.root.name if len(names) > 1 else names[0], reasons(tree.without(names), "not an archive")
    members, left_out = _unpacked(_members(tree, files, options.text_encoding))
    if members.count(has("inner")) > members.count(lambda table: table["problem"].is_null()):
        inner = members.where(has("inner")).collect()
        shares = _inner_shares(inner, names, where, pc.sum(files["size"]).as_py(), workspace.temporary)
        left_out += (reasons(members.unless(has("inner")), "not an archive"),)
        read_inner = partial(archives.spool_archive, options.text_encoding)
        members, more = _unpacked(tree.read_shares("Reading inner archives", shares, read_inner))
        names, left_out = [share.name for share in shares], left_out + more
    members = members.drop("inner").stored()
    listing = webdataset.listing_of(members, names, options, where)
    listing = listing or replace(_class_folders(members, names, options), layout="archives of loose files")
    return with_ignored(listing, others, *left_out)


def _unpacked(members: Rows) -> tuple[Rows, tuple[Rows, ...]]:
    """The members that unpacking would leave and that count, and the reasons for the others."""
    members, litter = without_litter(_with_links_followed(by_key(members, partial(_key, "id"), _mark_last).stored()))
    replaced = reasons(members.unless(_is_last), "a later member has the same name")
    return members.where(_is_last).drop("link", _IS_LAST).stored(), (litter, replaced)


def _inner_shares(inner: pa.Table, names: list[str], where: str, size: int, temporary: Location) -> list[Share]:
    """The archives inside those called `names`, which are `size` bytes. Each is read as if it lay in a folder."""
    rows = inner.sort_by([("archive", "ascending"), ("id", "ascending")]).to_pylist()
    paths = [temporary / row["inner"].decode() for row in rows]
    sizes = [entry.size if entry else 0 for entry in fetched(temporary, lambda path: path.stat(), paths)]
    folders = [f"{_stem(name)}/" if len(names) > 1 else "" for name in names]
    outer = Outer(where, size, sum(sizes))
    return [
        Share(paths[at], folders[row["archive"]] + row["id"], sizes[at], at, 0, 1, temporary, outer)
        for at, row in enumerate(rows)
    ]


def _stem(name: str) -> str:
    return re.sub(r"(?i)(\.tar)?\.\w+$", "", name)


def _members(tree: Tree, files: pa.Table, encoding: str | None) -> Rows:
    """All members of the archives, as `archives.spool_archive` gives them."""
    title, spool = "Reading archives", partial(archives.spool_archive, encoding)
    members = tree.read_shares(title, tree.shares(files, archives.can_divide), spool)
    if archives.ASTRAY not in members.names:
        return members
    astray = members.where(has(archives.ASTRAY)).collect()[archives.ASTRAY].unique()
    wholes = tree.whole_files(files)
    again = tree.read_shares(title, [wholes[number] for number in astray.to_pylist()], spool)
    others = again.plus(members.unless(has(archives.ASTRAY)).drop(archives.ASTRAY).map(partial(_not_of, astray)))
    return others.stored()


def _not_of(numbers: pa.Array, members: pa.Table) -> pa.Table:
    """The members of the other archives. Where every share went astray, there are none, and no columns either."""
    return members.filter(pc.invert(pc.is_in(members["archive"], numbers))) if members.num_columns else members


def _key(column: str, members: pa.Table) -> pa.ChunkedArray:
    """A name that says which archive it is in."""
    return pc.binary_join_element_wise(members["archive"].cast(pa.string()), members[column], "/")


def _mark_last(members: pa.Table) -> pa.Table:
    """Of members with the same name, the last is the one that unpacking would leave."""
    members = members.sort_by([("archive", "ascending"), ("place", "ascending")])
    keys = _key("id", members).combine_chunks()
    from_the_end = pc.index_in(keys, keys[::-1]).to_numpy()
    return with_columns(members, {_IS_LAST: from_the_end == np.arange(len(keys))[::-1]})


def _is_last(members: pa.Table) -> pa.ChunkedArray:
    return members[_IS_LAST]


def _with_links_followed(members: Rows) -> Rows:
    """Gives each link the content of the member that it names. One that names none stays rejected."""
    links = members.where(has("link")).with_column(_KEY, partial(_key, "link")).stored()
    if not links.count():
        return members
    content = [name for name in (*ITEM.names, "note") if name != "id"]
    targets = members.where(_is_last).with_column(_KEY, partial(_key, "id")).select(_KEY, *content)

    def keep_reason(table: pa.Table) -> pa.ChunkedArray:
        return pc.if_else(table["size"].is_null(), archives.BROKEN_LINK, table["problem"])

    followed = lookup(links, targets, _KEY).with_column("problem", keep_reason).drop(_KEY)
    return members.unless(has("link")).plus(followed).stored()


def _class_folders(members: Rows, names: list[str], options: DatasetOptions) -> Listing:
    """Several archives may each be a split (`train.zip`), a class (`cat.tar`) or a part (`photos-001.zip`)."""
    if len(names) == 1:
        return folders.from_layout(members.select(*ITEM.names), options)
    homes = members.unless(folders.is_other_file).with_column("id", lambda table: id_paths.folder_of(table["id"]))
    homes = tally(homes.with_column(_KEY, partial(_key, "id")).select(_KEY, "archive", "id"), _KEY)
    prefixes = pa.array(homes.streamed(lambda parts: _prefixes(names, pa.concat_tables(parts))), pa.string())
    members = members.with_column(
        "id", lambda table: pc.binary_join_element_wise(prefixes.take(table["archive"]), table["id"], "")
    )
    listing = folders.from_layout(members.select(*ITEM.names), options)
    repeated = tally(listing.items.select("id"), "id").where(lambda table: pc.greater(table[COUNT], 1))
    for twice in repeated.head(1)["id"]:
        raise SparkMLError(f"More than one of the archives has a file {twice}. Unpack them into folders of their own.")
    return listing


def _prefixes(names: list[str], folders_of_images: pa.Table) -> list[str]:
    """The folder that each archive stands for, with a `/` at its end, or nothing."""
    homes = defaultdict(set)
    for archive, folder in zip(*(folders_of_images[name].to_pylist() for name in ("archive", "id")), strict=True):
        homes[archive].add(folder)
    # Where every archive keeps its images in a folder of one name, that folder says nothing.
    all_alike = len(folders_of_images["id"].unique()) == 1
    stems = list(map(_stem, names))
    surely_splits, prefixes = id_paths.splits_among(stems), [""] * len(names)
    for at, stem in enumerate(stems):
        split = id_paths.split_in(stem)
        if split and (stem in surely_splits or len(homes[at]) > 1):
            if not all(id_paths.split_in(home.partition("/")[0]) == split for home in homes[at]):
                prefixes[at] = f"{split}/"
        elif (homes[at] <= {""} or all_alike) and not re.search(r"(?i)shard|part|(^|[-_ ])\d{3,}$", stem):
            prefixes[at] = f"{stem}/"
    return prefixes
