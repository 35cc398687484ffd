"""A search as an Optuna study, for Optuna's own plots and analyses."""

from __future__ import annotations

from datetime import datetime
from typing import Any

import optuna
from optuna.trial import TrialState as Told

from sparkml.search.optuna_sampler import Axis, quietly
from sparkml.search.state import SearchState
from sparkml.search.trial_state import TrialState


def _study(state: SearchState, trials: list[TrialState], *, stopped_as: Any) -> Any:
    dimensions = state.dimensions
    axes = {name: Axis(dimension) for name, dimension in dimensions.items()}
    direction = "minimize" if state.goal.prefers_lower else "maximize"
    study = optuna.create_study(study_name=state.settings.name, direction=direction)
    for trial in trials:
        told = Told.FAIL
        if trial.is_usable:
            told = stopped_as if trial.state == "stopped" else Told.COMPLETE
        held = [name for name, value in trial.params.items() if name in axes and dimensions[name].holds(value)]
        frozen = optuna.trial.create_trial(
            state=told,
            value=trial.score if trial.is_usable else None,
            params={name: axes[name].encode(trial.params[name]) for name in held},
            distributions={name: axes[name].distribution for name in held},
            intermediate_values=trial.scores(),
            user_attrs={"state": trial.state, "error": trial.error},
        )
        frozen.datetime_start, frozen.datetime_complete = (
            datetime.fromtimestamp(moment or state.updated) for moment in (trial.started, trial.ended)
        )
        study.add_trial(frozen)
    return study


def as_study(state: SearchState) -> Any:
    """A search as an Optuna study in memory."""
    with quietly():
        return _study(state, state.trials, stopped_as=Told.PRUNED)


def importances(state: SearchState) -> dict[str, float]:
    """By PED-ANOVA, which takes milliseconds. Stopped trials count, with their best scores. Empty if it cannot tell."""
    with quietly():
        study = _study(state, state.ranked()[:2000], stopped_as=Told.COMPLETE)
        try:
            found = optuna.importance.get_param_importances(
                study, evaluator=optuna.importance.PedAnovaImportanceEvaluator()
            )
        except (ValueError, RuntimeError, AssertionError):
            return {}
    return {name: float(share) for name, share in found.items() if name in state.settings.varying}
