"""The item table, which every source produces: a row for each image, saying where its bytes are.

Only this table passes through the driver. Bytes are read by tasks, from the user's files or from spool files.
"""

from __future__ import annotations

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from sparkml.labels import LabelKind
from sparkml.logs import log
from sparkml.preprocess.formats import HEAD_BYTES, image_format
from sparkml.preprocess.images import BadImage
from sparkml.preprocess.workspace import Workspace
from sparkml.storage import Location, NotAFile

LARGEST_FILE = 512 * 2**20
_SMALL_FILE = 2**20  # read in one go, without first looking at its start
TOO_LARGE = f"the file is past the limit of {LARGEST_FILE >> 20} MiB for one image"
NOT_AN_IMAGE = "not an image in a known format"
EMPTY = "the file is empty"
GROUP = "group"  # the column with the value of `group_by`
IDENTITY = "identity"  # the column to hash for split and order, where ids only say where a row stood
EXTRA = "column:"  # starts the name of each column that travels from the source into the records

# `path` is relative to the source's root, or to the workspace's temporary folder where `offset` is set.
# `problem` is null for a good image, and `digest` is null for a bad one.
ITEM = pa.schema(
    {
        "id": pa.string(),
        "path": pa.binary(),
        "offset": pa.int64(),
        "size": pa.int64(),
        "digest": pa.binary(16),
        "problem": pa.string(),
    }
)
REASONS = pa.schema({"id": pa.string(), "reason": pa.string()})


@dataclass
class Listing:
    """What a source holds.

    Attributes:
        items: A row for each image, with ITEM's columns and unique ids. It may also have the columns `label`, with
            named labels, `split`, GROUP, IDENTITY and extras.
        root: The folder that the items' paths are relative to.
        label_kind: The kind of the labels, or None if there are none.
        classes: The classes, where the source names more than its images have.
        has_columns: Whether the source is a table, so that the options for columns have been used.
        ignored: The files that are not items, with the reason for each.
    """

    items: pa.Table
    root: Location | None = None
    label_kind: LabelKind | None = None
    classes: list[str] | None = None
    has_columns: bool = False
    ignored: pa.Table = field(default_factory=REASONS.empty_table)


def reasons(ids: Any, reason: str) -> pa.Table:
    """A table that gives each of these ids the same reason for being left out."""
    return pa.table([ids, pa.repeat(reason, len(ids))], schema=REASONS)


def without_column(table: pa.Table, name: str) -> pa.Table:
    """The table without a column that it may not have."""
    return table.drop_columns([name]) if name in table.schema.names else table


def as_id(name: str) -> str:
    """A file's name as valid text, even where its bytes are not UTF-8."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def examine(data: bytes) -> tuple[bytes | None, str | None]:
    """The `digest` and the `problem` of an item with these bytes."""
    if image_format(data):
        return xxhash.xxh3_128_digest(data), None
    return None, NOT_AN_IMAGE if data else EMPTY


def _unreadable(error: OSError) -> str:
    """Only faults of the one file make it a reject. A failing disk or network fails the task, to be retried."""
    if isinstance(error, NotAFile):
        return "it is a pipe, a socket or a device, and not a file"
    if error.errno == errno.ELOOP:
        return "it is a symbolic link that leads round in a loop"
    if isinstance(error, FileNotFoundError | IsADirectoryError | PermissionError | NotADirectoryError):
        return f"the file cannot be read: {error.strerror or 'it is missing'}"
    raise error


def examine_files(files: pa.Table, root: Location, workspace: Workspace) -> pa.Table:
    """Items for the files with these `id`, `path` and `size`. Tasks read each file, to check and digest it."""

    def examine_file(path: bytes, size: int) -> tuple[bytes | None, str | None]:
        try:
            if 0 < size <= _SMALL_FILE:
                return examine((root / os.fsdecode(path)).read())
            with (root / os.fsdecode(path)).open() as file:
                head = file.read(HEAD_BYTES)
                if not image_format(head):
                    return examine(head)
                if (size or file.seek(0, os.SEEK_END)) > LARGEST_FILE:
                    return None, TOO_LARGE
                file.seek(0)
                return examine(file.read())
        except OSError as error:
            return None, _unreadable(error)

    def step(chunk: pa.Table) -> pa.Table:
        digests, problems = zip(*map(examine_file, chunk["path"].to_pylist(), chunk["size"].to_pylist()), strict=True)
        return pa.table({"digest": pa.array(digests, pa.binary(16)), "problem": pa.array(problems, pa.string())})

    if not len(files):
        return ITEM.empty_table()
    found = pa.concat_tables(workspace.map("Checking files", step, workspace.chunks(files.select(["path", "size"]))))
    offsets = pa.nulls(len(files), pa.int64())
    return pa.table([files["id"], files["path"], offsets, files["size"], *found.columns], schema=ITEM)


class Spool:
    """Gathers images that cannot be reached one by one, as in a compressed archive, in a file where they can."""

    def __init__(self, temporary: Location) -> None:
        self._name = f"spool/{uuid.uuid4().hex[:12]}"
        self._path = temporary / self._name
        self._stack = ExitStack()
        self._file: IO[bytes] | None = None
        self._offset = 0
        self._rows: list[tuple[Any, ...]] = []
        self._tables: list[pa.Table] = []

    def __enter__(self) -> Spool:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    def add(self, image_id: str | None, data: bytes) -> None:
        """Stores an image's bytes and notes its item. Bytes that are no image are noted as rejected."""
        digest, problem = examine(data)
        if problem:
            return self.reject(image_id, problem)
        self._file = self._file or self._stack.enter_context(self._path.writer())
        self._file.write(data)
        self._note(image_id, self._name.encode(), self._offset, len(data), digest, None)
        self._offset += len(data)

    def reject(self, image_id: str | None, problem: str) -> None:
        """Notes an item that has no usable image, and why."""
        self._note(image_id, None, None, 0, None, problem)

    def _note(self, *row: Any) -> None:
        self._rows.append(row)
        if len(self._rows) >= 50_000:
            self.items()

    def items(self) -> pa.Table:
        """A row for each call of `add` or `reject`, in order."""
        if self._rows:
            self._tables.append(pa.table(list(map(list, zip(*self._rows, strict=True))), schema=ITEM))
            self._rows = []
        return pa.concat_tables(self._tables or [ITEM.empty_table()])


@dataclass(frozen=True)
class Reader:
    """Fetches the bytes of items."""

    root: Location | None
    temporary: Location

    def read(self, items: pa.Table) -> Iterator[bytes | BadImage]:
        """The bytes of each item's image, in order. One that cannot be read is given as a BadImage."""
        spools: dict[bytes, IO[bytes]] = {}
        rows = zip(*(items[name].to_pylist() for name in ("path", "offset", "size")), strict=True)
        try:
            for path, offset, size in rows:
                if offset is None:
                    yield self._read_file(path)
                    continue
                if path not in spools:
                    if len(spools) >= 128:
                        spools.popitem()[1].close()
                    spools[path] = (self.temporary / path.decode()).open()
                spools[path].seek(offset)
                yield spools[path].read(size)
        finally:
            for spool in spools.values():
                spool.close()

    def _read_file(self, path: bytes) -> bytes | BadImage:
        assert self.root is not None
        try:
            return (self.root / os.fsdecode(path)).read()
        except OSError as error:
            return BadImage(_unreadable(error))


def with_ignored(listing: Listing, *more: pa.Table) -> Listing:
    """The listing, with these tables of ids and reasons added to its ignored files."""
    return replace(listing, ignored=pa.concat_tables([listing.ignored, *more]))


def with_labels(
    listing: Listing, labels: pa.ChunkedArray, kind: LabelKind, lacking: str = "it has no label"
) -> Listing:
    """An image without a label is rejected, unless its whole split has none, or the whole source."""
    items = without_column(listing.items, "label")
    if labels.null_count == len(labels):
        return replace(listing, items=items, label_kind=None)
    items = items.append_column("label", labels)
    if "split" in items.column_names:
        splits = items["split"]
        bare = pc.and_(pc.is_valid(splits), pc.invert(pc.is_in(splits, splits.filter(pc.is_valid(labels)).unique())))
        for name in splits.filter(bare).unique().to_pylist():  # competitions ship their test images like this
            log.warning(f"No image of the split {name!r} has a label, so that split is left out.")
        listing = with_ignored(listing, reasons(items["id"].filter(bare), "its split has no labels"))
        items = items.filter(pc.invert(bare))
    if kind.may_be_empty:
        column, values = "label", items["label"].fill_null([])
    else:
        column, values = "problem", pc.coalesce(items["problem"], pc.if_else(pc.is_null(items["label"]), lacking, None))
    return replace(listing, items=items.set_column(items.column_names.index(column), column, values), label_kind=kind)
