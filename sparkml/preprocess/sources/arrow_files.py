"""Arrow files, as Hugging Face's `save_to_disk` and Feather write them, with a column of images or of paths."""

from __future__ import annotations

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from sparkml.errors import SparkMLError
from sparkml.preprocess.items import Listing
from sparkml.preprocess.options import DatasetOptions
from sparkml.preprocess.sources import columnar
from sparkml.preprocess.tree import Share, Tree
from sparkml.preprocess.workspace import Workspace

_MAGIC = b"ARROW1"  # of a file with an index. Hugging Face writes streams, which have neither.


def read(tree: Tree, options: DatasetOptions, workspace: Workspace) -> Listing | None:
    """The `FileReader` for Arrow files."""
    files = tree.containers((".arrow", ".arrows", ".feather"), lambda head: head.startswith(_MAGIC))
    if not tree.is_file:  # Hugging Face keeps the results of `map` and `filter` beside the data
        files = files.filter(pc.invert(pc.match_substring_regex(files["id"], r"(^|/)cache-[^/]*$")))
    return (
        columnar.listing_of(tree, files, columnar.Format("Arrow", _batches, can_divide=False), options)
        if len(files)
        else None
    )


def _batches(share: Share, at_once: int) -> Iterator[tuple[int, pa.RecordBatch]]:
    with share.path.open() as file:
        has_index, first = file.read(len(_MAGIC)) == _MAGIC, 0
        file.seek(0)
        try:
            reader = (pa.ipc.open_file if has_index else pa.ipc.open_stream)(file)
            for batch in map(reader.get_batch, range(reader.num_record_batches)) if has_index else reader:
                batch.validate(full=True)  # unlike Parquet's, this reader trusts the file
                yield from ((first + start, batch[start : start + at_once]) for start in range(0, len(batch), at_once))
                first += len(batch)
        except (pa.ArrowException, OSError, UnicodeError, MemoryError, OverflowError) as error:
            if isinstance(error, OSError) and not columnar.is_about_content(error):
                raise
            raise SparkMLError(f"{share.path} is damaged, or is not Arrow ({error}). Copy or write it again.") from None
