"""What a model's outputs mean: which of them are its scores, and how those become probabilities and decisions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from sparkml.errors import SparkMLError, some

F1_METRICS = ("val_f1_macro", "val_f1_weighted")
_SCORE_NAMES = ("probabilities", "probability", "probs", "prob", "softmax", "logistic", "logits", "logit", "scores")
_DECISION_NAMES = ("predictions", "prediction", "class_ids", "classes", "decoded", "output", "value")


def main_output(outputs: Any, label_kind: str | None) -> np.ndarray:
    if not isinstance(outputs, Mapping | list | tuple):
        return np.asarray(outputs)
    named = outputs if isinstance(outputs, Mapping) else dict(enumerate(outputs))
    names = (*_SCORE_NAMES, *_DECISION_NAMES) if label_kind in ("class", "multilabel") else _DECISION_NAMES
    chosen = next(iter(named)) if len(named) == 1 else next((name for name in names if name in named), None)
    if chosen is None:
        raise SparkMLError(f"The model has several outputs ({some(named)}). Name the main one {names[0]!r}.")
    return np.asarray(named[chosen])


def are_logits(scores: np.ndarray) -> bool:
    return bool(((scores < 0) | (scores > 1)).any())


def probabilities(scores: np.ndarray, label_kind: str | None, classes: int, logits: bool) -> np.ndarray:
    """A column for each class. One unit for two classes is read as the second one's."""
    scores = scores.reshape(len(scores), -1).astype(np.float64)
    is_binary = label_kind == "class" and classes == 2 and scores.shape[1] == 1
    if scores.shape[1] != classes and not is_binary:
        raise SparkMLError(f"The model gives {scores.shape[1]} scores for each image, but has {classes} classes.")
    if is_binary or label_kind == "multilabel":
        scores = np.exp(-np.logaddexp(0, -scores)) if logits else scores
        return np.hstack([1 - scores, scores]) if is_binary else scores
    scores = np.exp(scores - scores.max(axis=1, keepdims=True)) if logits else scores
    return scores / scores.sum(axis=1, keepdims=True)


def f1_counts(batches: Iterable[tuple[Any, Any]], label_kind: str | None, classes: int) -> np.ndarray:
    """From pairs of outputs and labels: for each class, its hits, its predictions and its true records."""
    if label_kind not in ("class", "multilabel"):
        raise SparkMLError("F1 needs a dataset with classes or tags.")
    pairs = [(main_output(outputs, label_kind), np.asarray(labels)) for outputs, labels in batches if len(labels)]
    if not pairs:
        return np.zeros((3, classes))
    chosen, labels = map(np.concatenate, zip(*pairs, strict=True))
    if chosen.dtype.kind not in "iub":
        chances = probabilities(chosen, label_kind, classes, are_logits(chosen))
        chosen = chances.argmax(axis=1) if label_kind == "class" else chances >= 0.5
    if label_kind == "multilabel":
        return np.array([(chosen * labels).sum(0), chosen.sum(0), labels.sum(0)], float)
    chosen = chosen.ravel()
    return np.array(
        [np.bincount(each, minlength=classes) for each in (labels[chosen == labels], chosen, labels)], float
    )


def f1_scores(counts: np.ndarray) -> dict[str, float]:
    hits, predicted, true = counts[:, counts[1] + counts[2] > 0]
    each = 2 * hits / (predicted + true)
    return dict(zip(F1_METRICS, (float(each.mean()), float(each @ true / max(1, true.sum()))), strict=True))
