"""What paths say: class folders, `label/file` or `split/label/file`, and the splits in the names of files."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from sparkml.errors import SparkMLError, some
from sparkml.labels import CLASS
from sparkml.preprocess.items import Listing
from sparkml.preprocess.options import DEFAULT_SPLITS, DatasetOptions, split_name
from sparkml.preprocess.path_labels import doubt_folders, filed_by_letter
from sparkml.preprocess.regrouping import COUNT, lookup, tally
from sparkml.preprocess.rows import Rows, with_columns

_FOLDER, _OWN_SPLIT = "sparkml:folder", "sparkml:own split"
# Words beside which `train` still names a split, as in `training_set`.
_FILLERS = {
    "set",
    "data",
    "dataset",
    "image",
    "images",
    "img",
    "imgs",
    "split",
    "part",
    "shard",
    "of",
    "list",
    "files",
    "labels",
}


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


def folder_of(ids: pa.ChunkedArray) -> pa.ChunkedArray:
    """Each path up to its last `/`, which is included. It is empty for a file in no folder."""
    return pc.struct_field(pc.extract_regex(ids, r"(?s)^(?P<folder>(?:.*/)?)"), "folder")


class Layout(NamedTuple):
    """What the folders of some items say.

    Attributes:
        items: The items, with a `label`, and with a `split` if the folders give one.
        wrapping: How many characters at the start of every id name folders that only wrap the others.
        classes: How many different labels there are.
        is_complete: Whether every item has a label.
    """

    items: Rows
    wrapping: int
    classes: int
    is_complete: bool


def read_layout(items: Rows, options: DatasetOptions, *, strict: bool = True) -> Layout:
    """Reads the folders in the items' ids. Only one task has to see all of them, and it sees each once.

    Raises:
        SparkMLError: If split folders stand beside others. Without `strict`, the items then have no labels.
    """
    items = items.with_column(_FOLDER, lambda table: folder_of(table["id"])).stored()
    wants_labels = options.label_kind != "none" or options.label_from is not None
    may_doubt = wants_labels and options.label_from is None and options.rendering is not None
    strict = strict and options.label_from in (None, "top_folder")
    read = partial(_read_folders, {*DEFAULT_SPLITS, *options.splits}, wants_labels, strict, may_doubt)
    folders, facts = tally(items.select(_FOLDER), _FOLDER).whole(read)
    return Layout(lookup(items, folders, _FOLDER).drop(_FOLDER), *facts)


def _read_folders(
    known: set[str], wants_labels: bool, strict: bool, may_doubt: bool, folders: pa.Table
) -> tuple[pa.Table, tuple[int, int, bool]]:
    paths = pc.binary_join_element_wise(folders[_FOLDER], "file", "")
    try:
        ids, labels, splits = _read_paths(paths, known, wants_labels)
    except SparkMLError:
        if strict:
            raise
        ids, labels, splits = paths, pa.chunked_array([pa.nulls(len(paths), pa.string())]), None
    if may_doubt and labels.null_count < len(labels):
        inner = pa.chunked_array([list(map(_below, ids.to_pylist(), labels.to_pylist()))], pa.string())
        next_down = pc.struct_field(pc.extract_regex(inner, "^(?P<name>[^/]+)"), "name")
        if filed_by_letter(labels, next_down):
            labels = inner
        else:
            doubt_folders(labels, next_down, folders[COUNT])
    table = pa.table({_FOLDER: folders[_FOLDER], "label": labels} | ({} if splits is None else {"split": splits}))
    return table, (len(paths[0].as_py()) - len(ids[0].as_py()), len(labels.drop_null().unique()), not labels.null_count)


def _below(path: str, label: str | None) -> str | None:
    """The folders between a file and the folder that is its label, if there are any."""
    folders = path.split("/")[:-1]
    return "/".join(folders[folders.index(label) + 1 :]) or None if label in folders else None


def _read_paths(
    paths: pa.ChunkedArray, known: set[str], wants_labels: bool
) -> tuple[pa.ChunkedArray, pa.ChunkedArray, Any]:
    """The ids, the labels, and the splits or None. `known` are the names of splits."""
    ids = unwrapped(paths, known)
    first, below = _first_folder(ids)
    if not wants_labels:
        all_splits = {split_name(name) for name in first.drop_null().unique().to_pylist()} <= known
        return ids, pa.chunked_array([pa.nulls(len(ids), pa.string())]), first if all_splits else None
    second = _first_folder(below)[0]
    if named := _as_splits(first, below, known):
        splits = pa.chunked_array([list(named.values())]).take(pc.index_in(first, pa.array(list(named))))
        return ids, _classes_within(splits, below), splits
    inner = {split_name(name) for name in second.drop_null().unique().to_pylist()}
    return ids, first, second if len(inner) > 1 and inner <= known else None  # as in cat/train/1.jpg


def _classes_within(splits: pa.ChunkedArray, below: pa.ChunkedArray) -> pa.ChunkedArray:
    """A split's only folder is no class, unless another split has it among several: `test/images/1.jpg`."""
    rows = {name: pc.equal(splits, name).fill_null(False) for name in splits.drop_null().unique().to_pylist()}
    found = {name: _first_folder(unwrapped(below.filter(mask), set()))[0] for name, mask in rows.items()}
    names = {name: set(labels.drop_null().unique().to_pylist()) for name, labels in found.items()}
    classes = {label for each in names.values() if len(each) > 1 for label in each}
    result = pa.nulls(len(below), pa.string())
    for name, mask in rows.items():
        outer = _first_folder(below.filter(mask))[0]
        labels = outer if set(outer.unique().to_pylist()) <= classes else found[name]
        if labels is outer or not classes or names[name] & classes:
            result = pc.replace_with_mask(result, mask.combine_chunks(), labels.combine_chunks())
    return pa.chunked_array([result])


def labels_from_paths(listing: Listing, options: DatasetOptions, *, keeps_splits: bool = False) -> Listing | None:
    """For rows whose ids are paths. None unless those put every row in one of several class folders.

    The folders may also give the splits, unless it `keeps_splits` that the items have.
    """
    if keeps_splits and "split" in listing.items.names:
        listing = replace(listing, items=listing.items.with_column(_OWN_SPLIT, lambda table: table["split"]))
    layout = read_layout(listing.items, options, strict=False)
    if _OWN_SPLIT in layout.items.names:
        layout = layout._replace(
            items=layout.items.with_column("split", lambda table: table[_OWN_SPLIT]).drop(_OWN_SPLIT)
        )
    return replace(listing, items=layout.items, label_kind=CLASS) if layout.is_complete and layout.classes > 1 else None


def without_start(items: Rows, characters: int) -> Rows:
    """The items, with so many characters cut from the start of each id."""
    if not characters:
        return items
    return items.with_column("id", lambda table: pc.utf8_slice_codeunits(table["id"], characters))


def below_common_folder(items: Rows) -> Rows:
    """The items, without the leading folders that all their ids share."""
    answers = items.ask(lambda table: list(pc.min_max(table["id"]).as_py().values()))
    ends = [end for answer in answers for end in answer if end is not None]
    pairs = zip(min(ends).split("/")[:-1], max(ends).split("/")[:-1], strict=False)
    return without_start(items, sum(len(name) + 1 for name, _ in takewhile(lambda two: two[0] == two[1], pairs)))


def _words(name: str) -> set[str]:
    return {split_name(word) for word in re.findall(r"[a-z]+", name.lower().replace("t10k", "test"))}


def splits_among(names: list[str]) -> dict[str, str]:
    """`training_set` is a split, and so are `seg_train` beside `seg_test`. `bullet_train` and `test_tube` are not."""
    rests = {name: _words(name) - DEFAULT_SPLITS.keys() - _FILLERS for name in names if split_in(name)}
    meant = [name for name, rest in rests.items() if not rest or list(rests.values()).count(rest) > 1]
    return {name: split_in(name) or "" for name in meant}


def split_in(name: str) -> str | None:
    """The split that a name such as `cats-train-001.tar` or `Split-val/data.gz` mentions."""
    found = _words(name) & DEFAULT_SPLITS.keys()
    return found.pop() if len(found) == 1 else None


def with_split(items: pa.Table, split: str | None) -> pa.Table:
    """The items, all in this split."""
    return with_columns(items, {"split": pa.repeat(pa.scalar(split, pa.string()), len(items))})


def numbered(items: pa.Table, prefix: str, first: int = 0) -> pa.Table:
    """The items with new ids: the prefix, and then the number of the row, counted from `first`."""
    return items.set_column(0, "id", pa.array((f"{prefix}{first + row}" for row in range(len(items))), pa.string()))


def splits_of_files(names: list[str]) -> list[str | None]:
    """The split of each of a source's files of many images, going by its name.

    Beside the files of `train`, `dev` is for validation, and `extra-00000-of-00002` is of a split `extra`.
    """
    splits = list(map(split_in, names))

    def other_split(name: str) -> str | None:
        if "dev" in _words(name) and "validation" not in splits:
            return "validation"
        found = re.search(r"(?:^|/)(\w+)(?:/data)?-\d{5}-of-\d{5}", name, re.ASCII)
        return found[1] if found and found[1] not in _FILLERS else None

    return (
        [split or other_split(name) for split, name in zip(splits, names, strict=True)] if "train" in splits else splits
    )


def from_file(items: pa.Table, name: str, split: str | None, first: int = 0) -> pa.Table:
    """The rows of a file of many images, from the one numbered `first`, take their ids from its name."""
    return with_split(numbered(items, f"{name}/", first), split)


def _as_splits(folders: pa.ChunkedArray, below: pa.ChunkedArray, known: set[str]) -> dict[str, str]:
    """`train` beside `bus` and `car` is a class. It is a split where it holds class folders, or all are splits."""
    names = sorted(folders.drop_null().unique().to_pylist())
    flat = folders.filter(pc.invert(pc.match_substring(below, "/"))).unique().to_pylist()
    named = splits_among(names) | {name: name for name in names if split_name(name) in known}
    others = [name for name in names if name not in named]
    if not others:
        return named
    splits = [name for name in names if name not in others and name not in flat]
    if splits:
        raise SparkMLError(
            f"The source has split folders ({some(splits)}) beside others that are not ({some(others)}). "
            f"Move the others away, name them in splits, or give {splits[0]}/ alone as the source."
        )
    return {}
