"""Finds the model that the user means: a trial, a search, a folder or an MLflow URI."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sparkml.search import journal
from sparkml.serving import require_servable
from sparkml.storage import Location, locate
from sparkml.tracking import results, store
from sparkml.tracking.results import RunPlace
from sparkml.training import saved
from sparkml.tuning.result import SearchResult, TrialResult, open_search


class TrainingData(NamedTuple):
    """Where a model's dataset was when it was trained, and what it held."""

    path: str
    fingerprint: str


@dataclass(frozen=True)
class Model:
    name: str
    folder: Location
    card: dict[str, Any]
    run: RunPlace | None = None
    search: Location | None = None
    search_data: dict[str, Any] | None = None  # the dataset, as the search's journal has it

    @property
    def trained_on(self) -> TrainingData | None:
        """Its dataset. The card of a model of the first release does not name it, but its search does."""
        data = self.card.get("dataset") or self.search_data
        return TrainingData(data["path"], data["fingerprint"]) if data else None


def is_mlflow_uri(given: Any) -> bool:
    return isinstance(given, str) and given.startswith(("runs:/", "models:/", "mlflow-artifacts:/"))


@contextmanager
def found_model(given: Any, tracking_uri: str | None) -> Iterator[Model]:
    """The model that the user means. One that has to be downloaded is deleted again after the block."""
    with tempfile.TemporaryDirectory(prefix="sparkml-model-") as scratch:
        model = _find(given, tracking_uri, scratch)
        require_servable(model.card, model.name)
        yield model


def _find(given: Any, tracking_uri: str | None, scratch: str) -> Model:
    if is_mlflow_uri(given):
        path, run = results.download(given, store.choose_uri(tracking_uri), Path(scratch))
        return Model(given, locate(path), saved.read_card(locate(path)), run)
    if not isinstance(given, SearchResult | TrialResult):
        folder = locate(given)
        inside = re.fullmatch(r"(.*)/trials/trial-(\d+)(/model)?", folder.path)
        search = folder if not inside else (folder.parent if inside[3] else folder).parent.parent
        if not journal.has_journal(search):
            return Model(str(folder), folder, saved.read_card(folder))
        given = open_search(search).trial(int(inside[2])) if inside else open_search(search)
    trial = given.best if isinstance(given, SearchResult) else given
    name, folder = f"{trial._trial.name} of {trial._folder.name}", trial._model_folder()
    return Model(name, folder, saved.read_card(folder), trial._run(tracking_uri), trial._folder, trial._data)
