"""`EstimatorTrainer`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sparkml.compat.estimator import enable_estimator
from sparkml.errors import UsageError
from sparkml.training.trial import Trial

if TYPE_CHECKING:
    from sparkml.training.estimator.loop import EstimatorLoop


class EstimatorTrainer:
    """Trains a classic `model_fn(features, labels, mode, params)` with TensorFlow's own Estimator.

    It feeds uint8 images as `features["image"]`, checkpoints every epoch, reports evaluation metrics as
    `val_<name>`, and exports the best epoch as a SavedModel.

    Args:
        input_fn: Replaces the dataset's own input. It may take any of `mode`, `params`, `config` and `data`.
        steps_per_epoch: Ends an epoch after this many batches, as an `input_fn` that repeats for ever needs.
        eval_steps: The same, for evaluation.
    """

    _needs = "estimator"

    def __init__(
        self,
        model_fn: Callable[..., Any],
        *,
        input_fn: Callable[..., Any] | None = None,
        steps_per_epoch: int | None = None,
        eval_steps: int | None = None,
    ) -> None:
        if not callable(model_fn) or not (input_fn is None or callable(input_fn)):
            raise UsageError(
                f"EstimatorTrainer needs functions, but got {input_fn if callable(model_fn) else model_fn!r}."
            )
        for name, steps in (("steps_per_epoch", steps_per_epoch), ("eval_steps", eval_steps)):
            if steps is not None and (type(steps) is not int or steps < 1):
                raise UsageError(f"{name} should be a whole number of at least 1, but is {steps!r}.", (name,))
        self._function, self._input_fn = model_fn, input_fn
        self._steps = {"train": steps_per_epoch, "eval": eval_steps}

    def _loop(self, trial: Trial) -> EstimatorLoop:
        enable_estimator()
        from tensorflow.python.util import deprecation

        from sparkml.training.estimator.loop import EstimatorLoop

        # Or every class of the Estimator, and every v1 layer, says so in the trial's log.
        deprecation._PRINT_DEPRECATION_WARNINGS = False
        warnings.filterwarnings("ignore", r"`(tf\.|layer\.).* (is deprecated|will be removed)")
        warnings.filterwarnings("ignore", "To make it possible to preserve tf.data options")
        return EstimatorLoop(trial, self._function, self._input_fn, self._steps)

    def __call__(self, trial: Trial) -> None:
        self._loop(trial).run()
