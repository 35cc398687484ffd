"""Tells a broken trainer, which should stop the search, from some bad corners of the space, which should not."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches

from sparkml.errors import some
from sparkml.search import stored
from sparkml.search.space import Space, canonical
from sparkml.search.state import SearchState, TrialState, trial_folder

MISSING_METRIC = "missing metric"
_ENOUGH = 4
_ENOUGH_IF_EXPLAINED = 12  # where the trials also share a param's value, as the first ones of a grid do


class EarlyFailures:
    """Looks at the first trials of one call of `tune`, in their order: failures end sooner than healthy trials."""

    def __init__(self, state: SearchState, space: Space) -> None:
        self._state, self._space = state, space
        self._started: list[TrialState] = []
        self._causes: dict[int, str | None] = {}

    def on_start(self, trial: TrialState) -> None:
        if len(self._started) < _ENOUGH_IF_EXPLAINED and trial not in self._started:
            self._started.append(trial)

    def on_end(self, trial: TrialState, cause: str | None) -> str | None:
        """Why the search should stop, if it should."""
        if trial not in self._started:
            return None
        self._causes[trial.number] = cause
        first = self._causes.get(self._started[0].number)
        alike = []
        for each in self._started:
            if first is None or self._causes.get(each.number) != first:
                break
            alike.append(each)
        if any(each.is_usable or (each.score is not None and not each.is_final) for each in self._started):
            return None
        enough = _ENOUGH
        if first == MISSING_METRIC:
            enough = 2 if all(each.history for each in alike) else _ENOUGH
        elif any(len({canonical(each.params.get(name)) for each in alike}) == 1 for name in self._space.varying):
            enough = _ENOUGH_IF_EXPLAINED
        if len(alike) < enough:
            return None
        return f"The first {len(alike)} trials all failed in the same way, so the search stopped.\n{explain(alike[0])}"


def explain(trial: TrialState) -> str:
    told = f"{trial.name}: {trial.error}"
    return f"{told}\n\n{trial.traceback.rstrip()}" if trial.traceback else told


def why_no_result(state: SearchState) -> str:
    counts = ", ".join(f"{count} {name}" for name, count in state.counts().items()) or "none has started"
    culprit = next((trial for trial in state.trials if trial.error), None)
    lines = [f"No trial gave a result ({counts})."]
    if culprit:
        lines.append(explain(culprit))
        if epochs := sorted(culprit.checkpoints_worth_keeping()):
            folder = f"{trial_folder(culprit.number)}/{stored.CHECKPOINTS}"
            lines.append(f"Its checkpoints are kept in {folder}, in the search's folder. Their epochs: {some(epochs)}.")
    if any(trial.state in ("failed", "timed_out") and trial.score is not None for trial in state.trials):
        lines.append("To go on with the failed trials, pass retry_failed=True to tune, or call train again.")
    return "\n".join(lines)


def missing_metric(trial: TrialState, returned: Iterable[str]) -> str:
    metric = trial.goal.metric
    given = list(dict.fromkeys(name for names in (*trial.history.values(), returned) for name in names))
    if not given:
        return f"It never gave the metric {metric!r}. Return it, or pass it to trial.report."
    hint = "".join(f" Did you mean {name!r}?" for name in get_close_matches(metric, given, n=1))
    return f"It never gave the metric {metric!r}. It gave: {some(given, 20)}.{hint}"
