"""Builds a Keras model for a trial, and fits or scores it, on one device or on many."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops.map_op import _MapDataset

from sparkml.dataset.tfdata import plain
from sparkml.errors import SparkMLError
from sparkml.training import feed, frameworks, outputs, saved
from sparkml.training.feed import Feed, call_input_fn
from sparkml.training.fit_settings import FitSettings
from sparkml.training.keras.callback import TrialCallback
from sparkml.training.keras.mirrored import Mirrored
from sparkml.training.scale import scale_of_model
from sparkml.training.trial import Trial, scalars

# Python's part in each call is a fifth of a small model's step. More steps at once would only delay a halt.
_STEPS_PER_EXECUTION = 8


class _Pace(keras.callbacks.Callback):
    """Times each fetch of a batch from inside the pipeline, since `fit` shows only whole steps."""

    def __init__(self, trial: Trial) -> None:
        super().__init__()
        self._trial, self._began = trial, 0.0
        with tf.device("/CPU:0"):
            self._totals = tf.Variable([0, 0], dtype=tf.float64)

    def watching(self, batches: Any) -> Any:
        def note(asked: Any, batch: Any) -> Any:
            size = tf.cast(tf.shape(tf.nest.flatten(batch)[0])[0], tf.float64)
            self._totals.assign_add([tf.timestamp() - asked, size], read_value=False)
            return batch

        def mapped(source: Any, function: Callable[..., Any]) -> Any:
            # `Dataset.map` would hand each call to another thread, which costs more than all the rest.
            return _MapDataset(source, plain(function), use_inter_op_parallelism=False)

        clock = mapped(tf.data.Dataset.from_tensors(0).repeat(), lambda _: tf.timestamp())
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False  # or the clock would be read ahead of need
        return mapped(tf.data.Dataset.zip((clock, batches)), note).with_options(options)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._totals.assign([0, 0])
        self._began = time.perf_counter()

    def on_test_begin(self, logs: Any = None) -> None:
        if self._began:
            waited, examples = self._totals.numpy()
            self._trial._note_pace(examples * self._trial.workers, time.perf_counter() - self._began, waited)
            self._began = 0.0

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.on_test_begin()


class KerasLoop:
    def __init__(
        self,
        trial: Trial,
        build: Callable[..., Any],
        input_fn: Callable[..., Any] | None,
        callbacks: Callable[..., Any] | None,
    ) -> None:
        assert trial.data is not None
        self._trial, self._data, self._input_fn, self._callbacks = trial, trial.data, input_fn, callbacks
        self._recipe = recipe = FitSettings.of(trial.params)
        recipe.set_input_budgets()
        strategy = tf.distribute.get_strategy()
        if trial.workers > 1:  # before any op has run
            strategy = tf.distribute.MultiWorkerMirroredStrategy()
        elif len(cards := feed.cards_to_mirror(trial, input_fn)) > 1:
            strategy = tf.distribute.MirroredStrategy(cards)
        keras.utils.set_random_seed(trial.seed + trial._epoch)
        keras.mixed_precision.set_global_policy(recipe.precision)
        with strategy.scope():
            self.model = build(dict(trial.params), trial.data)
        if not isinstance(self.model, keras.Model):
            raise SparkMLError(f"build should return a keras.Model, but returned {self.model!r:.80}.")
        if getattr(self.model, "optimizer", None) is None:
            raise SparkMLError("build returned a model that is not compiled. Call model.compile before returning it.")
        if recipe.xla is not None:
            self.model.jit_compile = recipe.xla
        if recipe.steps_per_execution or self._may_group_steps():
            self.model.steps_per_execution = recipe.steps_per_execution or _STEPS_PER_EXECUTION
        if trial.rank:  # the first worker's weights go to all, but each draws its own order and dropout
            keras.utils.set_random_seed(trial.seed + trial._epoch + 100_000 * trial.rank)
        self._scale_of = cache(partial(scale_of_model, self.model, trial.data.shape))
        self._feed = Feed(trial, recipe, strategy.num_replicas_in_sync)
        self._mirrored = Mirrored(self.model, strategy, self._feed) if strategy.num_replicas_in_sync > 1 else None

    def _may_group_steps(self) -> bool:
        """Whether no code of the user's could tell. Keras 2 cannot group the steps of an input of unknown length."""
        is_plain = not (self._callbacks or self._input_fn or self.model.run_eagerly)
        return is_plain and keras.backend.backend() == "tensorflow" and (self.model.steps_per_execution or 1) == 1

    def batches(self, mode: str) -> Any:
        if self._input_fn is None:
            return self._feed.training() if mode == "train" else self._feed.validation()
        batches = call_input_fn(self._input_fn, mode=mode, params=dict(self._trial.params), data=self._data)
        if not isinstance(batches, tf.data.Dataset) or batches.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise SparkMLError("input_fn should return a tf.data.Dataset of one epoch's batches, without .repeat().")
        self._trial._takes_stored_images = frameworks.are_stored_images(batches.element_spec, self._data.shape)
        return batches

    @cached_property
    def _validation(self) -> Any:
        return self.batches("eval") if self._input_fn or "validation" in self._data.counts else None

    def run(self) -> None:
        trial, pace = self._trial, _Pace(self._trial)
        validation = self._validation if trial._validates else None
        callbacks = [
            pace,
            *self._schedule(),
            keras.callbacks.LambdaCallback(
                on_epoch_end=lambda _, logs: logs.update({} if validation is None else self._f1(logs))
            ),
            *self._own_callbacks(),
            TrialCallback(trial, needs_metric=True),
        ]
        training, epochs = pace.watching(self.batches("train")), range(trial._epoch, trial.max_epochs)
        if self._mirrored:
            self._mirrored.fit(training, validation, epochs, callbacks)
        else:
            options = {"initial_epoch": epochs.start, "epochs": epochs.stop, "callbacks": callbacks, "verbose": 2}
            self.model.fit(training, validation_data=validation, shuffle=False, **options)

    def _own_callbacks(self) -> list[Any]:
        trial = self._trial
        callbacks = list(self._callbacks(dict(trial.params))) if self._callbacks else []
        for each in callbacks:
            if not trial._validates and str(monitor := getattr(each, "monitor", "")).startswith("val_"):
                trial._warn(f'{type(each).__name__} does nothing: with validation="sidecar", it never sees {monitor}.')
        return [each for each in callbacks if not (trial.rank and isinstance(each, keras.callbacks.CSVLogger))]

    def _schedule(self) -> list[Any]:
        if self._recipe.schedule == "constant":
            return []
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        if callable(optimizer._learning_rate):
            raise SparkMLError(
                "fit_schedule needs an optimizer with a plain learning rate, and this one has a schedule."
            )
        rate = float(optimizer.learning_rate.numpy())  # before a checkpoint changes it

        def begin(epoch: int, logs: Any) -> None:
            optimizer.learning_rate = rate * self._recipe.rate_factor(epoch + 1, self._trial.max_epochs)

        return [keras.callbacks.LambdaCallback(on_epoch_begin=begin)]

    @cached_property
    def _predict(self) -> Any:
        return tf.function(plain(self.model.predict_step), reduce_retracing=True)

    def _f1(self, known: Any) -> dict[str, float]:
        """It costs another pass, so it is worked out only where it is the search's metric."""
        if (metric := self._trial._goal.metric) not in outputs.F1_METRICS or metric in known:
            return {}
        pairs = ((self._predict(batch), batch[1]) for batch in self._validation)
        counts: np.ndarray = outputs.f1_counts(pairs, self._data.label_kind, len(self._data.classes), self._scale_of)
        return outputs.f1_scores(self._mirrored.summed(counts) if self._mirrored else counts)

    def score(self, checkpoint: Path) -> dict[str, float]:
        saved.build_keras(self.model, checkpoint)
        with warnings.catch_warnings(action="ignore"):  # of the optimizer's state, which is not needed
            self.model.load_weights(str(checkpoint / saved.KERAS_FILE))
        metrics = scalars(self.model.evaluate(self._validation, verbose=0, return_dict=True), "val_")
        return metrics | self._f1(metrics)
