"""Checks a whole config, and then runs its sections, each feeding the next."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sparkml.cluster.layout import require_workstation_gpus
from sparkml.cluster.session import will_start_local
from sparkml.config.document import Document
from sparkml.config.sections import TEXT_KEYS, VERBS, Arguments, require_known, under
from sparkml.errors import UsageError
from sparkml.preprocess.prepare import prepare
from sparkml.storage import PathLike, locate
from sparkml.tuning.options import needs_data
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
