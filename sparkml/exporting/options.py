"""The options of `export`."""

from typing import Annotated, Literal

from pydantic import Field, ValidationInfo, field_validator

from sparkml.dataset.dataset import Dataset
from sparkml.errors import UsageError
from sparkml.evaluation.models import ModelSource
from sparkml.exporting.record import FormatName
from sparkml.option_types import Unchecked
from sparkml.options import Options
from sparkml.spark.types import SparkSession
from sparkml.storage import PathLike

_AGREEMENT_IN_FLOAT, _AGREEMENT_QUANTIZED = 0.98, 0.9


class ExportOptions(Options):
    """Which model to export, in which format, and how well the result has to agree with it."""

    model: Unchecked[ModelSource] = Field(kw_only=False)
    """A model, as `predict` takes it."""

    output: Unchecked[PathLike] = Field(kw_only=False)
    """A new or empty folder for the files."""

    format: FormatName = "savedmodel"
    """`"savedmodel"` for TensorFlow and TensorFlow Serving, `"litert"` for phones and small devices, or `"onnx"`."""

    quantize: Literal["int8"] | None = None
    """For `litert`, `"int8"` makes the model about a quarter of the size. It is calibrated on training images."""

    versioned: bool = False
    """Writes into the next of the folders `1`, `2` and so on in `output`, which is what TensorFlow Serving watches."""

    data: Unchecked[Dataset | PathLike | None] = None
    """The dataset whose images the export is checked and calibrated on. By default it is the model's own."""

    min_agreement: Annotated[float, Field(ge=0, le=1)] | None = None
    """The least share of images on which the export has to give the original's answer. By default it is 0.98, or 0.9
    with `quantize`."""

    overwrite: bool = False
    """Replaces another export in `output`."""

    tracking_uri: str | None = None
    """The MLflow store, for a model that is given by its URI."""

    spark: Unchecked[SparkSession | None] = None
    """It is taken as by every verb, but not used: an export runs on this machine, without Spark."""

    @field_validator("quantize")
    @classmethod
    def _check_quantize(cls, quantize: str | None, info: ValidationInfo) -> str | None:
        if quantize and info.data.get("format", "litert") != "litert":
            raise UsageError('quantize is for format="litert" alone.')
        return quantize

    @property
    def least_agreement(self) -> float:
        """`min_agreement`, or its default."""
        if self.min_agreement is not None:
            return self.min_agreement
        return _AGREEMENT_QUANTIZED if self.quantize else _AGREEMENT_IN_FLOAT
