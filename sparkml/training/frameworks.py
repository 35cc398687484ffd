"""Gives a trial's libraries its seed, its threads and its share of a GPU, before they have run anything."""

from __future__ import annotations

import os
import random
from typing import Any

import wrapt

from sparkml import resources
from sparkml.cluster.gpus import LIMIT_VARIABLE


def gpu_limit_megabytes() -> int | None:
    return int(os.environ[LIMIT_VARIABLE]) if LIMIT_VARIABLE in os.environ else None


def inter_op_threads() -> int:
    return min(2, resources.cores())


def configure(seed: int) -> None:
    """A library that is not loaded yet is configured when the trainer imports it."""
    wrapt.register_post_import_hook(_configure_tensorflow, "tensorflow")
    seed_libraries(seed)


def seed_libraries(seed: int) -> None:
    """Forked children start with their template's random state. Keras draws its seeds from Python's."""
    random.seed(seed)
    wrapt.register_post_import_hook(lambda numpy: numpy.random.seed(seed), "numpy")
    wrapt.register_post_import_hook(lambda tf: tf.random.set_seed(seed), "tensorflow")
    wrapt.register_post_import_hook(lambda torch: torch.manual_seed(seed), "torch")


def _configure_tensorflow(tf: Any) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(resources.cores())
    tf.config.threading.set_inter_op_parallelism_threads(inter_op_threads())
    if os.environ.get("CUDA_VISIBLE_DEVICES"):
        limit = gpu_limit_megabytes()
        for card in tf.config.list_physical_devices("GPU"):
            if limit:  # TensorFlow refuses both at once, but TF_FORCE_GPU_ALLOW_GROWTH gives growth under the limit
                tf.config.set_logical_device_configuration(card, [tf.config.LogicalDeviceConfiguration(limit)])
            else:
                tf.config.experimental.set_memory_growth(card, True)
