"""A residual network: three stages of `depth` blocks, each stage at half the size and with twice the filters."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sparkml.models.forms import as_estimator, as_keras, with_space
from sparkml.models.heads import Params
from sparkml.search.space import integer, loguniform

if TYPE_CHECKING:
    from sparkml.dataset.dataset import Dataset

_DEFAULTS = {"lr": 2e-3, "width": 16, "depth": 1, "activation": "relu", "dropout": 0.1}
_SPACE = {
    "lr": loguniform(3e-4, 1e-2),
    "width": [16, 32],
    "depth": integer(1, 3),
    "activation": ["relu", "gelu", "swish"],
    "batch_size": 64,
}
_LARGEST_SIDE = 64  # larger images are halved until they are within this, before the first stage


def _body(x: Any, layer: Callable[..., Any], params: Params) -> Any:
    def convolved(x: Any, filters: int, size: int = 3, stride: int = 1) -> Any:
        x = layer("Conv2D", filters, size, stride, padding="same", use_bias=False)(x)
        return layer("BatchNormalization", momentum=0.9)(x)  # the default is too slow to settle on a small dataset

    def activated(x: Any) -> Any:
        return layer("Activation", params["activation"])(x)

    x = activated(convolved(x, params["width"], stride=1 + (max(x.shape[1:3]) > _LARGEST_SIDE)))
    while max(x.shape[1:3]) > _LARGEST_SIDE:
        x = layer("MaxPooling2D", padding="same")(x)
    for stage in range(3):
        for block in range(params["depth"]):
            filters, stride = params["width"] * 2**stage, 2 if stage and not block else 1
            change = convolved(activated(convolved(x, filters, stride=stride)), filters)
            x = activated(layer("Add")([convolved(x, filters, 1, stride) if stride > 1 else x, change]))
    return layer("GlobalAveragePooling2D")(x)


@with_space(_SPACE)
def keras_resnet(params: dict[str, Any], data: Dataset) -> Any:
    """A residual network, for `KerasTrainer`. Its `space` attribute is a search space to start from.

    Args:
        params: Any of `lr` (0.002), `width` (16 filters in the first stage), `depth` (1 block in each stage),
            `activation` ("relu") and `dropout` (0.1). The defaults are in brackets.
        data: A dataset whose labels are classes, tags or numbers.

    Returns:
        A compiled Keras model. It takes uint8 images, and gives probabilities or a number. It reports `accuracy` for
        classes, `binary_accuracy` for tags, and `mae` for numbers.

    Raises:
        SparkMLError: If the labels are of another kind.

    Example:
        >>> trainer = sparkml.KerasTrainer(sparkml.models.keras_resnet)
        >>> result = sparkml.tune(trainer, data, output="runs/first", space=sparkml.models.keras_resnet.space)
    """
    return as_keras(_body, _DEFAULTS | params, data)


@with_space(_SPACE)
def estimator_resnet(features: Any, labels: Any, mode: str, params: dict[str, Any]) -> Any:
    """The network of `keras_resnet` as a `model_fn`, for `EstimatorTrainer`.

    Args:
        features: Has the batch of uint8 images under `image`.
        labels: Each image's class, tags or number.
        mode: One of `tf.estimator.ModeKeys`.
        params: As for `keras_resnet`. `EstimatorTrainer` adds what it needs to know of the labels.

    Returns:
        An `EstimatorSpec`. It predicts `probabilities`, or for numbers `predictions`, and reports what the Keras
        model does.

    Raises:
        SparkMLError: If the labels are of another kind.

    Example:
        >>> trainer = sparkml.EstimatorTrainer(sparkml.models.estimator_resnet)
        >>> result = sparkml.tune(trainer, data, output="runs/first", space=sparkml.models.estimator_resnet.space)
    """
    return as_estimator(_body, features, labels, mode, _DEFAULTS | params)
