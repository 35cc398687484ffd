"""Labels that are somewhere else in an image's path than its top folder, and the doubt that they may be."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from sparkml.errors import SparkMLError, some
from sparkml.labels import CLASS
from sparkml.logs import log
from sparkml.preprocess.items import IDENTITY, Listing, with_labels
from sparkml.preprocess.options import LABEL_PLACES
from sparkml.preprocess.rows import Rows, has

_SAMPLE = 2000  # from each part
_COUNTER = re.compile(r"(?i)(part|batch|shard|chunk|fold|set|images?|imgs?|data|dir|folder|zip)[-_ ]?\d+")
_NO_CLASSES = {"img", "image", "images", "dsc", "dscn", "dscf", "pxl", "photo", "frame", "screenshot", "scan", "pic"}


def _found(pattern: str, items: pa.Table) -> pa.Array:
    search = re.compile(pattern).search
    return pa.array([((found := search(name)) and found[1]) or None for name in items["id"].to_pylist()], pa.string())


def labelled_by(listing: Listing, place: str) -> Listing:
    """The listing with the labels that the option `label_from` finds in its ids. It raises a SparkMLError for none."""
    pattern = LABEL_PLACES.get(place, place) or r"^([^/]+)/"
    items = listing.items.with_column("label", partial(_found, pattern)).stored()
    if IDENTITY in items.names or not items.count(has("label")):
        example = items.head(1)["id"][0].as_py()
        raise SparkMLError(f"label_from={place!r} finds no label in the images' paths, such as {example}.")
    return with_labels(replace(listing, items=items), CLASS, "label_from finds no label in its path")


def doubt_file_names(items: Rows) -> None:
    """Warns if images without labels have names such as `cat.1.jpg` and `dog.1.jpg`."""

    def prefixes(table: pa.Table) -> list[str | None]:
        sample = table.take(pa.array(range(0, len(table), 1 + len(table) // _SAMPLE), pa.int64()))
        return _found(LABEL_PLACES["file_name"] or "", sample).to_pylist()

    counts = Counter(name for answer in items.ask(prefixes) for name in answer)
    names = [name for name in counts if name and name.lower() not in _NO_CLASSES and not re.search(r"\d\d", name)]
    if len(names) > 1 and sum(counts[name] for name in names) >= max(0.9 * counts.total(), 2 * len(names)):
        log.warning(
            f"The images have no labels, but their file names seem to hold some: {some(sorted(names))}. To use those, "
            'pass label_from="file_name".'
        )


def filed_by_letter(labels: pa.ChunkedArray, below: pa.ChunkedArray) -> bool:
    """Whether each top folder is a letter, in which the folders start with that letter, as in `a/abbey`."""
    if labels.null_count or below.null_count or pc.max(pc.utf8_length(labels)).as_py() != 1:
        return False
    pairs = set(zip(labels.to_pylist(), below.to_pylist(), strict=True))
    return all(re.fullmatch(r"[^\W\d]{3}\D*", name) and name[0].lower() == letter.lower() for letter, name in pairs)


def doubt_folders(labels: pa.ChunkedArray, below: pa.ChunkedArray, counts: pa.ChunkedArray) -> None:
    """Warns if the top folders look like no classes. Each row is a folder: its label, the next name, its images."""
    sizes: Counter[str] = Counter()
    for label, count in zip(labels.to_pylist(), counts.to_pylist(), strict=True):
        sizes[label] += count
    names = sorted(filter(None, sizes))
    if len(names) < 2:
        return
    deeper = below.drop_null().unique().to_pylist()
    pairs = len(pa.table({"label": labels, "below": below}).group_by(["label", "below"]).aggregate([]))
    are_words = not below.null_count and not any(re.search(r"\d", name) for name in deeper)
    are_padded = all(name.isdigit() and len(name) == len(names[0]) > 3 for name in names) and int(names[0]) <= 1
    are_hex = len(names) > 100 and all(re.fullmatch("[0-9a-f]{2}", name) for name in names)
    if are_words and pairs == len(deeper) >= 1.5 * len(names):
        log.warning(
            f"The top folders are taken for the classes: {some(names)}. If the deeper folders are meant, such as "
            f'{some(sorted(deeper), 3)}, pass label_from="last_folder". If not, "top_folder" ends this warning.'
        )
    elif (
        are_hex
        or all(map(_COUNTER.fullmatch, names))
        or (are_padded and len({sizes[name] for name in names[:-1]}) == 1)
    ):
        log.warning(
            f"The class folders look like an index, and not like classes: {some(names)}. If the labels are in a table, "
            'give that as the source. If they are deeper in the paths, pass label_from="last_folder" or "file_name".'
        )
