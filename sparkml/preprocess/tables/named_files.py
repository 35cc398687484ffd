"""Makes items of a table whose rows name image files."""

from __future__ import annotations

import os
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkml.errors import SparkMLError, some
from sparkml.labels import MULTILABEL
from sparkml.labels.cells import as_text
from sparkml.logs import log, plural
from sparkml.preprocess.items import EXTRA, GROUP, ITEM, Listing, as_id, examine_files, reasons, with_ignored
from sparkml.preprocess.options import DatasetOptions
from sparkml.preprocess.tables import columns
from sparkml.preprocess.tables.facts import with_facts
from sparkml.preprocess.tables.matching import Matcher
from sparkml.preprocess.tables.table import Table
from sparkml.preprocess.tree import Tree, list_tree
from sparkml.preprocess.workspace import Workspace
from sparkml.storage import Location, locate


def listing_of(
    table: Table, near: Location | None, options: DatasetOptions, workspace: Workspace, images: Tree | None = None
) -> Listing:
    """Finds the file of each row.

    The files are looked for in the option `images`, else in the tree `images`, else where their paths say, and else
    below the folder `near`.
    """
    candidates = columns.path_candidates(table, options)
    if options.images:
        images = list_tree(locate(options.images), workspace)
        if images.is_file:
            raise SparkMLError(
                f"images should be a folder, but {options.images} is a file. Unpack it, if it is an archive."
            )
    elif images is None:
        images = _where_paths_point(table.rows[candidates[0]], near) or list_tree(near or locate("."), workspace)
    matcher = Matcher(images.files["id"].to_pylist())
    column = columns.path_column(
        table, candidates, lambda text: bool(matcher.find(text)), images.root, is_named=bool(options.image_column)
    )

    rows, values = table.row_numbers(), as_text(table.rows[column]).to_pylist()
    matches = _match(values, rows, matcher, images, table.where)
    if (matches < 0).all():
        raise SparkMLError(
            f"None of the files that {table.where} names, such as {values[0]}, is in {images.root}. "
            "Pass images= with the folder that holds them."
        )
    items = _items(values, rows, matches, images, workspace)
    listing = with_facts(Listing(items, images.root), table, [column], options)
    listing = _once_each(listing, items["id"], rows, table.where)
    unnamed = images.files.filter(~np.isin(np.arange(len(images.files)), matches))["id"]
    return with_ignored(listing, reasons(unnamed, "no row names it"), images.ignored)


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
    if not any(place.exists() for place in places[: columns.SAMPLE_ROWS]):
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
    problems, has_tags = items["problem"].to_pylist(), listing.label_kind is MULTILABEL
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
