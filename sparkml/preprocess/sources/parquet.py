"""Parquet files, with a column of images or of paths."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate

import pyarrow as pa
from pyarrow import parquet

from sparkml.errors import SparkMLError
from sparkml.preprocess.items import Listing
from sparkml.preprocess.options import DatasetOptions
from sparkml.preprocess.sources import columnar, table_logs
from sparkml.preprocess.tree import Share, Tree
from sparkml.preprocess.workspace import Workspace

ENDINGS = (".parquet", ".pq")


def read(tree: Tree, options: DatasetOptions, workspace: Workspace) -> Listing | None:
    """The `FileReader` for Parquet files that hold images, or their paths."""
    files = tree.containers(ENDINGS, lambda head: head.startswith(b"PAR1"))
    if not len(files) or _describe_others(tree, files):
        return None
    return columnar.listing_of(tree, table_logs.live_files(tree, files), FORMAT, options)


def _describe_others(tree: Tree, files: pa.Table) -> bool:
    """Downloaders such as img2dataset leave a Parquet file beside each shard of images, with the same name."""
    shards = tree.ending(".tar", ".tfrecord").collect()["id"].to_pylist()
    stems = {name.rpartition(".")[0] for name in files["id"].to_pylist()}
    return bool(shards) and stems <= {name.rpartition(".")[0] for name in shards}


def _batches(share: Share, at_once: int) -> Iterator[tuple[int, pa.RecordBatch]]:
    """A share may begin inside a row group, since pandas writes just one."""
    with share.path.open() as stored:
        try:
            file = parquet.ParquetFile(stored, buffer_size=1 << 20, pre_buffer=False)  # a row group may be gigabytes
            rows = share.among(file.metadata.num_rows)
            sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
            groups = [range(end - size, end) for end, size in zip(accumulate(sizes), sizes, strict=True)]
            wanted = [at for at, group in enumerate(groups) if group.start < rows.stop and rows.start < group.stop]
            end = groups[wanted[0]].start if wanted else 0
            for batch in file.iter_batches(at_once, wanted, use_threads=False) if wanted else ():
                start, end = end, end + len(batch)
                if start >= rows.stop:
                    return
                if end > rows.start:
                    batch = batch.replace_schema_metadata(file.schema_arrow.metadata)
                    yield max(start, rows.start), batch[max(0, rows.start - start) : rows.stop - start]
        except (pa.ArrowException, OSError, UnicodeError) as error:
            if isinstance(error, OSError) and not columnar.is_about_content(error):
                raise
            raise SparkMLError(
                f"{share.path} is damaged, or is not Parquet that pyarrow {pa.__version__} can read ({error}). Copy or "
                "write it again."
            ) from None


FORMAT = columnar.Format("Parquet", _batches, can_divide=True)
