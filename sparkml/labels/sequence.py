"""A label that is a sequence of symbols, such as the text in an image."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from typing_extensions import override

from sparkml.errors import SparkMLError
from sparkml.labels import cells
from sparkml.labels.cells import Column
from sparkml.labels.kind import Answers, LabelKind
from sparkml.labels.outputs import Scale, holds_indices
from sparkml.labels.problem import Blocks, Problem, Scored, Value, means, ratio


class SymbolSequence(LabelKind):
    """The symbols are the dataset's classes. A model is given their indices, padded with -1."""

    name = "sequence"
    has_classes = True
    is_list = True
    text_is_a_list = True

    @override
    def from_text(self, text: Column, what: str) -> Column:
        return cells.convert_each(text, lambda value: cells.bracketed_list(value) or list(value), cells.TEXT_LISTS)

    @override
    def from_lists(self, lists: Column, what: str) -> Column:
        symbols = pc.list_flatten(lists).cast(pa.string()).to_pylist()  # not trimmed, since a space is a symbol
        return pa.chunked_array([[row or None for row in cells.split_lists(lists, symbols)]], cells.TEXT_LISTS)

    @override
    def answers(self, output: np.ndarray, classes: Sequence[str], scale: Callable[[], Scale]) -> Answers:
        if holds_indices(output) and output.ndim == 2:
            indices = output
        elif not holds_indices(output) and output.ndim == 3 and output.shape[2] == len(classes):
            indices = output.argmax(axis=2)
        else:
            raise SparkMLError(
                "A model for sequences should give class indices padded with -1, or a score for each class at "
                f"each place. This one gives {output.shape[1:]}. Decode CTC inside the model."
            )
        names = np.array(classes, object)
        return Answers([names[row[row >= 0]].tolist() for row in indices])

    @override
    def problem(self, classes: Sequence[str], scored: Sequence[str], top_k: Sequence[int]) -> Problem:
        return Sequences()

    @override
    def exported(self, output: Any, classes: int, scale: Scale) -> Any:
        """Indices, padded with -1."""
        import tensorflow as tf

        return (
            tf.argmax(output, axis=2, output_type=tf.int32) if output.dtype.is_floating else tf.cast(output, tf.int32)
        )

    @override
    def named_tensor(self, exported: Any, classes: Sequence[str]) -> Any:
        import tensorflow as tf

        return tf.gather(["", *classes], tf.maximum(exported, -1) + 1)


class Sequences(Problem):
    """Exact matches, and edit distances."""

    headline = "exact_match"
    names = ("exact_match", "edit_distance", "symbol_error_rate")

    @override
    def score(self, labels: pa.Array, predictions: pa.Array, chances: np.ndarray | None) -> Scored:
        from rapidfuzz.distance import Levenshtein

        pairs = zip(labels.to_pylist(), predictions.to_pylist(), strict=True)
        edits = np.array([Levenshtein.distance(true, given) for true, given in pairs], float)
        blocks = {"exact_match": edits == 0, "edit_distance": edits, "symbols": pc.list_value_length(labels).to_numpy()}
        return Scored(blocks, edits > 0, edits)

    @override
    def metrics(self, sums: Blocks, *, by_class: bool) -> dict[str, Value]:
        rate = Value(ratio(sums["edit_distance"][..., 0], sums["symbols"][..., 0]), "positive")
        return means(sums, {"exact_match": "share", "edit_distance": "positive"}) | {"symbol_error_rate": rate}
