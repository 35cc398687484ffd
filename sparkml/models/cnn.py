"""A small image classifier, in two forms that share their params.

Each of `depth` blocks is a 3x3 convolution and a 2x2 pooling, with twice the filters of the one before. The last
block's output is averaged down to at most 7x7, so the dense layer stays small whatever the images' size.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from sparkml.errors import SparkMLError
from sparkml.search.space import loguniform, uniform

if TYPE_CHECKING:
    from sparkml.dataset.dataset import Dataset

_DEFAULTS = {"lr": 1e-3, "width": 16, "depth": 2, "dense": 128, "dropout": 0.25}
_SPACE = {
    "lr": loguniform(3e-4, 1e-2),
    "width": [16, 32],
    "depth": [2, 3],
    "dropout": uniform(0, 0.5),
    "batch_size": 64,
}
_LARGEST_GRID = 7
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _with_default_space(function: _Function) -> _Function:
    vars(function)["space"] = _SPACE
    return function


def _blocks(params: dict[str, Any]) -> list[int]:
    return [params["width"] * 2**block for block in range(params["depth"])]


def _final_pool(features: Any) -> tuple[int, int]:
    height, width = (-(-int(side) // _LARGEST_GRID) for side in features.shape[1:3])
    return height, width


def _require_classes(is_one_class_each: bool) -> None:
    if not is_one_class_each:
        raise SparkMLError(
            "The built-in CNN needs a dataset with one class for each image. Write a model for this one."
        )


@_with_default_space
def keras_cnn(params: dict[str, Any], data: Dataset) -> Any:
    """For `KerasTrainer`. It takes uint8 images, gives class probabilities, and reports `accuracy`."""
    import keras
    from keras import layers

    _require_classes(data.label_kind == "class")
    params = _DEFAULTS | params
    images = keras.Input(data.shape, dtype="uint8", name="image")
    x = layers.Rescaling(1 / 127.5, offset=-1)(images)
    for filters in _blocks(params):
        x = layers.Conv2D(filters, 3, padding="same", activation="relu")(x)
        x = layers.MaxPooling2D(padding="same")(x)
    if _final_pool(x) != (1, 1):
        x = layers.AveragePooling2D(_final_pool(x), padding="same")(x)
    x = layers.Dense(params["dense"], activation="relu")(layers.Flatten()(x))
    x = layers.Dropout(params["dropout"])(x)
    model = keras.Model(images, layers.Dense(len(data.classes), activation="softmax")(x))
    model.compile(keras.optimizers.Adam(params["lr"]), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


@_with_default_space
def estimator_cnn(features: Any, labels: Any, mode: str, params: dict[str, Any]) -> Any:
    """For `EstimatorTrainer`. It predicts `probabilities` and `classes`, and reports `accuracy`."""
    import tensorflow as tf

    v1, modes, layers = tf.compat.v1, tf.estimator.ModeKeys, tf.keras.layers
    _require_classes(
        mode == modes.PREDICT or (labels is not None and labels.shape.rank == 1 and labels.dtype.is_integer)
    )
    params = _DEFAULTS | params
    x = tf.cast(features["image"], tf.float32) / 127.5 - 1
    for filters in _blocks(params):
        x = layers.Conv2D(filters, 3, padding="same", activation="relu")(x)
        x = layers.MaxPooling2D(padding="same")(x)
    if _final_pool(x) != (1, 1):
        x = layers.AveragePooling2D(_final_pool(x), padding="same")(x)
    x = layers.Dense(params["dense"], activation="relu")(layers.Flatten()(x))
    x = layers.Dropout(params["dropout"])(x, training=mode == modes.TRAIN)
    logits = layers.Dense(params["num_classes"])(x)
    classes = tf.argmax(logits, axis=1)
    if mode == modes.PREDICT:
        return tf.estimator.EstimatorSpec(mode, {"probabilities": tf.nn.softmax(logits), "classes": classes})
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
    if mode == modes.EVAL:
        return tf.estimator.EstimatorSpec(
            mode, loss=loss, eval_metric_ops={"accuracy": v1.metrics.accuracy(labels, classes)}
        )
    step = v1.train.AdamOptimizer(params["lr"]).minimize(loss, v1.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)
