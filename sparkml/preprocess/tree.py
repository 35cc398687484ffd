"""Lists the files below a folder. Spark's own listing would skip every name that starts with `_`."""

from __future__ import annotations

import os
from collections import deque
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from sparkml.errors import SparkMLError
from sparkml.preprocess.items import REASONS, as_id, reasons
from sparkml.preprocess.workspace import Workspace
from sparkml.storage import Local, Location

# A driver lists this much sooner than a Spark job starts. The rest of a larger tree is listed on the executors.
DRIVER_FILES = 100_000
DRIVER_REMOTE_FOLDERS = 200

_FILES = pa.schema({"id": pa.string(), "path": pa.binary(), "size": pa.int64(), "modified": pa.int64()})
# What operating systems and editors leave lying about: `.DS_Store`, `._a.jpg`, `.ipynb_checkpoints`, `Thumbs.db`.
_LITTER = r"(?i)(^|/)(\.|(__macosx|__pycache__|thumbs\.db|desktop\.ini|@eadir|\$recycle\.bin)(/|$))"


@dataclass
class Tree:
    root: Location
    files: pa.Table  # id, path, size and modified, sorted by id
    ignored: pa.Table

    def ending(self, *endings: str) -> pa.Table:
        pattern = "|".join(ending.replace(".", r"\.") for ending in endings)
        return self.files.filter(pc.match_substring_regex(self.files["id"], f"(?i)({pattern})$"))

    def without(self, used: pa.Table) -> pa.Table:
        return self.files.filter(pc.invert(pc.is_in(self.files["id"], used["id"].combine_chunks())))

    def location(self, path: bytes) -> Location:
        return self.root / os.fsdecode(path)


def _links_back(root: Location, folder: str) -> bool:
    if not (isinstance(root, Local) and os.path.islink(path := (root / folder).path)):
        return False
    target = os.path.realpath(path)
    parts = folder.split("/")
    above = (os.path.realpath(os.path.join(root.path, *parts[:depth])) for depth in range(len(parts)))
    return any((each + "/").startswith(target.rstrip("/") + "/") for each in above)


def _walk(root: Location, pending: deque[str], skip: Location, bounded: bool) -> pa.Table:
    """Takes folders from `pending` until none is left or, if `bounded`, until the driver has done its share."""
    tables, files, folders = [_FILES.empty_table()], 0, 0
    while pending:
        if bounded and (files > DRIVER_FILES or (folders > DRIVER_REMOTE_FOLDERS and not isinstance(root, Local))):
            break
        prefix, rows = pending.popleft(), []
        try:
            entries = (root / prefix).entries()
        except PermissionError:
            raise SparkMLError(f"{root / prefix} may not be read. Change its permissions, or move it away.") from None
        for name, is_folder, size, modified in entries:
            path = prefix + name
            if not is_folder:
                rows.append((as_id(path), os.fsencode(path), size, modified))
            elif root / path != skip and not _links_back(root, path):
                if name in (".git", ".venv", ".unfinished"):  # large, and never the user's images
                    rows.append((as_id(path + "/"), os.fsencode(path), 0, 0))
                else:
                    pending.append(path + "/")
        if rows:
            tables.append(pa.table(list(map(list, zip(*rows, strict=True))), schema=_FILES))
        files, folders = files + len(rows), folders + 1
        if len(tables) > 1000:
            tables = [pa.concat_tables(tables).combine_chunks()]
    return pa.concat_tables(tables)


def without_litter(files: pa.Table) -> tuple[pa.Table, pa.Table]:
    """The files that count, and the reasons for those that do not."""
    litter = pc.match_substring_regex(files["id"], _LITTER)
    return files.filter(pc.invert(litter)), reasons(files["id"].filter(litter), "a hidden or system file")


def list_tree(source: Location, workspace: Workspace) -> Tree:
    """A single file lists as a tree of one."""
    entry = source.stat()
    if entry is None:
        raise SparkMLError(f"{source} does not exist. Check the path; a bare one is relative to the working folder.")
    if not entry.is_folder:
        row = [[as_id(entry.name)], [os.fsencode(entry.name)], [entry.size], [entry.modified]]
        return Tree(source.parent, pa.table(row, schema=_FILES), REASONS.empty_table())

    pending, output = deque([""]), workspace.output
    tables = [_walk(source, pending, output, bounded=True)]
    if pending:

        def step(folders: pa.Table) -> pa.Table:
            return _walk(source, deque(map(os.fsdecode, folders["path"].to_pylist())), output, bounded=False)

        folders = pa.table({"path": list(map(os.fsencode, pending))})
        tables += workspace.map("Listing folders", step, workspace.chunks(folders, fewest=1))
    return Tree(source, *without_litter(pa.concat_tables(tables).sort_by("id")))
