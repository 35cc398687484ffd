"""IDX files, as MNIST and Fashion-MNIST come: pairs of `*images*idx3-ubyte` and `*labels*idx1-ubyte`."""

from __future__ import annotations

import gzip
import math
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

import numpy as np
import pyarrow as pa

from sparkml.errors import SparkMLError, some
from sparkml.labels import CLASS
from sparkml.preprocess import id_paths
from sparkml.preprocess.images import MOST_PIXELS, wrap_pixels
from sparkml.preprocess.items import Listing, Spool, reasons
from sparkml.preprocess.options import DatasetOptions
from sparkml.preprocess.tree import Share, Tree
from sparkml.preprocess.workspace import Workspace
from sparkml.storage import Location

_LARGEST_READ = 2**30  # more than the largest image, and than the labels of any file


def read(tree: Tree, options: DatasetOptions, workspace: Workspace) -> Listing | None:
    """The `FileReader` for IDX files of images, each with its file of labels beside it."""
    found = tree.ending("idx3-ubyte", "idx4-ubyte").collect()
    if not len(found):
        return None
    # A folder may hold a file both as it was downloaded and unpacked.
    rows = {name.removesuffix(".gz"): row for row, name in enumerate(found["id"].to_pylist())}
    files = found.take(list(rows.values()))
    splits = id_paths.splits_of_files(list(rows))
    _require_one_set(tree, list(rows))
    labels = [_labels_beside(tree.location(path)) for path in files["path"].to_pylist()]
    items = tree.read_shares("Reading IDX files", tree.whole_files(files), partial(_spool, splits))
    used = [*files["id"].to_pylist(), *(path.path.removeprefix(f"{tree.root.path}/") for path in labels)]
    unused = reasons(tree.without(used), "not one of the IDX files that were read")
    return Listing(items, label_kind=CLASS, left_out=(unused,), layout="IDX files")


def _require_one_set(tree: Tree, names: list[str]) -> None:
    """The same label means another class in each set. Their names differ in more than a split or a number."""
    sets = {re.sub(r"(?i)t10k|train(ing)?|test(ing)?|val(id(ation)?)?|\d+|images.*$", "", name): name for name in names}
    if len(sets) > 1:
        raise SparkMLError(
            f"{tree.root} holds several sets of IDX files, whose labels mean different things: {some(sets.values())}. "
            "Give one file of images as the source, or put the files of one set in a folder of their own."
        )


def _labels_beside(images: Location) -> Location:
    name = re.sub(r"idx[34]", "idx1", images.name.removesuffix(".gz").replace("images", "labels"))
    for path in (images.parent / f"{name}.gz", images.parent / name):
        if path.exists():
            return path
    raise SparkMLError(f"{images} has no labels beside it. Put {name} in the same folder, gzipped or not.")


@contextmanager
def _opened(path: Location, ranks: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Any]]:
    """The array's shape, and a function that reads exactly so many more of its bytes."""
    with path.open() as stored:
        zipped = stored.read(2) == b"\x1f\x8b"
        stored.seek(0)
        file: IO[bytes] | gzip.GzipFile = gzip.GzipFile(fileobj=stored) if zipped else stored

        def take(count: int) -> bytes:
            data = file.read(min(count, _LARGEST_READ))  # a damaged header may claim gigabytes
            if len(data) < count:
                raise EOFError("it is cut short" if len(data) < _LARGEST_READ else "its header claims too much")
            return data

        try:
            magic = take(4)
            if magic[:3] != b"\0\0\x08" or magic[3] not in ranks:
                raise SparkMLError(f"{path} is not an IDX file of bytes: it starts {magic.hex(' ')}.")
            yield struct.unpack(f">{magic[3]}I", take(4 * magic[3])), take
            if file.read(1):  # this also checks gzip's checksum
                raise EOFError("it is longer than its header says")
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise SparkMLError(f"{path} is damaged ({error}). Download it again.") from None


def _spool(splits: list[str | None], share: Share) -> pa.Table:
    images, labels_path = share.path, _labels_beside(share.path)
    with _opened(labels_path, (1,)) as ((labelled,), take):
        labels = np.frombuffer(take(labelled), np.uint8)
    with _opened(images, (3, 4)) as ((count, *sides), take), Spool(share.temporary) as spool:
        shape = (*sides, 1)[:3]
        if count != labelled:
            raise SparkMLError(f"{images} has {count:,} images, but {labels_path.name} has {labelled:,} labels.")
        if not 0 < math.prod(shape) <= MOST_PIXELS or shape[2] > 4:
            raise SparkMLError(f"{images} does not hold images: each entry has the shape {tuple(sides)}.")
        for _ in range(count):
            pixels = np.frombuffer(take(math.prod(shape)), np.uint8).reshape(shape)
            spool.add(None, wrap_pixels(pixels))
    items = spool.items().append_column("label", pa.array(labels).cast(pa.string()))
    return id_paths.from_file(items, share.name.removesuffix(".gz"), splits[share.file])
