"""The last round: whether the winner is really ahead of the next few, or was lucky in its seed."""

from __future__ import annotations

import math
import statistics
from typing import TYPE_CHECKING

from sparkml.search.state import SearchState, trial_name

if TYPE_CHECKING:
    import pandas as pd


def _is_lower(one: list[float], other: list[float]) -> bool:
    """Welch's t-test, one-sided, at 95%."""
    if min(len(one), len(other)) < 2:
        return False
    gap = statistics.fmean(other) - statistics.fmean(one)
    errors = [statistics.variance(each) / len(each) for each in (one, other)]
    if not any(errors):
        return gap > 0
    from scipy.special import stdtr

    freedom = sum(errors) ** 2 / (errors[0] ** 2 / (len(one) - 1) + errors[1] ** 2 / (len(other) - 1))
    return bool(stdtr(freedom, gap / math.sqrt(sum(errors))) > 0.95)


class Confirmation:
    """The best few trials, rerun with new seeds. Their first scores are left out, since luck helped choose them.

    Attributes:
        ahead: Whether the best trial beats each of the others, with 95% confidence.
        verdict: That, in a sentence.
    """

    def __init__(self, state: SearchState) -> None:
        self._goal = state.goal
        self._trials = state.ranked()[: state.settings["confirm"]]
        self._losses = {
            trial.number: [
                each.loss
                for each in state.reruns
                if each.repeats == trial.number and each.is_usable and each.loss is not None
            ]
            for trial in self._trials
        }
        winner, *others = self._losses
        mine, name = self._losses[winner], trial_name(winner)
        level = [other for other in others if not _is_lower(mine, self._losses[other])]
        better = [other for other in level if _is_lower(self._losses[other], mine)]
        self.ahead = bool(others) and not level
        if self.ahead:
            self.verdict = f"With new seeds, {name} is still ahead of {', '.join(map(trial_name, others))}."
        elif better:
            self.verdict = f"With new seeds, {name} is behind {', '.join(map(trial_name, better))}. Its win was luck."
        else:
            rivals = ", ".join(map(trial_name, level)) or "any other trial"
            self.verdict = f"With new seeds, {name} is not clearly ahead of {rivals}."

    def __repr__(self) -> str:
        return f"Confirmation({self.verdict!r})"

    @property
    def table(self) -> pd.DataFrame:
        """Each trial's `number`, its first `score`, and the `mean`, `std` and count (`seeds`) of its reruns."""
        import pandas as pd

        rows = []
        for trial in self._trials:
            scores = pd.Series(map(self._goal.turn, self._losses[trial.number]), dtype=float)
            rows.append((trial.number, trial.score, scores.mean(), scores.std(), len(scores)))
        return pd.DataFrame(rows, columns=["number", "score", "mean", "std", "seeds"])


def confirmation_of(state: SearchState) -> Confirmation | None:
    is_done = state.settings["confirm"] and state.reruns and state.outcome == "finished"
    return Confirmation(state) if is_done else None
