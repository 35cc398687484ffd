"""What sparkml's own step loop needs of Keras. It has that loop because Keras 3's `fit` fails on several workers."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.distribute.values import DistributedVariable


def let_mirrored_variables_be_numbers() -> None:
    """A callback's `float(optimizer.learning_rate)` works on one device, and raises under a strategy."""
    DistributedVariable.__float__ = lambda variable: float(variable.numpy())
    DistributedVariable.__int__ = lambda variable: int(variable.numpy())


def build_for_batches(model: Any, specs: Any) -> None:
    """Makes the variables of a model's metrics and loss, as `fit` does before its first step.

    Keras 3 cannot make them inside a replica's step. Keras 2 can, and has no such method.
    """
    if hasattr(model, "_symbolic_build"):
        batch = tf.nest.map_structure(lambda spec: tf.zeros([side or 1 for side in spec.shape], spec.dtype), specs)
        model._symbolic_build(data_batch=batch)


def all_layers(model: Any) -> list[Any]:
    """A model's layers, with those inside other layers. `model.layers` has only the outer ones."""
    return list(model._flatten_layers())


def has_rate_schedule(optimizer: Any) -> bool:
    """Whether the learning rate is a schedule. `optimizer.learning_rate` gives a number either way."""
    return callable(optimizer._learning_rate)
