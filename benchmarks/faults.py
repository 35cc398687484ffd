"""Whether `profile` names five planted faults: python -m benchmarks.faults [TIMES]"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import sparkml
from benchmarks.common import fashion, local_spark, scratch
from sparkml.profiling.probe import AS_GIVEN, SETTING, Probe
from sparkml.profiling.result import Profile
from sparkml.storage import Location, locate


def network(*middle: Callable[[Any], Any], metrics: Callable[[], list[Any]] = list) -> Callable[..., Any]:
    def build(params: dict[str, Any], data: sparkml.Dataset) -> Any:
        import keras

        layers = [keras.layers.Rescaling(1 / 255), keras.layers.Conv2D(8, 3, strides=2, name="light")]
        layers += [each(keras.layers) for each in middle]
        layers += [keras.layers.Flatten(), keras.layers.Dense(10, activation="softmax")]
        model = keras.Sequential([keras.Input(data.shape), *layers])
        model.compile("adam", "sparse_categorical_crossentropy", metrics=metrics())
        return model

    return build


def slow_decode(mode: str, data: sparkml.Dataset) -> Any:
    import tensorflow as tf

    photo = tf.io.encode_jpeg(np.random.default_rng(0).integers(0, 255, (400, 400, 1), np.uint8))
    files = tf.data.Dataset.from_tensors((photo, 0)).repeat(10_000)
    return files.map(lambda file, label: (tf.io.decode_jpeg(file, 1)[:28, :28], label)).batch(32).prefetch(2)


def python_in_input(mode: str, data: sparkml.Dataset) -> Any:
    import tensorflow as tf

    def blurred(images: np.ndarray) -> np.ndarray:
        return np.array([(pixel + 1) // 2 for pixel in images.ravel().tolist() * 4], np.uint8)[: images.size]

    def change(images: Any, labels: Any) -> Any:
        return tf.reshape(tf.numpy_function(blurred, [images], tf.uint8), (-1, *data.shape)), labels

    return data.tf("train").map(change).prefetch(2)


def huge_tensor(layers: Any) -> Any:
    import keras

    return layers.Lambda(lambda x: keras.ops.max(keras.ops.tile(x[..., None], (1, 1, 1, 1, 512)), -1), name="greedy")


def edit_distance_model(features: Any, labels: Any, mode: str) -> Any:
    import tensorflow as tf

    v1 = tf.compat.v1
    pixels = v1.layers.flatten(tf.cast(features["image"], tf.float32) / 255)
    loss = v1.losses.sparse_softmax_cross_entropy(labels, v1.layers.dense(pixels, 10))
    step = v1.train.AdamOptimizer().minimize(loss, v1.train.get_global_step())
    texts = (tf.sparse.from_dense(tf.cast(each * 9, tf.int32) + 1) for each in (pixels, pixels[:, ::-1]))
    metrics = {"edit_distance": v1.metrics.mean(tf.edit_distance(*texts))}
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step, eval_metric_ops=metrics)


# Each has a trainer, the verdict, and the words that one of the findings has to hold.
FAULTS = {
    "a slow decode": (sparkml.KerasTrainer(network(), input_fn=slow_decode), "input", "largest cost is op DecodeJpeg"),
    "a heavy convolution": (
        sparkml.KerasTrainer(network(lambda layers: layers.Conv2D(256, 7, padding="same", name="heavy"))),
        "compute",
        "heaviest layer is heavy",
    ),
    "Python in the input": (sparkml.KerasTrainer(network(), input_fn=python_in_input), "input", "a Python function"),
    "edit distance in evaluation": (sparkml.EstimatorTrainer(edit_distance_model), "compute", "(EditDistance)"),
    "a huge tensor": (sparkml.KerasTrainer(network(huge_tensor)), "compute", "greedy/Tile: "),
}


def profiles(trainer: Any, data: sparkml.Dataset, folder: Location, times: int) -> list[Profile]:
    """What `profile(advice=False)` measures, each time in a new process, but with TensorFlow imported only once."""
    probe = Probe(trainer, 10, folder / "results", {AS_GIVEN: ({}, None)})
    same: dict[str, Any] = {"metric": "seconds", "mode": "min", "parallel": 1, "tracking_uri": "none"}
    sparkml.tune(probe, data, output=folder / "search", space={SETTING: AS_GIVEN}, trials=times, **same)
    return [Profile((folder / f"results/{at}.json").read_json() | {"advice": []}) for at in range(times)]


def main(times: str = "10") -> None:
    local_spark()
    data = sparkml.prepare(tuple(each[:6000] for each in fashion()), "data")
    for name, (trainer, verdict, words) in FAULTS.items():
        right, shares = 0, []
        for found in profiles(trainer, data, locate(name), int(times)):
            is_named = found.verdict == verdict and words in " ".join(found.findings)
            if not is_named:
                print(*found.findings, sep="\n")
            right += is_named
            shares.append(found.summary["ops_seconds"] / found.summary["traced_seconds"])
        print(
            f"{name}: named {right} of {times} times. The ops add up to {min(shares):.0%} to "
            f"{max(shares):.0%} of a step of {found.summary['traced_seconds'] * 1000:.1f} ms."
        )


if __name__ == "__main__":
    with scratch():
        main(*sys.argv[1:])
