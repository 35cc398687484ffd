"""`prepare` on large and growing sources.

python -m benchmarks.growing scale parquet | scale links | update PHOTOS | cores [PHOTOS]
"""

from __future__ import annotations

import io
import multiprocessing
import os
import shutil
import sys
import tarfile
import zipfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import pandas as pd

import sparkml
from benchmarks.common import local_spark, peak_memory, scratch, timed
from benchmarks.sources import Originals, copies, fashion_files, photo_files, write_files

RUNS = 3


def in_new_process(action: Callable[..., Any], *arguments: Any) -> Any:
    """It has its own Spark session, and its own peak of memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(action, *arguments).result()


def _prepare_once(source: Path) -> tuple[float, dict[str, int]]:
    local_spark()
    sparkml.prepare("warm-up", "dataset-warm-up", overwrite=True)
    with peak_memory() as peaks:
        seconds = timed(sparkml.prepare, source, "dataset")
    return seconds, peaks


def _add_parquet(originals: Originals, numbers: range) -> None:
    """Files of 50,000 images, with a path and a label for each."""
    for start in numbers[::50_000]:
        rows = pd.DataFrame(copies(originals, range(start, start + 50_000), "png"), columns=["path", "image"])
        rows.assign(label=rows["path"].str[0]).to_parquet(f"images/{start:07}.parquet")


def _add_links(originals: Originals, numbers: range) -> None:
    """Loose files. They are hard links, so that all fit in memory, and so nearly every image has many twins."""
    for number in numbers:
        first = number % len(originals)
        label, data = originals[first]
        if number == first:
            Path("images", label).mkdir(exist_ok=True)
            Path(f"images/{label}/{number}.png").write_bytes(data)
        else:
            os.link(f"images/{label}/{first}.png", f"images/{label}/{number}.png")


def scale(kind: str) -> None:
    """Small PNG images, so that all but the pixels weighs as much as it can."""
    originals, source, written, first = fashion_files(), Path("images"), 0, None
    write_files(Path("warm-up"), originals, range(2000), "png")
    source.mkdir()
    for count in (100_000, 500_000, 5_000_000):
        {"parquet": _add_parquet, "links": _add_links}[kind](originals, range(written, count))
        written = count
        os.sync()
        seconds, peaks = in_new_process(_prepare_once, source)
        first = first or (count, peaks["driver"])
        further = (peaks["driver"] - first[1]) * 1e6 / max(1, count - first[0])
        print(
            f"{count:,} images: {seconds:.1f} s, {seconds / count * 1e6:.1f} microseconds each, peak MB {peaks}, "
            f"{further:.1f} bytes of the driver for each further image",
            flush=True,
        )
        shutil.rmtree("dataset")


def update(folder: str) -> None:
    """Adding 1% to 100,000 photos, against preparing them all."""
    originals, count = photo_files(Path(folder)), 100_000
    local_spark()
    sparkml.prepare(write_files(Path("warm-up"), originals, range(500), "jpeg"), "dataset-warm-up")
    source = write_files(Path("images"), originals, range(count), "jpeg")
    os.sync()
    whole, updates = timed(sparkml.prepare, source, "dataset"), []
    for start in range(count, count + RUNS * 1000, 1000):
        write_files(source, originals, range(start, start + 1000), "jpeg")
        updates.append(timed(sparkml.prepare, source, "dataset", update=True))
    print(
        f"all: {whole:.1f} s; 1% more: {', '.join(f'{each:.2f} s' for each in updates)}: {whole / median(updates):.1f}x"
    )


def _write_containers(files: list[tuple[str, bytes]]) -> list[str]:
    with tarfile.open("all.tar", "w") as tar, zipfile.ZipFile("all.zip", "w", zipfile.ZIP_DEFLATED) as packed:
        for path, data in files:
            header = tarfile.TarInfo(path)
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
            packed.writestr(path, data)
    rows = pd.DataFrame([(data, path.partition("/")[0]) for path, data in files], columns=["image", "label"])
    rows.to_parquet("all.parquet")  # in one row group, which is the hardest to share
    return ["all.tar", "all.zip", "all.parquet"]


def _on_cores(cores: int, sources: list[str]) -> list[float]:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])  # the JVM and its workers inherit it
    local_spark(f"local[{cores}]")
    sparkml.prepare("warm-up", "dataset", overwrite=True)
    return [median(timed(sparkml.prepare, each, "dataset", overwrite=True) for _ in range(RUNS)) for each in sources]


def cores(folder: str | None = None) -> None:
    """One large file on two cores, against one. It holds photos, or without a folder small PNG files."""
    originals, count, ending = (
        (photo_files(Path(folder)), 5000, "jpeg") if folder else (fashion_files(), 100_000, "png")
    )
    write_files(Path("warm-up"), originals, range(500), ending)
    sources = _write_containers(list(copies(originals, range(count), ending)))
    for source, one, two in zip(sources, *(in_new_process(_on_cores, each, sources) for each in (1, 2)), strict=True):
        size = f"{os.path.getsize(source) / 1e6:,.0f} MB"
        print(f"{source}, {size}: {one:.2f} s on one core, {two:.2f} s on two: {one / two:.2f}x")


if __name__ == "__main__":
    work, *given = sys.argv[1], *(os.path.abspath(each) if os.path.isdir(each) else each for each in sys.argv[2:])
    sys.path.insert(0, os.getcwd())  # the new processes start in the scratch folder
    with scratch():
        {"scale": scale, "update": update, "cores": cores}[work](*given)
