"""How far apart two trials' scores can be by chance alone, where the validation split is small."""

from __future__ import annotations

import math
from dataclasses import dataclass

from sparkml.search.goal import Goal
from sparkml.search.records import Settings

SMALL_SPLIT = 1000  # images. From here on, chance is small beside the differences that a scheduler acts on.
_STANDARD_ERRORS = 2
_SHARES = ("accuracy", "acc", "f1", "precision", "recall", "auc")


@dataclass(frozen=True)
class Noise:
    """The noise in a search's scores. The default is none.

    Attributes:
        images: How many images a score is measured on, or 0 where its noise is not to count.
        is_share: Whether a score is a share of those, as an accuracy is. Otherwise it is a mean, as a loss is.
    """

    images: int = 0
    is_share: bool = False

    @classmethod
    def of(cls, goal: Goal, settings: Settings) -> Noise:
        """Only a metric whose name starts with `val_` is known to come from the validation split."""
        images = settings.data.counts.get("validation", 0) if settings.data else 0
        if not goal.metric.startswith("val_") or images >= SMALL_SPLIT:
            return cls()
        return cls(images, any(word in _SHARES for word in goal.metric.split("_")))

    def margin(self, cost: float) -> float:
        """How much lower than this another cost has to be, for that to be more than chance."""
        if not self.images:
            return 0
        size = abs(cost)
        if self.is_share and size <= 1:
            return self._margin_of(max(size * (1 - size), 1 / self.images))
        return self._margin_of(size * size)  # the losses of single images spread about as widely as their mean is large

    def _margin_of(self, variance: float) -> float:
        """`variance` is that of one image's score. The difference of two means has twice that of one."""
        return _STANDARD_ERRORS * math.sqrt(2 * variance / self.images)
