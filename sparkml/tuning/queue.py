"""What runs next: trials that are waiting, then new points, then the last round's reruns."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from itertools import islice

from sparkml.search.samplers import Points
from sparkml.search.space import Params, canonical
from sparkml.search.state import SearchState, TrialState
from sparkml.tuning.options import TuneOptions


def reaches_target(trial: TrialState, options: TuneOptions) -> bool:
    return options.target is not None and trial.loss is not None and trial.loss <= trial.goal.turn(options.target)


def missing_reruns(state: SearchState, options: TuneOptions) -> list[TrialState]:
    """The best few trials, each as often as it has yet to be rerun."""
    best = state.ranked()[: options.confirm]
    done = [each.repeats for each in state.reruns]
    return [trial for trial in best for _ in range(options.confirm_seeds - done.count(trial.number))]


def planned_trials(state: SearchState, options: TuneOptions) -> int:
    """`trials`, or fewer where a grid will be used up first."""
    if options.sampler != "grid":
        return options.trials
    most = min(options.trials, sys.maxsize)
    points = {*map(canonical, options.start_points), *map(canonical, islice(options.space.grid(), most))}
    new = points - {canonical(trial.params_at(0)) for trial in state.trials}
    return min(options.trials, len(state.trials) + len(new))


def work_left(state: SearchState, options: TuneOptions) -> int:
    """At most this many trials will run."""
    is_reached = any(reaches_target(trial, options) for trial in state.ranked()[:1])
    new = 0 if is_reached else planned_trials(state, options) - len(state.trials)
    trials = max(0, new) + sum(not trial.is_final for trial in state.everything)
    return trials + (options.confirm * options.confirm_seeds if trials else len(missing_reruns(state, options)))


class TrialQueue:
    def __init__(self, state: SearchState, options: TuneOptions, record: Callable[..., None]) -> None:
        self._state, self._options, self._record = state, options, record
        self._points = Points(options.sampler, options.space, options.seed, options.trials, options.start_points)
        self.waiting = [trial for trial in state.everything if not trial.is_final]
        self.takes_new = not any(reaches_target(trial, options) for trial in state.ranked()[:1])
        self.owes_last_round = bool(options.confirm)

    def unstarted(self) -> int:
        is_open = self.takes_new and not self._points.used_up
        return len(self.waiting) + is_open * max(0, self._options.trials - len(self._state.trials))

    def next(self) -> TrialState | None:
        if self.waiting:
            return self.waiting.pop(0)
        if not self.unstarted() or (params := self._points.next(self._state.trials)) is None:
            return None
        return self._create(len(self._state.trials), params)

    def begin_last_round(self) -> None:
        self.owes_last_round = False
        for trial in missing_reruns(self._state, self._options):
            self.waiting.append(self._create(-1 - len(self._state.reruns), trial.params, repeats=trial.number))

    def _create(self, number: int, params: Params, **more: int) -> TrialState:
        self._record("created", number, params=params, seed=trial_seed(self._options.seed, number), **more)
        return self._state.get(number)


def trial_seed(seed: int, number: int) -> int:
    return random.Random(f"{seed}:trial:{number}").getrandbits(30)
