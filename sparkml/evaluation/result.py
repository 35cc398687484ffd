"""`Evaluation`, and its report."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sparkml import pages
from sparkml.dataset import pixels
from sparkml.evaluation import curves, gates, intervals
from sparkml.evaluation.inference import PLACE
from sparkml.evaluation.options import EvaluateOptions
from sparkml.evaluation.problems import Classes
from sparkml.evaluation.slicing import OVERALL
from sparkml.evaluation.tally import Tally
from sparkml.evaluation.weak import weak_slices
from sparkml.preprocess.images import BadImage
from sparkml.reports import charts

_SHOWN_SLICES, _SHOWN_CLASSES, _DRAWN_CLASSES = 1000, 40, 10
_LEADING = ("accuracy", "f1_macro", "log_loss", "roc_auc", "mae", "rmse", "r2", "exact_match", "edit_distance")


def _natural(name: str) -> list[Any]:
    parts = re.split(r"(-?inf\b|-?\d+(?:\.\d+)?)", name)
    return [float(part) if at % 2 else part for at, part in enumerate(parts)]


class Evaluation:
    """What `evaluate` found.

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
    """

    def __init__(
        self, title: str, tally: Tally, options: EvaluateOptions, inputs: Any = None, trained_on: int | None = None
    ) -> None:
        own_metrics = list(options.metrics)
        self._title, self._tally, self._problem = title, tally, tally.problems[""]
        self._leading = [name for name in (*_LEADING, *own_metrics) if name in (*self._problem.names, *own_metrics)]
        parts = []
        for index, sums in sorted(tally.sums.items(), key=lambda item: item[0]):
            if sums is not None and sums.names and tally.slicings[index].is_asked:
                table = pd.concat(intervals.tables(tally.problems, sums), ignore_index=True)
                order = {name: at for at, name in enumerate(sorted(sums.names, key=_natural))}
                parts.append(table.iloc[np.argsort(table["slice"].map(order).to_numpy(), kind="stable")])
        self.metrics = pd.concat(parts).drop_duplicates(["slice", "metric"]).reset_index(drop=True)
        self.worst = weak_slices(tally)
        self.gates = gates.judge(options.gates, self.metrics, tally.unscored_shares(), options.max_unscored)
        self.passed = bool(self.gates["passed"].all())
        self.mistakes = pd.DataFrame(tally.mistakes, columns=["id", "label", "prediction"])
        self.skipped = tally.skipped
        self.trained_on = trained_on
        self.model_uri: str | None = None
        self._gallery = [row | {"image": self._thumbnail(inputs, row)} for row in tally.mistakes]

    @staticmethod
    def _thumbnail(inputs: Any, mistake: dict[str, Any]) -> str | None:
        with suppress(BadImage, OSError):
            if inputs:
                image = pixels.to_pillow(inputs.picture(*divmod(mistake[PLACE], 2**32)))
                image.thumbnail((112, 112))
                return pages.inline_image(image)
        return None

    @property
    def confusion(self) -> pd.DataFrame | None:
        """True classes down and predicted ones across. For tags, each one's four counts. Else None."""
        if not isinstance(problem := self._problem, Classes):
            return None
        if not problem.is_multilabel:
            return pd.DataFrame(self._tally.confusion.toarray().astype(int), problem.classes, problem.classes)
        hits, chosen, true, count = (self._total(name).astype(int) for name in ("hits", "chosen", "true", "count"))
        counts = {"true_positives": hits, "false_positives": chosen - hits, "false_negatives": true - hits}
        return pd.DataFrame(counts | {"true_negatives": count - chosen - true + hits}, problem.classes)

    def _total(self, block: str) -> Any:
        overall = self._tally.sums[0]
        return np.asarray(overall.blocks[block].sum(0)).ravel() if overall and block in overall.blocks else None

    @property
    def _overall(self) -> pd.DataFrame:
        """The metrics of all records that are not of one class."""
        table = self.metrics[self.metrics["slice"] == OVERALL]
        return table[~table["metric"].str.endswith("]")]

    def __repr__(self) -> str:
        first = self.metrics.iloc[0]
        return f"Evaluation({self._title!r}, {first['metric']}={first['value']:.4g}, passed={self.passed})"

    def _repr_html_(self) -> str:
        return pages.framed(self._report)

    def _charts(self) -> list[Any]:
        if (histograms := self._total(curves.BLOCK)) is None:
            return []
        largest = np.sort(np.argsort(-self._total("true"), kind="stable")[:_DRAWN_CLASSES])
        points = curves.points(histograms.reshape(-1, curves.WIDTH)[largest].ravel())
        named = [(self._problem.classes[at], each) for at, each in zip(largest, points, strict=True) if each]
        count, claimed, came = (self._total("calibration")[at::4] for at in range(3))
        used = count > 0
        unit: dict[str, Any] = {"x_range": (0, 1), "y_range": (0, 1)}
        roc = [charts.Series(name, [0, *each["alarms"]], [0, *each["recall"]]) for name, each in named]
        trade = [charts.Series(name, each["recall"], each["precision"]) for name, each in named]
        calibration = [
            charts.Series("perfect", [0, 1], [0, 1], colour=charts.GREY),
            charts.Series("the model", claimed[used] / count[used], came[used] / count[used], dots=True),
        ]
        return [
            charts.plot("ROC", "false positive rate", "recall", roc, **unit),
            charts.plot("Precision and recall", "recall", "precision", trade, **unit),
            charts.plot("Calibration", "claimed probability", "share that was right", calibration, **unit),
        ]

    @cached_property
    def _report(self) -> bytes:
        metrics, headline, confusion = self.metrics, self._problem.headline, self.confusion
        leading = metrics[metrics["metric"].isin(self._leading)]
        ranked = leading[leading["metric"] == headline].sort_values("value", ascending=headline != "mae")["slice"]
        shown = leading[leading["slice"].isin([OVERALL, *ranked[:_SHOWN_SLICES]])]
        slices: dict[str, dict[str, Any]] = {}
        for row in shown.to_dict("records"):
            slices.setdefault(row["slice"], {})[row["metric"]] = row
        overall = {row["metric"]: row for row in metrics[metrics["slice"] == OVERALL].to_dict("records")}
        is_square = confusion is not None and self._tally.confusion is not None
        if confusion is not None and is_square and len(confusion) > _SHOWN_CLASSES:
            wrong = confusion.sum(axis=1) + confusion.sum(axis=0) - 2 * np.diag(confusion)
            kept = confusion.index[confusion.index.isin(wrong.nlargest(_SHOWN_CLASSES).index)]
            confusion = confusion.loc[kept, kept]
        return pages.render(
            "evaluation.html",
            title=self._title,
            evaluation=self,
            overall=overall,
            columns=[name for name in self._leading if name in overall],
            scales={
                name: max(1.0 if name != "mae" else 0, *part["value"].fillna(0) * 1.0) or 1
                for name, part in shown.groupby("metric")
            },
            slices=slices,
            all_slices=len(ranked),
            classes=self._problem.classes[:_SHOWN_SLICES],
            confusion=confusion if is_square else None,
            failures=gates.failures(self.gates),
            charts=self._charts(),
            gallery=self._gallery,
        )
