"""A dataset's catalog: what an update has to know of each image, without reading it. docs/formats.md describes it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import pyarrow as pa
import xxhash
from pyarrow import parquet

from sparkml.dataset.manifest import Manifest
from sparkml.errors import SparkMLError
from sparkml.preprocess.drafts import KNOWN
from sparkml.preprocess.marks import FACTS, GROUP_HASH, LABEL_HASH, label_hashes
from sparkml.preprocess.parts import joined
from sparkml.preprocess.rows import Rows, with_columns
from sparkml.preprocess.workspace import Workspace
from sparkml.storage import Location
from sparkml.tfrecord.files import read_examples
from sparkml.tfrecord.frames import decode_batch

HOME = "home"  # the index of the image's shard, among those of the manifest
ENTRY = pa.schema(
    [("id", pa.string()), *((name, pa.uint64()) for name in (LABEL_HASH, FACTS, GROUP_HASH))]
    + [field for field in KNOWN if field.name != "stored_in"]
)
DEPARTED = pa.schema({"id": pa.string(), "pixels": pa.uint64(), GROUP_HASH: pa.uint64(), "split": pa.string()})
_WAY_OUT = "An update needs it. Restore it from a copy, or prepare the dataset again with overwrite=True."


def to_bytes(items: pa.Table) -> bytes:
    """The catalog file of one shard, whose items have all the columns of ENTRY."""
    sink = pa.BufferOutputStream()
    parquet.write_table(items.select(ENTRY.names).cast(ENTRY), sink, use_dictionary=False, write_statistics=False)
    return sink.getvalue().to_pybytes()


def entries(manifest: Manifest, workspace: Workspace) -> Rows:
    """A row for each image of a dataset, with the columns ENTRY, and with `stored_in`, `split` and HOME."""
    read = partial(_entries_of_shard, workspace.output, manifest)
    return Rows.loaded(workspace, "Reading the catalog", read, [shard.records for shard in manifest.shards])


def _entries_of_shard(folder: Location, manifest: Manifest, index: int) -> pa.Table:
    shard = manifest.shards[index]
    if manifest.catalog is None:
        table = _from_records(folder / shard.name, manifest)
    else:
        name = manifest.catalog[shard.name]
        with _explaining(folder / name):
            data = (folder / name).read()
        if xxhash.xxh3_64_hexdigest(data) != manifest.files[name]["checksum"]:
            raise SparkMLError(f"{folder / name} fails its checksum. {_WAY_OUT}")
        table = parquet.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
    alike = {"stored_in": shard.name, "split": shard.split, HOME: index}
    return with_columns(table, {name: pa.repeat(value, len(table)) for name, value in alike.items()})


def _from_records(path: Location, manifest: Manifest) -> pa.Table:
    """Format version 1 has no catalog. Its records give an image's id, label and pixels, and the rest is null."""
    records = pa.Table.from_batches([decode_batch(list(read_examples(path)), manifest.schema)])
    labels = records["label"] if manifest.kind else records["id"]
    pixels = np.fromiter(map(xxhash.xxh3_64_intdigest, records["image"].to_pylist()), np.uint64, len(records))
    known = pa.table({"id": records["id"], LABEL_HASH: label_hashes(labels, manifest.kind), "pixels": pixels})
    return joined([ENTRY.empty_table(), known])


def departed(manifest: Manifest, workspace: Workspace) -> Rows:
    """The images that updates have taken out, with the columns DEPARTED. One that returns gets its old split."""
    if manifest.departed is None:
        return Rows.of(workspace, DEPARTED.empty_table())
    path = workspace.output / manifest.departed

    def read(group: int) -> pa.Table:
        with _explaining(path), path.open() as file:
            return parquet.ParquetFile(file).read_row_group(group, use_threads=False)

    with _explaining(path), path.open() as file:
        about = parquet.ParquetFile(file).metadata
    sizes = [about.row_group(group).num_rows for group in range(about.num_row_groups)]
    return Rows.loaded(workspace, "Reading the catalog", read, sizes)


@contextmanager
def _explaining(path: Location) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise SparkMLError(f"{path} is missing. {_WAY_OUT}") from None
    except pa.ArrowInvalid as error:
        raise SparkMLError(f"{path} is damaged ({error}). {_WAY_OUT}") from None
