"""A label that is one number, such as an age or a price."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from typing_extensions import override

from sparkml.errors import SparkMLError, some
from sparkml.labels import cells
from sparkml.labels.cells import Column
from sparkml.labels.kind import Answers, LabelKind
from sparkml.labels.outputs import Scale
from sparkml.labels.problem import Blocks, Problem, Scored, Value, means, ratio

_LARGEST = 3e38  # records hold floats of 32 bits
_BANDS = 10
_NEAR = 0.1  # of the standard deviation of a model's answers


class Number(LabelKind):
    """It is stored, and given to a model, as a float32."""

    name = "number"
    has_classes = False
    is_list = False

    @override
    def from_text(self, text: Column, what: str) -> Column:
        values = cells.distinct(text)
        numbers = cells.plain_numbers(values)
        if numbers is None:
            odd = [
                each for each in values if not re.fullmatch(cells.DECIMAL, each) and each.lower() not in cells.NO_NUMBER
            ]
            raise SparkMLError(
                f"{what} should hold numbers, but has: {some(map(repr, odd or values))}. "
                "Write them like 1234.5, with no units and no thousands separator."
            )
        finite = {value: float(number) for value, number in numbers.items() if abs(float(number)) < _LARGEST}
        return cells.convert_each(text, finite.get, pa.float64())

    def landmarks(self, values: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The borders of bands that each hold a tenth of the images."""
        return np.quantile(np.repeat(values, counts), np.linspace(0, 1, _BANDS + 1)[1:-1])

    def strata(self, stored: pa.Array, landmarks: np.ndarray) -> np.ndarray:
        """The band of each image."""
        return np.searchsorted(landmarks, stored.to_numpy())

    @override
    def answers(self, output: np.ndarray, classes: Sequence[str], scale: Callable[[], Scale]) -> Answers:
        if output.size != len(output):
            raise SparkMLError(f"The model should give one number for each image, but gives {output.shape[1:]}.")
        return Answers(output.ravel().astype(float).tolist())

    @override
    def problem(self, classes: Sequence[str], scored: Sequence[str], top_k: Sequence[int]) -> Problem:
        return Numbers()

    @override
    def exported(self, output: Any, classes: int, scale: Scale) -> Any:
        import tensorflow as tf

        return tf.reshape(tf.cast(output, tf.float32), [-1])

    @override
    def agreements(self, original: Answers, exported: Answers) -> np.ndarray:
        """A number agrees if it is near the original's, as measured by how widely those spread."""
        return np.isclose(exported.predictions, original.predictions, atol=_NEAR * np.std(original.predictions))


class Numbers(Problem):
    """Errors, and the share of the variance that is explained."""

    headline = "mae"
    headline_is_error = True
    names = ("mae", "rmse", "r2")

    @override
    def score(self, labels: pa.Array, predictions: pa.Array, chances: np.ndarray | None) -> Scored:
        true = labels.to_numpy()
        error = np.abs(predictions.to_numpy() - true)
        return Scored({"mae": error, "squares": np.column_stack([error**2, true, true**2])}, error, error)

    @override
    def metrics(self, sums: Blocks, *, by_class: bool) -> dict[str, Value]:
        count = sums["count"][..., 0]
        errors, total, squares = np.moveaxis(sums["squares"], -1, 0)
        variation = squares - ratio(total**2, count)
        unexplained = ratio(errors, np.where(variation > 1e-13 * squares, variation, 0))
        rmse = np.sqrt(np.maximum(0, ratio(errors, count)))
        return means(sums, {"mae": "positive"}) | {
            "rmse": Value(rmse, "positive"),
            "r2": Value(1 - unexplained, "up to 1"),
        }
