"""The search's one decision maker. Every decision is in the journal before any slot hears of it."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from typing import Any

from sparkml.cluster.mailbox import Message
from sparkml.cluster.pool import Pool, Slot
from sparkml.errors import SparkMLError
from sparkml.messages import log
from sparkml.reports.leaderboard import ending_line
from sparkml.search.journal import Journal
from sparkml.search.samplers import Points
from sparkml.search.schedulers import make_scheduler
from sparkml.search.state import USABLE_STATES, SearchState, TrialState, log_path, trial_folder
from sparkml.storage import Location
from sparkml.tuning.options import TuneOptions
from sparkml.tuning.retention import Retention
from sparkml.tuning.triage import MISSING_METRIC, Triage, missing_metric

# A trial that takes its executor down with it must not be tried for ever.
_MOST_LOSSES = 3


class Driver:
    def __init__(
        self, folder: Location, state: SearchState, journal: Journal, pool: Pool, options: TuneOptions
    ) -> None:
        self._state, self._journal, self._pool, self._options = state, journal, pool, options
        self._points = Points(options.sampler, options.space, options.seed, options.trials)
        self._scheduler = make_scheduler(options.scheduler, options.epochs)
        self._judged = [epoch for epoch in range(1, options.epochs) if self._scheduler.judges(epoch)]
        self._triage = Triage(state, options.space)
        self._retention = Retention(folder, state)
        self._running: dict[Slot, TrialState] = {}
        self._waiting = [trial for trial in state.trials if not trial.is_final]
        self._warned: set[str] = set()
        for trial in state.trials:
            for epoch, loss in trial.curve().items():
                self._scheduler.on_report(trial.number, epoch, loss)

    def run(self, tick: Callable[[], None]) -> None:
        """`tick` is called every turn, before anything is written."""
        try:
            while self._running or self._unstarted():
                tick()
                for slot, event in self._pool.poll():
                    getattr(self, f"_on_{event['type']}")(slot, event)
                self._assign()
                self._journal.flush()
                self._pool.flush()
                self._retention.sweep()
                self._pool.resize(len(self._running) + self._unstarted())
                time.sleep(self._pool.pace.pause())
        finally:
            self._retention.close()

    def _unstarted(self) -> int:
        new = 0 if self._points.used_up else max(0, self._options.trials - len(self._state.trials))
        return len(self._waiting) + new

    def _record(self, kind: str, trial: int, **fields: Any) -> None:
        self._state.apply(self._journal.add(kind, trial=trial, **fields))

    def _assign(self) -> None:
        for slot in self._pool.idle():
            if len(self._running) >= (self._options.parallel or self._options.trials):
                break
            if trial := self._next_trial():
                self._start(trial, slot)
            elif not self._unstarted():
                self._pool.release(slot)

    def _next_trial(self) -> TrialState | None:
        if self._waiting:
            return self._waiting.pop(0)
        if not self._unstarted() or (params := self._points.next(self._state.trials)) is None:
            return None
        number = len(self._state.trials)
        seed = random.Random(f"{self._options.seed}:trial:{number}").getrandbits(30)
        self._record("created", number, params=params, seed=seed)
        return self._state.trials[number]

    def _start(self, trial: TrialState, slot: Slot) -> None:
        after, attempt, folder = max(trial.checkpoints, default=0), trial.attempts + 1, trial_folder(trial.number)
        self._record("started", trial.number, attempt=attempt, after_epoch=after, place=slot.place)
        self._running[slot] = trial
        self._triage.on_start(trial)
        best = trial.best_checkpoint_epoch() or 0
        order = {
            "params": trial.params,
            "seed": trial.seed,
            "epochs": self._options.epochs,
            "folder": folder,
            "log": log_path(trial.number, attempt),
            "timeout": self._options.trial_timeout,
            "judged": self._judged,
            "verdict_wait": self._pool.pace.verdict_wait,
            "told_to_stop": trial.told_to_stop and after == trial.epochs > 0,
            "after_epoch": after,
            "checkpoint": trial.checkpoints.get(after),
            "best_checkpoint": trial.checkpoints.get(best),
            "best_loss": trial.curve().get(best),
        }
        self._send(slot, "start", **order)

    def _send(self, slot: Slot, kind: str, **fields: Any) -> None:
        trial = self._running[slot]
        self._pool.send(slot, {"type": kind, "trial": trial.number, "attempt": trial.attempts, **fields})

    def _on_reported(self, slot: Slot, event: Message) -> None:
        trial, epoch = self._running[slot], event["epoch"]
        self._record("reported", trial.number, epoch=epoch, metrics=event["metrics"], checkpoint=event["checkpoint"])
        if event["checkpoint"]:
            self._retention.note(trial)
        loss = trial.goal.loss(trial.history[epoch]) if trial.goal.metric in event["metrics"] else None
        stop = (
            loss is not None and self._scheduler.on_report(trial.number, epoch, loss) and epoch < self._options.epochs
        )
        if stop and not trial.told_to_stop:
            self._record("stopping", trial.number)
        if event["waits"] or stop:
            self._send(slot, "verdict", epoch=epoch, stop=trial.told_to_stop)

    def _on_warning(self, slot: Slot, event: Message) -> None:
        if event["text"] not in self._warned:
            self._warned.add(event["text"])
            log.warning(f"{self._running[slot].name}: {event['text']}")

    def _on_ended(self, slot: Slot, event: Message) -> None:
        trial = self._running.pop(slot)
        if event["state"] == "blocked":  # the trial is not at fault, and goes on when the search is resumed
            raise OSError(event["errno"], f"{trial.name} could not write on {slot.place['host']}: {event['error']}")
        returned = event.get("returned", {})
        if event["state"] in USABLE_STATES and trial.loss is None and trial.goal.metric not in returned:
            event |= {"state": "failed", "error": missing_metric(trial, returned), "cause": MISSING_METRIC}
        self._end(trial, event)

    def _on_lost(self, slot: Slot, event: Message) -> None:
        if (trial := self._running.pop(slot, None)) is None:
            return
        self._record("lost", trial.number, reason=event["reason"])
        if trial.losses >= _MOST_LOSSES:
            error = f"It lost its slot {trial.losses} times in a row, and may be the cause: {event['reason']}"
            self._end(trial, {"state": "failed", "error": error, "cause": "lost"})
            return
        start = f"after epoch {max(trial.checkpoints)}" if trial.checkpoints else "from the start"
        log.warning(f"{trial.name} lost its slot on {slot.place['host']}, and will go on {start}: {event['reason']}")
        self._waiting.append(trial)

    def _end(self, trial: TrialState, event: Message) -> None:
        kept = {key: event[key] for key in ("state", "error", "traceback", "returned", "model") if event.get(key)}
        self._record("ended", trial.number, **kept)
        self._retention.note(trial)
        log.info(ending_line(trial, self._options.space.varying))
        if reason := self._triage.on_end(trial, event.get("cause")):
            raise SparkMLError(reason)
