"""The `predict` verb."""

from __future__ import annotations

from typing import Any

from pydantic import field_validator

from sparkml.errors import SparkMLError, UsageError
from sparkml.evaluation import sheets
from sparkml.evaluation.inference import PLACE, Inference, InferenceOptions
from sparkml.evaluation.models import find_model
from sparkml.messages import log, plural
from sparkml.preprocess.options import PrepareOptions
from sparkml.storage import PathLike, locate, stopping_plainly


class PredictOptions(InferenceOptions):
    output: Any = None
    overwrite: bool = False

    @field_validator("output")
    @classmethod
    def _check_output(cls, output: Any) -> Any:
        if output is not None and not locate(output).name.lower().endswith(sheets.ENDINGS):
            raise UsageError(f"output should be a file that ends in .csv or .parquet, but is {output}.")
        return output


def predict(
    model: Any,
    source: Any,
    *,
    split: str | None = None,
    output: PathLike | None = None,
    overwrite: bool = False,
    images: PathLike | None = None,
    image_column: str | None = None,
    batch_size: int | None = None,
    parallel: int | None = None,
    gpus: float | None = None,
    tracking_uri: str | None = None,
    spark: Any = None,
) -> Any:
    """Runs a model over a dataset, or over anything that `prepare` takes, and returns a Spark DataFrame.

    Its columns are `id`, `prediction`, `probabilities`, `error`, and the source's own. The model has run by the time
    this returns. docs/predict.md describes the options.
    """
    options = PredictOptions.among(locals())
    target = None if output is None else locate(output)
    if target and target.exists() and not overwrite:
        raise SparkMLError(f"{target} exists. Pass overwrite=True to replace it, or choose another output.")
    found = find_model(model, tracking_uri)
    reading = PrepareOptions.check({"images": images, "image_column": image_column, "label_kind": "none"})
    predictions = Inference(found, source, reading, options, target and target.parent, spark).run(found)
    if target:
        with stopping_plainly(target, "Run it again."):
            sheets.write_sheet(target, (table.drop_columns([PLACE]) for table in predictions.tables()))
        log.info(f"Wrote {plural(sum(predictions.inputs.sizes), 'row')} to {target}.")
    if failed := sum(len(table) - table["error"].null_count for table in predictions.tables()):
        log.warning(f"There is no prediction for {plural(failed, 'image')}. The column `error` says why.")
    described = {"classes": found.card["classes"], "label_kind": found.card["label_kind"]}
    return predictions.frame().drop(PLACE).withMetadata("probabilities", described)
