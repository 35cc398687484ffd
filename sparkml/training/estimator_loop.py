"""Drives an Estimator through a trial: train, evaluate and checkpoint each epoch, then export the best."""

from __future__ import annotations

import inspect
import math
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import tensorflow as tf

from sparkml import resources
from sparkml.errors import SparkMLError
from sparkml.training import frameworks, saved
from sparkml.training.keras_trainer import DEFAULT_BATCH_SIZE
from sparkml.training.trial import Ended, Trial, scalars

_PREFIX = "model.ckpt"


class _MeanLoss(tf.estimator.SessionRunHook):
    def begin(self) -> None:
        self._loss = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.LOSSES)[-1]  # the Estimator adds the spec's
        self.total, self.steps = 0.0, 0

    def before_run(self, context: Any) -> Any:
        return tf.estimator.SessionRunArgs(self._loss)

    def after_run(self, context: Any, values: Any) -> None:
        self.total += float(values.results)
        self.steps += 1


class _RefuseEndlessInput(tf.estimator.SessionRunHook):
    """An epoch of an input that repeats for ever would run all night, and report nothing."""

    def __init__(self, option: str) -> None:
        self._option = option
        self.batches: Any = None

    def after_create_session(self, session: Any, coordinator: Any) -> None:
        if self.batches is not None and session.run(self.batches) == tf.data.INFINITE_CARDINALITY:
            raise SparkMLError(
                f"input_fn repeats for ever. Remove its .repeat(), or give EstimatorTrainer {self._option}."
            )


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
        self._guards = {"train": _RefuseEndlessInput("steps_per_epoch"), "eval": _RefuseEndlessInput("eval_steps")}
        self._params = {"batch_size": DEFAULT_BATCH_SIZE, **trial.params}
        if trial.data:
            self._params = {"num_classes": len(trial.data.classes), "image_shape": trial.data.shape, **self._params}

    def run(self) -> None:
        trial = self._trial
        if trial.checkpoint:
            shutil.copytree(trial.checkpoint, self._model_dir)
        with suppress(Ended):
            for epoch in trial.epochs():
                self._run_epoch(epoch)
        with trial._shield():
            if not trial._diverged and (best := trial._fetch_best()):
                self._export(best)

    def _estimator(self, epoch: int) -> Any:
        session = tf.compat.v1.ConfigProto(
            intra_op_parallelism_threads=resources.cores(),
            inter_op_parallelism_threads=frameworks.inter_op_threads(),
            allow_soft_placement=True,
        )
        session.gpu_options.allow_growth = True
        if limit := frameworks.gpu_limit_megabytes():
            session.gpu_options.experimental.virtual_devices.add(memory_limit_mb=[limit])
        config = tf.estimator.RunConfig(
            model_dir=str(self._model_dir),
            # Every call builds a new graph. With one seed, each epoch would repeat the last one's shuffle and dropout.
            tf_random_seed=self._trial.seed + epoch,
            session_config=session,
            save_checkpoints_steps=2**62,  # so, at the end of each call alone
            keep_checkpoint_max=1,
            checkpoint_save_graph_def=False,
            save_summary_steps=0,
            log_step_count_steps=None,
        )
        takes_params = "params" in inspect.signature(self._model_fn).parameters
        return tf.estimator.Estimator(self._model_fn, config=config, params=self._params if takes_params else None)

    def _run_epoch(self, epoch: int) -> None:
        trial, estimator, loss = self._trial, self._estimator(epoch), _MeanLoss()
        try:
            estimator.train(self._input, hooks=[loss, self._guards["train"]], steps=self._steps["train"])
        except tf.estimator.NanLossDuringTrainingError:
            loss.total, loss.steps = math.nan, 1
        if not loss.steps:
            raise SparkMLError("input_fn gave no batch to train on.")
        metrics = {"loss": loss.total / loss.steps}
        if not math.isfinite(metrics["loss"]):
            trial.report(metrics)
            trial._diverge(f"loss is {metrics['loss']}")
            return
        if self._input_fn or (trial.data and "validation" in trial.data.counts):
            results = estimator.evaluate(self._input, hooks=[self._guards["eval"]], steps=self._steps["eval"])
            del results["global_step"]
            metrics |= scalars(results, "val_")
        print(
            f"Epoch {epoch}/{trial.max_epochs} - "
            + " - ".join(f"{name}: {value:.4f}" for name, value in metrics.items())
        )
        trial._require_metric(metrics)
        trial.report(metrics, checkpoint=self._portable_checkpoint(Path(estimator.latest_checkpoint())))

    def _input(self, mode: str, config: Any) -> Any:
        data = self._trial.data
        if self._input_fn is None:
            assert data is not None
            batches = data.tf("train" if mode == "train" else "validation", batch_size=self._params["batch_size"])
            return batches.map(
                tf.autograph.experimental.do_not_convert(lambda images, labels=None: ({"image": images}, labels))
            )
        offered = {"mode": mode, "params": dict(self._params), "config": config, "data": data}
        wanted = inspect.signature(self._input_fn).parameters
        result = self._input_fn(**{name: value for name, value in offered.items() if name in wanted})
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
                given = self._input("eval", self._estimator(0).config)
            features = given.element_spec if isinstance(given, tf.data.Dataset) else given
            features = features[0] if isinstance(features, tuple) else features
        inputs = tf.nest.map_structure(
            lambda each: tf.compat.v1.placeholder(each.dtype, (None, *each.shape[1:])), features
        )
        if isinstance(inputs, dict):
            return tf.estimator.export.ServingInputReceiver(dict(inputs), inputs)
        return tf.estimator.export.TensorServingInputReceiver(inputs, inputs)

    def _export(self, checkpoint: Path) -> None:
        try:
            exported = self._estimator(0).export_saved_model(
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
        saved.write_card(folder, "estimator", self._trial.data)
        self._trial._keep_model(folder)
