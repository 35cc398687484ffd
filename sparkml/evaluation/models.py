"""Finds the model that the user means: a trial, a search, a folder or an MLflow URI."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from sparkml.card import Card, TrainingData
from sparkml.handles import inside
from sparkml.labels import LabelKind, label_kind
from sparkml.search import journal
from sparkml.serving import require_servable
from sparkml.storage import Location, PathLike, locate
from sparkml.tracking import results, store
from sparkml.tracking.results import RunPlace
from sparkml.tuning.result import SearchResult, TrialResult, open_search
from sparkml.tuning.stored import StoredTrial

ModelSource = SearchResult | TrialResult | PathLike


@dataclass(frozen=True)
class Model:
    """A saved model, and what is known of where it came from.

    Attributes:
        name: What to call it in messages.
        folder: Its files.
        card: What it takes and gives.
        run: Its run in MLflow.
        trial: The trial that trained it.
    """

    name: str
    folder: Location
    card: Card
    run: RunPlace | None = None
    trial: StoredTrial | None = None

    @property
    def kind(self) -> LabelKind:
        """The kind of label that it answers with."""
        return label_kind(self.card.label_kind)

    @property
    def trained_on(self) -> TrainingData | None:
        """Its dataset. The card of a model of the first release does not name it, but its search does."""
        recorded = self.trial.data if self.trial else None
        if self.card.dataset is None and recorded:
            return TrainingData(recorded.path, recorded.fingerprint)
        return self.card.dataset


@contextmanager
def found_model(given: ModelSource, tracking_uri: str | None) -> Iterator[Model]:
    """The model that the user means. One that has to be downloaded is deleted again after the block."""
    with tempfile.TemporaryDirectory(prefix="sparkml-model-") as scratch:
        model = _find(given, tracking_uri, scratch)
        require_servable(model.card, model.name)
        yield model


def _find(given: ModelSource, tracking_uri: str | None, scratch: str) -> Model:
    if isinstance(given, str) and given.startswith(("runs:/", "models:/", "mlflow-artifacts:/")):
        path, run = results.download(given, store.choose_uri(tracking_uri), Path(scratch))
        return Model(given, locate(path), Card.read(locate(path)), run)
    if not isinstance(given, SearchResult | TrialResult):
        folder = locate(given)
        found = _in_search(folder)
        if found is None:
            return Model(str(folder), folder, Card.read(folder))
        given = found
    trial = inside(given.best if isinstance(given, SearchResult) else given)
    folder = trial.model_folder()
    return Model(
        f"{trial.state.name} of {trial.folder.name}", folder, Card.read(folder), trial.run(tracking_uri), trial
    )


def _in_search(folder: Location) -> SearchResult | TrialResult | None:
    """The search or the trial whose folder this is, or the trial whose model it holds."""
    of_trial = re.fullmatch(r"(?P<search>.*)/trials/trial-(?P<number>\d+)(/model)?", folder.path)
    search = replace(folder, path=of_trial["search"]) if of_trial else folder
    if not journal.has_journal(search):
        return None
    return open_search(search).trial(int(of_trial["number"])) if of_trial else open_search(search)
