"""`predict_udf`: a model as a function of a DataFrame's column."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import pandas as pd
from pydantic import Field

from sparkml.errors import SparkMLError, UsageError
from sparkml.evaluation import scratch
from sparkml.evaluation.inference import ANSWERS, answer_schema, load_predictor
from sparkml.evaluation.models import Model, ModelSource, found_model
from sparkml.model_folder import copy_whole
from sparkml.option_types import Unchecked
from sparkml.options import Options, verb
from sparkml.slots import gpus
from sparkml.slots.allotment import allot
from sparkml.slots.layout import Layout
from sparkml.slots.resident import Resident
from sparkml.spark import checks
from sparkml.spark.session import Session
from sparkml.spark.types import SparkSession
from sparkml.storage import Location, PathLike, locate
from sparkml.storage.causes import stopping_plainly

_FILES_AT_ONCE = 256
_IDLE_SECONDS, _IDLE_SECONDS_ON_GPU = 600, 30  # Spark may hand the card to another task, which needs its memory


class UdfOptions(Options):
    """Which model the function runs, and where its workers find that."""

    model: Unchecked[ModelSource] = Field(kw_only=False)
    """A model, as `predict` takes it."""

    batch_size: Annotated[int, Field(ge=1)] | None = None
    """How many images the model is given at once, as in `predict`."""

    shared_folder: Unchecked[PathLike | None] = None
    """On a cluster, a folder that all machines share. A copy of the model is kept there until Python exits. By default
    it is that of the model's search."""

    tracking_uri: str | None = None
    """The MLflow store, for a model that is given by its URI."""

    spark: Unchecked[SparkSession | None] = None
    """The Spark session. By default it is the active one, or else a new one."""


@verb(UdfOptions)
def predict_udf(options: UdfOptions) -> Callable[..., Any]:
    """Makes a Spark function from a column of image files' bytes to a model's answers.

    Nothing runs until the DataFrame does. Each worker loads the model once. It works in Structured Streaming too.

    Returns:
        The function. Its result is a struct of `prediction`, `probabilities` and `error`, as `predict` gives them.

    Raises:
        SparkMLError: If the model cannot be read.

    Example:
        >>> photos = spark.read.format("binaryFile").load("new-photos")
        >>> photos.withColumn("answer", sparkml.predict_udf("runs/flowers")("content"))
    """
    from pyspark.sql.pandas.types import from_arrow_schema

    with stopping_plainly("the model", "Run it again."), found_model(options.model, options.tracking_uri) as model:
        session = Session(options.spark)
        checks.require_memory_for_tensorflow(session, session.task_gpus)
        copy = checks.scratch_folder(session, _shared_folder(model, options, session))
        scratch.keep_until_exit(copy)
        copy_whole(model.folder, copy)  # the original may be replaced while a stream runs
    answering = _Answering(copy, options.batch_size, session.task_cores, session.task_gpus)
    return session.column_function(answering, from_arrow_schema(answer_schema(model.kind)), "predict")


def _shared_folder(model: Model, options: UdfOptions, session: Session) -> Location | None:
    if options.shared_folder is not None:
        return locate(options.shared_folder)
    if not model.trial and not session.is_local:
        raise UsageError("On a cluster, a model that is not in a search needs shared_folder=.", ("shared_folder",))
    return model.trial.folder if model.trial else None


# Spark keeps a Python worker from one task to the next, and with it these.
_residents: dict[tuple[Location, tuple[str, ...]], Resident] = {}


@dataclass(frozen=True)
class _Answering:
    """Runs in Spark's Python worker. The model runs in a child, so that its memory and its GPU can be given back."""

    model: Location
    batch_size: int | None
    cores: int
    gpus: float

    def __call__(self, files: pd.Series) -> pd.DataFrame:
        given = files.tolist()
        for each in files.dropna()[:1]:
            if not isinstance(each, bytes | bytearray):
                raise SparkMLError(
                    f"predict_udf takes the bytes of image files, but the column has {each!r:.80}. Read the files "
                    'with spark.read.format("binaryFile"), and give the column "content".'
                )
        columns: dict[str, list[Any]] = {name: [] for name in ANSWERS}
        for first in range(0, len(given), _FILES_AT_ONCE):
            for name, values in self._resident()(given[first : first + _FILES_AT_ONCE]).items():
                columns[name] += values
        return pd.DataFrame({name: pd.Series(values, dtype=object) for name, values in columns.items()})

    def _resident(self) -> Resident:
        cards = tuple(gpus.assigned_by_spark()) if self.gpus else ()
        if (self.model, cards) not in _residents:
            layout = Layout(1, False, self.cores, self.gpus if cards else 0, memory_share=0)
            environment = allot(layout, 0).environment | {"TF_USE_LEGACY_KERAS": "0"}
            idle_seconds = _IDLE_SECONDS_ON_GPU if cards else _IDLE_SECONDS
            _residents[self.model, cards] = Resident(self._load, environment, idle_seconds, "Prediction")
        return _residents[self.model, cards]

    def _load(self) -> Callable[[list[Any]], dict[str, list[Any]]]:
        if not self.model.exists():
            raise SparkMLError(
                f"An executor cannot see the model's copy in {self.model}. Give predict_udf a shared_folder that the "
                "driver and all executors share."
            )
        predictor = load_predictor(self.model, self.batch_size)
        return lambda files: predictor.predict_all(map(predictor.from_file, files))
