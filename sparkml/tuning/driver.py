"""The search's one decision maker. Every decision is in the journal before any slot hears of it."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from sparkml.dataset.watch import DatasetWatch
from sparkml.errors import SparkMLError
from sparkml.logs import log
from sparkml.reports.leaderboard import ending_line
from sparkml.search import stored
from sparkml.search.evolution import perturbed
from sparkml.search.journal import Journal
from sparkml.search.schedulers import GO_ON, make_scheduler
from sparkml.search.state import USABLE_STATES, SearchState, TrialState, log_path, trial_folder
from sparkml.slots.mailbox import Message
from sparkml.slots.pool import Pool, Slot
from sparkml.storage import Location
from sparkml.tuning.failures import MISSING_METRIC, EarlyFailures, missing_metric
from sparkml.tuning.options import TuneOptions
from sparkml.tuning.queue import TrialQueue, reaches_target
from sparkml.tuning.retention import Retention
from sparkml.tuning.worker_group import WorkerGroup

# A trial that takes its executor down with it must not be tried for ever.
_MOST_LOSSES = 3
# A slow sampler with many idle slots must not hold up the verdicts of running trials.
_ASSIGNING_SECONDS = 0.2


def start_order(trial: TrialState, epochs: int) -> Message:
    after, checkpoint = trial.resume_point()
    best = trial.best_checkpoint_epoch() or 0
    return {
        "number": trial.number if trial.repeats is None else trial.repeats,
        "params": trial.params,
        "seed": trial.seed,
        "epochs": epochs,
        "folder": trial_folder(trial.number),
        "first_verdict": None,
        "told_to_stop": trial.told_to_stop and after == trial.epochs > 0,
        "after_epoch": after,
        "checkpoint": checkpoint,
        "adopted": checkpoint != trial.checkpoints.get(after),
        "best_checkpoint": trial.checkpoints.get(best),
        "is_scored": after in trial.curve(),
        "best_loss": trial.curve().get(best),
        "replaces_version_1": f"{trial_folder(trial.number)}/{stored.MODEL}" in trial.without_ledger,
    }


class Driver:
    def __init__(
        self,
        folder: Location,
        state: SearchState,
        journal: Journal,
        pool: Pool,
        options: TuneOptions,
        dataset: DatasetWatch | None = None,
    ) -> None:
        self._dataset = dataset
        self._state, self._journal, self._pool, self._options = state, journal, pool, options
        self._deadline = time.monotonic() + (options.timeout or math.inf)
        self._agenda = TrialQueue(state, options, self._record)
        self._scheduler = make_scheduler(options.scheduler, options.epochs, options.seed)
        for trial in state.trials:
            for epoch, loss in trial.curve().items():
                self._scheduler.on_report(trial.number, epoch, loss)
        self._triage = EarlyFailures(state, options.space)
        self._running: dict[Slot, TrialState] = {}
        self._crews: dict[TrialState, WorkerGroup] = {}
        self.slot_seconds: dict[str, float] = defaultdict(float)
        self._counted = time.monotonic()
        self._adopting: dict[TrialState, Message] = {}  # told to stop, so as to go on from another's checkpoint
        self._cut_off: dict[TrialState, Message] = {}  # halted, and how each ends if it has no score
        self._retention = Retention(folder, state, self._lent_checkpoints)
        self._warned: set[str] = set()

    def run(self, tick: Callable[[], None]) -> None:
        """`tick` is called every turn, before anything is written."""
        agenda = self._agenda
        try:
            while self._running or agenda.unstarted() or agenda.owes_last_round:
                if not self._running and not agenda.unstarted():
                    agenda.begin_last_round()
                tick()
                self._count_time()
                for slot, event in self._pool.poll():
                    getattr(self, f"_on_{event['type']}")(slot, event)
                if self._dataset and self._running:
                    self._dataset.look_when_due()
                if time.monotonic() > self._deadline:
                    self._time_out()
                self._assign()
                self._journal.flush()
                self._pool.flush()
                self._retention.sweep()
                self._pool.resize((len(self._crews) + agenda.unstarted()) * self._options.workers)
                time.sleep(self._pool.pace.driver_pause(len(self._pool)))
        finally:
            self._retention.close()

    def _record(self, kind: str, trial: int, **fields: Any) -> None:
        self._state.apply(self._journal.add(kind, trial=trial, **fields))

    def _warn_once(self, trial: TrialState, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning(f"{trial.name}: {text}")

    def _assign(self) -> None:
        deadline, idle, workers = time.monotonic() + _ASSIGNING_SECONDS, self._pool.idle(), self._options.workers
        while len(idle) >= workers and len(self._crews) < (self._options.parallel or math.inf):
            if time.monotonic() > deadline or not (trial := self._agenda.next()):
                break
            self._start(WorkerGroup(trial, idle[:workers]))
            del idle[:workers]
        may_restart = any(len(crew.working) < workers for crew in self._crews.values())
        if not (self._agenda.unstarted() or self._agenda.owes_last_round or may_restart):
            for slot in idle:
                self._pool.dismiss(slot)
        elif not self._crews:
            self._pool.yield_if_stuck()

    def _count_time(self) -> None:
        now, busy, idle = time.monotonic(), len(self._running), len(self._pool.idle())
        for use, slots in (("busy", busy), ("idle", idle), ("starting", max(0, len(self._pool) - busy - idle))):
            self.slot_seconds[use] += slots * (now - self._counted)
        self._counted = now

    def _start(self, crew: WorkerGroup) -> None:
        options, trial, attempt = self._options, crew.trial, crew.trial.attempts + 1
        order = start_order(trial, options.epochs)
        place = crew.chief.place | {"slots": [slot.place.get("slot", 0) for slot in crew.slots]}
        self._record("started", trial.number, attempt=attempt, after_epoch=order["after_epoch"], place=place)
        self._crews[trial] = crew
        if trial.repeats is None:
            self._triage.on_start(trial)
            order["first_verdict"] = self._scheduler.first_verdict if options.target is None else 1
        order |= {
            "timeout": options.trial_timeout,
            "verdict_wait": self._pool.pace.verdict_wait,
            "addresses": [slot.address for slot in crew.slots] if options.workers > 1 else None,
            "validation": options.validation,
            "validation_gpus": options.validation_gpus,
        }
        for rank, slot in enumerate(crew.slots):
            self._running[slot] = trial
            self._send(slot, "start", log=log_path(trial.number, attempt, rank), rank=rank, **order)

    def _send(self, slot: Slot, kind: str, **fields: Any) -> None:
        trial = self._running[slot]
        self._pool.send(slot, {"type": kind, "trial": trial.number, "attempt": trial.attempts, **fields})

    def _on_decided(self, slot: Slot, event: Message) -> None:
        for other in self._crews[self._running[slot]].working:
            if other is not slot:
                self._pool.send(other, event)

    def _on_reported(self, slot: Slot, event: Message) -> None:
        trial, epoch = self._running[slot], event["epoch"]
        usage = {"usage": event["usage"]} if event.get("usage") else {}
        self._record(
            "reported", trial.number, epoch=epoch, metrics=event["metrics"], checkpoint=event["checkpoint"], **usage
        )
        if event["checkpoint"]:
            self._retention.note(trial)
        decision = GO_ON
        loss = trial.goal.loss(trial.history[epoch]) if trial.goal.metric in event["metrics"] else None
        if loss is not None and trial.repeats is None and trial not in self._adopting:
            decision = self._scheduler.on_report(trial.number, epoch, loss)
        if decision.donor is not None:
            self._plan_adoption(trial, self._state.get(decision.donor), epoch)
        has_arrived = self._check_target(trial)
        if (decision.stop or has_arrived) and epoch < self._options.epochs and not trial.told_to_stop:
            self._record("stopping", trial.number)
        stop = trial.told_to_stop or trial in self._adopting
        if event["waits"] or (stop and decision != GO_ON):
            self._send(slot, "verdict", epoch=epoch, stop=stop)

    def _plan_adoption(self, trial: TrialState, donor: TrialState, epoch: int) -> None:
        if epoch not in donor.checkpoints:
            self._warn_once(trial, "Population based training needs checkpoints. Pass checkpoint= to trial.report.")
            return
        options = self._options
        params = perturbed(options.space, donor.params_at(epoch), options.perturb or (), f"{trial.seed}:{epoch}")
        self._adopting[trial] = {
            "epoch": epoch,
            "donor": donor.number,
            "checkpoint": donor.checkpoints[epoch],
            "params": params,
        }

    def _lent_checkpoints(self) -> set[tuple[int, int]]:
        if self._options.scheduler != "pbt":
            return set()
        borrowed = [trial.adoptions[-1] for trial in self._state.trials if trial.adoptions and not trial.is_final]
        return self._scheduler.donors() | {
            (each["donor"], each["epoch"]) for each in (*borrowed, *self._adopting.values())
        }

    def _check_target(self, trial: TrialState) -> bool:
        if trial.repeats is not None or not reaches_target(trial, self._options):
            return False
        if self._agenda.takes_new:
            log.info(f"{trial.name} has reached the target, with {trial.goal.metric} {trial.score:.5g}.")
            self._wind_up({"state": "stopped"}, spare=trial)
        return True

    def _time_out(self) -> None:
        self._deadline, self._agenda.owes_last_round = math.inf, False
        log.info(f"The timeout of {self._options.timeout:g} s has passed. The same call again goes on from here.")
        self._wind_up({"state": "timed_out", "error": "The search's timeout passed before it gave a score."})

    def _wind_up(self, unscored: Message, spare: TrialState | None = None) -> None:
        """Starts no more trials, and ends the running ones in mid-epoch, each keeping its best model."""
        self._agenda.takes_new = False
        self._adopting.clear()
        for trial, crew in self._crews.items():
            self._cut_off[trial] = unscored
            if trial is not spare and crew.chief in crew.working:
                self._send(crew.chief, "halt")
        while self._agenda.waiting:
            trial = self._agenda.waiting.pop()
            self._end(trial, unscored if trial.loss is None else {"state": "stopped"})

    def _on_warning(self, slot: Slot, event: Message) -> None:
        self._warn_once(self._running[slot], event["text"])

    def _on_ended(self, slot: Slot, event: Message) -> None:
        """An attempt is over once all its workers are, so that no trial ever runs twice at once."""
        if (trial := self._running.pop(slot, None)) is None:
            return
        crew = self._crews[trial]
        if (seconds := crew.leave(slot, event)) is not None:
            for other in crew.working:
                self._send(other, "disband", seconds=seconds)
        if not crew.working:
            del self._crews[trial]
            slot, event = crew.ending()
            (self._after_loss if event["type"] == "lost" else self._after_ending)(trial, slot, event)

    _on_lost = _on_ended

    def _after_ending(self, trial: TrialState, slot: Slot, event: Message) -> None:
        if self._dataset and event["state"] not in USABLE_STATES:
            self._dataset.look(f"{event.get('error')} {event.get('traceback')}")
        if event["state"] == "blocked":  # the trial is not at fault, and goes on when the search is resumed
            if event["errno"] is None:
                raise SparkMLError(event["error"])
            raise OSError(
                event["errno"], f"{trial.name} could not reach its storage on {slot.place['host']}: {event['error']}"
            )
        if (adoption := self._adopting.pop(trial, None)) and event["state"] == "stopped":
            self._record("adopted", trial.number, **adoption)
            self._agenda.waiting.insert(0, trial)
            return
        returned = event.get("returned", {})
        if event["state"] in USABLE_STATES and trial.loss is None and trial.goal.metric not in returned:
            missing: Message = {"state": "failed", "error": missing_metric(trial, returned), "cause": MISSING_METRIC}
            missing["lacks_only_the_metric"] = event["state"] == "complete"
            event |= self._cut_off.get(trial, missing)
        self._end(trial, event)
        if trial.is_usable:
            self._check_target(trial)

    def _after_loss(self, trial: TrialState, slot: Slot, event: Message) -> None:
        self._adopting.pop(trial, None)
        self._record("lost", trial.number, reason=event["reason"])
        if trial in self._cut_off:
            self._end(trial, self._cut_off[trial] if trial.loss is None else {"state": "stopped"})
        elif trial.losses >= _MOST_LOSSES:
            error = f"It lost its slot {trial.losses} times in a row, and may be the cause: {event['reason']}"
            self._end(trial, {"state": "failed", "error": error, "cause": "lost"})
        else:
            start = f"after epoch {after}" if (after := trial.resume_point()[0]) else "from the start"
            log.warning(
                f"{trial.name} lost its slot on {slot.place['host']}, and will go on {start}: {event['reason']}"
            )
            self._agenda.waiting.append(trial)

    def _end(self, trial: TrialState, event: Message) -> None:
        keys = ("state", "error", "traceback", "returned", "model", "usage", "lacks_only_the_metric")
        kept = {key: event[key] for key in keys if event.get(key)}
        self._record("ended", trial.number, **kept)
        self._retention.note(trial)
        log.info(ending_line(trial, self._options.space.varying))
        if reason := self._triage.on_end(trial, event.get("cause")):
            raise SparkMLError(reason)
