"""What a journal's records add up to. The driver, the progress display, MLflow and `open_search` all use this."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from sparkml.errors import SparkMLError
from sparkml.search import journal
from sparkml.search.changes import Change, Settings, changes_between
from sparkml.search.journal import JournalDamage, JournalReader, Record
from sparkml.search.space import Dimension, Params
from sparkml.storage import Location
from sparkml.storage.causes import stopping_plainly

FINAL_STATES = ("complete", "stopped", "diverged", "failed", "timed_out")
USABLE_STATES = ("complete", "stopped")
Metrics = dict[str, float]


def trial_name(number: int) -> str:
    """The reruns of the last round count down from -1, so that a search can be extended after them."""
    return f"trial-{number:03}" if number >= 0 else f"rerun-{-1 - number:03}"


def trial_folder(number: int) -> str:
    """Relative to the search's folder, like every path in a journal."""
    return f"trials/{trial_name(number)}"


def log_path(number: int, attempt: int, rank: int = 0) -> str:
    return f"{trial_folder(number)}/attempt-{attempt}{f'-worker-{rank}' if rank else ''}.log"


def stored_metrics(metrics: Metrics) -> dict[str, float | str]:
    """JSON has no NaN and no infinity, so those are stored as text."""
    return {name: value if math.isfinite(value) else str(value) for name, value in metrics.items()}


def _floats(stored: dict[str, float | str]) -> Metrics:
    return {name: float(value) for name, value in stored.items()}


@dataclass
class Goal:
    metric: str = ""
    mode: str = "min"

    def loss(self, metrics: Metrics) -> float | None:
        """The metric, turned so that lower is better. None where it is absent or not finite."""
        value = metrics.get(self.metric, math.nan)
        return self.turn(value) if math.isfinite(value) else None

    def turn(self, value: float) -> float:
        """From score to loss, or back."""
        return value if self.mode == "min" else -value


@dataclass(eq=False)
class TrialState:
    number: int
    params: Params
    seed: int
    goal: Goal
    repeats: int | None = None  # the trial that it is a rerun of
    state: str = "waiting"
    attempts: int = 0
    losses: int = 0  # attempts in a row that were lost with their slot before a new checkpoint
    told_to_stop: bool = False
    history: dict[int, Metrics] = field(default_factory=dict)  # by epoch
    times: dict[int, float] = field(default_factory=dict)
    usage: dict[int, Metrics] = field(default_factory=dict)  # by epoch: its pace, and what it took of its machine
    spans: list[list[Any]] = field(default_factory=list)  # for each attempt: its slots, its start and its end
    returned: Metrics = field(default_factory=dict)
    checkpoints: dict[int, str] = field(default_factory=dict)
    adoptions: list[Record] = field(default_factory=list)  # each time that it went on from another's checkpoint
    model: str | None = None
    error: str | None = None
    traceback: str | None = None
    place: dict[str, Any] = field(default_factory=dict)  # the host, cores and GPUs of its latest attempt
    started: float | None = None
    ended: float | None = None
    revision: int = 0  # the latest record about it
    loss: float | None = None
    best_epoch: int | None = None
    calls: set[int] = field(default_factory=set)  # those in which it did its training, as indices into `calls`
    changes: list[Change] = field(default_factory=list)  # how the latest call differs from those
    lacks_only_the_metric: bool = False  # it trained to its end, and failed for not giving the search's metric
    stored: set[str] = field(default_factory=set)  # every checkpoint and model that it has ever reported
    without_ledger: set[str] = field(default_factory=set)  # those of them that format version 1 stored
    set_by: set[str] = field(default_factory=set)  # checkpoints that a retry could not use, and that stay

    @property
    def name(self) -> str:
        return trial_name(self.number)

    @property
    def is_final(self) -> bool:
        return self.state in FINAL_STATES

    @property
    def is_usable(self) -> bool:
        return self.state in USABLE_STATES and self.loss is not None

    @property
    def epochs(self) -> int:
        return max(self.history, default=0)

    @property
    def score(self) -> float | None:
        return None if self.loss is None else self.goal.turn(self.loss)

    @property
    def metrics(self) -> Metrics:
        """Those of its best epoch, with whatever else the trainer returned."""
        best = self.history.get(self.best_epoch or self.epochs, {})
        return best | self.returned if self.goal.loss(self.returned) == self.loss else self.returned | best

    def curve(self) -> dict[int, float]:
        """The loss of each epoch that has one."""
        losses = {epoch: self.goal.loss(metrics) for epoch, metrics in self.history.items()}
        return {epoch: loss for epoch, loss in losses.items() if loss is not None}

    def params_at(self, epoch: int) -> Params:
        return next((each["before"] for each in self.adoptions if each["epoch"] >= epoch), self.params)

    def resume_point(self) -> tuple[int, str | None]:
        """The epoch after which its next attempt begins, and the checkpoint for that."""
        own = max(self.checkpoints, default=0)
        if self.adoptions and self.adoptions[-1]["epoch"] >= own:
            return self.adoptions[-1]["epoch"], self.adoptions[-1]["checkpoint"]
        return own, self.checkpoints.get(own)

    def _good_checkpoint_epochs(self) -> list[int]:
        """Those at which neither the search's metric nor the loss was NaN or infinite."""
        return [
            epoch
            for epoch in self.checkpoints
            if all(math.isfinite(self.history[epoch].get(name, 0)) for name in (self.goal.metric, "loss"))
        ]

    def best_checkpoint_epoch(self) -> int | None:
        """The epoch of its best checkpoint, or without scores of its last one."""
        curve = self.curve()
        epochs = self._good_checkpoint_epochs() if self.state == "diverged" else list(self.checkpoints)
        scored = [epoch for epoch in epochs if epoch in curve]
        return min(scored, key=curve.__getitem__) if scored else max(epochs, default=None)

    def checkpoints_worth_keeping(self) -> dict[int, str]:
        """Its best checkpoint, its last good one, and the one that it would go on from, by epoch."""
        epochs = {self.best_checkpoint_epoch(), max(self._good_checkpoint_epochs(), default=None)}
        if self.state != "diverged":
            epochs.add(max(self.checkpoints, default=None))
        return {epoch: path for epoch, path in self.checkpoints.items() if epoch in epochs}

    def rescore(self) -> None:
        curve = self.curve()
        self.best_epoch = min(curve, key=curve.__getitem__, default=None)
        losses = (curve.get(self.best_epoch or 0), self.goal.loss(self.returned))
        self.loss = min((loss for loss in losses if loss is not None), default=None)

    def rewind(self, epoch: int) -> None:
        """Forgets what came after an epoch, because it will be done again."""
        for by_epoch in (self.history, self.times, self.usage, self.checkpoints):
            for later in [each for each in by_epoch if each > epoch]:
                del by_epoch[later]
        self.rescore()


class SearchState:
    def __init__(self) -> None:
        self.id = ""
        self.format_version = journal.FORMAT_VERSION  # the one that it began in
        self.goal = Goal()
        self.trials: list[TrialState] = []
        self.reruns: list[TrialState] = []
        self.settings: Settings = {}  # of the latest call of `tune`
        self.calls: list[Settings] = []  # of every call
        self.turns: list[str] = []  # a random name for each call, since the search began or was last salvaged
        self.was_salvaged = False
        self.outcome: str | None = None  # how that call ended: finished, interrupted or failed
        self.reason: str | None = None
        self.slot_seconds: Counter[str] = Counter()  # busy, starting and idle, over all calls
        self.started = self.updated = 0.0
        self.revision = 0

    @classmethod
    def read(cls, folder: Location) -> SearchState:
        """The search in a folder.

        Raises:
            SparkMLError: If the folder holds no search, or a damaged one.
        """
        with stopping_plainly(folder, "Then open it again."):
            state, damage = cls.read_until_damage(folder)
            if damage:
                raise damage
            if not state.settings:
                found = "it has no journal" if folder.exists() else "there is no such folder"
                raise SparkMLError(f"{folder} is not a search: {found}. Give the `output` of a call of tune.")
        return state

    @classmethod
    def read_until_damage(cls, folder: Location) -> tuple[SearchState, JournalDamage | None]:
        """What the records before any damage add up to, and that damage. A folder with no search gives an empty one."""
        records, damage = JournalReader(folder).read_until_damage()
        state = cls()
        for count, record in enumerate(records):
            try:
                state.apply(record)
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                # Version 1 has no checksums, so its damage may only show here.
                name = max(name for name in journal.file_names(folder) if name <= journal.file_name(count))
                fault = f"{folder / journal.FOLDER / name} is damaged: record {count} makes no sense ({error!r})."
                return cls().apply_all(records[:count]), JournalDamage(fault, count)
        return state, damage

    @property
    def length(self) -> int:
        """How many records it adds up."""
        return self.revision + 1 if self.updated else 0

    @property
    def changes(self) -> list[Change]:
        """All that has changed since any of its trials ran."""
        return list(dict.fromkeys(change for trial in self.trials for change in trial.changes))

    @property
    def everything(self) -> list[TrialState]:
        return self.trials + self.reruns

    @property
    def dimensions(self) -> dict[str, Dimension]:
        """Of the latest call's space, without their conditions."""
        return {name: Dimension(kind, tuple(values)) for name, (kind, values) in self.settings["dimensions"].items()}

    def get(self, number: int) -> TrialState:
        return self.trials[number] if number >= 0 else self.reruns[-1 - number]

    def ranked(self) -> list[TrialState]:
        """The trials that can be best, best first."""
        return sorted((trial for trial in self.trials if trial.is_usable), key=lambda trial: trial.loss or 0.0)

    def counts(self) -> dict[str, int]:
        counts = Counter(trial.state for trial in self.trials)
        return {state: counts[state] for state in (*FINAL_STATES, "running", "waiting") if counts[state]}

    def apply_all(self, records: Iterable[Record]) -> SearchState:
        for record in records:
            self.apply(record)
        return self

    def apply(self, record: Record) -> None:
        self.updated, self.revision = record["time"], record["n"]
        if "trial" not in record:
            getattr(self, f"_on_{record['type']}")(record)
            return
        if record["type"] == "created":
            created = TrialState(record["trial"], record["params"], record["seed"], self.goal, record.get("repeats"))
            (self.trials if created.repeats is None else self.reruns).append(created)
        trial = self.get(record["trial"])
        trial.revision = record["n"]
        if record["type"] != "created":
            if trial.state == "running":
                trial.spans[-1][2] = record["time"]
            getattr(self, f"_on_{record['type']}")(trial, record)
            if record.get("usage"):
                trial.usage.setdefault(record.get("epoch") or max(1, trial.epochs), record["usage"])

    def _on_search(self, record: Record) -> None:
        self.id, self.started, self.format_version = record["id"], record["time"], record["format_version"]

    def _on_opened(self, record: Record) -> None:
        self.settings, self.outcome, self.reason = record["settings"], None, None
        if (self.goal.metric, self.goal.mode) != (self.settings["metric"], self.settings["mode"]):
            self._forget_pruned_checkpoints()
        self.goal.metric, self.goal.mode = self.settings["metric"], self.settings["mode"]
        self._suspend(record)
        self.turns += [record["turn"]] if "turn" in record else []
        used = {call for trial in self.everything for call in trial.calls}
        since = {call: changes_between(self.calls[call], self.settings) for call in used}
        self.calls.append(self.settings)
        for trial in self.everything:
            trial.changes = list(dict.fromkeys(change for call in sorted(trial.calls) for change in since[call]))
            trial.rescore()
            if trial.lacks_only_the_metric and trial.loss is not None:  # the metric's name has been mended
                trial.state, trial.error, trial.lacks_only_the_metric = "complete", None, False

    def _forget_pruned_checkpoints(self) -> None:
        """Before the goal changes. The epoch that is best by the new one may have lost its checkpoint long ago."""
        borrowed = {trial.adoptions[-1]["checkpoint"] for trial in self.trials if trial.adoptions}
        for trial in self.everything:
            kept = {*trial.checkpoints_worth_keeping().values(), *borrowed}
            trial.checkpoints = {epoch: path for epoch, path in trial.checkpoints.items() if path in kept}
            if trial.loss is not None and trial.checkpoints:
                trial.set_by.add(trial.checkpoints[trial.best_checkpoint_epoch() or max(trial.checkpoints)])

    def _on_salvaged(self, record: Record) -> None:
        self.turns, self.was_salvaged = [], True
        self._suspend(record)

    def _on_closed(self, record: Record) -> None:
        self.outcome, self.reason = record["outcome"], record["reason"]
        self.slot_seconds.update(record.get("slot_seconds", {}))
        self._suspend(record)

    def _suspend(self, record: Record) -> None:
        for trial in self.everything:
            if trial.state == "running":
                trial.state, trial.revision = "waiting", record["n"]

    def _on_started(self, trial: TrialState, record: Record) -> None:
        trial.state, trial.attempts, trial.place = "running", record["attempt"], record["place"]
        trial.started = trial.started or record["time"]
        trial.spans.append([record["place"].get("slots", [0]), record["time"], record["time"]])
        trial.rewind(record["after_epoch"])
        if not record["after_epoch"]:
            trial.calls, trial.changes = set(), []
        trial.calls.add(len(self.calls) - 1)

    def _on_reported(self, trial: TrialState, record: Record) -> None:
        epoch = record["epoch"]
        is_new = epoch not in trial.history
        trial.history.setdefault(epoch, {}).update(_floats(record["metrics"]))
        trial.times[epoch] = record["time"]
        if record.get("checkpoint"):
            trial.checkpoints[epoch], trial.losses = record["checkpoint"], 0
            _note_stored(trial, record["checkpoint"], record)
        loss = self.goal.loss(trial.history[epoch])
        if not is_new or (loss is not None and trial.loss is None):
            trial.rescore()
        elif loss is not None and trial.loss is not None and loss < trial.loss:
            trial.loss, trial.best_epoch = loss, epoch

    def _on_stopping(self, trial: TrialState, record: Record) -> None:
        trial.told_to_stop = True

    def _on_adopted(self, trial: TrialState, record: Record) -> None:
        trial.adoptions.append({**record, "before": trial.params})
        trial.state, trial.params = "waiting", record["params"]
        trial.rewind(record["epoch"])

    def _on_retried(self, trial: TrialState, record: Record) -> None:
        trial.state, trial.losses, trial.told_to_stop, trial.returned = "waiting", 0, False, {}
        trial.error = trial.traceback = trial.model = trial.ended = None
        trial.lacks_only_the_metric = False
        trial.set_by.update(record.get("set_by", ()))
        if not (after_epoch := record.get("after_epoch", 0)):
            trial.params, trial.adoptions = trial.params_at(0), []
        trial.rewind(after_epoch)

    def _on_dropped(self, trial: TrialState, record: Record) -> None:
        trial.set_by.update(record["checkpoints"])
        trial.checkpoints = {epoch: path for epoch, path in trial.checkpoints.items() if path not in trial.set_by}
        if trial.adoptions and trial.adoptions[-1]["checkpoint"] in record["checkpoints"]:
            trial.params, trial.adoptions, trial.checkpoints = trial.params_at(0), [], {}

    def _on_extended(self, trial: TrialState, record: Record) -> None:
        trial.state, trial.told_to_stop, trial.model, trial.ended = "waiting", False, None, None

    def _on_lost(self, trial: TrialState, record: Record) -> None:
        trial.state = "waiting"
        trial.losses += 1

    def _on_ended(self, trial: TrialState, record: Record) -> None:
        trial.state, trial.ended = record["state"], record["time"]
        trial.error, trial.traceback, trial.model = record.get("error"), record.get("traceback"), record.get("model")
        trial.returned = _floats(record.get("returned", {}))
        trial.lacks_only_the_metric = record.get("lacks_only_the_metric", False)
        if trial.model:
            _note_stored(trial, trial.model, record)
        if trial.returned and not trial.history:
            trial.history[1], trial.times[1] = trial.returned, record["time"]
        trial.rescore()


def _note_stored(trial: TrialState, path: str, record: Record) -> None:
    trial.stored.add(path)
    if "checksum" in record:
        trial.without_ledger.discard(path)
    else:
        trial.without_ledger.add(path)


def read_log(search: Location, trial: TrialState) -> str:
    parts = []
    for attempt in range(1, trial.attempts + 1):
        if trial.attempts > 1:
            parts.append(f"--- attempt {attempt} ---\n")
        for rank in range(len(trial.spans[attempt - 1][0])):
            with suppress(FileNotFoundError):
                text = (search / log_path(trial.number, attempt, rank)).read().decode(errors="replace")
                parts.append(f"--- worker {rank} ---\n{text}" if rank else text)
    return "".join(parts)
