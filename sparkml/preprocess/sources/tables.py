"""Label tables: each row names an image file, and says what it shows."""

from __future__ import annotations

import os
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkml.errors import SparkMLError, some
from sparkml.logs import log, plural
from sparkml.preprocess.formats import named_like_an_image
from sparkml.preprocess.items import EXTRA, GROUP, ITEM, Listing, as_id, examine_files, reasons, with_ignored
from sparkml.preprocess.options import PrepareOptions
from sparkml.preprocess.sources import folders
from sparkml.preprocess.tables import columns, sheets
from sparkml.preprocess.tables.cells import as_text
from sparkml.preprocess.tables.columns import ROW
from sparkml.preprocess.tables.matching import Matcher
from sparkml.preprocess.tree import Tree, list_tree
from sparkml.preprocess.workspace import Workspace
from sparkml.storage import Location, locate

_SAMPLE_ROWS = 50
_IN_FOLDERS = ("_classes.csv", "metadata.csv", "metadata.jsonl")  # as Roboflow and Hugging Face lay them out


def read(tree: Tree, options: PrepareOptions, workspace: Workspace) -> Listing | None:
    named = [*filter(None, [options.image_column]), *(options.label_column or ())]
    if tree.is_file and (len(tree.ending(*sheets.ENDINGS)) or options.images or options.label_column):
        row = tree.files.to_pylist()[0]
        table = sheets.read_sheet(tree.location(row["path"]), row["size"], named)
        return from_paths(table, row["id"], tree.root, options, workspace, is_text=True)

    tables, files = [], tree.files.to_pylist() if len(tree.ending(*_IN_FOLDERS)) else []
    for row in files:
        folder, _, name = row["id"].rpartition("/")
        if name in _IN_FOLDERS:
            table = sheets.read_sheet(tree.location(row["path"]), row["size"], named)
            column = next(iter(columns.likeliest(table.column_names, ("filename",))), None)
            if column is None:
                return None
            paths = pc.binary_join_element_wise(folder or ".", table[column], "/")
            table = table.set_column(table.column_names.index(column), column, paths)
            if (split := folders.split_in(folder)) and "split" not in table.column_names:
                table = table.append_column("split", pa.repeat(split, len(table)))
            tables.append(table)
    if not tables:
        return None
    table = pa.concat_tables(tables, promote_options="default")
    return from_paths(
        table, f"the tables in {tree.root.name}", tree.root, options, workspace, is_text=True, images=tree
    )


def from_paths(
    table: pa.Table,
    where: str,
    near: Location | None,
    options: PrepareOptions,
    workspace: Workspace,
    *,
    is_text: bool = False,
    images: Tree | None = None,
) -> Listing:
    """Without `images=`, the files are looked for where their paths say, and else below the folder `near`."""
    names = [name for name in table.column_names if name != ROW]
    candidates = _image_columns(table, names, options, where)
    if options.images:
        images = list_tree(locate(options.images), workspace)
        if images.is_file:
            raise SparkMLError(
                f"images should be a folder, but {options.images} is a file. Unpack it, if it is an archive."
            )
    elif images is None:
        images = _where_paths_point(table[candidates[0]], near) or list_tree(near or locate("."), workspace)
    matcher = Matcher(images.files["id"].to_pylist())

    def hits(name: str) -> int:
        sample = as_text(table[name]).drop_null()[:_SAMPLE_ROWS].to_pylist()
        return sum(bool(matcher.find(value)) for value in sample)

    found = [name for name in candidates if hits(name)] if len(candidates) > 1 else candidates
    known = columns.likeliest(found, columns.PATH_NAMES) or columns.likeliest(found, columns.ID_NAMES)
    if len(found) != 1 and len(known) != 1:
        more = "" if found else f". None names files in {images.root}; images= says where they are"
        raise columns.ask(where, "images", names, "image_column", (found or candidates)[0], more)
    column = found[0] if len(found) == 1 else known[0]
    if is_text and not options.image_column and not known and matcher.find(column):
        raise SparkMLError(f"{where} has no header: its first row names the file {column}. Add one, like image,label.")

    rows = table[ROW].to_pylist() if ROW in table.column_names else list(range(len(table)))
    values = as_text(table[column]).to_pylist()
    matches = _match(values, rows, matcher, images, where)
    if (matches < 0).all():
        raise SparkMLError(
            f"None of the files that {where} names, such as {values[0]}, is in {images.root}. "
            "Pass images= with the folder that holds them."
        )
    items = _items(values, rows, matches, images, workspace)
    listing = columns.annotate(Listing(items, images.root), table, [column], options, where, is_text=is_text)
    unnamed = images.files.filter(~np.isin(np.arange(len(images.files)), matches))["id"]
    return with_ignored(
        _once_each(listing, items["id"], rows, where), reasons(unnamed, "no row names it"), images.ignored
    )


def _image_columns(table: pa.Table, names: list[str], options: PrepareOptions, where: str) -> list[str]:
    """Those that may name the files, likeliest first."""
    if options.image_column:
        return [columns.find_column(names, options.image_column, "image_column", where)]
    others = {columns.plain_name(name) for name in options.label_column or ()} | set(columns.LABEL_NAMES)
    usable = [
        name for name in names if columns.plain_name(name) not in others and not pa.types.is_nested(table[name].type)
    ]

    def has_file_names(name: str) -> bool:
        sample = as_text(table[name][:1000]).drop_null()[:_SAMPLE_ROWS].to_pylist()
        return sum(map(named_like_an_image, sample)) * 2 > len(sample)

    found = list(filter(has_file_names, usable)) or columns.likeliest(usable, columns.IMAGE_NAMES)
    found = found or [name for name in usable if not columns.is_index(name, table[name])] or usable
    if not found:
        raise columns.ask(where, "images", names, "image_column", next(iter(names), "image"))
    return list(dict.fromkeys(columns.likeliest(found, columns.IMAGE_NAMES) + found))


def _where_paths_point(column: pa.ChunkedArray, near: Location | None) -> Tree | None:
    """The files of a column of full paths, below the folder that they share. That folder is never listed."""
    values = as_text(column).drop_null().unique().to_pylist()
    if near and not all(value.startswith(("/", "file:/")) or "://" in value for value in values):
        return None
    try:
        places = list(map(locate, values))
    except SparkMLError:
        raise SparkMLError(
            f"sparkml does not download images, such as {values[0]}. Fetch them, and pass images=."
        ) from None
    if not any(place.exists() for place in places[:_SAMPLE_ROWS]):
        return None
    root = replace(places[0], path=os.path.commonpath([place.parent.path for place in places]))
    if any(replace(place, path=root.path) != root for place in places):
        raise SparkMLError("The images are on several file systems or buckets. Prepare them from one.")
    paths = sorted({os.path.relpath(place.path, root.path) for place in places})
    files = {"id": list(map(as_id, paths)), "path": list(map(os.fsencode, paths)), "size": [0] * len(paths)}
    return Tree(root, pa.table(files))


def _match(values: list[str | None], rows: list[int], matcher: Matcher, images: Tree, where: str) -> np.ndarray:
    """For each row, its file's index, or -1."""
    matches, unclear = np.full(len(values), -1), []
    for at, value in enumerate(values):
        found = matcher.find(value) if value else []
        if len(found) > 1:
            unclear.append(
                f"row {rows[at]}: {value} could be {some(images.files['id'].take(found[:6]).to_pylist(), 3)}"
            )
        matches[at] = found[0] if found else -1
        if len(unclear) == 10:
            break
    if unclear:
        lines = "\n  ".join(unclear)
        raise SparkMLError(
            f"Some rows of {where} match several files. Give more of each path, or its ending, or a narrower folder "
            f"as images=.\n  {lines}"
        )
    return matches


def _items(
    values: list[str | None], rows: list[int], matches: np.ndarray, images: Tree, workspace: Workspace
) -> pa.Table:
    """An item for each row."""
    wanted, missing = np.unique(matches[matches >= 0]), np.flatnonzero(matches < 0)
    found = examine_files(images.files.take(wanted), images.root, workspace)
    lost = [
        {
            "id": values[at] or f"row {rows[at]}",
            "size": 0,
            "problem": "the file is missing" if values[at] else "it names no file",
        }
        for at in missing
    ]
    order = np.searchsorted(wanted, matches)
    order[missing] = len(wanted) + np.arange(len(missing))
    return pa.concat_tables([found, pa.Table.from_pylist(lost, ITEM)]).take(order)


def _once_each(listing: Listing, row_ids: pa.ChunkedArray, rows: list[int], where: str) -> Listing:
    """Rows that name the same file have to agree in every column, unless each gives one of its tags."""
    items = listing.items
    if len(items["id"].unique()) == len(items):
        return listing
    places = defaultdict(list)
    for at, name in enumerate(items["id"].to_pylist()):
        places[name].append(at)
    repeated = {name: found for name, found in places.items() if len(found) > 1}
    problems, has_tags = items["problem"].to_pylist(), listing.label_kind == "multilabel"
    for fact in [name for name in items.column_names if name in ("label", "split", GROUP) or name.startswith(EXTRA)]:
        column, title = items[fact].to_pylist(), fact.removeprefix(EXTRA)
        differing = [name for name, found in repeated.items() if len({repr(column[at]) for at in found}) > 1]
        for name in differing:
            found = repeated[name]
            if has_tags and fact == "label":
                column[found[0]] = sorted({tag for at in found for tag in column[at]})
            elif has_tags and fact.startswith(EXTRA):
                column[found[0]] = None
            elif not all(problems[at] for at in found):
                numbers = [rows[at] for at in np.flatnonzero(pc.equal(row_ids, name))]
                tags = ' If each row gives one tag, pass label_kind="multilabel".' if fact == "label" else ""
                raise SparkMLError(
                    f"Rows {some(numbers)} of {where} all match the file {name}, but differ in their {title}: "
                    f"{some(column[at] for at in found)}. A file is one record, so keep one of them.{tags}"
                )
        if differing and has_tags and fact.startswith(EXTRA):
            log.warning(
                f"The rows of one file differ in the column {title!r}, which a record has only once. It is left empty "
                f"for {plural(len(differing), 'file')}, such as {differing[0]}."
            )
        if differing:
            items = items.set_column(items.column_names.index(fact), fact, pa.array(column, items[fact].type))
    items = items.take([found[0] for found in places.values()])
    reason = "its rows were merged into one record" if has_tags else "a row that repeats another"
    return with_ignored(replace(listing, items=items), reasons(list(repeated), reason))
