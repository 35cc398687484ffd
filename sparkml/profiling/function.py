"""`profile_function`: a bare function or layer, in this process."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from pydantic import Field

from sparkml.errors import UsageError
from sparkml.options import Options
from sparkml.profiling.result import Profile, as_profile, output_folder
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
    """Times `function(*inputs)` as a graph, eagerly and under XLA. The first input's length is the number of examples.

    `advice` has the three rates. The ops, and any comparison with `baseline`, are those of the graph.
    """
    _FunctionOptions.among(locals())
    if not callable(function) or not inputs:
        raise UsageError("profile_function needs a function or a layer, and then at least one input for it.")
    folder, before = output_folder(output), None if baseline is None else as_profile(baseline)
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
    found = Profile(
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
    found._compare(before, max_slowdown)
    if folder:
        found._save(folder, json.dumps(traces.for_perfetto({"graph": traced.events})).encode())
    return found
