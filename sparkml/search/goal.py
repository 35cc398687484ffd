"""What a search is after. Only this module knows whether a higher or a lower score is better.

A *score* is the value of the search's metric, as the trainer reports it. A *cost* is a score that is turned so that
lower is always better. Samplers and schedulers see costs, and users see scores.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, Protocol, TypeVar

Mode = Literal["min", "max"]
Standing = tuple[float, float]  # a cost, and what decides between equal costs. Lower is better.
_WORST = sys.float_info.max  # JSON has no infinity


class Ranked(Protocol):
    """Anything with a best cost, such as a trial."""

    @property
    def cost(self) -> float | None:
        """None if it has no score."""

    @property
    def metrics(self) -> Mapping[str, float]:
        """Those that came with that cost."""


_Ranked = TypeVar("_Ranked", bound=Ranked)


@dataclass(frozen=True)
class Goal:
    """Which metric counts, and which of two trials is ahead.

    Attributes:
        metric: The name under which trials report it.
        mode: Whether its lowest or its highest value is the best.
        breaks_ties: Whether the lower loss wins among equal scores. Otherwise the earlier one does.
    """

    metric: str = ""
    mode: Mode = "min"
    breaks_ties: bool = True

    @property
    def prefers_lower(self) -> bool:
        """For tools that sort scores themselves."""
        return self.mode == "min"

    def cost(self, metrics: Mapping[str, float]) -> float | None:
        """The cost of one epoch's metrics. It is None where the metric is absent, NaN or infinite."""
        score = metrics.get(self.metric, math.nan)
        return self._turned(score) if math.isfinite(score) else None

    def standing(self, metrics: Mapping[str, float]) -> Standing | None:
        """What one epoch's metrics are ranked by, or None if they have no cost."""
        cost = self.cost(metrics)
        return None if cost is None else (cost, self._tie_breaker(metrics))

    def _tie_breaker(self, metrics: Mapping[str, float]) -> float:
        loss = metrics.get("val_loss", metrics.get("loss", math.nan))
        return loss if self.breaks_ties and math.isfinite(loss) else _WORST

    def score_of(self, cost: float) -> float:
        """The score that has this cost."""
        return self._turned(cost)

    def _turned(self, value: float) -> float:
        return value if self.prefers_lower else -value

    def is_given(self, metrics: Mapping[str, float]) -> bool:
        """Whether the metric is among these, with any value."""
        return self.metric in metrics

    def divergence(self, metrics: Mapping[str, float]) -> str | None:
        """Words such as "val_loss is nan", if the metric is NaN or infinite."""
        score = metrics.get(self.metric, 0)
        return None if math.isfinite(score) else f"{self.metric} is {score}"

    def ranked(self, trials: Iterable[_Ranked]) -> list[_Ranked]:
        """The trials, best first. Full equals keep their order, and those without a score come last."""
        return sorted(trials, key=lambda trial: (_cost_or_worst(trial), self._tie_breaker(trial.metrics)))

    def best_so_far(self, trials: Iterable[Ranked]) -> list[float]:
        """For each of these trials, the best score among it and those before it."""
        return [self.score_of(cost) for cost in accumulate(map(_cost_or_worst, trials), min)]

    def reaches(self, trial: Ranked, target: float | None) -> bool:
        """Whether a trial's best score is at least as good as `target`."""
        return target is not None and _cost_or_worst(trial) <= self._turned(target)


def _cost_or_worst(trial: Ranked) -> float:
    return math.inf if trial.cost is None else trial.cost
