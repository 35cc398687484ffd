"""What the MLflow runs of a search should look like, worked out from the journal alone."""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from sparkml.reports import leaderboard
from sparkml.reports.charts import STATE_COLOURS
from sparkml.search.confirmation import confirmation_of
from sparkml.search.folded import FoldedTrial
from sparkml.search.goal import Goal
from sparkml.search.paths import trial_name
from sparkml.search.schedulers import SCHEDULERS
from sparkml.search.state import SearchState
from sparkml.search.trial_state import TrialState
from sparkml.tracking.names import as_text, clean_key, storable

SEARCH_TAG, TRIAL_TAG, REVISION_TAG = "sparkml.search", "sparkml.trial", "sparkml.revision"
CALL_TAG = "sparkml.turn"  # of a parent run: the latest call that has logged to it
LONGEST_NAME = 250
LONGEST_PARAM = 6000
LONGEST_TAG = 5000

# A stopped trial ended well, and can be the best. MLflow draws KILLED as a failure.
_TRIAL_STATUS = {"complete": "FINISHED", "stopped": "FINISHED", "failed": "FAILED", "diverged": "FAILED"}
_TAGGED_SETTINGS = ("metric", "mode", "trials", "epochs", "sampler", "scheduler")
_SEARCH_STATUS = {"finished": "FINISHED", "failed": "FAILED"}


class Point(NamedTuple):
    """One value of a metric.

    Attributes:
        time: In milliseconds since 1970.
        may_repeat: Whether the same value at the same step is another point when it comes at another time.
    """

    key: str
    step: int
    value: float
    time: int
    may_repeat: bool = False

    @property
    def identity(self) -> tuple[str, int, str]:
        """All but its time. The value is text, as which NaN equals itself."""
        return self.key, self.step, repr(float(self.value) + 0.0)


@dataclass(frozen=True)
class Run:
    """What one run in MLflow should hold, going by the journal and the outbox."""

    name: str
    status: str
    revision: str  # changes whenever anything else here does
    started: float
    ended: float
    params: dict[str, str]
    tags: dict[str, str]
    points: list[Point]
    deleted_tags: frozenset[str] = frozenset()


def score_name(goal: Goal) -> str:
    """The name of the metric by which runs are ranked, before it is cleaned."""
    return f"best_{goal.metric}"


def texts(values: Mapping[str, Any], longest: int) -> dict[str, str]:
    """Params or tags as MLflow takes them. Those that are None are left out."""
    return {clean_key(name): as_text(value)[:longest] for name, value in values.items() if value is not None}


def _points(values: Iterable[tuple[str, int, float, float]]) -> list[Point]:
    # MLflow stores infinity as the largest float, which would sort a diverged trial to the top.
    return [
        Point(clean_key(name), step, value if math.isfinite(value) else math.nan, int(at * 1000))
        for name, step, value, at in values
    ]


def trial_run(search: SearchState, trial: TrialState, abandoned: bool) -> Run:
    """`abandoned` means that the driver is gone without a word."""
    suspended = abandoned or search.outcome is not None
    unfinished = "interrupted" if suspended else "running"
    state = trial.state if trial.is_final else unfinished
    points = [
        (name, epoch, value, trial.times[epoch]) for epoch, row in trial.history.items() for name, value in row.items()
    ]
    ended = trial.ended or search.updated
    last = trial.history.get(trial.epochs, {})
    points += [(name, trial.epochs, value, ended) for name, value in trial.returned.items() if name not in last]
    points += [
        (f"system/{name}", epoch, value, trial.times.get(epoch, ended))
        for epoch, row in trial.usage.items()
        for name, value in row.items()
    ]
    is_ranked = trial.is_usable and trial.fold is None and not trial.lacks_folds
    if is_ranked and trial.score is not None:
        points.append((score_name(search.goal), trial.best_epoch or trial.epochs, trial.score, ended))
    if isinstance(trial, FoldedTrial) and trial.is_final and trial.spread is not None:
        points.append((f"std_{search.goal.metric}", trial.epochs, trial.spread, ended))
    changes = "; ".join(change.summary for change in trial.changes)
    tags = {
        "sparkml.state": state,
        "sparkml.error": trial.error,
        "mlflow.runColor": STATE_COLOURS.get(state),  # the dashboard's dot beside the run, and its line in charts
        "sparkml.attempts": trial.attempts,
        "sparkml.rerun_of": None if trial.repeats is None else trial_name(trial.repeats),
        "sparkml.fold": trial.fold,
        "sparkml.broken_gates": ("; ".join(trial.broken_gates) or None) if trial.is_final else None,
        "sparkml.donors": ", ".join(f"{trial_name(each.donor)} at {each.epoch}" for each in trial.adoptions) or None,
        "sparkml.before_change": changes or None,
        "sparkml.seed": trial.seed,
    }
    if trial.spans:
        place = trial.spans[-1].place
        tags |= {"sparkml.host": place.host, "sparkml.gpus": ",".join(place.gpus) or None}
    # MLflow's params can never change, so those that still may are held back.
    may_change = SCHEDULERS[search.settings.scheduler].changes_params and not trial.is_final
    params = {} if may_change else trial.params
    return Run(
        name=trial.title,
        status="RUNNING" if state == "running" else _TRIAL_STATUS.get(state, "KILLED"),
        revision=f"{trial.revision} {state}" + (f" {zlib.crc32(changes.encode(errors='replace'))}" if changes else ""),
        started=trial.started or search.updated,
        ended=ended,
        params=texts({name: as_text(value) for name, value in params.items()}, LONGEST_PARAM),
        tags=texts(tags, LONGEST_TAG),
        points=_points(points),
    )


def parent_run(search: SearchState, abandoned: bool) -> Run:
    """The best params are tags: MLflow's params can never change, and a longer search may find better ones."""
    settings, ranked = search.settings, search.ranked()
    outcome = search.outcome or ("interrupted" if abandoned else "running")
    tags: dict[str, Any] = {"sparkml.state": outcome, "sparkml.error": search.reason}
    tags |= {f"sparkml.{key}": getattr(settings, key) for key in _TAGGED_SETTINGS}
    tags["sparkml.changes"] = leaderboard.changes_line(search) or None
    tags |= {
        "sparkml.dataset_version": settings.data.version if settings.data else None,
        "sparkml.version": settings.source["sparkml"],
        "mlflow.source.git.commit": settings.source.get("commit"),
    }
    if ranked:
        tags |= {"best.trial": ranked[0].name, "best.score": ranked[0].score}
        tags |= {f"best.params.{name}": as_text(value) for name, value in ranked[0].params.items()}
    if search.goal.others:
        tags["best.front"] = ", ".join(trial.name for trial in search.front())
    if confirmation := confirmation_of(search):
        tags["best.confirmation"] = confirmation.verdict
    tags["mlflow.note.content"] = _summary(search, ranked)

    ended = sorted((trial for trial in search.trials if trial.is_final), key=lambda trial: trial.revision)
    whole = set(search.comparable())
    steps = {trial: step for step, trial in enumerate(ended, 1) if trial in whole}
    points = [
        (score_name(search.goal), steps[trial], best, trial.ended or 0.0)
        for trial, best in zip(steps, search.goal.best_so_far(steps), strict=True)
    ]
    params = {"trainer": settings.trainer, "metric": settings.metric, "mode": settings.mode}
    params |= {f"space.{name}": text for name, text in settings.space.items()}
    return Run(
        name=storable(settings.name)[:LONGEST_NAME],
        status="RUNNING" if outcome == "running" else _SEARCH_STATUS.get(outcome, "KILLED"),
        revision=f"{len(ended)} {outcome} {search.revision if search.outcome else ''}",
        started=search.started,
        ended=search.updated,
        params=texts(params, LONGEST_PARAM),
        tags=texts(tags, LONGEST_TAG),
        points=_points(points),
    )


def _code(value: Any) -> str:
    """Users' text, shown as it is in Markdown."""
    text = " ".join(as_text(value).split())[:200]
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}"


def _summary(search: SearchState, ranked: list[TrialState]) -> str:
    counts = ", ".join(f"{count} {state}" for state, count in search.counts().items())
    if not ranked:
        return f"No result yet. Trials: {counts or 'none'}."
    best = ranked[0]
    lines = [
        f"The best is **{best.name}**, with {_code(search.goal.metric)} **{best.score:.5g}**. Trials: {counts}.",
        "",
        f"{leaderboard.spending_line(search)} The plots are in `report.html`, under Artifacts.",
        "",
    ]
    return "\n".join(lines + [f"- {_code(name)}: {_code(value)}" for name, value in best.params.items()])
