"""Lists the files below a folder. Spark's own listing would skip every name that starts with `_`."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from sparkml.errors import SparkMLError
from sparkml.preprocess.formats import IMAGE_ENDINGS
from sparkml.preprocess.items import REASONS, as_id, reasons
from sparkml.preprocess.own_outputs import without_own_outputs
from sparkml.preprocess.workspace import Workspace
from sparkml.storage import Local, Location, ledger

# A driver lists this much sooner than a Spark job starts. The rest of a larger tree is listed on the executors.
DRIVER_FILES = 100_000
DRIVER_REMOTE_FOLDERS = 200

ReadFile = Callable[[Location, int, Location], pa.Table]
_FILES = pa.schema({"id": pa.string(), "path": pa.binary(), "size": pa.int64(), "modified": pa.int64()})
# What operating systems and editors leave lying about: `.DS_Store`, `._a.jpg`, `.ipynb_checkpoints`, `Thumbs.db`.
_LITTER = r"(?i)(^|/)(\.|(__macosx|__pycache__|thumbs\.db|desktop\.ini|@eadir|\$recycle\.bin)(/|$))"


@dataclass
class Tree:
    """The files below a source's folder. `is_file` marks a source that is a single file."""

    root: Location
    files: pa.Table  # id, path, size and modified, sorted by id
    ignored: pa.Table = field(default_factory=REASONS.empty_table)
    is_file: bool = False

    def ending(self, *endings: str) -> pa.Table:
        """The files with one of these endings, which a shard's number and `.gz` may follow."""
        pattern = "|".join(ending.replace(".", r"\.") for ending in endings)
        return self.files.filter(pc.match_substring_regex(self.files["id"], rf"(?i)({pattern})(-\d+-of-\d+)?(\.gz)?$"))

    def containers(self, endings: Sequence[str], starts_right: Callable[[bytes], bool]) -> pa.Table:
        """The files that hold many images each, going by their names and else by the first file's content.

        Among loose images, such a file is just something else that lies there.
        """
        named = self.ending(*endings)
        if len(self.ending(*IMAGE_ENDINGS)) > len(named):
            return named.slice(0, 0)
        if len(named):
            return named
        # Hadoop leaves `_SUCCESS` beside its `part-00000` files.
        files = self.files.filter(pc.invert(pc.match_substring_regex(self.files["id"], r"(^|/)_[^/]*$")))
        files = self.files if self.is_file else files
        with suppress(OSError):  # the reader that takes this source says what is wrong with the file
            for path in files["path"][:1].to_pylist():
                with self.location(path).open() as file:
                    if starts_right(file.read(1024)):
                        return files
        return named

    def map_files(self, title: str, files: pa.Table, workspace: Workspace, read: ReadFile) -> list[pa.Table]:
        """`read(path, size, temporary)` of each file, in tasks."""
        root, temporary = self.root, workspace.temporary

        def step(one: pa.Table) -> pa.Table:
            return read(root / os.fsdecode(one["path"][0].as_py()), one["size"][0].as_py(), temporary)

        return workspace.map(title, step, [files.take([at]) for at in range(len(files))])

    def without(self, used: pa.Table) -> pa.Table:
        """The files that are not among the `used` ones."""
        return self.files.filter(pc.invert(pc.is_in(self.files["id"], used["id"].combine_chunks())))

    def location(self, path: bytes) -> Location:
        """Where the file with this value of `path` is."""
        return self.root / os.fsdecode(path)


def _links_back(root: Location, folder: str) -> bool:
    path = (root / folder).path
    if not (isinstance(root, Local) and os.path.islink(path)):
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
    if source not in workspace.trees:
        workspace.trees[source] = _list(source, workspace)
    return workspace.trees[source]


def _list(source: Location, workspace: Workspace) -> Tree:
    entry = source.stat()
    if entry is None:
        raise SparkMLError(f"{source} does not exist. Check the path; a bare one is relative to the working folder.")
    if not entry.is_folder:
        row = [[as_id(entry.name)], [os.fsencode(entry.name)], [entry.size], [entry.modified]]
        return Tree(source.parent, pa.table(row, schema=_FILES), is_file=True)

    pending, output = deque([""]), workspace.output
    tables = [_walk(source, pending, output, bounded=True)]
    if pending:

        def step(folders: pa.Table) -> pa.Table:
            return _walk(source, deque(map(os.fsdecode, folders["path"].to_pylist())), output, bounded=False)

        folders = pa.table({"path": list(map(os.fsencode, pending))})
        tables += workspace.map("Listing folders", step, workspace.chunks(folders, fewest=1))
    files, own = without_own_outputs(source, pa.concat_tables(tables).sort_by("id"))
    files, litter = without_litter(files)
    is_ours = pc.match_substring_regex(litter["id"], rf"(^|/){re.escape(ledger.FOLDER)}/")
    return Tree(source, files, pa.concat_tables([litter.filter(pc.invert(is_ours)), own]))
