"""One trial in the calling process, where a debugger can reach it."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from sparkml.dataset.dataset import Dataset, as_dataset
from sparkml.errors import UsageError
from sparkml.search.space import json_value
from sparkml.search.state import Goal, TrialState
from sparkml.storage import Local, PathLike
from sparkml.training import frameworks
from sparkml.training.program import train
from sparkml.training.trial import Trial
from sparkml.tuning.driver import start_order
from sparkml.tuning.options import needs_data


class _Notebook:
    """Stands in for the slot: it notes what is reported, and never has an order."""

    def __init__(self) -> None:
        self.epochs: dict[int, dict[str, float]] = {}

    def send(self, event: dict[str, Any]) -> None:
        if event["type"] == "reported":
            self.note(event["epoch"], event["metrics"])

    def note(self, epoch: int, metrics: Mapping[str, Any]) -> None:
        self.epochs.setdefault(epoch, {}).update({name: float(value) for name, value in metrics.items()})

    def poll(self) -> bool:
        return False


def debug_trial(
    trainer: Callable[[Trial], Any],
    data: Dataset | PathLike | None = None,
    *,
    params: Mapping[str, Any],
    metric: str = "loss",
    epochs: int = 10,
    seed: int = 0,
    number: int = 0,
) -> list[dict[str, float]]:
    """Runs one trial here, with no Spark and no MLflow, and returns each epoch's metrics. Nothing is kept.

    Breakpoints work, and an exception reaches the caller. To repeat a trial of a search, pass its `params`, `seed`
    and `number`. `metric` names what the trainer returns, if that is a bare number.
    """
    if data is None and needs_data(trainer):
        raise UsageError(f"{type(trainer).__name__} needs a dataset. Pass one as data.")
    goal, notebook = Goal(metric), _Notebook()
    order = {"trial": number, "attempt": 1, **start_order(TrialState(number, json_value(params), seed, goal), epochs)}
    with tempfile.TemporaryDirectory(prefix="sparkml-debug-") as scratch:
        frameworks.seed_libraries(seed)
        dataset = None if data is None else as_dataset(data)
        trial = Trial(order, notebook, Local(scratch), Path(scratch), goal, dataset)
        trial._checks_metric = False
        if returned := train(trainer, trial, haltable=False)["returned"]:
            notebook.note(max(notebook.epochs, default=1), returned)
    return list(notebook.epochs.values())
