"""The `tune` verb."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sparkml.dataset.dataset import Dataset
from sparkml.storage import PathLike
from sparkml.training.trial import Trial
from sparkml.tuning.call import SearchCall
from sparkml.tuning.result import SearchResult


def tune(
    trainer: Callable[[Trial], Any],
    data: Dataset | PathLike | None = None,
    *,
    output: PathLike,
    space: Mapping[str, Any] | None = None,
    metric: str,
    mode: str,
    trials: int = 20,
    epochs: int = 10,
    sampler: Any = "tpe",
    scheduler: str = "asha",
    start_points: Sequence[Mapping[str, Any]] = (),
    perturb: Sequence[str] | None = None,
    target: float | None = None,
    timeout: float | str | None = None,
    confirm: int = 0,
    confirm_seeds: int = 3,
    retry_failed: bool = False,
    parallel: int | None = None,
    gpus: float | None = None,
    workers: int = 1,
    validation: str = "inline",
    validation_gpus: float = 0,
    trial_timeout: float | str | None = None,
    trial_memory: int | str | None = None,
    seed: int = 0,
    resume: str = "auto",
    overwrite: bool = False,
    experiment: str | None = None,
    tracking_uri: str | None = None,
    spark: Any = None,
) -> SearchResult:
    """Searches `space` for the params with the best `metric`, running trials in parallel on Spark.

    The same call again resumes, and a larger `trials` extends. docs/tune.md describes the options.
    """
    return SearchCall(locals()).run()
