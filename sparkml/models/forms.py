"""Makes a Keras model, or an Estimator's spec, of a network's body."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from sparkml.models import heads
from sparkml.models.heads import Params

if TYPE_CHECKING:
    from sparkml.dataset.dataset import Dataset

# From pixels of -1 to 1 to features. It makes each layer with `layer(name, *arguments)`, so it suits either Keras.
Body = Callable[[Any, Callable[..., Any], Params], Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def with_space(space: dict[str, Any]) -> Callable[[_Function], _Function]:
    """A decorator that gives a built-in model its default search space."""

    def attach(function: _Function) -> _Function:
        vars(function)["space"] = space
        return function

    return attach


def as_keras(body: Body, params: Params, data: Dataset) -> Any:
    """A compiled Keras model with this body, for a dataset."""
    import keras
    from keras import layers

    def layer(name: str, *arguments: Any, **options: Any) -> Any:
        return getattr(layers, name)(*arguments, **options)

    images = keras.Input(data.shape, dtype="uint8", name="image")
    return heads.keras_model(images, body(layer("Rescaling", 1 / 127.5, -1)(images), layer, params), params, data)


def as_estimator(body: Body, features: Any, labels: Any, mode: str, params: Params) -> Any:
    """The `EstimatorSpec` of a model with this body. The other arguments are those of a `model_fn`."""
    import tensorflow as tf

    made, is_training = [], mode == tf.estimator.ModeKeys.TRAIN

    def layer(name: str, *arguments: Any, **options: Any) -> Any:
        new = getattr(tf.keras.layers, name)(*arguments, **options)
        made.append(new)
        return partial(new, training=is_training) if name in ("Dropout", "BatchNormalization") else new

    def last_layer(units: int) -> Any:
        x = body(tf.cast(features["image"], tf.float32) / 127.5 - 1, layer, params)
        return layer("Dense", units)(layer("Dropout", params["dropout"])(x))

    def updates() -> list[Any]:
        return [each.updates for each in made]

    return heads.estimator_spec(last_layer, features.get("weight", 1), labels, mode, params, updates)
