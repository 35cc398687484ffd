"""What every reader of files has to do. A new reader needs only a function in WRITERS."""

import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from sparkml.labels import CLASS
from sparkml.preprocess import images, sources
from sparkml.preprocess.items import ITEM, Reader
from sparkml.preprocess.sources import folders, idx, label_tables, packed, parquet, records
from sparkml.storage import locate
from sparkml.tfrecord import example
from sparkml.tfrecord.framing import frame
from tests.helpers import encoded, picture, put, write_idx
from tests.preprocess.helpers import listed

EXAMPLES = [(picture(number % 3, number), number % 3) for number in range(9)]


def write_folders(folder="in"):
    for number, (pixels, label) in enumerate(EXAMPLES):
        put(f"{folder}/{label}/{number}.png", encoded(pixels))


def write_idx_files():
    write_idx("in/images-idx4-ubyte", np.stack([pixels for pixels, _ in EXAMPLES]))
    write_idx("in/labels-idx1-ubyte", np.array([label for _, label in EXAMPLES], np.uint8))


def write_records():
    features = [
        [("image", example.BYTES, [encoded(pixels)]), ("label", example.BYTES, [str(label).encode()])]
        for pixels, label in EXAMPLES
    ]
    put("in/all.tfrecords", b"".join(frame(example.encode(each)) for each in features))


def write_parquet():
    rows = [{"image": encoded(pixels), "label": label} for pixels, label in EXAMPLES]
    put("in/all.parquet", pd.DataFrame(rows).to_parquet())


def write_archive():
    write_folders("loose")
    shutil.make_archive("in/all", "zip", "loose")


def write_label_table():
    for number, (pixels, _) in enumerate(EXAMPLES):
        put(f"in/{number}.png", encoded(pixels))
    put("in/metadata.csv", "file_name,label\n" + "".join(f"{at}.png,{each[1]}\n" for at, each in enumerate(EXAMPLES)))


WRITERS = {
    idx.read: write_idx_files,
    records.read: write_records,
    parquet.read: write_parquet,
    packed.read: write_archive,
    label_tables.read: write_label_table,
    folders.read: write_folders,
}


@pytest.fixture(params=sources.FILE_READERS, ids=lambda reader: reader.__module__.rpartition(".")[2])
def reader(request):
    WRITERS[request.param]()
    put("in/notes.md", "Not an image.")
    return request.param


def test_it_gives_every_image_once_with_its_label_and_accounts_for_other_files(reader):
    listing = listed("in")
    items = listing.items
    assert items.select(ITEM.names).schema == ITEM and len(items["id"].unique()) == len(items)
    assert listing.label_kind is CLASS and items["problem"].null_count == len(items)
    files = Reader(listing.root, locate("out/.unfinished/temporary")).read(items)
    found = zip((images.decode(data).pixels.tobytes() for data in files), items["label"].to_pylist(), strict=True)
    assert Counter(found) == Counter((pixels.tobytes(), str(label)) for pixels, label in EXAMPLES)
    assert "notes.md" in listing.ignored["id"].to_pylist()


def test_no_other_reader_takes_its_files_and_it_gives_the_same_ids_again(reader, monkeypatch):
    first = listed("in").items.select(["id", "digest", "label"])
    monkeypatch.setattr(sources, "FILE_READERS", [reader])
    assert listed("in").items.select(["id", "digest", "label"]) == first


def test_it_leaves_the_labels_out_when_told_to(reader):
    listing = listed("in", label_kind="none")
    assert (listing.label_kind, len(listing.items)) == (None, len(EXAMPLES))
