"""The tf.data pipelines: one that gathers batches from memory, and one that streams shards."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from sparkml import resources
from sparkml.dataset.manifest import Manifest

_SHARDS_AT_ONCE = 8
_SHUFFLE_RECORDS = 10_000


def from_memory(images: np.ndarray, labels: np.ndarray | None, batch_size: int, seed: int | None) -> Any:
    """With a `seed`, every pass is in a new order."""
    count = len(images)
    steps = -(-count // batch_size)
    gather = _gatherer([images] if labels is None else [images, labels])

    def batches(order: Any) -> Any:
        return tf.data.Dataset.range(steps).map(lambda step: gather(order[step * batch_size : (step + 1) * batch_size]))

    def shuffled(draw: Any) -> Any:
        keys = tf.random.stateless_uniform([count], tf.stack([draw, 0]), dtype=tf.float64)
        return batches(tf.argsort(keys))

    if seed is None:
        return _finish(batches(tf.range(count)), steps)
    # Shuffling whole index arrays is several times faster than passing single indices through `shuffle`.
    draws = tf.data.Dataset.random(seed, rerandomize_each_iteration=True).take(1)
    return _finish(draws.flat_map(shuffled), steps)


def _gatherer(arrays: list[np.ndarray]) -> Callable[[Any], Any]:
    eager = tf.executing_eagerly()
    # In an Estimator's graph a constant would be written into every checkpoint, and could not pass 2 GB.
    with tf.device("/CPU:0"):
        tensors = [tf.constant(array) for array in arrays] if eager else []

    def gather(rows: Any) -> Any:
        if eager:
            parts = [tf.gather(tensor, rows) for tensor in tensors]
        else:
            types = [tf.as_dtype(array.dtype) for array in arrays]
            parts = tf.numpy_function(lambda at: [array[at] for array in arrays], [rows], types, stateful=False)
            parts = tf.nest.flatten(parts)
            for part, array in zip(parts, arrays, strict=True):
                part.set_shape((None, *array.shape[1:]))
        return tuple(parts) if len(parts) > 1 else parts[0]

    return tf.autograph.experimental.do_not_convert(gather)


def from_shards(paths: list[str], manifest: Manifest, count: int, batch_size: int, seed: int | None) -> Any:
    """Without a `seed`, records come in stored order."""
    if seed is None:
        records = tf.data.TFRecordDataset(paths, buffer_size=1 << 20)
    else:
        record_bytes = max(shard.bytes // shard.records for shard in manifest.shards)
        buffer = max(1, min(count, _SHUFFLE_RECORDS, resources.memory() // 16 // record_bytes))
        records = (
            tf.data.Dataset.from_tensor_slices(paths)
            .shuffle(len(paths), seed)
            .interleave(
                lambda path: tf.data.TFRecordDataset(path, buffer_size=1 << 20),
                cycle_length=min(len(paths), _SHARDS_AT_ONCE),
                block_length=16,
            )
            .shuffle(buffer, seed)
        )
    parse = tf.autograph.experimental.do_not_convert(lambda batch: _parse(batch, manifest))
    batches = records.batch(batch_size).map(parse, num_parallel_calls=resources.cores())
    return _finish(batches, -(-count // batch_size))


def _parse(batch: Any, manifest: Manifest) -> Any:
    kind = manifest.label_kind
    wanted = {"image": tf.io.FixedLenFeature([], tf.string)}
    if kind in ("class", "number"):
        wanted["label"] = tf.io.FixedLenFeature([], tf.int64 if kind == "class" else tf.float32)
    elif kind:
        wanted["label"] = tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True, default_value=-1)
    parsed = tf.io.parse_example(batch, wanted)

    if manifest.encoding == "raw":
        images = tf.io.decode_raw(parsed["image"], tf.uint8)
    else:
        channels = manifest.shape[2]
        decoders = {
            # The accurate transform gives the same pixels as `Dataset.numpy`.
            "jpeg": lambda data: tf.io.decode_jpeg(data, channels, dct_method="INTEGER_ACCURATE"),
            "png": lambda data: tf.io.decode_png(data, channels),
        }
        images = tf.map_fn(decoders[manifest.encoding], parsed["image"], fn_output_signature=tf.uint8)
    images = tf.reshape(images, (-1, *manifest.shape))
    if kind == "multilabel":
        return images, tf.reduce_sum(tf.one_hot(parsed["label"], len(manifest.classes), dtype=tf.int64), axis=1)
    return (images, parsed["label"]) if kind else images


def _finish(batches: Any, steps: int) -> Any:
    """Left alone, each pipeline plans on every core and half the machine's free memory."""
    options = tf.data.Options()
    options.threading.private_threadpool_size = resources.cores()
    options.threading.max_intra_op_parallelism = 1
    options.autotune.cpu_budget = resources.cores()
    options.autotune.ram_budget = resources.memory() // 8
    return batches.apply(tf.data.experimental.assert_cardinality(steps)).prefetch(2).with_options(options)
