"""The trainer that a profile runs in place of the user's. Each of its trials makes one measurement."""

from __future__ import annotations

import json
import resource
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from sparkml.card import Framework
from sparkml.dataset.dataset import Dataset
from sparkml.errors import SparkMLError
from sparkml.storage import Location
from sparkml.training.trainer import LoopTrainer
from sparkml.training.trial import Trial

SETTING = "sparkml.setting"  # the param that says which measurement a trial makes
AS_GIVEN, AGAIN = "as given", "as given, again"
_TRACED_STEPS = 8
_TOGETHER_SECONDS = 60  # the longest that packed trials wait for each other


@dataclass
class Probe:
    """A `Trainer` that measures another.

    Attributes:
        trainer: The user's trainer.
        steps: The fewest steps to time.
        seconds: The shortest time that a timing takes, and its warm-up too.
        results: The folder into which each trial writes what it has measured.
        settings: For each setting, its changes to the params, and the dataset to use in place of the search's.
        together: How many trials are to be measured at the same time.
    """

    trainer: LoopTrainer
    steps: int
    seconds: float
    results: Location
    settings: dict[str, tuple[dict[str, Any], Dataset | None]]
    together: int = 1
    name = "Probe"
    needs_data = False
    default_space = None

    @property
    def framework(self) -> Framework | None:
        """That of the user's trainer."""
        return self.trainer.framework

    @property
    def default_backbone(self) -> str | None:
        """That of the user's trainer."""
        return self.trainer.default_backbone

    def __call__(self, trial: Trial) -> float:
        """Makes the one measurement that this trial's params name."""
        name = trial.params.pop(SETTING)
        changes, data = self.settings[name]
        trial.params, trial.data = trial.params | changes, data or trial.data
        loop = self.trainer.loop(trial)
        from sparkml.profiling.subjects import subject_of
        from sparkml.profiling.timing import Stopwatch

        subject = subject_of(loop, self.trainer, trial)
        meet = partial(self._meet, trial) if self.together > 1 else None
        least = self.seconds * (3 if meet else 1)
        whole = Stopwatch(self.steps, least, group=subject.steps_per_tick, on_warm=meet).around(subject.runner("train"))
        found = {
            "step_seconds": whole.seconds,
            "first_step_seconds": whole.first,
            "batch_size": subject.batch_size(),
        }
        if name == AS_GIVEN and not meet:
            found |= self._in_depth(subject)
        (self.results / f"{trial.number}.json").write_json({"setting": name, **found})
        return found["step_seconds"]

    def _meet(self, trial: Trial) -> None:
        (self.results / f"warm/{trial.number}").write(b"")
        deadline = time.monotonic() + _TOGETHER_SECONDS
        while len((self.results / "warm").names()) < self.together:
            if time.monotonic() > deadline:
                raise SparkMLError("The other trials did not start in time to be measured together.")
            time.sleep(0.05)

    def _in_depth(self, subject: Any) -> dict[str, Any]:
        import tensorflow as tf

        from sparkml.profiling import traces
        from sparkml.profiling.timing import Stopwatch, with_sizes

        found: dict[str, Any] = {}

        def timed(run: Callable[..., Any], group: int = subject.steps_per_tick) -> float:
            return Stopwatch(self.steps, self.seconds / 2, group=group).around(run).seconds

        def traced(run: Callable[..., Any]) -> Any:
            return Stopwatch(min(self.steps, _TRACED_STEPS), group=subject.steps_per_tick, traced=True).around(run)

        found["model_seconds"] = timed(subject.runner("train", alone=True))
        found["peak_bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # before traces add to it
        with suppress(ValueError):
            found["peak_gpu_bytes"] = tf.config.experimental.get_memory_info("GPU:0")["peak"]
        found["input_seconds"] = timed(subject.fetch, 1)
        parts = {"training": traced(subject.runner("train", alone=True))}
        found["ops"] = with_sizes(
            traces.op_rows(parts["training"].events, parts["training"].steps), subject.sizes("train")
        )
        found["traced_seconds"] = parts["training"].seconds
        parts["input"] = Stopwatch(self.steps, traced=True).around(subject.fetch)
        found["input"] = traces.stage_rows(parts["input"].events, parts["input"].steps)
        if subject.has_evaluation:
            found["evaluation_seconds"] = timed(subject.runner("eval", alone=True))
            watch = parts["evaluation"] = traced(subject.runner("eval", alone=True))
            found["evaluation_ops"] = with_sizes(traces.op_rows(watch.events, watch.steps), subject.sizes("eval"))
        trace = traces.for_perfetto({title: part.events for title, part in parts.items()})
        (self.results / "trace").write(json.dumps(trace).encode())
        return found
