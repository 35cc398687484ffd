"""A new head on a pretrained backbone from `keras.applications`."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from sparkml.errors import SparkMLError, did_you_mean
from sparkml.models.forms import keras_classifier, with_space
from sparkml.search.space import loguniform, uniform

if TYPE_CHECKING:
    from sparkml.dataset.dataset import Dataset

_DEFAULTS: dict[str, Any] = {
    "backbone": "MobileNetV2",
    "weights": "imagenet",
    "unfreeze": 0,
    "lr": 1e-3,
    "dropout": 0.2,
}


def _input_layer(preprocess: Any, channels: int) -> Any:
    """Each backbone has its own scaling and order of channels. All are affine, so a 1x1 convolution does it."""
    from keras import layers

    corners = np.vstack([np.zeros(3), 255 * np.eye(3) if channels == 3 else np.full((1, 3), 255)]).astype(np.float32)
    black, *others = np.asarray(preprocess(corners.reshape(-1, 1, 1, 3))).reshape(-1, 3)
    layer = layers.Conv2D(3, 1, trainable=False, name="preprocess")
    layer.build((None, None, None, channels))
    layer.set_weights([((np.array(others) - black) / 255).reshape(1, 1, channels, 3), black])
    return layer


@with_space({"lr": loguniform(1e-4, 1e-2), "unfreeze": [0, 0.2], "dropout": uniform(0, 0.5), "batch_size": 32})
def keras_finetune(params: dict[str, Any], data: Dataset) -> Any:
    """A new head on a pretrained backbone, for `KerasTrainer`. Its `space` attribute is a search space to start from.

    Args:
        params: Any of `backbone`, `weights`, `unfreeze`, `lr` (0.001) and `dropout` (0.2). `backbone` is a name in
            `keras.applications` ("MobileNetV2"). `weights` is "imagenet" for Keras's download, a file that every
            executor can read, or None. `unfreeze` is the share of the backbone's layers, from its end, that train too
            (0). Batch normalisation stays frozen.
        data: A dataset with one class for each image.

    Returns:
        A compiled Keras model. It takes uint8 images, gives class probabilities, and reports `accuracy`.

    Raises:
        SparkMLError: If the backbone or its weights are not found, or the labels are of another kind.

    Example:
        >>> trainer = sparkml.KerasTrainer(sparkml.models.keras_finetune)
        >>> result = sparkml.tune(trainer, data, output="runs/first", space=sparkml.models.keras_finetune.space)
    """
    import keras
    from keras import applications, layers

    params = _DEFAULTS | params
    names, weights = [name for name in dir(applications) if name[0].isupper()], params["weights"]
    if params["backbone"] not in names:
        raise SparkMLError(f"Keras has no backbone {params['backbone']!r}. {did_you_mean(params['backbone'], names)}")
    if weights not in ("imagenet", None) and not os.path.isfile(weights):
        raise SparkMLError(
            f"There is no file of weights {weights!r} on this executor. Give an absolute path that all share."
        )
    make = getattr(applications, params["backbone"])
    backbone = make(include_top=False, weights=weights, input_shape=(*data.shape[:2], 3), pooling="avg")
    frozen = len(backbone.layers) - round(len(backbone.layers) * params["unfreeze"])
    for at, layer in enumerate(backbone.layers):
        layer.trainable = at >= frozen and not isinstance(layer, layers.BatchNormalization)
    scale = _input_layer(sys.modules[make.__module__].preprocess_input, data.shape[2])
    return keras_classifier(lambda images: backbone(scale(keras.layers.Rescaling(1.0)(images))), params, data)
