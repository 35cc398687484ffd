"""What a slot's template prepares, and what each trial's process runs from start to end."""

from __future__ import annotations

import errno
import math
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparkml.dataset.dataset import Dataset
from sparkml.errors import SparkMLError
from sparkml.redaction import without_secrets
from sparkml.search.state import Goal, stored_metrics
from sparkml.shipping.bundle import CodeBundle
from sparkml.slots.template import HALT
from sparkml.slots.usage import peak_memory
from sparkml.storage import Location, StorageError
from sparkml.training import frameworks, saved
from sparkml.training.preload import Preload, Snapshot, ignored_backend
from sparkml.training.sidecar import Scorer, Sidecar
from sparkml.training.trial import DamagedCheckpoint, Ended, StorageFault, Trial, as_metrics

_OURS = str(Path(__file__).parents[1]) + os.sep


@dataclass
class TrialProgram:
    trainer: CodeBundle
    preload: Preload
    search: Location
    goal: Goal
    data: Dataset | None

    def warm(self, hints: Preload | None) -> None:
        self.trainer = self.trainer.fetched()  # once, for all the trials that this template forks
        (hints or self.preload).apply(required=hints is None)

    def run(self, order: dict[str, Any], slot: Any, folder: Path) -> None:
        before = loaded = Snapshot()
        trial = None
        try:
            sidecar = (
                self._start_sidecar(order, folder) if order["validation"] == "sidecar" and not order["rank"] else None
            )
            frameworks.join_workers(order["addresses"], order["rank"])
            frameworks.configure(order["seed"] + order["after_epoch"])
            trial = Trial(order, slot, self.search, folder, self.goal, self.data)
            trial._sidecar = sidecar
            if sidecar and trial.checkpoint and not order["is_scored"]:
                sidecar.submit(trial, order["after_epoch"], trial.checkpoint)
            with self.trainer.opened() as trainer:
                loaded = Snapshot()
                slot.send({"type": "loaded"})
                result = train(trainer, trial)
            if warning := ignored_backend():
                trial._warn(warning)
            if trial.rank:  # TensorFlow takes a worker that leaves before the first one for lost, and aborts the rest
                trial._await(lambda: False)
        except (frameworks.GpuUnseen, DamagedCheckpoint) as error:
            result = {"state": "blocked", "error": str(error), "errno": None}
        except StorageFault as fault:
            result = {"state": "blocked", "error": str(fault), "errno": fault.args[0].errno or errno.EIO}
        except BaseException as error:
            result = _failure(error, trial)
        slot.send({"type": "hints", "hints": self.preload.learnt(before, loaded)})
        slot.send({"type": "ended", "usage": peak_memory(os.getpid()), **result})

    def _start_sidecar(self, order: dict[str, Any], folder: Path) -> Sidecar:
        share = order["validation_gpus"]

        def make_scorer() -> Scorer:
            frameworks.keep_gpu_share(share)
            frameworks.configure(order["seed"])
            alone = order | {"addresses": None, "checkpoint": None}
            trial = Trial(alone, None, self.search, Path(tempfile.mkdtemp(dir=folder)), self.goal, self.data)
            return stack.enter_context(self.trainer.opened())._loop(trial).score

        stack = ExitStack()
        sidecar = Sidecar(folder / "sidecar", make_scorer)
        if share:
            frameworks.keep_gpu_share(1 - share)
        return sidecar


def train(trainer: Any, trial: Trial, *, haltable: bool = True) -> dict[str, Any]:
    """Runs the trainer, and says how the trial ended."""
    returned = None
    with suppress(Ended):
        try:
            if haltable:
                signal.signal(HALT, lambda *_: trial._halt())
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [HALT])
            returned = trainer(trial)
        finally:
            trial._shielded = True
    if trial._sidecar:
        trial._sidecar.finish()
    metrics = _returned_metrics(returned, trial)
    if not math.isfinite(value := metrics.get(trial._goal.metric, 0)):
        trial._diverge(f"{trial._goal.metric} is {value}")
    if trial._diverged:
        return {"state": "diverged", "error": trial._diverged, "returned": stored_metrics(metrics)}
    if (
        not trial.rank
        and trial._model is None
        and (best := trial._best_checkpoint)
        and (trial._search / best / saved.CARD).exists()
    ):
        trial._keep_model(trial._fetch_best() or Path())
    state = "stopped" if trial._cut_short else "complete"
    return {"state": state, "returned": stored_metrics(metrics), "model": trial._model}


def _returned_metrics(returned: Any, trial: Trial) -> dict[str, float]:
    """After reports, a trainer may well return something else, such as the History of `model.fit`."""
    given = returned if isinstance(returned, Mapping) else {} if returned is None else {trial._goal.metric: returned}
    metrics: dict[str, float] = {}
    for name, value in given.items():
        try:
            metrics |= as_metrics({name: value})
        except SparkMLError:
            if name == trial._goal.metric and not trial._epoch:
                raise
    return metrics


def _failure(error: BaseException, trial: Trial | None) -> dict[str, Any]:
    report = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in report.stack if not frame.filename.startswith((_OURS, "<frozen"))]
    report.stack = traceback.StackSummary.from_list(frames or report.stack)
    text = without_secrets("".join(report.format()))
    print(text, file=sys.stderr)
    if trial and trial._diverged:
        return {"state": "diverged", "error": trial._diverged}

    kind, words = type(error).__name__, without_secrets(str(error).strip())
    if isinstance(error, StorageError):
        return {"state": "blocked", "error": words, "errno": errno.EIO}
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return {"state": "blocked", "error": words, "errno": error.errno}
    summary = words if isinstance(error, SparkMLError) else f"{kind}: {_first_line(words)}".removesuffix(": ")
    if isinstance(error, SystemExit):
        summary = f"It called sys.exit({error.code!r}) before the trainer returned."
    elif memory := _exhausted_memory(error):
        summary = f"Out of {memory}. Lower batch_size or the model's size. {summary}"
    last = report.stack[-1]
    cause = summary if isinstance(error, SparkMLError) else f"{kind} at {last.filename}:{last.lineno}"
    shown = None if isinstance(error, SparkMLError) and not frames else text[-20_000:]
    return {"state": "failed", "error": summary[:1000], "traceback": shown, "cause": cause}


def _first_line(words: str) -> str:
    """Keras and TensorFlow open their messages with a line that says nothing of the cause."""
    lines = [line.strip() for line in words.replace("\x1b[1m", "").replace("\x1b[0m", "").splitlines() if line.strip()]
    if len(lines) > 1 and lines[0].startswith("Exception encountered"):
        return lines[1]
    if len(lines) > 1 and lines[0].startswith(("Graph execution error", "in user code")):
        return next((line for line in reversed(lines) if not line.startswith(("[[", "[Op:", "Hint:"))), lines[0])
    return lines[0] if lines else ""


def _exhausted_memory(error: BaseException) -> str | None:
    words = str(error)
    if type(error).__name__ in ("ResourceExhaustedError", "OutOfMemoryError") or "RESOURCE_EXHAUSTED" in words:
        return "memory" if "CPU" in words and "GPU" not in words else "GPU memory"
    return "memory" if isinstance(error, MemoryError) else None
