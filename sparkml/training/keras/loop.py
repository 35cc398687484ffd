"""Builds a Keras model for a trial, and fits or scores it, on one device or on many."""

from __future__ import annotations

import time
import warnings
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from sparkml.backbones.supply import supplied_for
from sparkml.compat.keras import has_rate_schedule
from sparkml.compat.timing import map_on_same_thread
from sparkml.dataset.tfdata import without_autograph
from sparkml.errors import SparkMLError
from sparkml.handles import inside
from sparkml.slots.messages import Metrics
from sparkml.training import f1, feed, frameworks
from sparkml.training.feed import Feed, call_input_fn
from sparkml.training.fit_settings import FitSettings
from sparkml.training.keras import saving
from sparkml.training.keras.callback import TrialCallback
from sparkml.training.keras.mirrored import Mirrored
from sparkml.training.keras.pretrained import PretrainedModel
from sparkml.training.metrics import scalars
from sparkml.training.scale import scale_of_model
from sparkml.training.trial import Trial

if TYPE_CHECKING:
    from sparkml.training.keras.trainer import KerasTraining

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

        clock = map_on_same_thread(
            tf.data.Dataset.from_tensors(0).repeat(), without_autograph(lambda _: tf.timestamp())
        )
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False  # or the clock would be read ahead of need
        return map_on_same_thread(tf.data.Dataset.zip((clock, batches)), without_autograph(note)).with_options(options)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._totals.assign([0, 0])
        self._began = time.perf_counter()

    def on_test_begin(self, logs: Any = None) -> None:
        if self._began:
            waited, examples = self._totals.numpy()
            inside(self._trial).note_pace(examples * self._trial.workers, time.perf_counter() - self._began, waited)
            self._began = 0.0

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.on_test_begin()


class KerasLoop:
    """The `Loop` of a Keras model. Making one builds the model.

    Attributes:
        model: The compiled model.
    """

    def __init__(self, trial: Trial, trainer: KerasTraining) -> None:
        assert trial.data is not None
        self._trial = trial
        self._runtime = inside(trial)
        self._data = trial.data
        self._input_fn = trainer.input_fn
        self._callbacks = trainer.callbacks
        self._fit = fit = FitSettings.of(trial.params)
        fit.set_input_budgets()
        strategy = tf.distribute.get_strategy()
        if trial.workers > 1:  # before any op has run
            strategy = tf.distribute.MultiWorkerMirroredStrategy()
        else:
            cards = feed.cards_to_mirror(trial, self._input_fn)
            if len(cards) > 1:
                strategy = tf.distribute.MirroredStrategy(cards)
        keras.utils.set_random_seed(trial.seed + self._runtime.epoch)
        keras.mixed_precision.set_global_policy(fit.precision)
        supplied = supplied_for(self._runtime.backbones, trial.params, trainer.default_backbone)
        self._pretrained = None
        if supplied:
            make_head = vars(trainer.function)["head"]
            self._pretrained = PretrainedModel(trial, supplied, make_head, has_own_input=bool(self._input_fn))
        with strategy.scope():
            build = (
                self._pretrained.build
                if self._pretrained
                else partial(trainer.function, dict(trial.params), trial.data)
            )
            self.model = build()
        if not isinstance(self.model, keras.Model):
            raise SparkMLError(f"build should return a keras.Model, but returned {self.model!r:.80}.")
        if getattr(self.model, "optimizer", None) is None:
            raise SparkMLError("build returned a model that is not compiled. Call model.compile before returning it.")
        if fit.xla is not None:
            self.model.jit_compile = fit.xla
        if fit.steps_per_execution or self._may_group_steps():
            self.model.steps_per_execution = fit.steps_per_execution or _STEPS_PER_EXECUTION
        if trial.rank:  # the first worker's weights go to all, but each draws its own order and dropout
            keras.utils.set_random_seed(trial.seed + self._runtime.epoch + 100_000 * trial.rank)
        self._saver = self._pretrained or saving.Saver(self.model)
        self._scale_of = cache(partial(scale_of_model, self.model, trial.data.shape))
        features = self._pretrained.features if self._pretrained else None
        self._feed = Feed(trial, fit, strategy.num_replicas_in_sync, features)
        self._mirrored = Mirrored(self.model, strategy, self._feed) if strategy.num_replicas_in_sync > 1 else None

    def _may_group_steps(self) -> bool:
        """Whether no code of the user's could tell. Keras 2 cannot group the steps of an input of unknown length."""
        is_plain = not (self._callbacks or self._input_fn or self.model.run_eagerly)
        return is_plain and keras.backend.backend() == "tensorflow" and (self.model.steps_per_execution or 1) == 1

    def batches(self, mode: str) -> Any:
        """One epoch's batches, for the mode "train" or "eval"."""
        if self._input_fn is None:
            return self._feed.training() if mode == "train" else self._feed.validation()
        batches = call_input_fn(self._input_fn, mode=mode, params=dict(self._trial.params), data=self._data)
        if not isinstance(batches, tf.data.Dataset) or batches.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise SparkMLError("input_fn should return a tf.data.Dataset of one epoch's batches, without .repeat().")
        self._runtime.takes_stored_images = frameworks.are_stored_images(batches.element_spec, self._data.shape)
        return batches

    @cached_property
    def _validation(self) -> Any:
        return self.batches("eval") if feed.has_validation(self._trial, self._input_fn) else None

    def run(self) -> None:
        """Trains and reports the epochs that are left."""
        trial, pace = self._trial, _Pace(self._trial)
        if self._pretrained and not trial.checkpoint:
            self._pretrained.train_head_first(partial(self.batches, "train"))
        validation = self._validation if self._runtime.validates else None
        callbacks = [
            pace,
            *self._schedule(),
            keras.callbacks.LambdaCallback(
                on_epoch_end=lambda _, logs: logs.update({} if validation is None else self._f1(logs))
            ),
            *self._own_callbacks(),
            TrialCallback(trial, needs_metric=True, saver=self._saver),
        ]
        training, epochs = pace.watching(self.batches("train")), range(self._runtime.epoch, trial.max_epochs)
        if self._mirrored:
            self._mirrored.fit(training, validation, epochs, callbacks)
        else:
            options = {"initial_epoch": epochs.start, "epochs": epochs.stop, "callbacks": callbacks, "verbose": 2}
            self.model.fit(training, validation_data=validation, shuffle=False, **options)

    def _own_callbacks(self) -> list[Any]:
        trial = self._trial
        callbacks = list(self._callbacks(dict(trial.params))) if self._callbacks else []
        for each in callbacks:
            monitor = str(getattr(each, "monitor", ""))
            if not self._runtime.validates and monitor.startswith("val_"):
                self._runtime.warn(
                    f'{type(each).__name__} does nothing: with validation="sidecar", it never sees {monitor}.'
                )
        return [each for each in callbacks if not (trial.rank and isinstance(each, keras.callbacks.CSVLogger))]

    def _schedule(self) -> list[Any]:
        if self._fit.schedule == "constant":
            return []
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        if has_rate_schedule(optimizer):
            raise SparkMLError(
                "fit_schedule needs an optimizer with a plain learning rate, and this one has a schedule."
            )
        rate = float(optimizer.learning_rate.numpy())  # before a checkpoint changes it

        def begin(epoch: int, logs: Any) -> None:
            optimizer.learning_rate = rate * self._fit.rate_factor(epoch + 1, self._trial.max_epochs)

        return [keras.callbacks.LambdaCallback(on_epoch_begin=begin)]

    @cached_property
    def _predict(self) -> Any:
        return tf.function(without_autograph(self.model.predict_step), reduce_retracing=True)

    def _f1(self, known: Any) -> dict[str, float]:
        if not f1.is_wanted(self._runtime.goal, known):
            return {}
        pairs = ((self._predict(batch), batch[1]) for batch in self._validation)
        counts = f1.counts(pairs, inside(self._data).manifest, self._scale_of)
        return f1.scores(self._mirrored.summed(counts) if self._mirrored else counts)

    def score(self, checkpoint: Path) -> Metrics:
        """The validation metrics of a checkpoint's folder."""
        with warnings.catch_warnings(action="ignore"):  # of the optimizer's state, which is not needed
            self._saver.restore(checkpoint)
        metrics = scalars(self.model.evaluate(self._validation, verbose=0, return_dict=True), "val_")
        return metrics | self._f1(metrics)
