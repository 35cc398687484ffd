"""Seeded sources that mix all that bears on splits and order. It uses only what the first release has too."""

import io
import tarfile

import numpy as np
import pandas as pd
import xxhash

from tests.helpers import encoded, picture, put, records


def _images(random, count):
    """Some are twins, and one starts like an image and cannot be decoded."""
    images = [encoded(picture(0, int(number))) for number in random.integers(0, count * 3, count)]
    images[7] = images[7][:60]
    return images


def folders(random, count):
    for number, image in enumerate(_images(random, count)):
        put(f"in/c{random.integers(4) ** 2 // 3}/p{random.integers(count // 4)}/{number}.png", image)
    put("in/c0/page.jpg", "<html>")
    put("in/only junk/page.jpg", "<html>")
    return "in", {"seed": 5}


def grouped_folders(random, count):
    return folders(random, count)[0], {"group_by": "folder", "splits": {"train": 0.5, "a": 0.3, "test": 0.2}}


def own_splits(random, count):
    for number, image in enumerate(_images(random, count)):
        put(f"in/{random.choice(['Train', 'Train', 'test'])}/{random.integers(3)}/{number}.png", image)
    return "in", {}


def _table(random, count, labels):
    for number, image in enumerate(_images(random, count)):
        put(f"in/files/{number}.png", image)
    sites = [f"s{site}" if site % 5 else None for site in random.integers(0, count // 3, count)]
    splits = random.choice(["train", "", "", "val"], count)
    rows = {"file": [f"{number}.png" for number in range(count)], "label": labels, "site": sites, "split": splits}
    pd.DataFrame(rows).to_csv("in/labels.csv", index=False)
    return "in/labels.csv"


def tags_in_groups(random, count):
    tags = ["|".join(random.choice(list("aaaabbcde"), random.integers(4))) for _ in range(count)]
    return _table(random, count, tags), {"group_by": "site"}


def numbers(random, count):
    return _table(random, count, random.normal(size=count).round(1)), {}


def rows_without_ids(random, count):
    rows = {"image": _images(random, count), "label": random.integers(0, 30, count), "n": random.integers(0, 3, count)}
    pd.DataFrame(rows).to_parquet("rows.parquet", row_group_size=40)
    return "rows.parquet", {}


def webdataset(random, count):
    with tarfile.open("all.tar", "w") as archive:
        for number, image in enumerate(_images(random, count)):
            for ending, data in {"png": image, "cls": b"%d" % random.integers(3), "json": b'{"w": 1.5}'}.items():
                header = tarfile.TarInfo(f"{number}.{ending}")
                header.size = len(data)
                archive.addfile(header, io.BytesIO(data))
    return "all.tar", {}


MIXTURES = (folders, grouped_folders, own_splits, tags_in_groups, numbers, rows_without_ids, webdataset)


def written(mixture, count=120, seed=0):
    """A source, and the options to prepare it with."""
    source, options = mixture(np.random.default_rng(seed), count)
    return source, options | {"max_rejected": 0.2}


def digest_of(data):
    """Of every record in its order, with its split; of the sizes of the shards; and of the duplicates."""
    rows = [(name, sorted(row.items())) for name, row in records(data).items()]
    sizes = [shard.records for shard in data._manifest.shards]
    return xxhash.xxh3_64_hexdigest(repr((data.classes, rows, sizes, data.duplicates.to_csv())).encode())
