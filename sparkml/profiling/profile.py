"""The `profile` verb. Its measurements are the trials of a search that is thrown away, so they run on real slots."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from pydantic import Field, field_validator

from sparkml.dataset import arrays
from sparkml.dataset.dataset import Dataset, as_dataset
from sparkml.errors import SparkMLError, UsageError
from sparkml.logs import log, quietly
from sparkml.options import Gpus, Options
from sparkml.preprocess.prepare import prepare
from sparkml.profiling.advice import Paces
from sparkml.profiling.probe import AGAIN, AS_GIVEN, SETTING, Probe
from sparkml.profiling.result import REPORT, TRACE, Profile, as_profile, output_folder
from sparkml.search.space import constant
from sparkml.slots.layout import plan_layout
from sparkml.spark.checks import scratch_folder
from sparkml.spark.session import Session
from sparkml.storage import Location, PathLike
from sparkml.storage.causes import stopping_plainly
from sparkml.tracking import results, store
from sparkml.training.fit_settings import FitSettings
from sparkml.tuning.options import needs_data
from sparkml.tuning.result import SearchResult, TrialResult, open_search
from sparkml.tuning.train import as_params, as_trial
from sparkml.tuning.tune import tune

Settings = dict[str, tuple[dict[str, Any], Dataset | None]]
_SAMPLE_BYTES = 128 * 2**20
_SECONDS_EACH = 600


class ProfileOptions(Options):
    trainer: Any
    params: Any = None
    steps: int = Field(30, ge=1, le=10_000)
    advice: bool = True
    gpus: Gpus | None = None
    baseline: Any = None
    max_slowdown: float = Field(0.1, ge=0)
    tracking_uri: str | None = None

    @field_validator("trainer")
    @classmethod
    def _check_trainer(cls, trainer: Any) -> Any:
        if not hasattr(trainer, "_loop") or isinstance(trainer, type):
            raise UsageError(
                "profile takes a KerasTrainer or an EstimatorTrainer. For a function or a layer, use profile_function."
            )
        return trainer


def profile(
    trainer: Any,
    data: Dataset | PathLike | None = None,
    *,
    params: Mapping[str, Any] | SearchResult | TrialResult | PathLike | None = None,
    steps: int = 30,
    output: PathLike | None = None,
    advice: bool = True,
    gpus: float | None = None,
    baseline: Profile | PathLike | None = None,
    max_slowdown: float = 0.1,
    tracking_uri: str | None = None,
    spark: Any = None,
) -> Profile:
    """Measures where a trial's time and memory go, and what would make it faster. docs/profile.md has the options."""
    options = ProfileOptions.among(locals())
    folder, before = output_folder(output), None if baseline is None else as_profile(baseline)
    dataset, trial = None if data is None else as_dataset(data), as_trial(params)
    if dataset is None and needs_data(trainer):
        raise UsageError(f"{type(trainer).__name__} needs a dataset. Pass one as data.", ("data",))
    values, uri = as_params(params), store.choose_uri(tracking_uri)
    FitSettings.of(values)
    with stopping_plainly(folder or "the profile", "Run it again."):
        session = Session(spark)
        scratch = scratch_folder(session, folder, dataset._folder if dataset else None)
        try:
            stored, trace = _Measuring(options, dataset, values, session, scratch).run()
        finally:
            with suppress(OSError):
                scratch.delete()
    found = Profile(stored)
    found._compare(before, max_slowdown)
    if folder:
        found._save(folder, trace)
        log.info(f"The report is {folder / REPORT}. {TRACE} beside it opens in Perfetto.")
    place = (
        trial._run(tracking_uri)
        if trial
        else uri != store.NONE and results.RunPlace(uri, name=f"profile-{stored['name']}")
    )
    if place:
        figures = {f"profile/{name}": value for name, value in found.summary.items()}
        results.attach(place, figures, {REPORT: found._report, TRACE: trace}, {"sparkml.profile": found.verdict})
    return found


def _pace(measured: dict[str, Any]) -> float:
    return measured["batch_size"] / measured["step_seconds"]


class _Measuring:
    def __init__(
        self, options: ProfileOptions, data: Dataset | None, params: dict[str, Any], session: Session, scratch: Location
    ) -> None:
        self._options, self._data, self._params, self._session, self._scratch = options, data, params, session, scratch
        self._paces = Paces()

    def run(self) -> tuple[dict[str, Any], bytes]:
        settings: Settings = {AS_GIVEN: ({}, None)}
        if self._options.advice:
            settings |= self._alternatives() | {AGAIN: ({}, None)}
        log.info(f"Measuring it as given{f', and in {len(settings) - 2} other ways' if len(settings) > 1 else ''}.")
        measured, errors = self._measure("alone", settings, 1, self._options.gpus)
        if AS_GIVEN in errors:
            raise SparkMLError(f"The trainer could not be profiled. {errors[AS_GIVEN]}")
        stored = {key: value for key, value in measured[0].items() if key != "setting"}
        self._note_paces(measured)
        if self._options.advice:
            packing = self._pack("packed", errors)
            promising = self._paces.to_confirm()
            if packing in promising:
                self._pack("packed-again", errors)
            if repeats := {name: each for name, each in settings.items() if name in promising}:
                log.info("Confirming the gains.")
                measured, failed = self._measure("again", repeats, 1, self._options.gpus)
                self._note_paces(measured)
                for setting, error in failed.items():
                    self._paces.discard(setting)
                    errors[setting] = error
        advice = self._paces.rows()
        advice += [{"setting": name, "note": error.partition("\n")[0]} for name, error in errors.items()]
        function = self._options.trainer._function
        name = getattr(function, "__name__", None) or getattr(function, "name", "model")
        stored |= {"name": name, "params": self._params, "advice": advice, "noise": self._paces.noise()}
        return stored, (self._scratch / "alone/results/trace").read()

    def _note_paces(self, measured: list[Any]) -> None:
        for each in measured:
            self._paces.add(each["setting"], _pace(each))

    def _alternatives(self) -> Settings:
        recipe, trainer, data = FitSettings.of(self._params), self._options.trainer, self._data
        changes: list[dict[str, Any]] = [{"batch_size": recipe.batch_size * 2}, {"fit_xla": not recipe.xla}]
        if trainer._needs == "keras":
            changes.append({"fit_steps_per_execution": 1 if (recipe.steps_per_execution or 1) > 16 else 32})
        if data and not trainer._input_fn:
            changes += [{"fit_memory": each} for each in (True, False) if each is not recipe.memory]
        settings: Settings = {
            ", ".join(f"{key}: {json.dumps(value)}" for key, value in each.items()): (each, None) for each in changes
        }
        self._paces.notes[next(iter(settings))] = "Another batch size also changes what is learnt."
        if data and not trainer._input_fn and data.label_kind in ("class", "number"):
            settings |= self._encodings(data)
        return settings

    def _encodings(self, data: Dataset) -> Settings:
        """A sample, streamed in the dataset's own encoding and in another."""
        own, shard = data._manifest.encoding, data._shards("train")[0]
        images, labels = arrays.load(data._folder, data._manifest, [shard])
        assert labels is not None
        rows = max(1, min(2000, _SAMPLE_BYTES // images[0].size))
        named = labels if data.label_kind == "number" else np.array(data.classes)[labels]
        other = "jpeg" if own == "raw" else "raw"
        names, settings = {own: f"a sample as {own}", other: f"prepare with encoding: {other}"}, {}
        for encoding, name in names.items():
            with quietly(warnings_too=True):
                sample = prepare(
                    (images[:rows], named[:rows]),
                    self._scratch / encoding,
                    like=data,
                    encoding=encoding,
                    splits={"train": 1},
                    spark=self._session.spark,
                )
            settings[name] = ({"fit_memory": False}, sample)
        self._paces.references[names[other]] = names[own]
        self._paces.notes[names[other]] = f"On a streamed sample, against the same sample as {own}."
        return dict(settings)

    def _pack(self, title: str, errors: dict[str, str]) -> str | None:
        """Several trials at once on what one had to itself: a card, or a machine without one. Returns the setting."""
        with quietly():
            alone = plan_layout(self._session, 1, self._options.gpus, 1)
        if alone.gpus == 1 and (self._session.is_local or self._session.has_profiles):
            count, gpus, name = 2, 0.5, "gpus: 0.5"
            if self._session.is_local:  # halves are spread over all cards before they are packed
                count = min(self._session.tasks_at_once(), 2 * len(alone.dealt or [0]))
        elif not alone.gpus and self._session.is_local and (count := min(8, self._session.tasks_at_once())) > 1:
            gpus, name = 0, f"parallel: {count}"
        else:
            return None
        log.info(f"Measuring {count} trials at once.")
        measured, failed = self._measure(title, {AS_GIVEN: ({}, None)}, count, gpus)
        if failed:
            errors[name] = failed[AS_GIVEN]
            self._paces.discard(name)
            return None
        together = 2 if gpus else count
        self._paces.notes[name] = f"An option of tune: {together} trials together, against one with it all to itself."
        self._paces.add(name, sum(map(_pace, measured)) * together / count)
        return name

    def _measure(
        self, title: str, settings: Settings, together: int, gpus: float | None
    ) -> tuple[list[Any], dict[str, str]]:
        folder = self._scratch / title
        probe = Probe(self._options.trainer, self._options.steps, folder / "results", settings, together)
        space = {name: constant(value) for name, value in self._params.items()} | {SETTING: list(settings)}
        sampler = "grid" if together == 1 else "random"
        try:
            with quietly():
                tune(
                    probe,
                    self._data,
                    output=folder / "search",
                    space=space,
                    metric="step_seconds",
                    mode="min",
                    trials=max(together, len(settings)),
                    sampler=sampler,
                    scheduler="none",
                    parallel=together,
                    gpus=gpus,
                    trial_timeout=_SECONDS_EACH,
                    tracking_uri=store.NONE,
                    spark=self._session.spark,
                )
        except SparkMLError:
            if not (folder / "search/trials").exists():
                raise
        trials = open_search(folder / "search")._state.trials
        errors = {
            each.params[SETTING]: f"{each.error}\n\n{each.traceback or ''}".strip()
            for each in trials
            if not each.is_usable
        }
        return [(folder / f"results/{each.number}.json").read_json() for each in trials if each.is_usable], errors
