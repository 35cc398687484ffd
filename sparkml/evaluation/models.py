"""Finds the model that the user means: a trial, a search, a folder or an MLflow URI."""

from __future__ import annotations

import atexit
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparkml.search import journal
from sparkml.serving import require_servable
from sparkml.storage import Location, locate
from sparkml.tracking import results, store
from sparkml.tracking.results import RunPlace
from sparkml.training import saved
from sparkml.tuning.result import SearchResult, TrialResult, open_search


@dataclass(frozen=True)
class Model:
    name: str
    folder: Location
    card: dict[str, Any]
    run: RunPlace | None = None
    search: Location | None = None


def is_mlflow_uri(given: Any) -> bool:
    return isinstance(given, str) and given.startswith(("runs:/", "models:/", "mlflow-artifacts:/"))


def find_model(given: Any, tracking_uri: str | None) -> Model:
    model = _find(given, tracking_uri)
    require_servable(model.card, model.name)
    return model


def _find(given: Any, tracking_uri: str | None) -> Model:
    if is_mlflow_uri(given):
        scratch = tempfile.mkdtemp(prefix="sparkml-model-")
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        path, run = results.download(given, store.choose_uri(tracking_uri), Path(scratch))
        return Model(given, locate(path), saved.read_card(locate(path)), run)
    if not isinstance(given, SearchResult | TrialResult):
        folder = locate(given)
        inside = re.fullmatch(r"(.*)/trials/trial-(\d+)(/model)?", folder.path)
        search = folder if not inside else (folder.parent if inside[3] else folder).parent.parent
        if not (search / journal.FOLDER).exists():
            return Model(str(folder), folder, saved.read_card(folder))
        given = open_search(search).trial(int(inside[2])) if inside else open_search(search)
    trial = given.best if isinstance(given, SearchResult) else given
    name, folder = f"{trial._trial.name} of {trial._folder.name}", trial._model_folder()
    return Model(name, folder, saved.read_card(folder), trial._run(tracking_uri), trial._folder)
