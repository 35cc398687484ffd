"""Schedulers decide which trials go on."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Protocol

NAMES = ("asha", "none")


class Scheduler(Protocol):
    """Runs on the driver, on one thread, without I/O. On a resume it is told every earlier report again."""

    def judges(self, epoch: int) -> bool:
        """Whether a trial should wait for a verdict after this epoch."""

    def on_report(self, trial: int, epoch: int, loss: float) -> bool:
        """Whether the trial should stop. Lower losses are better.

        Reports from different trials arrive in any order. A trial may skip epochs, or repeat some after a restart.
        """


class NeverStop:
    def judges(self, epoch: int) -> bool:
        return False

    def on_report(self, trial: int, epoch: int, loss: float) -> bool:
        return False


class Asha:
    """Asynchronous successive halving: at each rung, only the best third of the trials seen there so far go on."""

    def __init__(self, epochs: int) -> None:
        self._rungs = [3**power for power in range(epochs.bit_length()) if 3**power < epochs]
        self._at_rung: dict[int, dict[int, float]] = defaultdict(dict)
        self._best: dict[int, float] = {}

    def judges(self, epoch: int) -> bool:
        return epoch in self._rungs

    def on_report(self, trial: int, epoch: int, loss: float) -> bool:
        best = self._best[trial] = min(loss, self._best.get(trial, loss))
        for rung in self._rungs:
            peers = self._at_rung[rung]
            if rung <= epoch and trial not in peers:
                peers[trial] = best
                if sum(other < best for other in peers.values()) >= math.ceil(len(peers) / 3):
                    return True
        return False


def make_scheduler(name: str, epochs: int) -> Scheduler:
    return Asha(epochs) if name == "asha" else NeverStop()
