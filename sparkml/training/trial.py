"""`Trial`, which is all that a trainer is given."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sparkml.errors import SparkMLError
from sparkml.search import stored as storing
from sparkml.search.state import Goal, stored_metrics
from sparkml.storage import Local, Location, NotAFile

if TYPE_CHECKING:
    from sparkml.dataset.dataset import Dataset
    from sparkml.training.sidecar import Sidecar

_STARVED_SHARE, _STARVED_SECONDS = 0.4, 2.0  # in epochs of a tenth of a second, the share alone is noise


class Ended(BaseException):
    """Unwinds a trainer that has to end. It is no Exception, so that the trainer's own handlers let it pass."""


class StorageFault(BaseException):
    """The search's folder cannot be written. That is not the trial's fault, and stops the search."""


class DamagedCheckpoint(BaseException):
    """The checkpoint to go on from is not what was stored. That is not the trial's fault, and stops the search."""


def as_metrics(given: Mapping[Any, Any]) -> dict[str, float]:
    metrics = {}
    for name, value in given.items():
        try:
            if isinstance(value, str | bytes):
                raise TypeError
            metrics[str(name)] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError):
            raise SparkMLError(f"The metric {name!r} should be one number, but is {value!r:.80}.") from None
    return metrics


def scalars(given: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """Those of a framework's metrics that are single numbers. Others, such as a score for each class, are left out."""
    import numpy as np

    arrays = {name: np.asarray(value) for name, value in given.items()}
    return {
        prefix + name: float(each.item())
        for name, each in arrays.items()
        if each.size == 1 and each.dtype.kind in "biuf"
    }


@contextmanager
def _as_storage_fault() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotAFile):  # of the trial's own files
        raise
    except OSError as error:
        raise StorageFault(error) from error


def _require_sound(search: Location, path: str, copy: Path) -> None:
    fault = storing.fault_in_copy(search, path, copy) if any(copy.glob("*")) else f"{search / path} is missing."
    if fault:
        raise DamagedCheckpoint(f"A trial cannot go on: {fault} {storing.WAY_ON}")


class Trial:
    """One point of a search, in the process that trains it.

    Attributes:
        number: Counts the search's trials from 0.
        params: The values chosen from the space.
        seed: Already given to Python, NumPy, TensorFlow and Keras.
        data: The search's dataset, or None.
        folder: An empty local folder for this attempt alone. It is deleted afterwards.
        checkpoint: A local folder to restore from, or None to start afresh.
        max_epochs: The search's `epochs`.
        rank, workers: This process's place among those that train the trial.
    """

    def __init__(
        self, order: dict[str, Any], slot: Any, search: Location, scratch: Path, goal: Goal, data: Dataset | None
    ) -> None:
        self.number: int = order["number"]
        self.params: dict[str, Any] = order["params"]
        self.seed: int = order["seed"]
        self.data = data
        self.rank: int = order.get("rank", 0)
        self.workers: int = len(order.get("addresses") or [None])
        self.max_epochs: int = order["epochs"]
        self.folder = scratch / "work"
        self.folder.mkdir()
        self.checkpoint: Path | None = None
        if order["checkpoint"]:
            self.checkpoint = scratch / "checkpoint"
            self.checkpoint.mkdir()
            with suppress(FileNotFoundError):  # the check below names what is missing
                (search / order["checkpoint"]).copy_to(Local(str(self.checkpoint)))
            _require_sound(search, order["checkpoint"], self.checkpoint)

        self._order, self._slot, self._search, self._scratch, self._goal = order, slot, search, scratch, goal
        self._epoch: int = order["after_epoch"]  # the latest that has begun
        self._phase = "free"  # "looping" inside `epochs`, and "after" once that has run out
        self._told_to_stop: bool = order["told_to_stop"]
        self._cut_short = self._shielded = self._restored = False
        self._diverged: str | None = None
        self._best_loss: float | None = order["best_loss"]
        self._best_checkpoint: str | None = order["best_checkpoint"]
        self._model: str | None = None
        self._checks_metric = True
        self._takes_stored_images = True  # False where the user's own input function has changed them
        self._pace: dict[str, float] = {}
        self._warm_seconds: tuple[float, float] | None = None  # of training and of waiting, after the first epoch
        self._validates = order.get("validation") != "sidecar"
        self._sidecar: Sidecar | None = None
        self._latest_checkpoint: str | None = order["checkpoint"]
        self._agreed = {self._epoch: self._told_to_stop}  # whether all workers stop after an epoch
        self._disbanded = False
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        return f"Trial(number={self.number}, params={self.params})"

    def epochs(self) -> Iterator[int]:
        """Counts from 1, or from after the last checkpoint. It ends early when the trial is stopped."""
        try:
            while self._goes_on():
                self._epoch, self._phase = self._epoch + 1, "looping"
                yield self._epoch
        finally:
            self._phase = "after"

    def report(
        self,
        metrics: Mapping[str, Any] | None = None,
        /,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        **more: Any,
    ) -> None:
        """Records this epoch's metrics, given by keyword or as a dict. Outside `epochs`, each call is an epoch.

        `checkpoint` is a folder or a file to resume from. It has been copied by the time this returns.
        Of several workers, only the first one's reports count.
        """
        values = as_metrics({**(metrics or {}), **more})
        with self._lock:
            if self._phase == "free":
                if self._is_stopped():
                    self._cut_short = True
                    raise Ended
                self._epoch += 1
            if self.rank:
                return
            with self._shield():
                stored = self._store_checkpoint(checkpoint, self._epoch) if checkpoint is not None else None
                self._latest_checkpoint = stored or self._latest_checkpoint
                loss = self._goal.loss(values)
                if stored and (self._best_loss is None or (loss is not None and loss < self._best_loss)):
                    self._best_loss, self._best_checkpoint = loss, stored
                if not math.isfinite(value := values.get(self._goal.metric, 0)):
                    self._diverge(f"{self._goal.metric} is {value}")
                is_judged = (self._order["first_verdict"] or math.inf) <= self._epoch < self.max_epochs
                waits = is_judged and loss is not None and not self._told_to_stop
                event = {"epoch": max(1, self._epoch), "metrics": stored_metrics(values), "checkpoint": stored}
                self._slot.send({"type": "reported", "waits": waits, "usage": self._pace, **event})
                self._pace = {}
                if self._sidecar and checkpoint is not None and not self._diverged:
                    self._sidecar.submit(self, self._epoch, Path(checkpoint))
                if waits:
                    self._await_verdict()

    def callback(self) -> Any:
        """A Keras callback for `model.fit`. It resumes, reports and checkpoints each epoch, and stops when told to."""
        from sparkml.training.keras.callback import TrialCallback

        return TrialCallback(self)

    def _report_score(self, epoch: int, metrics: dict[str, float], checkpoint: Path) -> None:
        """From the sidecar's thread. The driver may have deleted that checkpoint, so a best one is stored anew."""
        loss, stored = self._goal.loss(metrics), None
        if loss is not None and (self._best_loss is None or loss < self._best_loss):
            stored = self._store_checkpoint(checkpoint, epoch)
        with self._lock:
            if stored:
                self._best_loss, self._best_checkpoint = loss, stored
            if not math.isfinite(value := metrics.get(self._goal.metric, 0)):
                self._diverge(f"{self._goal.metric} is {value}")
            self._told_to_stop |= self._goal.metric not in metrics and self._goal.metric.startswith("val_")
            event = {"epoch": epoch, "metrics": stored_metrics(metrics), "checkpoint": stored}
            self._slot.send({"type": "reported", "waits": False, **event})

    def _note_pace(self, examples: float, seconds: float, waited: float) -> None:
        """Of this epoch's training. It goes with the next report."""
        if examples and seconds > 0:
            share = min(1.0, waited / seconds)
            self._pace = {"examples_per_second": round(examples / seconds, 1), "input_wait_share": round(share, 3)}
            before = self._warm_seconds
            self._warm_seconds = trained, starved = (before[0] + seconds, before[1] + waited) if before else (0, 0)
            if starved > max(_STARVED_SECONDS, _STARVED_SHARE * trained):
                self._warn("It spends much of its time waiting for input. To see why, run sparkml profile.")

    def _store_checkpoint(self, source: str | os.PathLike[str], epoch: int) -> str:
        path = Path(source).absolute()
        if not path.exists():
            raise SparkMLError(f"The checkpoint {path} does not exist. Write it before you report it.")
        stored = storing.new_checkpoint_path(self._order["folder"], epoch, self._order["attempt"])
        with _as_storage_fault():
            storing.store_checkpoint(path, self._search, stored)
        return stored

    def _keep_model(self, folder: Path) -> None:
        replaces = self._order["replaces_version_1"]
        with self._shield(), _as_storage_fault():
            self._model = storing.store_model(folder, self._search, self._order["folder"], replaces_version_1=replaces)

    def _fetch_best(self) -> Path | None:
        """The checkpoint of the best epoch so far, this attempt's or an earlier one's. Not to be written to."""
        if self._sidecar:
            self._sidecar.finish()
        if not self._best_checkpoint:
            return None
        copy = (self._search / self._best_checkpoint).fetch(self._scratch / "best")
        if self._best_checkpoint == self._order["best_checkpoint"]:  # it has lain in storage since an earlier attempt
            _require_sound(self._search, self._best_checkpoint, copy)
        return copy

    def _require_metric(self, metrics: Mapping[str, float]) -> None:
        """For trainers that report the same names every epoch, and so know after one that the metric is wrong."""
        if self._checks_metric and self._validates and not self.rank and self._goal.metric not in metrics:
            self.report(metrics)
            self._cut_short = True
            raise Ended

    def _diverge(self, what: str) -> None:
        self._diverged = self._diverged or f"{what} at epoch {max(1, self._epoch)}."

    def _warn(self, text: str) -> None:
        print(f"sparkml: {text}")
        with self._lock:
            self._slot.send({"type": "warning", "text": text})

    def _goes_on(self) -> bool:
        if self._epoch >= self.max_epochs:
            return False
        self._cut_short = self._is_stopped()
        return not self._cut_short

    def _is_stopped(self) -> bool:
        with self._lock, self._shield():
            while self._slot.poll():
                self._take_order()
            stops = self._told_to_stop or self._diverged is not None
            return stops if self.workers == 1 else self._agree(stops)

    def _agree(self, stops: bool) -> bool:
        """A worker that ran one epoch more than the others would hang, so the first decides for all."""
        epoch = self._epoch
        if epoch not in self._agreed and self.rank == 0:
            self._agreed[epoch] = stops
            self._slot.send({"type": "decided", "epoch": epoch, "stop": stops, "checkpoint": self._latest_checkpoint})
        elif epoch not in self._agreed:
            self._await(lambda: epoch in self._agreed)
        return self._agreed.get(epoch, True)

    def _await(self, condition: Callable[[], bool]) -> None:
        self._slot.send({"type": "asking"})
        while not (condition() or self._disbanded):
            self._take_order()

    def _take_order(self) -> dict[str, Any]:
        order = self._slot.recv()
        if order["type"] == "decided":
            self._agreed[order["epoch"]], self._latest_checkpoint = order["stop"], order["checkpoint"]
        self._disbanded |= order["type"] == "disband"
        self._told_to_stop |= order.get("stop", True)
        return order

    def _await_verdict(self) -> None:
        """Only for a moment: if the driver is slow, training goes on, and stops when the order comes."""
        deadline = time.monotonic() + self._order["verdict_wait"]
        while not self._told_to_stop and self._slot.poll(max(0.0, deadline - time.monotonic())):
            if self._take_order().get("epoch") == self._epoch:
                return

    def _halt(self) -> None:
        """The search is over. Called by a signal, so that the trial ends in mid-epoch."""
        self._told_to_stop = True
        if not self._shielded:
            self._cut_short = True
            raise Ended

    @contextmanager
    def _shield(self) -> Iterator[None]:
        """Keeps a halt from tearing a message or a saved file."""
        before, self._shielded = self._shielded, True
        try:
            yield
        finally:
            self._shielded = before
