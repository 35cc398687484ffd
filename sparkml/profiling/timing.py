"""Times steps after a warm-up, and traces them."""

from __future__ import annotations

import math
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import tensorflow as tf

from sparkml.compat.timing import TraceEveryOp
from sparkml.profiling import traces

WARM_UP = 5  # steps, which also use up whatever a pipeline has fetched ahead
_VIEWS = ("ReadVariableOp", "Identity", "Reshape", "Squeeze", "ExpandDims")  # these allocate nothing


class Enough(BaseException):
    """Ends a run of steps from inside a callback or a hook."""


class Stopwatch:
    """`tick` is to be called after every `group` steps. It warms up for `least` seconds, and times at least as long."""

    def __init__(
        self,
        steps: int,
        least: float = 0,
        *,
        group: int = 1,
        traced: bool = False,
        on_warm: Callable[[], None] | None = None,
    ) -> None:
        self._wanted, self._least, self._traced, self._on_warm = steps, least, traced, on_warm
        self._made, self._began, self._done = time.perf_counter(), 0.0, 0
        self._group = group
        self.first = self.seconds = math.nan  # for the first step, with its tracing and compiling; for a later one
        self.steps = self._warm_steps = 0
        self.events: list[traces.Event] = []

    def tick(self) -> None:
        """Notes that a step has ended. It raises `Enough` once enough of them have been timed."""
        now, self._done = time.perf_counter(), self._done + self._group
        if self._done == self._group:
            self.first = now - self._made
        elif not self._began:
            if self._done < WARM_UP or now - self._made - self.first < self._least:
                return
            self._warm_steps = self._done
            if self._on_warm:
                self._on_warm()
            if self._traced:
                self._folder = tempfile.TemporaryDirectory()
                options = tf.profiler.experimental.ProfilerOptions(
                    host_tracer_level=TraceEveryOp(), python_tracer_level=0
                )
                tf.profiler.experimental.start(self._folder.name, options)
            self._began = time.perf_counter()
        elif self._done >= self._warm_steps + self._wanted and now - self._began >= self._least:
            if tf.executing_eagerly():
                tf.test.experimental.sync_devices()
            self.steps = self._done - self._warm_steps
            self.seconds = (time.perf_counter() - self._began) / self.steps
            raise Enough

    def around(self, run: Callable[[Callable[[], None]], Any]) -> Stopwatch:
        """Times a function that runs steps, and that calls its argument after each."""
        try:
            with suppress(Enough):
                run(self.tick)
        finally:
            if self._traced and self._began:
                tf.profiler.experimental.stop()
                with self._folder as folder:
                    self.events = traces.read_events(Path(folder))
        return self


def output_bytes(graph: Any) -> dict[str, int]:
    """The size of each op's outputs, where their shapes are known. Ops inside functions and loops are left out."""
    sizes = {}
    for op in graph.get_operations():
        shapes = [
            (each.shape, each.dtype) for each in op.outputs if each.dtype not in (tf.resource, tf.variant, tf.string)
        ]
        if shapes and op.type not in _VIEWS and all(shape.is_fully_defined() for shape, _ in shapes):
            sizes[op.name] = sum(shape.num_elements() * dtype.size for shape, dtype in shapes)
    return sizes


def with_sizes(rows: list[traces.Row], sizes: dict[str, int]) -> list[traces.Row]:
    """A trace names an op with the calls that lead to it, and a graph names it without."""

    def size(parts: list[str]) -> int | None:
        endings = ("/".join(parts[start:]) for start in range(len(parts)))
        return next((sizes[name] for name in endings if name in sizes), None)

    return [row | {"bytes": size(row["op"].split("/"))} for row in rows]
