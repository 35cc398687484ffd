"""Brings MLflow into line with a journal. It compares before it writes, so every point arrives once."""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag, ViewType
from mlflow.exceptions import MlflowException

from sparkml.errors import SparkMLError
from sparkml.redaction import without_secrets
from sparkml.reports import search_page
from sparkml.search.records import DataSummary
from sparkml.search.state import SearchState
from sparkml.search.trial_state import TrialState
from sparkml.storage import Location
from sparkml.tracking import runs, store
from sparkml.tracking.packaging import packaged
from sparkml.tracking.runs import CALL_TAG, REVISION_TAG, SEARCH_TAG, TRIAL_TAG, Run

DEFAULT_EXPERIMENT = "sparkml"
_PARENT = "parent"
_PASSING_TAGS = ("best.", "sparkml.error", "sparkml.before_change", "sparkml.changes", "mlflow.runColor")
_MODEL_TAG, _FOLDER_TAG = "sparkml.model_of", "sparkml.folder"


@dataclass
class _Known:
    """What MLflow is known to hold of one run."""

    id: str
    status: str
    tags: dict[str, str]
    params: set[str] = field(default_factory=set)
    unread: set[str] = field(default_factory=set)  # metrics whose history has not been fetched
    points: set[tuple[str, int, str]] = field(default_factory=set)
    has_input: bool = False
    deleted: bool = False


def _point(key: str, step: int, value: float) -> tuple[str, int, str]:
    return key, step, repr(float(value) + 0.0)  # as text, NaN equals itself


def named_experiment(client: Any, uri: str, name: str | None) -> str:
    """The id of the experiment with this name, or with the default one. It is created if it is new."""
    name = name or os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_EXPERIMENT
    if found := client.get_experiment_by_name(name):
        if found.lifecycle_stage != "active":
            raise SparkMLError(f"The MLflow experiment {name!r} is deleted. Restore it, or name another.")
        return found.experiment_id
    # Beside the database, and not wherever this process happens to run.
    database = store.sqlite_path(uri)
    artifacts = Path(database).parent.joinpath("mlruns", runs.clean_key(name)).as_uri() if database else None
    return client.create_experiment(name, artifacts, {"mlflow.experimentKind": "custom_model_development"})


class Mirror:
    """After any error, throw it away and make another: that one starts by asking MLflow what it has."""

    def __init__(self, folder: Location, state: SearchState, uri: str) -> None:
        self._folder, self._state, self._uri = folder, state, uri
        if database := store.sqlite_path(uri):
            os.makedirs(os.path.dirname(database), exist_ok=True)
        self._client = MlflowClient(uri)
        self._experiment = self._find_experiment()
        self._known: dict[str, _Known] = {}
        self._settled: dict[int, int] = {}  # the revision of each ended trial that is wholly in MLflow
        self._linked = False
        self.notice: str | None = None  # why the search gets a new parent run, where the user should know
        family = list(self._runs_of_all_copies())
        if parent := self._find_parent(family):
            self._tag = parent.data.tags[SEARCH_TAG]
        else:  # a random ending tells the new runs from any that the search has had before
            self._tag = f"{state.id}-{uuid.uuid4().hex[:8]}" if family else state.id
        for run in (each for each in family if each.data.tags[SEARCH_TAG] == self._tag):
            self._known[run.data.tags.get(TRIAL_TAG, _PARENT)] = _Known(
                run.info.run_id,
                run.info.status,
                dict(run.data.tags),
                set(run.data.params),
                set(run.data.metrics),
                has_input=bool(run.inputs and run.inputs.dataset_inputs),
                deleted=run.info.lifecycle_stage != "active",
            )

    def _runs_of_all_copies(self) -> Iterator[Any]:
        """Deleted runs are included."""
        query, page = f"tags.`{SEARCH_TAG}` LIKE '{self._state.id}%'", None
        while page is None or page.token:
            page = self._client.search_runs([self._experiment], query, ViewType.ALL, page_token=page and page.token)
            yield from page

    def _find_parent(self, family: list[Any]) -> Any:
        """The parent run of this very folder, or None. Each copy of a search has runs of its own."""
        link = store.read_link(self._folder, self._state.id)
        has_link = (self._folder / store.LINK).exists()
        for run in (each for each in family if TRIAL_TAG not in each.data.tags):
            tags, is_linked = run.data.tags, link is not None and run.info.run_id == link.run_id
            # A run of the first release names no folder. Without a link, nothing speaks against its being this one's.
            is_here = tags.get(_FOLDER_TAG, None if has_link and not link else str(self._folder)) == str(self._folder)
            # A copy on another machine may have added calls that this journal does not have.
            is_in_step = tags[CALL_TAG] in self._state.call_ids if CALL_TAG in tags else not self._state.was_salvaged
            if not ((is_linked or is_here) and is_in_step):
                continue
            if run.info.lifecycle_stage == "active":
                self.notice = None
                return run
            self.notice = f"The search's MLflow run {run.info.run_id} was deleted, so it is logged to a new one."
        return None

    def _find_experiment(self) -> str:
        link = store.read_link(self._folder, self._state.id)
        name = self._state.settings.experiment
        # A search stays with its parent run. Otherwise `mlflow.set_experiment` speaks through these variables.
        known = link.experiment_id if link and link.tracking_uri == without_secrets(self._uri) else None
        for experiment_id in filter(None, (known, None if name else os.environ.get("MLFLOW_EXPERIMENT_ID"))):
            try:
                if self._client.get_experiment(experiment_id).lifecycle_stage == "active":
                    return experiment_id
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        return named_experiment(self._client, self._uri, name)

    def sync(self, abandoned: bool, progress: Callable[[int], None]) -> None:
        """`progress` is told how many trials are left."""
        state = self._state
        parent = runs.parent_run(state, abandoned)
        identity = {_FOLDER_TAG: str(self._folder), **({CALL_TAG: state.call_ids[-1]} if state.call_ids else {})}
        known = self._ensure(_PARENT, parent, identity)
        if not self._linked:
            for key, text in identity.items():
                if known.tags.get(key) != text:
                    self._client.set_tag(known.id, key, text)
            store.Link(
                search=state.id,
                run_id=known.id,
                experiment_id=self._experiment,
                folder=str(self._folder),
                tag=self._tag,
                tracking_uri=without_secrets(self._uri),
            ).write(self._folder)
            self._linked = True
        behind = [
            trial for trial in state.everything if trial.attempts and self._settled.get(trial.number) != trial.revision
        ]
        for done, trial in enumerate(behind, 1):
            self._sync_trial(trial, known.id, abandoned)
            progress(len(behind) - done)
        self._update(known, parent, lambda: self._log_search(known))

    def _sync_trial(self, trial: TrialState, parent_id: str, abandoned: bool) -> None:
        run = runs.trial_run(self._state, trial, abandoned)
        known = self._ensure(str(trial.number), run, {TRIAL_TAG: str(trial.number), "mlflow.parentRunId": parent_id})

        def log_files() -> None:
            self._client.log_text(known.id, trial.read_log(self._folder), "trial.log")
            if any(len(text) == runs.LONGEST_PARAM for text in run.params.values()):
                self._client.log_dict(known.id, trial.params, "params.json")

        self._update(known, run, log_files)
        if trial.is_final:
            self._settled[trial.number] = trial.revision
            known.unread, known.points = {key for key, _, _ in known.points} | known.unread, set()

    def _ensure(self, key: str, run: Run, identity: dict[str, str]) -> _Known:
        if key not in self._known:
            tags = {
                SEARCH_TAG: self._tag,
                "mlflow.source.name": "sparkml tune",
                "mlflow.source.type": "JOB",
                **identity,
            }
            created = self._client.create_run(self._experiment, int(run.started * 1000), tags, run.name)
            self._known[key] = _Known(created.info.run_id, "RUNNING", tags)
        return self._known[key]

    def _update(self, known: _Known, run: Run, log_files: Callable[[], None]) -> None:
        """The revision and the status go last, so a run that shows both is whole."""
        if known.deleted or (known.tags.get(REVISION_TAG) == run.revision and known.status == run.status):
            return
        client = self._client
        while known.unread:
            history = client.get_metric_history(known.id, known.unread.pop())
            known.points.update(_point(metric.key, metric.step, metric.value) for metric in history)
        data = self._state.settings.data
        if data and not known.has_input:
            client.log_inputs(known.id, [_dataset_input(data)])
            known.has_input = True
        if run.status != "RUNNING":
            log_files()
        for stale in [key for key in known.tags if key.startswith(_PASSING_TAGS) and key not in run.tags]:
            client.delete_tag(known.id, stale)
            del known.tags[stale]

        points = [point for point in run.points if _point(*point[:3]) not in known.points]
        params = [Param(key, text) for key, text in run.params.items() if key not in known.params]
        tags = {
            key: text for key, text in (run.tags | {REVISION_TAG: run.revision}).items() if known.tags.get(key) != text
        }
        metrics = [Metric(key, value, int(at * 1000), step) for key, step, value, at in points]
        if len(metrics) + len(params) + len(tags) > 100:  # too many to be sure of one request, and so of their order
            client.log_batch(known.id, metrics, params)
            metrics, params = [], []
        client.log_batch(known.id, metrics, params, [RunTag(key, text) for key, text in tags.items()])
        known.points.update(_point(*point[:3]) for point in points)
        known.params.update(run.params)
        known.tags |= tags
        if run.status == "RUNNING" and known.status != "RUNNING":
            client.update_run(known.id, "RUNNING")
        elif run.status != "RUNNING":
            client.set_terminated(known.id, run.status, int(run.ended * 1000))
        known.status = run.status

    def _log_search(self, parent: _Known) -> None:
        settings = msgspec.to_builtins(self._state.settings)
        code, source = settings.pop("code"), dict(settings.pop("source"))
        self._client.log_text(parent.id, search_page.report(self._folder, self._state).decode(), "report.html")
        for name, text in (("config.yaml", source.pop("config", "")), ("trainer.py", "\n\n".join(code.values()))):
            if text:
                self._client.log_text(parent.id, text, name)
        self._client.log_dict(parent.id, settings | {"source": source}, "settings.json")
        self._log_best(parent)

    def _log_best(self, parent: _Known) -> None:
        ranked = self._state.ranked()
        if not ranked:
            return
        best = ranked[0]
        version = f"{best.name} {best.revision}"
        if parent.tags.get(_MODEL_TAG) == version:
            return
        stored = best.model or best.best_checkpoint
        summary = {"trial": best.number, "metric": self._state.goal.metric, "score": best.score, "params": best.params}
        self._client.log_dict(parent.id, summary, "best.json")
        if stored and (self._folder / stored).exists():
            with packaged(self._folder / stored, parent.id) as local:
                self._client.log_artifacts(parent.id, str(local), "model" if best.model else "checkpoint")
        self._client.set_tag(parent.id, _MODEL_TAG, version)
        parent.tags[_MODEL_TAG] = version


def _dataset_input(data: DataSummary) -> DatasetInput:
    name, source = data.path.rpartition("/")[2], json.dumps({"uri": data.path})
    profile = json.dumps({"num_rows": sum(data.counts.values()), **data.counts})
    kind = data.path.partition("://")[0] if "://" in data.path else "local"
    dataset = Dataset(name, data.fingerprint[:8], kind, source, profile=profile)
    return DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])
