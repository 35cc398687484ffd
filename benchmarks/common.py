"""What the benchmarks share: a Spark session, a scratch folder, a stopwatch and a memory gauge."""

from __future__ import annotations

import gzip
import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from sparkml.spark.startup import quick_jvm

FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
logging.getLogger("sparkml").setLevel(logging.WARNING)


def local_spark(master: str = "local[2]") -> Any:
    from pyspark.sql import SparkSession

    settings = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false", "spark.log.level": "OFF"}
    with quick_jvm():  # as in a session that sparkml starts
        return SparkSession.builder.master(master).config(map=settings).getOrCreate()


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="sparkml-bench-") as folder, chdir(folder):
        yield Path(folder)


def timed(action: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    started = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - started


@contextmanager
def peak_memory() -> Iterator[dict[str, int]]:
    """The largest resident size, in MB, of this process and of any Python process below it."""
    peaks, done, me = {"driver": 0, "task": 0}, threading.Event(), psutil.Process(os.getpid())

    def watch() -> None:
        while not done.wait(0.25):
            for process in (me, *me.children(recursive=True)):
                with suppress(psutil.Error):
                    if process.name() != "java":
                        key = "driver" if process is me else "task"
                        peaks[key] = max(peaks[key], process.memory_info().rss // 10**6)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peaks
    finally:
        done.set()


def fashion() -> tuple[np.ndarray, np.ndarray]:
    """Its 60,000 training images and their labels."""
    images, labels = (
        np.frombuffer(gzip.decompress((FASHION / f"train-{name}-ubyte.gz").read_bytes()), np.uint8, offset=head)
        for name, head in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 28, 28), labels
