"""For each kind of label: the numbers that a record adds to its slices, and the metrics that follow from their sums.

Every metric is a function of sums. That lets one pass serve all slices, and gives each metric its interval.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from sparkml.errors import SparkMLError
from sparkml.evaluation import curves

Blocks = dict[str, Any]  # each a matrix with a row for each record, or arrays of their sums with the columns last
CALIBRATION_BINS = 15
_TINY = np.finfo(np.float64).eps  # where scikit-learn clips a probability


class Value(NamedTuple):
    value: np.ndarray
    range: str  # a "share" of so many `records`, one class's "f1", "unit" (0 to 1), "positive", "up to 1" or "any"
    records: np.ndarray | None = None  # where it is not that of the slice
    noise: np.ndarray | None = None  # how much of it chance alone would give


class Scored(NamedTuple):
    blocks: Blocks
    loss: np.ndarray  # for finding weak slices: 0 or 1 for a wrong answer, or the size of the error
    blame: np.ndarray  # for choosing the mistakes to show: the higher, the more confident or the larger


def ratio(top: Any, bottom: Any) -> np.ndarray:
    """NaN where it is undefined."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(np.asarray(bottom) > 0, top / bottom, np.nan)


def _mean(values: np.ndarray, weights: Any = 1) -> np.ndarray:
    weights = np.where(np.isnan(values), 0, weights)
    return ratio((np.nan_to_num(values) * weights).sum(-1), weights.sum(-1))


def _means(sums: Blocks, ranges: dict[str, str]) -> dict[str, Value]:
    return {
        name: Value(ratio(sums[name][..., 0], sums["count"][..., 0]), kind)
        for name, kind in ranges.items()
        if name in sums
    }


def _spread(columns: np.ndarray, width: int, values: np.ndarray | None = None) -> Any:
    """A sparse matrix with these entries in each row."""
    each = columns.size // len(columns)
    data = np.ones(columns.size) if values is None else values.ravel()
    return sparse.csr_matrix((data, columns.ravel(), np.arange(0, columns.size + 1, each)), (len(columns), width))


class Problem(ABC):
    headline: str  # the metric by which slices are ranked
    names: tuple[str, ...]  # of all its metrics
    classes: Sequence[str] = ()

    @abstractmethod
    def score(self, labels: pa.Array, predictions: pa.Array, chances: np.ndarray | None) -> Scored:
        """Runs in tasks. No argument holds a null."""

    @abstractmethod
    def metrics(self, sums: Blocks, *, by_class: bool) -> dict[str, Value]:
        """Runs on the driver, on many slices at once. `sums` also has the `count` of records."""


class Numbers(Problem):
    headline, names = "mae", ("mae", "rmse", "r2")

    def score(self, labels: pa.Array, predictions: pa.Array, chances: np.ndarray | None) -> Scored:
        true = labels.to_numpy()
        error = np.abs(predictions.to_numpy() - true)
        return Scored({"mae": error, "squares": np.column_stack([error**2, true, true**2])}, error, error)

    def metrics(self, sums: Blocks, *, by_class: bool) -> dict[str, Value]:
        count, (errors, total, squares) = sums["count"][..., 0], np.moveaxis(sums["squares"], -1, 0)
        variation = squares - ratio(total**2, count)
        unexplained = ratio(errors, np.where(variation > 1e-13 * squares, variation, 0))
        rmse = np.sqrt(np.maximum(0, ratio(errors, count)))
        return _means(sums, {"mae": "positive"}) | {
            "rmse": Value(rmse, "positive"),
            "r2": Value(1 - unexplained, "up to 1"),
        }


def edit_distance(one: Sequence[Any], other: Sequence[Any]) -> int:
    row = list(range(len(other) + 1))
    for at, symbol in enumerate(one, 1):
        corner, row[0] = row[0], at
        for place, theirs in enumerate(other, 1):
            corner, row[place] = row[place], min(row[place] + 1, row[place - 1] + 1, corner + (symbol != theirs))
    return row[-1]


class Sequences(Problem):
    headline, names = "exact_match", ("exact_match", "edit_distance", "symbol_error_rate")

    def score(self, labels: pa.Array, predictions: pa.Array, chances: np.ndarray | None) -> Scored:
        pairs = zip(labels.to_pylist(), predictions.to_pylist(), strict=True)
        edits = np.array([0 if true == given else edit_distance(true, given) for true, given in pairs], float)
        blocks = {"exact_match": edits == 0, "edit_distance": edits, "symbols": pc.list_value_length(labels).to_numpy()}
        return Scored(blocks, edits > 0, edits)

    def metrics(self, sums: Blocks, *, by_class: bool) -> dict[str, Value]:
        rate = Value(ratio(sums["edit_distance"][..., 0], sums["symbols"][..., 0]), "positive")
        return _means(sums, {"exact_match": "share", "edit_distance": "positive"}) | {"symbol_error_rate": rate}


class Classes(Problem):
    """`classes` are the model's, and then those that only the labels or another model have."""

    headline = "accuracy"

    def __init__(
        self, classes: Sequence[str], scored: Sequence[str], top_k: Sequence[int], is_multilabel: bool
    ) -> None:
        """`scored` are the classes that the probabilities are for, in their order."""
        self.classes, self.scored, self.is_multilabel = classes, scored, is_multilabel
        self.top_k = [k for k in top_k if 1 < k < len(scored)]
        averaged = [f"{name}_{how}" for name in ("f1", "precision", "recall") for how in ("macro", "micro", "weighted")]
        self.names = (
            "accuracy",
            *averaged,
            *["hamming_loss"] * self.is_multilabel,
            *(f"top_{k}_accuracy" for k in self.top_k),
            *("log_loss", "roc_auc", "pr_auc", "calibration_error"),
            *(
                f"{name}[{each}]"
                for name in ("precision", "recall", "f1", "roc_auc", "pr_auc")
                for each in self.classes
            ),
        )

    def indices(self, names: pa.Array) -> np.ndarray:
        found = pc.index_in(names, pa.array(self.classes, pa.string()))
        if found.null_count:
            raise SparkMLError("A list of labels holds a null, or the predictions changed while they were read.")
        return found.to_numpy().astype(np.int64)

    def _hot(self, names: pa.Array) -> Any:
        if not self.is_multilabel:
            return _spread(self.indices(names), len(self.classes))
        places = (pc.list_parent_indices(names).to_numpy(), self.indices(names.flatten()))
        return sparse.csr_matrix((np.ones(len(places[0])), places), (len(names), len(self.classes))).sign()

    def score(self, labels: pa.Array, predictions: pa.Array, chances: np.ndarray | None) -> Scored:
        true, chosen = self._hot(labels), self._hot(predictions)
        hits = true.multiply(chosen).tocsr()
        slips = np.diff(true.indptr) + np.diff(chosen.indptr) - 2 * np.diff(hits.indptr)
        blocks = {"accuracy": slips == 0, "hits": hits, "chosen": chosen, "true": true}
        if self.is_multilabel:
            blocks["hamming_loss"] = slips / len(self.classes)
        if chances is None:
            return Scored(blocks, slips > 0, slips)
        if list(self.scored) != list(self.classes):
            given, chances = chances, np.zeros((len(chances), len(self.classes)))
            chances[:, self.indices(pa.array(self.scored, pa.string()))] = given
        truth = true.astype(bool).toarray()
        if self.is_multilabel:
            right = np.where(truth, chances, 1 - chances)
            best_true, claimed, came = np.where(truth, chances, -1).max(1), chances, truth
        else:
            right = chances[truth][:, None]
            best_true, claimed = right[:, 0], chances.max(1, keepdims=True)
            came = (chances.argmax(1) == true.indices)[:, None]
        blocks["log_loss"] = -np.log(np.clip(right, _TINY, 1 - _TINY)).mean(1)
        ahead = (~truth & (chances >= best_true[:, None])).sum(1)  # a tie counts against the model
        blocks |= {f"top_{k}_accuracy": (ahead < k) & truth.any(1) for k in self.top_k}
        bins = np.minimum((claimed * CALIBRATION_BINS).astype(np.int64), CALIBRATION_BINS - 1)[..., None] * 4
        facts = np.stack([np.ones(claimed.shape), claimed, came, claimed * (1 - claimed)], -1)
        blocks["calibration"] = _spread(bins + np.arange(4), 4 * CALIBRATION_BINS, facts)
        blocks[curves.BLOCK] = _spread(curves.cells(chances, truth), curves.WIDTH * len(self.classes))
        blame = 1 - right.min(1) if self.is_multilabel else claimed[:, 0]
        return Scored(blocks, slips > 0, np.where(slips > 0, blame, 0))

    def metrics(self, sums: Blocks, *, by_class: bool) -> dict[str, Value]:
        hits, chosen, true = sums["hits"], sums["chosen"], sums["true"]
        found = _means(sums, {"accuracy": "share"})
        each = {}
        for name, top, bottom in (("f1", 2 * hits, chosen + true), ("precision", hits, chosen), ("recall", hits, true)):
            each[name] = ratio(top, bottom), bottom - hits * (name == "f1")
            found[f"{name}_macro"] = Value(_mean(each[name][0]), "unit")
            found[f"{name}_micro"] = Value(
                ratio(top.sum(-1), bottom.sum(-1)), "unit" if self.is_multilabel else "share"
            )
            found[f"{name}_weighted"] = Value(_mean(each[name][0], true), "unit")
        tops = {f"top_{k}_accuracy": "share" for k in self.top_k}
        found |= _means(sums, {"hamming_loss": "unit", **tops, "log_loss": "positive"})
        if "calibration" in sums:
            count, claimed, came, variance = (sums["calibration"][..., at::4] for at in range(4))
            noise = ratio(np.sqrt(2 / np.pi * np.maximum(variance, 0)).sum(-1), count.sum(-1))
            found["calibration_error"] = Value(
                ratio(np.abs(claimed - came).sum(-1), count.sum(-1)), "unit", noise=noise
            )
        for name, (values, counts) in each.items() if by_class else ():
            for at, title in enumerate(self.classes):
                found[f"{name}[{title}]"] = Value(values[..., at], "f1" if name == "f1" else "share", counts[..., at])
        return found


def metric_names(top_k: Sequence[int]) -> list[str]:
    """Of every kind of label, without those of single classes."""
    tops = [f"top_{k}_accuracy" for k in top_k]
    return [*Classes((), (), (), True).names, *tops, *Numbers.names, *Sequences.names]
