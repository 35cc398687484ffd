"""A search, as lines and tables for a terminal."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Mapping
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from sparkml.errors import some
from sparkml.logs import plural
from sparkml.reports.progress import bar, duration
from sparkml.search.state import SearchState
from sparkml.search.trial_state import TrialState

_COLOURS = {"complete": "green", "running": "cyan", "diverged": "yellow", "failed": "red", "timed_out": "red"}


def short(value: Any) -> str:
    """A param or a metric as brief text that is safe to print."""
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value)


def pairs(values: Mapping[str, Any]) -> str:
    """These values as `name=value`, on one line."""
    return " ".join(f"{name}={short(value)}" for name, value in values.items())


def ending_line(trial: TrialState, varying: list[str]) -> str:
    """A line that says how a trial ended, with those of its params that are `varying`."""
    scored = "no score yet" if trial.score is None else f"{trial.goal.metric} {trial.score:.5g}"
    outcome = trial.error or f"{scored} in {plural(trial.epochs, 'epoch')}"
    params = pairs({name: trial.params[name] for name in varying if name in trial.params})
    name = trial.name if trial.repeats is None else f"{trial.name}, of trial {trial.repeats},"
    return f"{name} {trial.state}: {outcome}" + (f" ({params})" if params else "")


def counts_line(state: SearchState) -> str:
    """How many trials are in each state, in words."""
    return ", ".join(f"{count} {name}" for name, count in state.counts().items()) or "no trial has started"


def progress_line(state: SearchState) -> str:
    """A search's progress on one line, for a log that cannot be redrawn."""
    ranked = state.ranked()
    best = f" The best {state.goal.metric} is {ranked[0].score:.5g}." if ranked else ""
    return f"Of {plural(state.settings.trials, 'trial')}: {counts_line(state)}.{best}"


def changes_line(state: SearchState) -> str:
    """Which trials came before a change of settings, and what changed. Empty if nothing has."""
    earlier = [trial.number for trial in state.trials if trial.changes]
    if not earlier:
        return ""
    changes = "; ".join(change.summary for change in state.changes)
    return f"{plural(len(earlier), 'trial')} ({some(earlier, 12)}) ran before this change: {changes}."


def spending_line(state: SearchState) -> str:
    """Where the slots' time went, and what early stopping saved."""
    spent, parts = state.slot_seconds, []
    if total := sum(spent.values()):
        parts.append(
            f"Slots were busy for {spent['busy'] / total:.0%} of their {duration(total)}, starting for "
            f"{spent['starting'] / total:.0%} and idle for {spent['idle'] / total:.0%}."
        )
    ranked, epochs = state.ranked(), state.settings.epochs
    if saved := sum(max(0, epochs - trial.epochs) for trial in ranked if trial.state == "stopped"):
        parts.append(
            f"Early stopping saved {saved / (saved + sum(trial.epochs for trial in ranked)):.0%} of the epochs."
        )
    return " ".join(parts)


def table(state: SearchState, trials: Iterable[TrialState]) -> Table:
    """Users' text goes in as Text, which is never read as markup."""
    varying = state.settings.varying
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for title in ("trial", "state", state.goal.metric, "epochs", *varying):
        result.add_column(Text(title), justify="left" if title == "state" else "right", overflow="fold")
    for trial in trials:
        score = "" if trial.score is None else f"{trial.score:.5g}"
        params = (short(trial.params[name]) if name in trial.params else "" for name in varying)
        state_text = Text(trial.state, _COLOURS.get(trial.state, ""))
        number = str(trial.number) if trial.repeats is None else f"{trial.repeats} again"
        result.add_row(
            f"*{number}" if trial.changes else number,
            state_text,
            score,
            str(trial.epochs),
            *map(Text, params),
        )
    return result


def live(state: SearchState, started: float) -> RenderableType:
    """A search's progress for a terminal. `started` is when this call began, on the monotonic clock."""
    ended, total = sum(trial.is_final for trial in state.trials), state.settings.trials
    shown = state.ranked()[:3] + [trial for trial in state.everything if trial.state == "running"][:12]
    seconds = time.monotonic() - started
    detail = f"{ended} of {total} trials, {duration(seconds)}"
    if recent := sum((trial.ended or 0) > time.time() - seconds for trial in state.trials):
        detail += (
            f", {recent * 60 / seconds:.3g} a minute, about {duration(max(0, total - ended) * seconds / recent)} left"
        )
    progress = bar("Searching", ended, total, detail)
    return Group(progress, table(state, shown) if shown else Text("Starting slots..."))
