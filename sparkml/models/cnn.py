"""A small image classifier.

Each of `depth` blocks is a 3x3 convolution and a 2x2 pooling, with twice the filters of the one before. The last
block's output is averaged down to at most 7x7, so the dense layer stays small whatever the images' size.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sparkml.models.forms import Params, as_estimator, as_keras, with_space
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
    if (pool := tuple(-(-int(side) // _LARGEST_GRID) for side in x.shape[1:3])) != (1, 1):
        x = layer("AveragePooling2D", pool, padding="same")(x)
    return layer("Dense", params["dense"], activation="relu")(layer("Flatten")(x))


@with_space(_SPACE)
def keras_cnn(params: dict[str, Any], data: Dataset) -> Any:
    """For `KerasTrainer`. It takes uint8 images, gives class probabilities, and reports `accuracy`."""
    return as_keras(_body, _DEFAULTS | params, data)


@with_space(_SPACE)
def estimator_cnn(features: Any, labels: Any, mode: str, params: dict[str, Any]) -> Any:
    """For `EstimatorTrainer`. It predicts `probabilities` and `classes`, and reports `accuracy`."""
    return as_estimator(_body, features, labels, mode, _DEFAULTS | params)
