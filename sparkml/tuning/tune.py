"""The `tune` verb."""

from sparkml.options import verb
from sparkml.tuning.call import SearchCall
from sparkml.tuning.options import TuneOptions
from sparkml.tuning.result import SearchResult


@verb(TuneOptions)
def tune(options: TuneOptions) -> SearchResult:
    """Searches a space for the params with the best score, running trials in parallel on Spark.

    The same call again resumes a search that was interrupted, and does nothing for one that has finished.

    Returns:
        The search, with its best trial as `best`.

    Raises:
        SparkMLError: If an option is bad, `output` holds a different search, or no trial gives a score.

    Example:
        >>> trainer = sparkml.KerasTrainer(sparkml.models.keras_cnn)
        >>> result = sparkml.tune(trainer, "data/flowers", output="runs/flowers", metric="val_accuracy", mode="max")
        >>> result.best.params
    """
    return SearchCall(options).run()
