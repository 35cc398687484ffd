"""What sparkml needs to see of an Estimator's steps."""

from __future__ import annotations

import time
from typing import Any

import tensorflow as tf
from typing_extensions import override

from sparkml.compat.timing import run_after
from sparkml.errors import SparkMLError


def _fetches() -> list[Any]:
    return [op for op in tf.compat.v1.get_default_graph().get_operations() if op.type == "IteratorGetNext"]


class StepTotals(tf.estimator.SessionRunHook):
    """Adds up the loss, the examples, and the time from a step's start until its batch is there."""

    def __init__(self) -> None:
        self.steps = 0
        self.examples = self.waited = self.seconds = self._loss = 0.0

    @override
    def begin(self) -> None:
        graph = tf.compat.v1.get_default_graph()
        self._wanted = {"loss": graph.get_collection(tf.compat.v1.GraphKeys.LOSSES)[-1]}  # the Estimator adds it
        fetches = _fetches()
        if fetches and fetches[0].outputs[0].shape.rank:
            asked = tf.timestamp()
            with tf.control_dependencies(fetches):
                given = tf.timestamp()
            # Or the second reading of the clock might wait behind the whole step.
            for reader in {op for output in fetches[0].outputs for op in output.consumers()}:
                run_after(reader, given.op)
            self._wanted |= {"waited": given - asked, "examples": tf.shape(fetches[0].outputs[0])[0]}

    @override
    def before_run(self, context: Any) -> Any:
        return tf.estimator.SessionRunArgs(self._wanted)

    @override
    def after_run(self, context: Any, values: Any) -> None:
        if not self.steps:  # the first step also sets the graph and its pipeline up, so the pace counts from its end
            self._began = time.perf_counter()
        elif "examples" in values.results:
            self.examples += float(values.results["examples"])
            self.waited += max(0.0, float(values.results["waited"]))
        self._loss += float(values.results["loss"])
        self.steps += 1
        self.seconds = time.perf_counter() - self._began

    @property
    def mean_loss(self) -> float:
        """Over the steps."""
        return self._loss / self.steps


class RefuseEndlessInput(tf.estimator.SessionRunHook):
    """An epoch of an input that repeats for ever would run all night, and report nothing."""

    def __init__(self, option: str) -> None:
        self._option = option
        self.batches: Any = None

    @override
    def begin(self) -> None:
        self._fetches = _fetches()

    def before_run(self, context: Any) -> Any:
        """A step that reads none of its batch would never get to the end of the input either."""
        return tf.estimator.SessionRunArgs(self._fetches)

    @override
    def after_create_session(self, session: Any, coordinator: Any) -> None:
        if self.batches is not None and session.run(self.batches) == tf.data.INFINITE_CARDINALITY:
            raise SparkMLError(
                f"input_fn repeats for ever. Remove its .repeat(), or give EstimatorTrainer {self._option}."
            )


class RequireWeightsUsed(tf.estimator.SessionRunHook):
    """The loss is the model_fn's own, so class weights do nothing unless it reads them."""

    @override
    def begin(self) -> None:
        for op in _fetches():
            if not op.outputs[1].consumers():  # after the image or its features, before the labels
                raise SparkMLError('With fit_class_weight, model_fn has to weight its loss by features["weight"].')
