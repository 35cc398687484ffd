"""ROC and precision-recall curves, from each class's histograms of its scores for positives and for negatives."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

BLOCK = "histograms"
BINS = 512
WIDTH = 2 * BINS
_REACH = 16  # the bins are even in the logit, out to here, so that confident models' scores stay apart


def bins_of(chances: np.ndarray) -> np.ndarray:
    """The bin of each probability. The bins are evenly spaced in the logit."""
    with np.errstate(divide="ignore"):
        logits = np.log((chances / (1 - chances)).astype(np.float32))
    return np.clip((logits + _REACH) * (BINS / (2 * _REACH)), 0, BINS - 1).astype(np.int32)


def cells(chances: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """For each record and class, the cell that counts it. That follows from the class, the truth and the bin."""
    return bins_of(chances) + truth * np.int32(BINS) + np.arange(chances.shape[1], dtype=np.int32) * WIDTH


class Areas(NamedTuple):
    """For each class. It is NaN for one without both positives and negatives."""

    value: np.ndarray
    from_positives: np.ndarray  # the variance that each kind of record causes
    from_negatives: np.ndarray
    rarer: np.ndarray  # the count of the rarer kind

    def error(self) -> np.ndarray:
        """The standard error. A few records that happen to agree show no spread, so one more is taken to differ."""
        return np.sqrt(self.from_positives + self.from_negatives + (0.5 / self.rarer) ** 2)

    def averaged(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean over classes, and its standard error. A record that is hard for its own class is often hard for
        another too, so the two parts are added as if they always went together.
        """
        defined = (~np.isnan(self.value)).sum(-1)
        with np.errstate(invalid="ignore"):
            error = sum(np.sqrt(np.nansum(part, -1)) for part in (self.from_positives, self.from_negatives))
            return np.nansum(self.value, -1) / defined, error / defined


def _from_the_top(histograms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    split = histograms.reshape(*histograms.shape[:-1], -1, 2, BINS)[..., ::-1]
    return split[..., 1, :], split[..., 0, :]


def areas(histograms: np.ndarray) -> dict[str, Areas]:
    """The variances come from each record's influence on the area; for ROC that is DeLong's method."""
    positives, negatives = _from_the_top(histograms)
    hits, alarms = positives.cumsum(-1), negatives.cumsum(-1)
    all_positives, all_negatives = hits[..., -1:], alarms[..., -1:]
    rarer = np.minimum(all_positives, all_negatives)[..., 0]

    def summarised(of_positive: np.ndarray, of_negative: np.ndarray, value: np.ndarray) -> Areas:
        parts = value[..., 0], (positives * of_positive**2).sum(-1), (negatives * of_negative**2).sum(-1)
        area, from_positives, from_negatives = (np.where(rarer > 0, part, np.nan) for part in parts)
        return Areas(area, from_positives, from_negatives, rarer)

    def from_here_down(values: np.ndarray) -> np.ndarray:
        return values[..., ::-1].cumsum(-1)[..., ::-1]

    with np.errstate(divide="ignore", invalid="ignore"):
        beats, beaten = 1 - (alarms - negatives / 2) / all_negatives, (hits - positives / 2) / all_positives
        roc = (positives * beats).sum(-1, keepdims=True) / all_positives
        called = np.maximum(hits + alarms, 1)
        precision, pull = hits / called, positives / called**2
        average = (positives * precision).sum(-1, keepdims=True) / all_positives
        of_positive = (precision - average + from_here_down(pull * alarms)) / all_positives
        return {
            "roc_auc": summarised((beats - roc) / all_positives, (beaten - roc) / all_negatives, roc),
            "pr_auc": summarised(of_positive, -from_here_down(pull * hits) / all_positives, average),
        }


def points(histograms: np.ndarray) -> list[dict[str, np.ndarray] | None]:
    """Each class's curve, for drawing."""
    found: list[dict[str, np.ndarray] | None] = []
    for positives, negatives in zip(*_from_the_top(histograms), strict=True):
        used = positives + negatives > 0
        hits, alarms = positives.cumsum()[used], negatives.cumsum()[used]
        is_defined = positives.any() and negatives.any()
        rates = (
            {"recall": hits / hits[-1], "alarms": alarms / alarms[-1], "precision": hits / (hits + alarms)}
            if is_defined
            else None
        )
        found.append(rates)
    return found
