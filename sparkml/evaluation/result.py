"""`Evaluation`, which is what `evaluate` returns."""

from __future__ import annotations

import pandas as pd

from sparkml import pages
from sparkml.evaluation import page
from sparkml.evaluation.findings import Findings
from sparkml.handles import Handle


class Evaluation(Handle[Findings]):
    """What `evaluate` found. In a notebook, it shows its report.

    Attributes:
        metrics: A row for each slice and metric: `slice`, `metric`, `value`, `low`, `high`, `count` and `uncertain`.
            With a baseline, also `baseline`, `change`, `change_low` and `change_high`.
        worst: The slices that are worse than the rest by more than chance, asked for or not.
        gates: A row for each gate and slice, with `passed`.
        passed: Whether all gates held.
        mistakes: The most confident or the largest: `id`, `label` and `prediction`.
        skipped: How many records had no label or no prediction.
        trained_on: How many of the images the model was trained on, or None where that could not be checked.
        model_uri: The version that `register_as` made, or None.

    Example:
        >>> evaluation = sparkml.evaluate("runs/flowers", "data/flowers", slices=["label"])
        >>> evaluation.metrics.query("metric == 'accuracy'")
    """

    def __init__(self, findings: Findings, model_uri: str | None = None) -> None:
        super().__init__(findings)
        self.metrics: pd.DataFrame = findings.metrics
        self.worst: pd.DataFrame = findings.worst
        self.gates: pd.DataFrame = findings.gates
        self.passed: bool = findings.passed
        self.mistakes = pd.DataFrame(findings.tally.mistakes, columns=["id", "label", "prediction"])
        self.skipped: int = findings.tally.skipped
        self.trained_on: int | None = findings.trained_on
        self.model_uri = model_uri

    @property
    def confusion(self) -> pd.DataFrame | None:
        """The true classes down, and the predicted ones across. For tags, each one's four counts. Otherwise None."""
        return self._inside.confusion

    def __repr__(self) -> str:
        first = self.metrics.iloc[0]
        return f"Evaluation({self._inside.title!r}, {first['metric']}={first['value']:.4g}, passed={self.passed})"

    def _repr_html_(self) -> str:
        return pages.framed(page.report(self._inside))
