"""Drives an Estimator through a trial: train, evaluate and checkpoint each epoch, then export the best."""

from __future__ import annotations

import inspect
import json
import math
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import tensorflow as tf

from sparkml import resources
from sparkml.compat import autotuner
from sparkml.dataset.tfdata import plain
from sparkml.errors import SparkMLError
from sparkml.storage import Local
from sparkml.training import feed, frameworks, outputs, saved
from sparkml.training.estimator.hooks import RefuseEndlessInput, RequireWeightsUsed, Tally
from sparkml.training.feed import Feed, call_input_fn
from sparkml.training.fit_settings import FitSettings
from sparkml.training.trial import Ended, Trial, scalars

_PREFIX = "model.ckpt"
_PRECISION_REWRITES = {
    "mixed_float16": "auto_mixed_precision",
    "mixed_bfloat16": "auto_mixed_precision_onednn_bfloat16",
}


class EstimatorLoop:
    def __init__(
        self,
        trial: Trial,
        model_fn: Callable[..., Any],
        input_fn: Callable[..., Any] | None,
        steps: dict[str, int | None],
    ) -> None:
        self._trial, self._model_fn, self._input_fn, self._steps = trial, model_fn, input_fn, steps
        self._model_dir = trial.folder / "estimator"
        self._guards = {"train": RefuseEndlessInput("steps_per_epoch"), "eval": RefuseEndlessInput("eval_steps")}
        self._recipe = FitSettings.of(trial.params)
        self._recipe.set_input_budgets()
        if self._recipe.schedule != "constant" and "lr" not in trial.params:
            raise SparkMLError('fit_schedule changes params["lr"] from epoch to epoch, and this trial has no "lr".')
        if self._recipe.xla:
            os.environ["TF_XLA_FLAGS"] = f"{os.environ.get('TF_XLA_FLAGS', '')} --tf_xla_cpu_global_jit"
        self._params = {"batch_size": self._recipe.batch_size, **trial.params}
        self._cluster = os.environ.pop("TF_CONFIG", None)  # or an Estimator would wait for a chief
        self._cards = feed.cards_to_mirror(trial, input_fn)
        self._replicas = trial.workers * max(1, len(self._cards))
        if self._replicas > 1:
            autotuner.stop_tuning_device_inputs()
        if trial.data:
            self._params = {"num_classes": len(trial.data.classes), "image_shape": trial.data.shape, **self._params}
            self._feed = Feed(trial, self._recipe, self._replicas)

    def run(self) -> None:
        trial = self._trial
        if trial.checkpoint:
            shutil.copytree(trial.checkpoint, self._model_dir)
        with suppress(Ended):
            for epoch in trial.epochs():
                self._run_epoch(epoch)
        with trial._shield():
            if not trial.rank and (best := trial._fetch_best()) and not trial._diverged:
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
        if self._recipe.xla:
            graph.optimizer_options.global_jit_level = graph.optimizer_options.ON_1
        if rewrite := _PRECISION_REWRITES.get(self._recipe.precision):
            setattr(graph.rewrite_options, rewrite, graph.rewrite_options.ON)
        return session

    def estimator(self, epoch: int = 0, strategy: Any = None) -> Any:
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
        if epoch and self._recipe.schedule != "constant":
            params["lr"] *= self._recipe.rate_factor(epoch, self._trial.max_epochs)
        takes_params = "params" in inspect.signature(self._model_fn).parameters
        return tf.estimator.Estimator(self._model_fn, config=config, params=params if takes_params else None)

    def _train(self, epoch: int, hooks: list[Any]) -> None:
        trial = self._trial
        if not self._cluster:
            strategy = tf.distribute.MirroredStrategy(self._cards) if len(self._cards) > 1 else None
            self.estimator(epoch, strategy).train(self.input, hooks=hooks, steps=self._steps["train"])
            return
        if trial.rank and trial._latest_checkpoint:  # each worker restores for itself, and only the first one saves
            shutil.rmtree(self._model_dir, ignore_errors=True)
            (trial._search / trial._latest_checkpoint).copy_to(Local(str(self._model_dir)))
        from tensorflow.python.distribute import distribute_coordinator, distribute_coordinator_context

        def work(strategy: Any) -> None:
            estimator, worker = (
                self.estimator(epoch, strategy),
                distribute_coordinator_context.get_current_worker_context(),
            )
            estimator._config._master, estimator._config._is_chief = worker.master_target, worker.is_chief
            estimator.train(self.input, hooks=hooks)

        # What `train_and_evaluate` does, through a part of TensorFlow that outlived the Estimator.
        with tf.Graph().as_default():  # an eager strategy would take the port from the coordinator's own server
            strategy = tf.distribute.experimental.MultiWorkerMirroredStrategy()
            distribute_coordinator.run_distribute_coordinator(
                work,
                strategy,
                work,  # these two are for an evaluator task, which there never is. Without them it warns.
                strategy,
                mode=distribute_coordinator.CoordinatorMode.INDEPENDENT_WORKER,
                cluster_spec=json.loads(self._cluster)["cluster"],
                task_type="worker",
                task_id=trial.rank,
                session_config=self._session(),
            )

    def _run_epoch(self, epoch: int) -> None:
        trial, tally = self._trial, Tally()
        weights = [RequireWeightsUsed()] if self._recipe.class_weight and not self._input_fn else []
        try:
            self._train(epoch, [*weights, tally, self._guards["train"]])
        except tf.estimator.NanLossDuringTrainingError:
            tally.totals, tally.steps = {"loss": math.nan}, 1
        if not tally.steps:
            raise SparkMLError("input_fn gave no batch to train on.")
        metrics = {"loss": tally.totals["loss"] / tally.steps}
        if not math.isfinite(metrics["loss"]):
            trial.report(metrics)
            trial._diverge(f"loss is {metrics['loss']}")
            return
        if trial.rank:
            return
        if "examples" in tally.totals:
            trial._note_pace(tally.totals["examples"] * self._replicas, tally.seconds, tally.totals["waited"])
        checkpoint = self._portable_checkpoint(Path(tf.train.latest_checkpoint(str(self._model_dir))))
        if trial._validates and (self._input_fn or (trial.data and "validation" in trial.data.counts)):
            metrics |= self.score(checkpoint)
        print(
            f"Epoch {epoch}/{trial.max_epochs}", *(f"{name}: {value:.4f}" for name, value in metrics.items()), sep=" - "
        )
        trial._require_metric(metrics)
        trial.report(metrics, checkpoint=checkpoint)

    def score(self, checkpoint: Path) -> dict[str, float]:
        estimator, path, data = self.estimator(), str(checkpoint / _PREFIX), self._trial.data
        results = estimator.evaluate(self.input, self._steps["eval"], [self._guards["eval"]], path)
        del results["global_step"]
        metrics = scalars(results, "val_")
        if data and not self._input_fn and self._trial._goal.metric in set(outputs.F1_METRICS) - set(metrics):
            predicted = estimator.predict(self.input, checkpoint_path=path, yield_single_examples=False)
            labels = (batch[1] for batch in self._feed.whole_validation().as_numpy_iterator())
            pairs = zip(list(predicted), labels, strict=True)
            metrics |= outputs.f1_scores(outputs.f1_counts(pairs, data.label_kind, len(data.classes)))
        return metrics

    def input(self, mode: str, config: Any, input_context: Any = None) -> Any:
        """Taking `input_context` tells a strategy that the batches are already one replica's."""
        if self._input_fn is None:

            def named(images: Any, labels: Any = None, weights: Any = None) -> Any:
                more = {} if weights is None else {"weight": weights}
                return {"image": images, **more}, labels

            batches = self._feed.training() if mode == "train" else self._feed.whole_validation()
            return autotuner.untuned(batches.map(plain(named)))
        offered = {"mode": mode, "params": dict(self._params), "config": config, "data": self._trial.data}
        result = call_input_fn(self._input_fn, **offered)
        is_open_ended = isinstance(result, tf.data.Dataset) and not self._steps[mode]
        self._guards[mode].batches = result.cardinality() if is_open_ended else None
        return result

    def _portable_checkpoint(self, latest: Path) -> Path:
        """The Estimator's own folder names its checkpoints by absolute path, and fills up with event files."""
        folder = self._trial._scratch / "portable"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for file in latest.parent.iterdir():
            if file.name.startswith(f"{latest.name}.") and file.suffix != ".meta":
                (folder / (_PREFIX + file.name.removeprefix(latest.name))).hardlink_to(file)
        (folder / "checkpoint").write_text(f'model_checkpoint_path: "{_PREFIX}"\n')
        return folder

    def _receiver(self) -> Any:
        """Serving takes what training took, with any number of rows."""
        if self._input_fn is None and self._trial.data:
            features: Any = {"image": tf.TensorSpec((None, *self._trial.data.shape), tf.uint8)}
        else:
            with tf.Graph().as_default():
                given = self.input("eval", self.estimator().config)
            features = given.element_spec if isinstance(given, tf.data.Dataset) else given
            features = features[0] if isinstance(features, tuple) else features
            data = self._trial.data
            self._trial._takes_stored_images = bool(data and frameworks.are_stored_images(features, data.shape))
        inputs = tf.nest.map_structure(
            lambda each: tf.compat.v1.placeholder(each.dtype, (None, *each.shape[1:])), features
        )
        if isinstance(inputs, dict):
            return tf.estimator.export.ServingInputReceiver(dict(inputs), inputs)
        return tf.estimator.export.TensorServingInputReceiver(inputs, inputs)

    def _export(self, checkpoint: Path) -> None:
        try:
            exported = self.estimator().export_saved_model(
                str(self._trial._scratch / "export"), self._receiver, checkpoint_path=str(checkpoint / _PREFIX)
            )
        except Exception as error:  # the scores stand, though the model_fn cannot serve
            first_line = str(error).strip().partition("\n")[0]
            self._trial._warn(
                f"No SavedModel was exported, because model_fn fails in PREDICT mode, where labels is None: "
                f"{type(error).__name__}: {first_line}"
            )
            return
        folder = Path(exported.decode())
        saved.write_card(folder, "estimator", self._trial)
        self._trial._keep_model(folder)
