"""`prepare` beside its peers: python -m benchmarks.prepare small | photos PHOTOS | camera PHOTOS | few PHOTOS"""

from __future__ import annotations

import io
import os
import shutil
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from PIL import Image, ImageOps

import sparkml
from benchmarks.common import local_spark, scratch, timed
from benchmarks.sources import Originals, camera_files, fashion_files, photo_files, write_files
from sparkml.dataset import arrays, pixels
from sparkml.handles import inside
from sparkml.preprocess.profiles import in_srgb

RUNS = 3


def usual_recipe(spark: Any, source: Path, output: Path, size: int, kind: str) -> None:
    """It neither shuffles nor splits, and looks for no duplicates, all of which is to its advantage."""
    output.mkdir()
    classes = sorted(folder.name for folder in source.iterdir())

    def write(index: int, rows: Iterator[Any]) -> Iterator[int]:
        import tensorflow as tf

        with tf.io.TFRecordWriter(f"{output}/{index}.tfrecords") as writer:
            for row in rows:
                image, buffer = Image.open(io.BytesIO(row.content)), io.BytesIO()
                ImageOps.fit(image.convert("RGB" if kind == "JPEG" else "L"), (size, size)).save(
                    buffer, kind, quality=90
                )
                record = tf.train.Example()
                record.features.feature["image"].bytes_list.value.append(buffer.getvalue())
                record.features.feature["label"].int64_list.value.append(classes.index(row.path.split("/")[-2]))
                writer.write(record.SerializeToString())
        yield index

    files = spark.read.format("binaryFile").option("recursiveFileLookup", "true").load(str(source))
    files.select("path", "content").coalesce(8).rdd.mapPartitionsWithIndex(write).collect()


def with_daft(source: Path, output: Path, size: int, kind: str) -> None:
    """Daft's own runner, on all cores. It stretches where the others crop, and writes Parquet."""
    os.environ.update(DAFT_ANALYTICS_ENABLED="0", DO_NOT_TRACK="true", DAFT_RUNNER="native", DAFT_PROGRESS_BAR="0")
    import daft
    from daft import functions

    image = functions.decode_image(functions.download(daft.col("path")), mode="RGB" if kind == "JPEG" else "L")
    stored = functions.encode_image(functions.resize(image, size, size), kind)
    daft.from_glob_path(f"{source}/*/*").select("path", stored.alias("image")).write_parquet(str(output))


def compare(originals: Originals, count: int, size: int, kind: str) -> sparkml.Dataset:
    """Each has run once before, so none pays for its start or its imports. The times are medians.

    The recipe goes last. It leaves TensorFlow in Spark's workers, whose collection of garbage after each task is then
    slow, and `prepare` never loads that.
    """
    spark, here = local_spark(), Path.cwd()
    warm_up = write_files(here / "warm-up", originals, range(count // 20), kind.lower())
    source = write_files(here / "images", originals, range(count), kind.lower())
    sides: dict[str, Any] = {"sparkml": lambda images, output: sparkml.prepare(images, output, size=size)}
    if find_spec("daft"):
        sides["Daft"] = lambda images, output: with_daft(images, output, size, kind)
    sides["the usual recipe"] = lambda images, output: usual_recipe(spark, images, output, size, kind)
    seconds = {}
    for name, run in sides.items():
        times = []
        for images in (warm_up, *[source] * RUNS):
            shutil.rmtree(here / name, ignore_errors=True)
            times.append(timed(run, images, here / name))
        seconds[name] = median(times[1:])
        rates = ", ".join(f"{count / each:,.0f}/s" for each in times[1:])
        print(f"{name}: {rates}; it takes {seconds[name] / seconds['sparkml']:.2f}x sparkml's time", flush=True)
    return sparkml.open_dataset("sparkml")


def photos(folder: Path) -> None:
    large = photo_files(folder)
    data = compare(large, 20_000, 224, "JPEG")
    ratios = []
    for record in arrays.features(inside(data).folder, inside(data).manifest.shards[0]):
        original = Image.open(Path("images", record["id"].bytes_list.value[0].decode()))
        original = Image.fromarray(in_srgb(np.asarray(original.convert("RGB")), original.info.get("icc_profile")))
        exact = np.asarray(ImageOps.fit(original, (224, 224), Image.Resampling.LANCZOS), float)
        stored = pixels.decode(record["image"].bytes_list.value[0], "jpeg", data.shape)
        ratios.append(10 * np.log10(255**2 / np.mean((exact - stored) ** 2)))
    print(f"median PSNR against Lanczos {np.median(ratios):.1f} dB, from {len(large)} distinct photos")


def few(folder: Path) -> None:
    """A whole call for 500 photos: the first in its session, and later ones. Compare two checkouts with it."""
    source = write_files(Path("images"), photo_files(folder), range(500), "jpeg")
    first, *later = (timed(sparkml.prepare, source, f"dataset-{run}") for run in range(16))
    print(f"first call, with Spark's start: {first:.2f} s; later calls: {median(later):.3f} s")


if __name__ == "__main__":
    work, *folders = sys.argv[1], *(Path(each).absolute() for each in sys.argv[2:])
    works = {
        "small": lambda: compare(fashion_files(), 60_000, 28, "PNG"),
        "photos": photos,
        "camera": lambda folder: compare(camera_files(folder), 200, 224, "JPEG"),
        "few": few,
    }
    with scratch():
        works[work](*folders)
