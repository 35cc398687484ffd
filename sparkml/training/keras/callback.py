"""Ties `model.fit` to a trial. `KerasTrainer` uses the same callback that `trial.callback()` gives."""

from __future__ import annotations

import math
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import keras

from sparkml.training import saved
from sparkml.training.trial import Ended, Trial, scalars


class TrialCallback(keras.callbacks.Callback):
    def __init__(self, trial: Trial, *, needs_metric: bool = False) -> None:
        super().__init__()
        self._trial, self._needs_metric = trial, needs_metric

    @cached_property
    def _custom_objects(self) -> bytes | None:
        return saved.pickle_custom_objects(self.model)

    def on_train_begin(self, logs: Any = None) -> None:
        trial = self._trial
        if trial.checkpoint and not trial._restored and (trial.checkpoint / saved.KERAS_FILE).exists():
            trial._restored = True
            self._restore(trial.checkpoint)
        if trial._phase == "free" and not trial._goes_on():
            raise Ended  # it was lost after its last checkpoint, and `fit` would run one more epoch

    def _restore(self, folder: Any) -> None:
        model, optimizer = self.model, self.model.optimizer
        with model.distribute_strategy.scope() if hasattr(model, "distribute_strategy") else nullcontext():
            saved.build_keras(model, folder)
            if not getattr(optimizer, "built", False):
                optimizer.build(model.trainable_variables)  # or its state would be skipped without a word
        # The checkpoint holds the learning rate too. Where it is another trial's, this one's params must win.
        rates = [(each, each.numpy()) for each in optimizer.variables if each.name == "learning_rate"]
        model.load_weights(str(folder / saved.KERAS_FILE))
        for rate, value in rates if self._trial._order["adopted"] else ():
            rate.assign(value)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        trial, metrics = self._trial, scalars(logs or {})
        if self._needs_metric:
            trial._require_metric(metrics)
        folder = trial._scratch / "keras"
        saved.save_keras(self.model, folder, trial, self._custom_objects)  # on every worker: reading may need them all
        trial.report(metrics, checkpoint=folder)
        if not math.isfinite(loss := metrics.get("loss", 0)):
            trial._diverge(f"loss is {loss}")
        if not (trial._goes_on() if trial._phase == "free" else not trial._is_stopped()):
            self.model.stop_training = True
            trial._phase = "after" if trial._phase == "free" else trial._phase
