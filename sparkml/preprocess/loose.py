"""Makes items of loose files. One that looks like an image by its name and size is not opened until it is decoded."""

from __future__ import annotations

import os
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from sparkml.preprocess import hashing
from sparkml.preprocess.formats import HEAD_BYTES, IMAGE_ENDINGS, ends_with, image_format
from sparkml.preprocess.images import BadImage
from sparkml.preprocess.items import ITEM, LARGEST_FILE, TOO_LARGE, Reader, examine, unreadable
from sparkml.preprocess.parts import fetched
from sparkml.preprocess.regrouping import lookup
from sparkml.preprocess.rows import Rows, with_columns
from sparkml.storage import Location

_DRIVER_FILES = 200  # it opens so many sooner than a Spark job starts
_STATE = ["path", "size", "modified", "changed"]


def as_items(files: Rows, root: Location) -> Rows:
    """An item for each row of a `Tree`'s files. Other columns stay. A row without a `path` gets no `problem`."""
    doubtful = files.where(_is_doubtful).select("path", "size").stored()
    check = partial(_checked, root)
    is_few = doubtful.count() <= _DRIVER_FILES
    problems = doubtful.map(check) if is_few else doubtful.in_tasks("Checking files", check, fewest=500, most=20_000)
    return lookup(files, problems, "path").map(_unread)


def _is_doubtful(files: pa.Table) -> pa.ChunkedArray:
    """Pipes, devices and broken links all have the size 0."""
    is_odd_size = pc.or_(pc.equal(files["size"], 0), pc.greater(files["size"], LARGEST_FILE))
    return pc.and_(files["path"].is_valid(), pc.or_(is_odd_size, pc.invert(ends_with(files["id"], IMAGE_ENDINGS))))


def _checked(root: Location, files: pa.Table) -> pa.Table:
    def problem(file: tuple[bytes, int]) -> str | None:
        path, size = file
        try:
            with (root / os.fsdecode(path)).open() as content:
                head = content.read(HEAD_BYTES)
        except OSError as error:
            return unreadable(error)
        if not image_format(head):
            return examine(head)[1]
        return TOO_LARGE if size > LARGEST_FILE else None

    problems = fetched(root, problem, zip(files["path"].to_pylist(), files["size"].to_pylist(), strict=True))
    return pa.table({"path": files["path"], "problem": pa.array(problems, pa.string())})


def _unread(files: pa.Table) -> pa.Table:
    states = hashing.lines_of(files.select(_STATE)).fill_null(b"").to_numpy(zero_copy_only=False)
    new = {
        "offset": pa.nulls(len(files), pa.int64()),
        "digest": pa.nulls(len(files), hashing.DIGEST),
        "signature": pa.array(map(xxhash.xxh3_128_digest, states), hashing.DIGEST, size=len(states)),
    }
    others = [name for name in files.column_names if name not in (*ITEM.names, *_STATE)]
    return with_columns(files, new).select([*ITEM.names, *others])


def with_digests(items: Rows, reader: Reader) -> Rows:
    """Reads good items without decoding them. Each gets its `digest`, or else a `problem`."""

    def step(table: pa.Table) -> pa.Table:
        found = [(None, str(data)) if isinstance(data, BadImage) else examine(data) for data in reader.read(table)]
        digests = pa.array([digest for digest, _ in found], hashing.DIGEST)
        return with_columns(table, {"digest": digests, "problem": pa.array([why for _, why in found], pa.string())})

    def is_unread(table: pa.Table) -> pa.ChunkedArray:
        return table["digest"].is_null()

    return items.unless(is_unread).plus(
        items.where(is_unread).in_tasks("Checking files", step, fewest=500, most=20_000)
    )
