"""Keeps tf.data's autotuner from stalling the end of each epoch.

An iterator that is dropped waits for its tuner's thread. That often misses the wake-up, and sleeps out its period,
which doubles up to a minute.
"""

from __future__ import annotations

import _thread
from collections.abc import Iterator
from functools import cache
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import iterator_ops, multi_device_iterator_ops


def untuned(batches: Any) -> Any:
    """For an Estimator, whose iterators go only when its session closes."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return batches.with_options(options)


@cache
def stop_tuning_device_inputs() -> None:
    """A strategy adds a small pipeline for each device, which the options of ours do not reach."""
    make = multi_device_iterator_ops._create_device_dataset
    multi_device_iterator_ops._create_device_dataset = lambda *given, **named: untuned(make(*given, **named))


def drop_iterators_aside() -> None:
    """Leaves the wait to another thread. Only for a process that ends with `os._exit`, which spares such threads."""

    def drop(iterator: Any) -> None:
        if "_dataset" in vars(iterator) and not _must_close_in_turn(iterator._dataset):
            held = dict(vars(iterator))
            vars(iterator).clear()
            _thread.start_new_thread(held.clear, ())  # `threading` takes locks, which a finaliser must not

    iterator_ops.OwnedIterator.__del__ = drop


def _must_close_in_turn(batches: Any) -> bool:
    """A cache's file, or a generator, may be needed by the next pass at once."""
    try:
        return any("Cache" in name or "Generator" in name for name in _parts(batches))
    except AttributeError:  # TensorFlow 1's kind of function cannot be looked into
        return True


def _parts(batches: Any) -> Iterator[str]:
    """The types of a pipeline's stages, and of the ops in its functions."""
    stages, graphs = [batches], []
    while stages:
        stage = stages.pop()
        yield type(stage).__name__
        stages += stage._inputs()
        graphs += [each.function.graph for each in stage._functions()]
    for graph in graphs:
        yield from (op.type for op in graph.get_operations())
        yield from (node.op for inner in graph._functions.values() for node in inner.cached_definition.node_def)
