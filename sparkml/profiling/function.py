"""`profile_function`: a bare function or layer, in this process."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from pydantic import Field

from sparkml.errors import UsageError
from sparkml.options import Options
from sparkml.profiling.measurements import Measurements
from sparkml.profiling.result import Profile, measurements_of, output_folder, save
from sparkml.storage import PathLike


class _FunctionOptions(Options):
    steps: int = Field(ge=1, le=10_000)
    max_slowdown: float = Field(ge=0)


def profile_function(
    function: Callable[..., Any],
    *inputs: Any,
    steps: int = 30,
    output: PathLike | None = None,
    baseline: Profile | PathLike | None = None,
    max_slowdown: float = 0.1,
) -> Profile:
    """Times a function or a layer in this process: as a graph, eagerly, and under XLA.

    Args:
        function: What to time.
        *inputs: Its arguments, as arrays or tensors. The first one's length is the number of examples.
        steps: The fewest calls to time.
        output: A folder for the report, the trace and the measurements.
        baseline: An earlier profile, or its folder, to compare with.
        max_slowdown: How much slower than the baseline it may be. 0.1 is 10%.

    Returns:
        The profile. Its `advice` has the three rates. Its ops, and the comparison, are those of the graph.

    Raises:
        SparkMLError: If there is no function or no input, or `output` holds something else.

    Example:
        >>> sparkml.profile_function(keras.layers.Dense(64), np.ones((32, 128), "float32")).advice
    """
    _FunctionOptions.check({"steps": steps, "max_slowdown": max_slowdown})
    if not callable(function) or not inputs:
        raise UsageError("profile_function needs a function or a layer, and then at least one input for it.")
    folder, before = output_folder(output), None if baseline is None else measurements_of(baseline)
    import tensorflow as tf

    from sparkml.profiling import traces
    from sparkml.profiling.timing import Stopwatch, output_bytes, with_sizes

    tensors = [
        each if isinstance(each, tf.SparseTensor | tf.RaggedTensor) else tf.convert_to_tensor(each) for each in inputs
    ]
    examples = int(tensors[0].shape[0]) if tensors[0].shape.rank else 1

    def repeated(call: Callable[..., Any]) -> Callable[[Callable[[], None]], None]:
        def run(tick: Callable[[], None]) -> None:
            while True:
                call(*tensors)
                tick()

        return run

    eager = Stopwatch(steps, 0.3).around(repeated(function))
    as_graph = tf.function(lambda *arguments: function(*arguments))
    graph = Stopwatch(steps, 0.3).around(repeated(as_graph))
    traced = Stopwatch(min(steps, 8), traced=True).around(repeated(as_graph))
    seconds, notes = {"graph": graph.seconds, "eager": eager.seconds}, []
    try:
        compiled = tf.function(lambda *arguments: function(*arguments), jit_compile=True)
        seconds["XLA"] = Stopwatch(steps, 0.3).around(repeated(compiled)).seconds
    except tf.errors.OpError as error:
        notes.append({"setting": "XLA", "note": f"It cannot be compiled: {' '.join(error.message.split())[:200]}"})
    rates = [
        {"setting": name, "examples_per_second": examples / each, "gain": graph.seconds / each}
        for name, each in seconds.items()
    ]
    found = Measurements(
        {
            "name": getattr(function, "__name__", None) or type(function).__name__,
            "batch_size": examples,
            "step_seconds": graph.seconds,
            "model_seconds": graph.seconds,
            "first_step_seconds": graph.first,
            "traced_seconds": traced.seconds,
            "ops": with_sizes(
                traces.op_rows(traced.events, traced.steps),
                output_bytes(as_graph.get_concrete_function(*tensors).graph),
            ),
            "advice": rates + notes,
        }
    )
    found.compare(before, max_slowdown)
    if folder:
        save(found, json.dumps(traces.for_perfetto({"graph": traced.events})).encode(), folder)
    return Profile(found)
