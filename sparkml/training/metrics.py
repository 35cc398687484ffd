"""Turns what trainers and frameworks call metrics into plain numbers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sparkml.errors import SparkMLError
from sparkml.slots.messages import Metrics


def as_metrics(given: Mapping[Any, Any]) -> Metrics:
    """The metrics that a user has reported.

    Raises:
        SparkMLError: If one of them is not a single number.
    """
    metrics = {}
    for name, value in given.items():
        try:
            if isinstance(value, str | bytes):
                raise TypeError
            metrics[str(name)] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError):
            raise SparkMLError(f"The metric {name!r} should be one number, but is {value!r:.80}.") from None
    return metrics


def scalars(given: Mapping[str, Any], prefix: str = "") -> Metrics:
    """Those of a framework's metrics that are single numbers. Others, such as a score for each class, are left out."""
    import numpy as np

    metrics = {}
    for name, value in given.items():
        array = np.asarray(value)
        if array.size == 1 and array.dtype.kind in "biuf":
            metrics[prefix + name] = float(array.item())
    return metrics


def print_epoch(epoch: int, epochs: int, metrics: Metrics) -> None:
    """Writes an epoch's line to the trial's log, as Keras's `fit` does."""
    print(f"Epoch {epoch}/{epochs}", *(f"{name}: {value:.4f}" for name, value in metrics.items()), sep=" - ")
