"""`Profile`, and the folder in which one is stored."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Literal

import pandas as pd

from sparkml import pages
from sparkml.errors import SparkMLError, check_format_version
from sparkml.handles import Handle, inside
from sparkml.profiling.measurements import Measurements
from sparkml.storage import Location, PathLike, locate
from sparkml.storage.causes import stopping_plainly
from sparkml.storage.ledger import File, Ledger

FORMAT_VERSION = 1
LEDGER = "profile"
STORED, REPORT, TRACE = "profile.json", "profile.html", "trace.json"


class Profile(Handle[Measurements]):
    """What `profile` or `profile_function` measured. Times are in seconds, for one step.

    Attributes:
        verdict: `"input"` or `"compute"`.
        findings: What stands out, in sentences.
        summary: The figures of the whole step, by name.
        ops, evaluation_ops: `op`, `type`, `device`, `seconds`, `share`, `bytes`, `layer` and `direction`. `bytes` is
            the size of an op's outputs, computed from their shapes.
        layers, types: The same, rolled up.
        input: Each `stage` of the pipeline, and each type of op in it: `seconds`, `share`, `parallelism`, `buffer`.
        advice: Each `setting` that was tried, its `examples_per_second`, its `gain`, and a `note`.
        passed: False if it is slower than its baseline by more than `max_slowdown`.

    Example:
        >>> found = sparkml.profile(trainer, "data/flowers")
        >>> print(*found.findings, sep="\\n")
    """

    def __init__(self, measured: Measurements) -> None:
        super().__init__(measured)
        self.verdict: Literal["input", "compute"] = measured.verdict
        self.findings: list[str] = measured.findings
        self.summary: dict[str, float] = measured.summary
        self.ops: pd.DataFrame = measured.ops
        self.evaluation_ops: pd.DataFrame = measured.evaluation_ops
        self.layers: pd.DataFrame = measured.layers
        self.types: pd.DataFrame = measured.types
        self.input: pd.DataFrame = measured.input
        self.advice: pd.DataFrame = measured.advice
        self.passed: bool = measured.passed

    def slowdown(self, baseline: Profile | PathLike) -> float:
        """Compares this profile's pace with another's.

        Args:
            baseline: The other profile, or its folder.

        Returns:
            How much longer an example takes here. 0.1 is 10% longer, and a value below 0 is faster.

        Raises:
            SparkMLError: If the folder holds no profile.

        Example:
            >>> found.slowdown("runs/profile-before")
        """
        return self._inside.slowdown(measurements_of(baseline))

    def __repr__(self) -> str:
        return f"Profile(verdict={self.verdict!r}, examples_per_second={self.summary['examples_per_second']:.0f})"

    def _repr_html_(self) -> str:
        return pages.framed(self._inside.report())


def save(measured: Measurements, trace: bytes, folder: Location) -> None:
    """Stores a profile, with its trace for Perfetto, in a folder from `output_folder`."""
    with stopping_plainly(folder, "Run it again."):
        stored = json.dumps({"format_version": FORMAT_VERSION, **measured.stored}).encode()
        _ledger_of(folder).write({TRACE: trace, REPORT: measured.report(), STORED: stored})


def _ledger_of(folder: Location) -> Ledger:
    """A profile of the first release has no ledger. There, its `profile.json` vouches for the files beside it."""
    ledger = Ledger.read(folder, LEDGER)
    if not ledger.is_stored:
        with suppress(SparkMLError):
            measurements_of(folder)
            ledger.adopt(File(name) for name in (TRACE, REPORT, STORED))
    return ledger


def output_folder(output: PathLike | None) -> Location | None:
    """The folder for a profile, checked before anything is measured."""
    if output is None:
        return None
    folder = locate(output)
    with stopping_plainly(folder, "Run it again."):
        ledger = _ledger_of(folder)
        ledger.require_folder("a profile")
        ledger.require_free([TRACE, REPORT, STORED])
    return folder


def measurements_of(given: Profile | PathLike) -> Measurements:
    """Those of a profile, or of the one that is stored in this folder."""
    if isinstance(given, Profile):
        return inside(given)
    try:
        stored = (locate(given) / STORED).read_json()
        check_format_version(str(locate(given)), stored.pop("format_version"), FORMAT_VERSION)
        return Measurements(stored)
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError):
        raise SparkMLError(
            f"{locate(given)} is not a profile: it has no whole {STORED}. Give an earlier output."
        ) from None
