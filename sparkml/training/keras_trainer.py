"""`KerasTrainer`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sparkml.errors import SparkMLError, UsageError
from sparkml.training.trial import Trial

DEFAULT_BATCH_SIZE = 32


class KerasTrainer:
    """Trains the compiled Keras 3 model that `build(params, data)` returns.

    It feeds uint8 images in batches of `params["batch_size"]`, checkpoints every epoch, reports validation metrics
    as `val_<name>`, and keeps the best epoch's model.
    """

    _needs = "keras"

    def __init__(self, build: Callable[[dict[str, Any], Any], Any]) -> None:
        if not callable(build):
            raise UsageError(f"KerasTrainer needs a function build(params, data), but got {build!r}.")
        self._function = build

    def __call__(self, trial: Trial) -> None:
        import keras

        from sparkml.training.keras_callback import TrialCallback

        data = trial.data
        assert data is not None
        keras.utils.set_random_seed(trial.seed + trial._epoch)
        model = self._function(dict(trial.params), data)
        if not isinstance(model, keras.Model):
            raise SparkMLError(f"build should return a Keras 3 model, but returned {model!r:.80}.")
        if not model.compiled:
            raise SparkMLError("build returned a model that is not compiled. Call model.compile before returning it.")
        batch_size = trial.params.get("batch_size", DEFAULT_BATCH_SIZE)
        model.fit(
            data.tf("train", batch_size=batch_size),
            validation_data=data.tf("validation", batch_size=batch_size) if "validation" in data.counts else None,
            initial_epoch=trial._epoch,
            epochs=trial.max_epochs,
            callbacks=[TrialCallback(trial, needs_metric=True)],
            shuffle=False,  # the dataset shuffles itself
            verbose=2,
        )
