"""What a model's outputs mean: which of them are its scores, and how those become probabilities and decisions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from sparkml.errors import SparkMLError, some
from sparkml.training.scale import Scale, scale_of_name

F1_METRICS = ("val_f1_macro", "val_f1_weighted")
_ROUNDING = 0.01  # of a probability in 16 bits
_SAY_WHICH = 'End it with a softmax or a sigmoid, or have it return {"logits": ...}.'
_SCORE_NAMES = ("probabilities", "probability", "probs", "prob", "softmax", "logistic", "logits", "logit", "scores")
_DECISION_NAMES = ("predictions", "prediction", "class_ids", "classes", "decoded", "output", "value")


def main_key(outputs: Any, label_kind: str | None) -> Any:
    """The name or the index of the output with the model's answer. None if the output is a single array."""
    if not isinstance(outputs, Mapping | list | tuple):
        return None
    keys = list(outputs) if isinstance(outputs, Mapping) else list(range(len(outputs)))
    names = (*_SCORE_NAMES, *_DECISION_NAMES) if label_kind in ("class", "multilabel") else _DECISION_NAMES
    chosen = keys[0] if len(keys) == 1 else next((name for name in names if name in keys), None)
    if chosen is None:
        raise SparkMLError(f"The model has several outputs ({some(keys)}). Name the main one {names[0]!r}.")
    return chosen


def main_output(outputs: Any, label_kind: str | None) -> np.ndarray:
    """The output with the model's answer."""
    key = main_key(outputs, label_kind)
    return np.asarray(outputs if key is None else outputs[key])


def probabilities(scores: np.ndarray, label_kind: str | None, classes: int, scale: Scale) -> np.ndarray:
    """A column for each class. One unit for two classes is read as the second one's.

    Raises:
        SparkMLError: If the scores do not fit the classes or their scale, or if it matters that the scale is unknown.
    """
    scores = scores.reshape(len(scores), -1).astype(np.float64)
    is_binary = label_kind == "class" and classes == 2 and scores.shape[1] == 1
    if scores.shape[1] != classes and not is_binary:
        raise SparkMLError(f"The model gives {scores.shape[1]} scores for each image, but has {classes} classes.")
    is_outside = ((scores < -_ROUNDING) | (scores > 1 + _ROUNDING)).any(axis=1, keepdims=True)
    if scale is Scale.PROBABILITIES and is_outside.any():
        raise SparkMLError(f"The model is built to give probabilities, but some are outside 0 to 1. {_SAY_WHICH}")
    if is_binary or label_kind == "multilabel":
        if scale is Scale.UNKNOWN:
            raise SparkMLError(f"Nothing in the model shows whether it gives logits or probabilities. {_SAY_WHICH}")
        scores = np.exp(-np.logaddexp(0, -scores)) if scale is Scale.LOGITS else scores.clip(0, 1)
        return np.hstack([1 - scores, scores]) if is_binary else scores
    # Of a model that does not show its scale, a row is taken as probabilities if it is a distribution.
    is_no_distribution = is_outside | (np.abs(scores.sum(axis=1, keepdims=True) - 1) > _ROUNDING)
    are_logits = is_no_distribution if scale is Scale.UNKNOWN else scale is Scale.LOGITS
    scores = np.where(are_logits, np.exp(scores - scores.max(axis=1, keepdims=True)), scores.clip(0, 1))
    return scores / scores.sum(axis=1, keepdims=True)


def f1_counts(
    batches: Iterable[tuple[Any, Any]],
    label_kind: str | None,
    classes: int,
    scale_of: Callable[[Any], Scale] = scale_of_name,
) -> np.ndarray:
    """From pairs of outputs and labels: for each class, its hits, its predictions and its true records.

    `scale_of` gives the scale of an output from its key.
    """
    if label_kind not in ("class", "multilabel"):
        raise SparkMLError("F1 needs a dataset with classes or tags.")
    pairs, key = [], None
    for outputs, labels in batches:
        if len(labels):
            key = main_key(outputs, label_kind)
            pairs.append((main_output(outputs, label_kind), np.asarray(labels)))
    if not pairs:
        return np.zeros((3, classes))
    chosen, labels = map(np.concatenate, zip(*pairs, strict=True))
    if chosen.dtype.kind not in "iub":
        is_by_rank = label_kind == "class" and chosen.size > len(chosen)  # the highest score wins on any scale
        if is_by_rank or ((chosen < -_ROUNDING) | (chosen > 1 + _ROUNDING)).any():
            scale = Scale.LOGITS
        else:  # if nothing else tells, it counts that no image of the whole split has a score outside 0 to 1
            scale = Scale.LOGITS if scale_of(key) is Scale.LOGITS else Scale.PROBABILITIES
        chances = probabilities(chosen, label_kind, classes, scale)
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
