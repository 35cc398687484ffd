"""Makes a classifier of a network's body, as a Keras model or as an Estimator's spec."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from sparkml.errors import SparkMLError

if TYPE_CHECKING:
    from sparkml.dataset.dataset import Dataset

Params = dict[str, Any]
# From pixels of -1 to 1 to features. It makes each layer with `layer(name, *arguments)`, so it suits either Keras.
Body = Callable[[Any, Callable[..., Any], Params], Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def with_space(space: dict[str, Any]) -> Callable[[_Function], _Function]:
    """A decorator that gives a built-in model its default search space."""

    def attach(function: _Function) -> _Function:
        vars(function)["space"] = space
        return function

    return attach


def _require_classes(is_one_class_each: bool) -> None:
    if not is_one_class_each:
        raise SparkMLError(
            "The built-in models need a dataset with one class for each image. Write a model for this one."
        )


def keras_classifier(features: Callable[[Any], Any], params: Params, data: Dataset) -> Any:
    """A compiled model that puts a head on `features`, a function from uint8 images to a row for each."""
    import keras

    _require_classes(data.label_kind == "class")
    images = keras.Input(data.shape, dtype="uint8", name="image")
    x = keras.layers.Dropout(params["dropout"])(features(images))
    model = keras.Model(images, keras.layers.Dense(len(data.classes), activation="softmax", dtype="float32")(x))
    model.compile(keras.optimizers.Adam(params["lr"]), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def as_keras(body: Body, params: Params, data: Dataset) -> Any:
    """A compiled Keras model with this body, for a dataset."""
    from keras import layers

    def layer(name: str, *arguments: Any, **options: Any) -> Any:
        return getattr(layers, name)(*arguments, **options)

    return keras_classifier(lambda images: body(layer("Rescaling", 1 / 127.5, -1)(images), layer, params), params, data)


def as_estimator(body: Body, features: Any, labels: Any, mode: str, params: Params) -> Any:
    """The `EstimatorSpec` of a model with this body. The other arguments are those of a `model_fn`."""
    import tensorflow as tf

    v1, modes, made = tf.compat.v1, tf.estimator.ModeKeys, []
    _require_classes(
        mode == modes.PREDICT or (labels is not None and labels.shape.rank == 1 and labels.dtype.is_integer)
    )

    def layer(name: str, *arguments: Any, **options: Any) -> Any:
        made.append(new := getattr(tf.keras.layers, name)(*arguments, **options))
        return (lambda x: new(x, training=mode == modes.TRAIN)) if name in ("Dropout", "BatchNormalization") else new

    x = body(tf.cast(features["image"], tf.float32) / 127.5 - 1, layer, params)
    logits = layer("Dense", params["num_classes"])(layer("Dropout", params["dropout"])(x))
    classes = tf.argmax(logits, axis=1)
    if mode == modes.PREDICT:
        return tf.estimator.EstimatorSpec(mode, {"probabilities": tf.nn.softmax(logits), "classes": classes})
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits) * features.get("weight", 1))
    if mode == modes.EVAL:
        return tf.estimator.EstimatorSpec(
            mode, loss=loss, eval_metric_ops={"accuracy": v1.metrics.accuracy(labels, classes)}
        )
    step = v1.train.AdamOptimizer(params["lr"]).minimize(loss, v1.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=tf.group(step, *(each.updates for each in made)))
