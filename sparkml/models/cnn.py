"""A small image classifier.

Each of `depth` blocks is a 3x3 convolution and a 2x2 pooling, with twice the filters of the one before. The last
block's output is averaged down to at most 7x7, so the dense layer stays small whatever the images' size.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sparkml.models.forms import as_estimator, as_keras, with_space
from sparkml.models.heads import Params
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


def _body(x: Any, layer: Callable[..., Any], params: Params) -> Any:
    for block in range(params["depth"]):
        x = layer("Conv2D", params["width"] * 2**block, 3, padding="same")(x)
        # The same function as with the activation first, which would cost four times as much in the backward pass.
        x = layer("ReLU")(layer("MaxPooling2D", padding="same")(x))
    pool = tuple(math.ceil(int(side) / _LARGEST_GRID) for side in x.shape[1:3])
    if pool != (1, 1):
        x = layer("AveragePooling2D", pool, padding="same")(x)
    return layer("Dense", params["dense"], activation="relu")(layer("Flatten")(x))


@with_space(_SPACE)
def keras_cnn(params: dict[str, Any], data: Dataset) -> Any:
    """A small convolutional network, for `KerasTrainer`. Its `space` attribute is a search space to start from.

    Args:
        params: Any of `lr` (0.001), `width` (16 filters in the first block), `depth` (2 blocks), `dense` (128 units)
            and `dropout` (0.25). The defaults are in brackets.
        data: A dataset whose labels are classes, tags or numbers.

    Returns:
        A compiled Keras model. It takes uint8 images, and gives probabilities or a number. It reports `accuracy` for
        classes, `binary_accuracy` for tags, and `mae` for numbers.

    Raises:
        SparkMLError: If the labels are of another kind.

    Example:
        >>> trainer = sparkml.KerasTrainer(sparkml.models.keras_cnn)
        >>> result = sparkml.tune(trainer, data, output="runs/first", space=sparkml.models.keras_cnn.space)
    """
    return as_keras(_body, _DEFAULTS | params, data)


@with_space(_SPACE)
def estimator_cnn(features: Any, labels: Any, mode: str, params: dict[str, Any]) -> Any:
    """The network of `keras_cnn` as a `model_fn`, for `EstimatorTrainer`.

    Args:
        features: Has the batch of uint8 images under `image`.
        labels: Each image's class, tags or number.
        mode: One of `tf.estimator.ModeKeys`.
        params: As for `keras_cnn`. `EstimatorTrainer` adds what it needs to know of the labels.

    Returns:
        An `EstimatorSpec`. It predicts `probabilities`, or for numbers `predictions`, and reports what the Keras
        model does.

    Raises:
        SparkMLError: If the labels are of another kind.

    Example:
        >>> trainer = sparkml.EstimatorTrainer(sparkml.models.estimator_cnn)
        >>> result = sparkml.tune(trainer, data, output="runs/first", space=sparkml.models.estimator_cnn.space)
    """
    return as_estimator(_body, features, labels, mode, _DEFAULTS | params)
