"""Drives an Estimator through a trial: train, evaluate and checkpoint each epoch, then export the best."""

from __future__ import annotations

import inspect
import json
import math
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from sparkml import resources
from sparkml.backbones.batches import FeatureBatches
from sparkml.backbones.extractor import Extractor
from sparkml.backbones.supply import Supplied, supplied_for
from sparkml.compat import autotuner
from sparkml.compat.estimator import train_as_worker
from sparkml.dataset.tfdata import without_autograph
from sparkml.errors import SparkMLError
from sparkml.handles import inside
from sparkml.slots.messages import Metrics
from sparkml.storage import Local
from sparkml.training import f1, feed, frameworks, saved
from sparkml.training.estimator import saving
from sparkml.training.estimator.hooks import RefuseEndlessInput, RequireWeightsUsed, StepTotals
from sparkml.training.feed import Feed, call_input_fn
from sparkml.training.fit_settings import FitSettings
from sparkml.training.metrics import print_epoch, scalars
from sparkml.training.runtime import TrialOver
from sparkml.training.trainer import is_built_in
from sparkml.training.trial import Trial

if TYPE_CHECKING:
    from sparkml.dataset.dataset import Dataset
    from sparkml.training.estimator.trainer import EstimatorTraining

_PREFIX = "model.ckpt"
_PRECISION_REWRITES = {
    "mixed_float16": "auto_mixed_precision",
    "mixed_bfloat16": "auto_mixed_precision_onednn_bfloat16",
}


def _backbone_of(trial: Trial, trainer: EstimatorTraining) -> Supplied | None:
    supplied = supplied_for(inside(trial).backbones, trial.params, trainer.default_backbone)
    if trainer.on_backbone and supplied is None:
        raise SparkMLError(
            "The search has no copy of this trial's backbone. It needs pretrained weights, and an EstimatorTrainer "
            "with on_backbone has to be given to tune or train itself, not called from a function of your own."
        )
    return supplied


def _about_data(data: Dataset, trainer: EstimatorTraining) -> dict[str, Any]:
    """What `params` says of the dataset. A plain `model_fn` may pass its params on as keywords, so it gets no more."""
    about: dict[str, Any] = {"num_classes": len(data.classes), "image_shape": data.shape}
    if trainer.on_backbone or is_built_in(trainer.function):
        about["label_kind"] = data.label_kind
        kind = inside(data).manifest.kind
        if kind and not kind.has_classes:
            about["label_mean"], about["label_deviation"] = inside(data).label_spread()
    return about


class EstimatorLoop:
    """The `Loop` of an Estimator. Each epoch is one call of `train`, and one of `evaluate`."""

    def __init__(self, trial: Trial, trainer: EstimatorTraining) -> None:
        self._trial = trial
        self._runtime = inside(trial)
        self._model_fn = trainer.function
        self._input_fn = trainer.input_fn
        self._steps = {"train": trainer.steps_per_epoch, "eval": trainer.eval_steps}
        self._model_dir = trial.folder / "estimator"
        self._guards = {"train": RefuseEndlessInput("steps_per_epoch"), "eval": RefuseEndlessInput("eval_steps")}
        self._fit = FitSettings.of(trial.params)
        self._fit.set_input_budgets()
        if self._fit.schedule != "constant" and "lr" not in trial.params:
            raise SparkMLError('fit_schedule changes params["lr"] from epoch to epoch, and this trial has no "lr".')
        if self._fit.xla:
            os.environ["TF_XLA_FLAGS"] = f"{os.environ.get('TF_XLA_FLAGS', '')} --tf_xla_cpu_global_jit"
        self._params = {"batch_size": self._fit.batch_size, **trial.params}
        self._cluster = os.environ.pop("TF_CONFIG", None)  # or an Estimator would wait for a chief
        self._cards = feed.cards_to_mirror(trial, self._input_fn)
        self._replicas = trial.workers * max(1, len(self._cards))
        if self._replicas > 1:
            autotuner.stop_tuning_device_inputs()
        self._backbone = _backbone_of(trial, trainer)
        self._features = None
        if self._backbone:
            extractor = Extractor(self._backbone.backbone, self._backbone.cache, self._runtime.scratch)
            self._features = FeatureBatches(extractor)
            self._features.prepare(self._fit.flip if self._fit.suits_cache else None)
        if trial.data:
            self._params = _about_data(trial.data, trainer) | self._params
            self._feed = Feed(trial, self._fit, self._replicas, self._features)

    def run(self) -> None:
        """Trains and reports the epochs that are left, and then exports the best one."""
        trial = self._trial
        if trial.checkpoint:
            shutil.copytree(trial.checkpoint, self._model_dir)
        with suppress(TrialOver):
            for epoch in trial.epochs():
                self._run_epoch(epoch)
        if trial.rank == 0:
            with self._runtime.shielded():
                best = self._runtime.fetch_best()
                if best and not self._runtime.divergence:
                    self._export(best)

    def _session(self) -> Any:
        session = tf.compat.v1.ConfigProto(
            intra_op_parallelism_threads=resources.cores(),
            inter_op_parallelism_threads=frameworks.inter_op_threads(),
            allow_soft_placement=True,
        )
        session.gpu_options.allow_growth = True
        if limit := frameworks.gpu_limit_megabytes():
            session.gpu_options.experimental.virtual_devices.add(memory_limit_mb=[limit])
        graph = session.graph_options
        if self._fit.xla:
            graph.optimizer_options.global_jit_level = graph.optimizer_options.ON_1
        if rewrite := _PRECISION_REWRITES.get(self._fit.precision):
            setattr(graph.rewrite_options, rewrite, graph.rewrite_options.ON)
        return session

    def estimator(self, epoch: int = 0, strategy: Any = None) -> Any:
        """An Estimator with the seed and the learning rate of this epoch."""
        config = tf.estimator.RunConfig(
            model_dir=str(self._model_dir),
            # Every call builds a new graph. With one seed, each epoch would repeat the last one's shuffle and dropout.
            tf_random_seed=self._trial.seed + epoch + 100_000 * self._trial.rank,
            session_config=self._session(),
            save_checkpoints_steps=2**62,  # so, at the end of each call alone
            keep_checkpoint_max=1,
            checkpoint_save_graph_def=False,
            save_summary_steps=0,
            log_step_count_steps=None,
            train_distribute=strategy,
        )
        params = dict(self._params)
        if epoch and self._fit.schedule != "constant":
            params["lr"] *= self._fit.rate_factor(epoch, self._trial.max_epochs)
        takes_params = "params" in inspect.signature(self._model_fn).parameters
        return tf.estimator.Estimator(self._model_fn, config=config, params=params if takes_params else None)

    def _train(self, epoch: int, hooks: list[Any]) -> None:
        trial = self._trial
        if not self._cluster:
            strategy = tf.distribute.MirroredStrategy(self._cards) if len(self._cards) > 1 else None
            self.estimator(epoch, strategy).train(self.input, hooks=hooks, steps=self._steps["train"])
            return
        checkpoint = self._runtime.link.shared_checkpoint
        if trial.rank and checkpoint:  # each worker restores for itself, and only the first one saves
            shutil.rmtree(self._model_dir, ignore_errors=True)
            (self._runtime.checkpoints.search / checkpoint).copy_to(Local(str(self._model_dir)))
        train_as_worker(
            lambda strategy: self.estimator(epoch, strategy),
            lambda estimator: estimator.train(self.input, hooks=hooks),
            json.loads(self._cluster)["cluster"],
            trial.rank,
            self._session(),
        )

    def _run_epoch(self, epoch: int) -> None:
        trial, runtime, totals = self._trial, self._runtime, StepTotals()
        hooks = [totals, self._guards["train"]]
        if self._fit.class_weight and not self._input_fn:
            hooks.insert(0, RequireWeightsUsed())
        try:
            self._train(epoch, hooks)
        except tf.estimator.NanLossDuringTrainingError:
            loss = math.nan
        else:
            if not totals.steps:
                raise SparkMLError("input_fn gave no batch to train on.")
            loss = totals.mean_loss
        metrics = {"loss": loss}
        if not math.isfinite(loss):
            runtime.report(metrics)
            runtime.diverge_if(f"loss is {loss}")
            return
        if trial.rank:
            return
        runtime.note_pace(totals.examples * self._replicas, totals.seconds, totals.waited)
        checkpoint = self._portable_checkpoint(Path(tf.train.latest_checkpoint(str(self._model_dir))))
        if runtime.validates and feed.has_validation(trial, self._input_fn):
            metrics |= self.score(checkpoint)
        print_epoch(epoch, trial.max_epochs, metrics)
        runtime.require_metric(metrics)
        runtime.report(metrics, checkpoint)

    def score(self, checkpoint: Path) -> Metrics:
        """The validation metrics of a checkpoint's folder."""
        estimator, path, data = self.estimator(), str(checkpoint / _PREFIX), self._trial.data
        results = estimator.evaluate(self.input, self._steps["eval"], [self._guards["eval"]], path)
        del results["global_step"]
        metrics = scalars(results, "val_")
        if data and not self._input_fn and f1.is_wanted(self._runtime.goal, metrics):
            predicted = estimator.predict(self.input, checkpoint_path=path, yield_single_examples=False)
            labels = (batch[1] for batch in self._feed.whole_validation().as_numpy_iterator())
            metrics |= f1.scores(f1.counts(zip(list(predicted), labels, strict=True), inside(data).manifest))
        return metrics

    def input(self, mode: str, config: Any, input_context: Any = None) -> Any:
        """Taking `input_context` tells a strategy that the batches are already one replica's."""
        if self._input_fn is None:

            def named(images: Any, labels: Any = None, weights: Any = None) -> Any:
                more = {} if weights is None else {"weight": weights}
                return {saving.FEATURES if self._features else "image": images, **more}, labels

            batches = self._feed.training() if mode == "train" else self._feed.whole_validation()
            return autotuner.untuned(batches.map(without_autograph(named)))
        offered = {"mode": mode, "params": dict(self._params), "config": config, "data": self._trial.data}
        result = call_input_fn(self._input_fn, **offered)
        is_open_ended = isinstance(result, tf.data.Dataset) and not self._steps[mode]
        self._guards[mode].batches = result.cardinality() if is_open_ended else None
        return result

    def _portable_checkpoint(self, latest: Path) -> Path:
        """The Estimator's own folder names its checkpoints by absolute path, and fills up with event files."""
        folder = self._runtime.scratch / "portable"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for file in latest.parent.iterdir():
            if file.name.startswith(f"{latest.name}.") and file.suffix != ".meta":
                (folder / (_PREFIX + file.name.removeprefix(latest.name))).hardlink_to(file)
        (folder / "checkpoint").write_text(f'model_checkpoint_path: "{_PREFIX}"\n')
        return folder

    def _receiver(self) -> Any:
        """Serving takes what training took, with any number of rows."""
        features: Any
        if self._features:
            features = {saving.FEATURES: tf.TensorSpec((None, self._features.width), tf.float32)}
        elif self._input_fn is None and self._trial.data:
            features = {"image": tf.TensorSpec((None, *self._trial.data.shape), tf.uint8)}
        else:
            with tf.Graph().as_default():
                given = self.input("eval", self.estimator().config)
            features = given.element_spec if isinstance(given, tf.data.Dataset) else given
            features = features[0] if isinstance(features, tuple) else features
            data = self._trial.data
            self._runtime.takes_stored_images = bool(data and frameworks.are_stored_images(features, data.shape))
        inputs = tf.nest.map_structure(
            lambda each: tf.compat.v1.placeholder(each.dtype, (None, *each.shape[1:])), features
        )
        if isinstance(inputs, dict):
            return tf.estimator.export.ServingInputReceiver(dict(inputs), inputs)
        return tf.estimator.export.TensorServingInputReceiver(inputs, inputs)

    def _export(self, checkpoint: Path) -> None:
        try:
            exported = self.estimator().export_saved_model(
                str(self._runtime.scratch / "export"), self._receiver, checkpoint_path=str(checkpoint / _PREFIX)
            )
        except Exception as error:  # the scores stand, though the model_fn cannot serve
            first_line = str(error).strip().partition("\n")[0]
            self._runtime.warn(
                f"No SavedModel was exported, because model_fn fails in PREDICT mode, where labels is None: "
                f"{type(error).__name__}: {first_line}"
            )
            return
        folder = Path(exported.decode())
        saved.describe(folder, "estimator", self._trial, self._backbone.backbone.pin if self._backbone else None)
        self._runtime.checkpoints.keep_model(folder)
