"""`prepare` beside the usual recipe: python -m benchmarks.prepare photos PHOTOS | small | scale"""

from __future__ import annotations

import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

import sparkml
from benchmarks.common import fashion, local_spark, peak_memory, scratch, timed
from sparkml.dataset import arrays, pixels
from sparkml.handles import inside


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


def write_files(folder: Path, originals: list[tuple[str, bytes]], count: int, ending: str) -> Path:
    """Each copy has its number after the image's end, so that no two files are identical."""
    for label in {label for label, _ in originals}:
        (folder / label).mkdir(parents=True)
    for number in range(count):
        label, data = originals[number % len(originals)]
        (folder / label / f"{number}.{ending}").write_bytes(data + str(number).encode())
    return folder


def compare(originals: list[tuple[str, bytes]], count: int, size: int, kind: str) -> sparkml.Dataset:
    """Both have run once before, so neither pays for Spark's start or for its imports.

    The recipe goes last. It leaves TensorFlow in Spark's workers, whose collection of garbage after each task is then
    slow, and `prepare` never loads that.
    """
    spark, here = local_spark(), Path.cwd()
    sizes = {"warm-up": 2000, "images": count}
    sources = [write_files(here / name, originals, files, kind.lower()) for name, files in sizes.items()]
    _, ours = (timed(sparkml.prepare, each, f"{each}-ours", size=size) for each in sources)
    _, theirs = (timed(usual_recipe, spark, each, Path(f"{each}-theirs"), size, kind) for each in sources)
    print(f"usual recipe {count / theirs:,.0f}/s, sparkml {count / ours:,.0f}/s: {theirs / ours:.2f}x")
    return sparkml.open_dataset("images-ours")


def photos(folder: Path) -> None:
    large = [path for path in sorted(folder.glob("*/*.jpg")) if np.prod(Image.open(path).size) >= 500 * 330]
    data = compare([(path.parent.name, path.read_bytes()) for path in large], 20_000, 224, "JPEG")
    ratios = []
    for record in arrays.features(inside(data).folder, inside(data).manifest.shards[0]):
        original = Image.open(Path("images", record["id"].bytes_list.value[0].decode())).convert("RGB")
        exact = np.asarray(ImageOps.fit(original, (224, 224), Image.Resampling.LANCZOS), float)
        stored = pixels.decode(record["image"].bytes_list.value[0], "jpeg", data.shape)
        ratios.append(10 * np.log10(255**2 / np.mean((exact - stored) ** 2)))
    print(f"median PSNR against Lanczos {np.median(ratios):.1f} dB, from {len(large)} distinct photos")


def fashion_files() -> list[tuple[str, bytes]]:
    return [(str(label), pixels.encode(image[:, :, None], "png")) for image, label in zip(*fashion(), strict=True)]


def scale() -> None:
    originals = fashion_files()
    local_spark()
    for count in (2000, 60_000, 600_000):
        source = write_files(Path(f"images-{count}"), originals, count, "png")
        with peak_memory() as peaks:
            seconds = timed(sparkml.prepare, source, f"dataset-{count}")
        print(f"{count:,} files: {seconds:.1f} s, peak MB {peaks}")


if __name__ == "__main__":
    work, *folders = sys.argv[1], *(Path(each).absolute() for each in sys.argv[2:])
    with scratch():
        {"photos": photos, "small": lambda: compare(fashion_files(), 60_000, 28, "PNG"), "scale": scale}[work](*folders)
