"""Ties `model.fit` to a trial. `KerasTrainer` uses the same callback that `trial.callback()` gives."""

from __future__ import annotations

import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import keras
from typing_extensions import override

from sparkml.handles import inside
from sparkml.training import saved
from sparkml.training.keras import saving
from sparkml.training.metrics import scalars
from sparkml.training.runtime import TrialOver
from sparkml.training.trial import Trial


class TrialCallback(keras.callbacks.Callback):
    """Restores a trial's checkpoint, saves and reports each epoch, and stops `fit` when the trial is stopped.

    Args:
        trial: The trial.
        needs_metric: Ends the trial after one epoch if Keras does not give the search's metric.
        saver: Saves and restores the model. By default the whole of it is saved.
    """

    def __init__(self, trial: Trial, *, needs_metric: bool = False, saver: saving.Saver | None = None) -> None:
        super().__init__()
        self._trial = trial
        self._runtime = inside(trial)
        self._needs_metric = needs_metric
        self._known_saver = saver

    @property
    def _saver(self) -> saving.Saver:
        if self._known_saver is None or self._known_saver.model is not self.model:  # `fit` may be given a new model
            self._known_saver = saving.Saver(self.model)
        return self._known_saver

    @override
    def on_train_begin(self, logs: Any = None) -> None:
        checkpoint = self._trial.checkpoint
        if checkpoint and not self._runtime.is_restored and (checkpoint / saving.KERAS_FILE).exists():
            self._runtime.is_restored = True
            self._restore(checkpoint)
        if not self._runtime.may_fit():
            raise TrialOver  # it was lost after its last checkpoint, and `fit` would run one more epoch

    def _restore(self, folder: Path) -> None:
        model, optimizer = self.model, self.model.optimizer
        with model.distribute_strategy.scope() if hasattr(model, "distribute_strategy") else nullcontext():
            saving.build_as_saved(model, folder)
            if not getattr(optimizer, "built", False):
                optimizer.build(model.trainable_variables)  # or its state would be skipped without a word
        own_rates = [(each, each.numpy()) for each in optimizer.variables if each.name == "learning_rate"]
        self._saver.restore(folder)
        # The checkpoint holds the learning rate too. Where it is another trial's, this one's params must win.
        if self._runtime.start.resume.is_adopted:
            for rate, value in own_rates:
                rate.assign(value)

    @override
    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        runtime, metrics = self._runtime, scalars(logs or {})
        if self._needs_metric:
            runtime.require_metric(metrics)
        folder = runtime.scratch / "keras"
        self._saver.save(folder)  # on every worker, since reading may need them all
        saved.describe(folder, "keras", self._trial, self._saver.backbone)
        runtime.report(metrics, folder)
        if not math.isfinite(metrics.get("loss", 0)):
            runtime.diverge_if(f"loss is {metrics['loss']}")
        if not runtime.fit_goes_on():
            self.model.stop_training = True
