"""Checks a whole config, and then runs its sections, each feeding the next."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sparkml.cluster.layout import require_workstation_gpus
from sparkml.cluster.parcel import pack
from sparkml.cluster.session import will_start_local
from sparkml.config.document import Document
from sparkml.config.sections import TEXT_KEYS, VERBS, Arguments, require_known, under
from sparkml.errors import UsageError
from sparkml.messages import log
from sparkml.preprocess.prepare import prepare
from sparkml.search.journal import JournalReader
from sparkml.search.samplers import random_points
from sparkml.search.state import SearchState
from sparkml.storage import PathLike, locate
from sparkml.training.preload import Preload
from sparkml.tuning.agenda import trial_seed
from sparkml.tuning.debug import debug_trial
from sparkml.tuning.options import TuneOptions, needs_data
from sparkml.tuning.tune import tune


def _check_feeding(preparing: Arguments | None, tuning: Arguments) -> None:
    if needs_data(tuning["trainer"]) and not (preparing or "data" in tuning):
        raise UsageError("This trainer needs a dataset. Add `data:`, or a prepare section.", ("tune",))
    if preparing and locate(tuning["output"]) == locate(preparing["output"]):
        raise UsageError("tune needs an output of its own, not the dataset's.", ("tune", "output"))


class Config:
    def __init__(self, path: PathLike, overrides: Sequence[str] = ()) -> None:
        self._document = document = Document(path, overrides)
        self.sections: dict[str, Arguments] = {}
        with self._located():
            require_known(document.values, VERBS, "section")
            for verb in filter(document.values.__contains__, VERBS):
                with under(verb):
                    self.sections[verb] = VERBS[verb](self._section(verb))
            if "tune" in self.sections:
                _check_feeding(self.sections.get("prepare"), self.sections["tune"])

    @contextmanager
    def _located(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise UsageError(f"{self._document.where(error.key)}: {error}") from None

    def _section(self, verb: str) -> Arguments:
        given = self._document.values[verb]
        if not isinstance(given, dict):
            raise UsageError(f"The {verb} section should have indented `key: value` lines below it.")
        section = {key: value for key, value in given.items() if value is not None}
        for key in section.keys() & set(TEXT_KEYS):
            if isinstance(section[key], int | float):
                section[key] = self._document.spelling((verb, key))
        return section

    def run(self, only: str | None = None) -> dict[str, Any]:
        """Runs every section, or `only` one and what it needs. Returns each verb's result."""
        if only and only not in self.sections:
            raise UsageError(f"{self._document.name} has no {only} section.")
        preparing, tuning = self.sections.get("prepare"), None if only == "prepare" else self.sections.get("tune")
        results: dict[str, Any] = {}
        if tuning and will_start_local(None):
            require_workstation_gpus(tuning.get("gpus"))  # before the images are prepared, not after
        if preparing and tuning and only == "tune":
            # The dataset may have been prepared on another machine, where the source is.
            is_elsewhere = not locate(preparing["source"]).exists() and locate(preparing["output"]).exists()
            if "data" in tuning or is_elsewhere:
                tuning, preparing = {"data": preparing["output"], **tuning}, None
        if preparing:
            results["prepare"] = prepare(**preparing)
        if tuning:
            results["tune"] = tune(**{"data": results.get("prepare"), **tuning})
        return results

    def debug(self, number: int) -> list[dict[str, float]]:
        """Runs one trial in this process: the search's trial of that number, or else a random point."""
        tuning = self.sections["tune"]
        options = TuneOptions.check({key: value for key, value in tuning.items() if key not in ("data", "output")})
        state = SearchState().apply_all(JournalReader(locate(tuning["output"])).read())
        known = state.trials[number].params_at(0) if number < len(state.trials) else None
        params = next(random_points(options.space, options.seed, number)) if known is None else known
        seed = trial_seed(options.seed, number) if known is None else state.trials[number].seed
        data = tuning.get("data") or (prepare(**self.sections["prepare"]) if "prepare" in self.sections else None)
        log.info(f"Running trial {number} in this process, with {params}.")
        parcel = pack(options.trainer, "The trainer")
        Preload.guess(options.trainer, parcel).apply(required=True)
        with parcel.opened() as trainer:
            return debug_trial(
                trainer, data, params=params, metric=options.metric, epochs=options.epochs, seed=seed, number=number
            )
