"""The `predict` verb."""

from __future__ import annotations

from typing import Any

from pydantic import field_validator

from sparkml.errors import SparkMLError, UsageError
from sparkml.evaluation import ownership, scratch, sheets
from sparkml.evaluation.inference import PLACE, Inference, InferenceOptions, Predictions
from sparkml.evaluation.models import found_model
from sparkml.logs import log, plural
from sparkml.preprocess.options import PrepareOptions
from sparkml.storage import Location, PathLike, locate
from sparkml.storage.causes import stopping_plainly

_LARGEST_IN_MEMORY = 16 * 2**20  # bytes of results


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
    with stopping_plainly(target or "the predictions", "Run it again."):
        if target:
            if target.exists() and not overwrite:
                raise SparkMLError(f"{target} exists. Pass overwrite=True to replace it, or choose another output.")
            ownership.predictions_ledger(target)
        scratch.delete_unused()
        reading = PrepareOptions.check({"images": images, "image_column": image_column, "label_kind": "none"})
        with found_model(model, tracking_uri) as found:
            inference = Inference(found, source, reading, options, target and target.parent, spark)
            try:
                predictions = inference.run(found)
                _write_and_tell(predictions, target)
                frame = _frame_of(predictions, inference)
            except BaseException:
                inference.clear()
                raise
        described = {"classes": found.card["classes"], "label_kind": found.card["label_kind"]}
        return frame.drop(PLACE).withMetadata("probabilities", described)


def _write_and_tell(predictions: Predictions, target: Location | None) -> None:
    if target:
        tables = (table.drop_columns([PLACE]) for table in predictions.tables())
        sheets.write_sheet(ownership.predictions_ledger(target), target.name, tables)
        log.info(f"Wrote {plural(sum(predictions.inputs.sizes), 'row')} to {target}.")
    if failed := sum(len(table) - table["error"].null_count for table in predictions.tables()):
        log.warning(f"There is no prediction for {plural(failed, 'image')}. The column `error` says why.")


def _frame_of(predictions: Predictions, inference: Inference) -> Any:
    """The DataFrame to return. Only the working files that it reads are kept."""
    is_small = predictions.size() <= _LARGEST_IN_MEMORY
    frame = predictions.frame(in_memory=is_small)
    inference.clear(keep_results=not is_small)
    if not is_small:
        scratch.keep_for(frame, inference.scratch)
    return frame
