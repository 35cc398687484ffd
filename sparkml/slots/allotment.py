"""In a Spark task: the GPUs, cores and memory that it holds, as an environment for the processes that it starts."""

from __future__ import annotations

import os
import platform
from typing import NamedTuple

from sparkml import resources
from sparkml.errors import SparkMLError
from sparkml.slots import gpus
from sparkml.slots.layout import Layout

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")


class Allotment(NamedTuple):
    gpus: list[str]
    memory: int
    environment: dict[str, str]


def allot(layout: Layout, number: int, memory_limit: int | None = None) -> Allotment:
    """`number` picks the cards, where sparkml deals them."""
    addresses = layout.dealt[number] if layout.dealt else gpus.assigned_by_spark() if layout.gpus else []
    if layout.gpus and not addresses:
        raise SparkMLError("Spark gave a slot no GPU. Set spark.task.resource.gpu.amount, or pass gpus=0.")
    share = layout.memory_share or min(1, layout.cores / resources.cores())
    memory = layout.memory or int(resources.memory() * 0.85 * share)
    environment = {
        "TF_CPP_MIN_LOG_LEVEL": "1" if addresses else "3",  # without a GPU, it logs the lack of CUDA as an error
        # TensorFlow turns oneDNN on for some Intel processors alone. It is as much of a gain on AMD's.
        **({"TF_ENABLE_ONEDNN_OPTS": "1"} if platform.machine() == "x86_64" and not addresses else {}),
        resources.CACHE_VARIABLE: str(resources.cache_folder()),  # a trial has a TMPDIR of its own
        **os.environ,
        **gpus.environment(addresses, layout.gpus),
        **dict.fromkeys((*_THREAD_VARIABLES, resources.CORES_VARIABLE), str(layout.cores)),
        resources.MEMORY_VARIABLE: str(memory_limit or memory),
    }
    return Allotment(addresses, memory, environment)
