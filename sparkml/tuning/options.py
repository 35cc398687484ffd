"""The options of `tune`."""

from __future__ import annotations

import inspect
from collections.abc import Collection
from typing import Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from sparkml import resources
from sparkml.errors import UsageError, did_you_mean
from sparkml.options import Duration, Gpus, Options
from sparkml.redaction import holds_secret
from sparkml.search import samplers, schedulers
from sparkml.search.space import Space
from sparkml.tracking.store import check_uri
from sparkml.training import fit_settings as recipe
from sparkml.training.estimator.trainer import EstimatorTrainer
from sparkml.training.keras.trainer import KerasTrainer

_MOST_START_WORK = 2_000_000  # start points times the values in the space


def _one_of(what: str, given: Any, names: Collection[str]) -> str:
    if not isinstance(given, str) or given not in names:
        raise UsageError(f"There is no {what} {given!r}. {did_you_mean(given, names)}")
    return given


class TuneOptions(Options):
    trainer: Any
    space: Space = Field(default=None, validate_default=True)
    metric: str = Field(min_length=1)
    mode: Literal["min", "max"]
    trials: int = Field(20, ge=1)
    epochs: int = Field(10, ge=1, le=1_000_000)
    sampler: Any = "tpe"
    scheduler: str = "asha"
    seed: int = Field(0, ge=0)
    start_points: list[dict[str, Any]] = Field(default_factory=list)
    perturb: list[str] | None = Field(None, validate_default=True)
    target: float | None = None
    timeout: Duration | None = None
    confirm: int = Field(0, ge=0)
    confirm_seeds: int = Field(3, ge=2)
    retry_failed: bool = False
    parallel: int | None = Field(None, ge=1)
    gpus: Gpus | None = None
    workers: int = Field(1, ge=1, le=1024)
    validation: Literal["inline", "sidecar"] = "inline"
    validation_gpus: float = Field(0, ge=0, le=0.5)
    trial_timeout: Duration | None = None
    trial_memory: int | None = None
    resume: Literal["auto", "force", "salvage"] = "auto"
    overwrite: bool = False
    experiment: str | None = Field(None, min_length=1, max_length=250)
    tracking_uri: str | None = None

    @field_validator("trainer")
    @classmethod
    def _check_trainer(cls, trainer: Any) -> Any:
        if not callable(trainer) or trainer in (KerasTrainer, EstimatorTrainer):
            raise UsageError(
                "trainer should be KerasTrainer(build), EstimatorTrainer(model_fn) or a function of a Trial, "
                f"but is {trainer!r:.80}."
            )
        if inspect.isfunction(trainer):
            parameters = inspect.signature(trainer).parameters.values()
            plain = [each for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
            if len(needed := [each.name for each in plain if each.default is each.empty]) > 1:
                wrapper = "KerasTrainer" if len(needed) == 2 else "EstimatorTrainer"
                raise UsageError(
                    f"A plain trainer takes one Trial, and {trainer.__name__} takes {', '.join(needed)}. "
                    f"Did you mean sparkml.{wrapper}({trainer.__name__})?"
                )
        return trainer

    @field_validator("space", mode="before")
    @classmethod
    def _read_space(cls, space: Any, info: ValidationInfo) -> Space:
        if space is None:
            space = getattr(getattr(info.data.get("trainer"), "_function", None), "space", None)
        if space is None and "trainer" not in info.data:  # whether one is needed depends on the trainer, which is bad
            space = {}
        if space is None:
            raise UsageError("The option 'space' is required. Only the models in sparkml.models have a default one.")
        space = space if isinstance(space, Space) else Space(space)
        for name, dimension in space.dimensions.items():
            try:
                if holds_secret(repr(dimension)):
                    raise UsageError(
                        f"{name} holds a password, and params are logged. Pass it through the environment."
                    )
                for value in dimension.values if hasattr(info.data.get("trainer"), "_loop") else ():
                    recipe.check_param(name, value)
            except UsageError as error:
                raise UsageError(str(error), (name,)) from None
        return space

    @field_validator("sampler")
    @classmethod
    def _check_sampler(cls, sampler: Any, info: ValidationInfo) -> Any:
        if hasattr(sampler, "sample_independent") and not isinstance(sampler, type):
            return sampler
        if sampler == "grid" and (space := info.data.get("space")):
            for name, dimension in space.dimensions.items():
                if dimension.is_continuous:
                    raise UsageError(f"A grid needs a list of values for {name!r}, which is {dimension}.")
        return _one_of("sampler", sampler, samplers.NAMES)

    @field_validator("scheduler")
    @classmethod
    def _check_scheduler(cls, scheduler: str) -> str:
        return _one_of("scheduler", scheduler, schedulers.NAMES)

    @field_validator("start_points")
    @classmethod
    def _complete_points(cls, points: list[dict[str, Any]], info: ValidationInfo) -> list[dict[str, Any]]:
        if not info.data.keys() >= {"trainer", "space"}:
            return points
        if len(points) * info.data["space"].size > _MOST_START_WORK:
            raise UsageError(f"{len(points):,} start_points are too many for a space of this size. Give fewer.")
        try:
            return [
                info.data["space"].completed(each, f"{info.data.get('seed')}:start:{at}")
                for at, each in enumerate(points)
            ]
        except UsageError as error:
            raise UsageError(f"start_points: {error}") from None

    @field_validator("perturb")
    @classmethod
    def _check_perturb(cls, names: list[str] | None, info: ValidationInfo) -> list[str] | None:
        space = info.data.get("space")
        if not info.data.keys() >= {"trainer", "space", "scheduler"}:  # that error comes first
            return None
        if info.data["scheduler"] != "pbt" or space is None:
            if names:
                raise UsageError('perturb is for scheduler="pbt" alone.')
            return None
        # A whole number or a choice may be a layer's size, which the donor's checkpoint would then not fit.
        names = names or [name for name, dimension in space.dimensions.items() if dimension.is_continuous]
        if not names:
            raise UsageError(
                'scheduler="pbt" changes uniform and loguniform params, and the space has none. Add one, or name '
                "the params that may change during training, as in perturb=['lr']."
            )
        varying = dict.fromkeys(space.varying)
        return [_one_of("varying param", name, varying) for name in names]

    @field_validator("confirm")
    @classmethod
    def _check_confirm(cls, count: int, info: ValidationInfo) -> int:
        if count == 1:
            raise UsageError("confirm is how many of the best trials to rerun and compare, so at least 2.")
        if count and info.data.get("scheduler") == "pbt":
            raise UsageError('confirm cannot rerun the trials of scheduler="pbt", whose params change as they train.')
        return count

    @field_validator("workers")
    @classmethod
    def _check_workers(cls, workers: int, info: ValidationInfo) -> int:
        trainer = info.data.get("trainer")
        if workers > 1 and getattr(trainer, "_input_fn", None):
            raise UsageError("Several workers need equal parts of a dataset, which an input_fn cannot be cut into.")
        return workers

    @field_validator("validation")
    @classmethod
    def _check_validation(cls, validation: str, info: ValidationInfo) -> str:
        if validation == "sidecar" and not hasattr(info.data.get("trainer"), "_loop"):
            raise UsageError('validation="sidecar" is for KerasTrainer and EstimatorTrainer.')
        if validation == "sidecar" and info.data.get("scheduler") == "pbt":
            raise UsageError('scheduler="pbt" needs each score at once, so it cannot go with validation="sidecar".')
        return validation

    @field_validator("validation_gpus")
    @classmethod
    def _check_validation_gpus(cls, share: float, info: ValidationInfo) -> float:
        if share and (info.data.get("validation") != "sidecar" or (info.data.get("gpus") or 1) > 1):
            raise UsageError('validation_gpus is for validation="sidecar", with at most one card for each worker.')
        return share

    @field_validator("trial_memory", mode="before")
    @classmethod
    def _read_memory(cls, memory: Any) -> int | None:
        return None if memory is None else resources.read_size(memory, "trial_memory", 2**24)

    @field_validator("tracking_uri", mode="before")
    @classmethod
    def _check_tracking_uri(cls, uri: Any) -> str | None:
        return None if uri is None else check_uri(str(uri))

    @property
    def sampler_name(self) -> str:
        return self.sampler if isinstance(self.sampler, str) else type(self.sampler).__name__


def needs_data(trainer: Any) -> bool:
    return isinstance(trainer, KerasTrainer) or (isinstance(trainer, EstimatorTrainer) and trainer._input_fn is None)
