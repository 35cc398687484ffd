"""The options of `evaluate`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from sparkml.errors import UsageError
from sparkml.evaluation.gates import Gates, check_gates, require_metrics
from sparkml.evaluation.inference import InferenceOptions
from sparkml.evaluation.inputs import DefaultSplit
from sparkml.evaluation.problems import metric_names
from sparkml.evaluation.slicing import check_slice

TEST_IF_ANY = DefaultSplit("test")


class EvaluateOptions(InferenceOptions):
    split: str | None = TEST_IF_ANY
    slices: list[Any] = Field(default_factory=list)
    baseline: Any = None
    metrics: dict[str, Callable[..., Any]] = Field(default_factory=dict)
    top_k: list[int] = Field(default_factory=lambda: [3, 5])
    gates: Gates = Field(default_factory=dict)
    max_unscored: float = Field(0.05, ge=0, le=1)
    register_as: str | None = Field(None, min_length=1)
    label_column: str | None = None
    prediction_column: str | None = None
    probability_column: str | None = None
    label_kind: Literal["class", "multilabel", "number", "sequence"] | None = None
    classes: list[str] | None = None

    @field_validator("split", mode="wrap")
    @classmethod
    def _keep_default_split(cls, given: Any, check: Callable[[Any], Any]) -> Any:
        return given if isinstance(given, DefaultSplit) else check(given)

    @field_validator("slices", mode="before")
    @classmethod
    def _check_slices(cls, given: Any) -> list[Any]:
        slices = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
        for each in slices:
            check_slice(each)
        return slices

    @field_validator("gates", mode="before")
    @classmethod
    def _check_gates(cls, given: Any, info: ValidationInfo) -> Gates:
        gates = check_gates({} if given is None else given)
        if {"metrics", "top_k"} <= info.data.keys():  # the labels will rule out more, once they are known
            by_class = [name for name in gates if str(name).endswith("]")]
            require_metrics(gates, [*metric_names(info.data["top_k"]), *info.data["metrics"], *by_class], ())
        for metric, key in ((metric, key) for metric, limits in gates.items() for key in limits):
            if key.endswith("_change") and info.data.get("baseline") is None:
                raise UsageError(f"The gate {key} needs a baseline.", (metric, key))
            if key.startswith("slice_") and info.data.get("slices") == []:
                raise UsageError(f"The gate {key} needs slices.", (metric, key))
        return gates

    @field_validator("metrics", mode="before")
    @classmethod
    def _default_metrics(cls, given: Any) -> Any:
        return {} if given is None else given

    @field_validator("top_k", mode="before")
    @classmethod
    def _read_top_k(cls, given: Any) -> Any:
        return [given] if isinstance(given, int) else given

    @field_validator("classes", mode="before")
    @classmethod
    def _read_classes(cls, given: Any) -> Any:
        if given is None or isinstance(given, str):
            return given
        names = [str(each).lower() if isinstance(each, bool) else str(each) for each in given]
        if len(set(names)) < len(names):
            raise UsageError("classes names a class twice.")
        return names
