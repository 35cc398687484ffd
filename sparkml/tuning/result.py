"""What a search found, read from its journal."""

from __future__ import annotations

import copy
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sparkml import pages
from sparkml.errors import SparkMLError
from sparkml.logs import log
from sparkml.reports import search_page
from sparkml.search import stored as storing
from sparkml.search.changes import Subject
from sparkml.search.confirmation import Confirmation, confirmation_of
from sparkml.search.state import SearchState, TrialState, read_log
from sparkml.storage import Location, PathLike, locate
from sparkml.tracking import results
from sparkml.tracking.store import read_link
from sparkml.training import saved
from sparkml.tuning.failures import why_no_result

if TYPE_CHECKING:
    import pandas as pd


class TrialResult:
    """One trial of a search.

    Attributes:
        number, params, state, error: As in `SearchResult.trials`.
        score: Its best finite value of the search's metric, or None.
        metrics: All the metrics of its best epoch.
        seed: What its libraries were seeded with.
        before_change: Whether it trained before the search's trainer, dataset, space or metric was changed. Its score
            may then not be comparable with those of later trials.
        adoptions: Under population based training, the `epoch`, the `donor` and the new `params` of each time that it
            went on from another trial's checkpoint.
    """

    def __init__(self, folder: Location, trial: TrialState, search: SearchState) -> None:
        self._folder, self._trial, self._search_id = folder, trial, search.id
        self._data = search.calls[max(trial.calls, default=-1)]["data"]  # what it was last trained on
        self.number, self.state, self.error, self.score = trial.number, trial.state, trial.error, trial.score
        self.params, self.metrics = copy.deepcopy(trial.params), trial.metrics
        self.seed = trial.seed
        self.before_change = bool(trial.changes)
        self.adoptions = [
            {key: copy.deepcopy(each[key]) for key in ("epoch", "donor", "params")} for each in trial.adoptions
        ]

    def __repr__(self) -> str:
        return f"TrialResult(number={self.number}, state={self.state!r}, score={self.score}, params={self.params})"

    @property
    def checkpoint(self) -> str | None:
        """The folder of its best epoch's checkpoint. docs/failures.md says which trials keep theirs."""
        stored = self._trial.checkpoints.get(self._trial.best_checkpoint_epoch() or 0)
        return str(self._folder / stored) if stored and (self._folder / stored).exists() else None

    @property
    def log(self) -> str:
        """All that it printed."""
        return read_log(self._folder, self._trial)

    def load_model(self) -> Any:
        """The best epoch's model: a Keras model, or an Estimator's SavedModel with a `predict(images)` added.

        Loading can run code that was saved with the model, so load only from folders that you trust.
        """
        with tempfile.TemporaryDirectory(prefix="sparkml-model-") as scratch:
            return saved.load(self._model_folder().fetch(Path(scratch)))

    def _run(self, tracking_uri: str | None) -> results.RunPlace | None:
        return results.place_of_trial(self._folder, self._search_id, self.number, tracking_uri)

    def _model_folder(self) -> Location:
        stored = self._trial.model or self._trial.checkpoints.get(self._trial.best_checkpoint_epoch() or 0)
        if stored and (self._trial.model or self.checkpoint):
            for fault in storing.faults(self._folder, stored, read=True):
                raise SparkMLError(f"The model of {self._trial.name} is damaged: {fault} Restore it from a copy.")
        if not stored or not (self._folder / stored / saved.CARD).exists():
            own = f" Its own checkpoint is in {self.checkpoint}." if self.checkpoint else ""
            raise SparkMLError(
                f"{self._trial.name} saved no model. KerasTrainer, EstimatorTrainer and trial.callback() save one "
                f"when a trial ends well; its log says if that failed.{own}"
            )
        if any(change.subject is Subject.GOAL for change in self._trial.changes) and self._trial.epochs > 1:
            log.warning(
                f"{self._trial.name} ended before the metric or the mode was changed. Its model is from the epoch "
                "that was best then, which may not be the epoch of its score."
            )
        return self._folder / stored


class SearchResult:
    """A search, as it was when `tune` returned or `open_search` read it.

    Attributes:
        run_id: The parent run in MLflow, or None if MLflow has not been reached.
        tracking_uri: The MLflow store that holds that run.
    """

    def __init__(self, folder: Location, state: SearchState, tracking_uri: str | None = None) -> None:
        self._folder, self._state = folder, state
        link = read_link(folder, state.id)
        self.run_id: str | None = link.get("run_id")
        self.tracking_uri: str = tracking_uri or link.get("tracking_uri") or state.settings["tracking_uri"]

    def __repr__(self) -> str:
        best = f", best={self.best}" if self._state.ranked() else ""
        return f"SearchResult({self.path!r}, trials={self._state.counts()}{best})"

    def _repr_html_(self) -> str:
        return pages.framed(search_page.report(self._folder, self._state))

    def to_optuna(self) -> Any:
        """A study in memory, with the same numbers. Stopped trials are PRUNED, and all that cannot be best are FAIL."""
        from sparkml.search.study import as_study

        return as_study(self._state)

    @property
    def path(self) -> str:
        return str(self._folder)

    @property
    def best(self) -> TrialResult:
        ranked = self._state.ranked()
        if not ranked:
            raise SparkMLError(why_no_result(self._state))
        return TrialResult(self._folder, ranked[0], self._state)

    @property
    def confirmation(self) -> Confirmation | None:
        """What the last round found, if `confirm` asked for one."""
        return confirmation_of(self._state)

    def trial(self, number: int) -> TrialResult:
        if not 0 <= number < len(self._state.trials):
            raise SparkMLError(f"{self.path} has no trial {number}. It has {len(self._state.trials)}, numbered from 0.")
        return TrialResult(self._folder, self._state.trials[number], self._state)

    @property
    def trials(self) -> pd.DataFrame:
        """A row for each trial: `number`, `state`, `score`, `epochs`, `attempts`, `error` and `params.<name>`.

        Once a search has been resumed with changed settings, the column `before_change` marks the earlier trials.
        """
        import pandas as pd

        trials = self._state.trials
        columns = {name: [getattr(trial, name) for trial in trials] for name in COLUMNS}
        if self._state.changes:
            columns["before_change"] = [bool(trial.changes) for trial in trials]
        for name in dict.fromkeys(
            [*self._state.settings["space"], *(name for trial in trials for name in trial.params)]
        ):
            columns[f"params.{name}"] = [trial.params.get(name) for trial in trials]
        return pd.DataFrame(columns).astype({"score": float})


COLUMNS = ("number", "state", "score", "epochs", "attempts", "error")


def open_search(path: PathLike) -> SearchResult:
    """Reads a search's folder, whether the search has ended or is still running. It needs no Spark."""
    folder = locate(path)
    return SearchResult(folder, SearchState.read(folder))
