"""What it takes to time TensorFlow's steps and its input without changing what is timed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorflow.python.data.ops.map_op import _MapDataset


def map_on_same_thread(source: Any, function: Callable[..., Any]) -> Any:
    """`Dataset.map` hands each call to another thread, which costs more than reading a clock does."""
    return _MapDataset(source, function, use_inter_op_parallelism=False)


def run_after(op: Any, earlier: Any) -> None:
    """Makes an op of a finished graph wait for another. `tf.control_dependencies` serves only ops yet to be made."""
    op._add_control_input(earlier)


class TraceEveryOp:
    """The tracer's level 3. TensorFlow 2.22 reads a plain 3 as True, ignores that, and then leaves cheap ops out."""

    def __index__(self) -> int:
        return 3

    def __bool__(self) -> bool:
        raise TypeError
