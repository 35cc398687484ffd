"""The slots that run one attempt at a trial together, and what their several endings add up to."""

from __future__ import annotations

from enum import IntEnum, auto

from msgspec.structs import replace

from sparkml.search.trial_state import TrialState
from sparkml.slots.messages import Blocked, Dismissed, Diverged, Ended, Failed, Finished, Lost
from sparkml.slots.pool import Slot

# How long the other workers get to end by themselves.
_AFTER_FAILURE_SECONDS = 0.5
_AFTER_STOP_SECONDS = 3.0
_AFTER_COMPLETION_SECONDS = 30.0


class _Precedence(IntEnum):
    """Which worker's ending speaks for the attempt. The first of these that occurs does."""

    LOST = auto()
    FAILED = auto()
    CHIEF_ENDED_WELL = auto()
    KNOCK_ON = auto()  # it failed only because another worker had gone
    IRRELEVANT = auto()


def _ended_well(ending: Ended | Lost) -> bool:
    return isinstance(ending, Ended) and isinstance(ending.outcome, Finished | Diverged)


def _is_complete(ending: Ended | Lost) -> bool:
    return isinstance(ending, Ended) and isinstance(ending.outcome, Finished) and ending.outcome.state == "complete"


class WorkerGroup:
    """The workers of one attempt. The first is the chief, which alone reports and hears the scheduler."""

    def __init__(self, trial: TrialState, slots: list[Slot]) -> None:
        self.trial = trial
        self.slots = slots
        self.chief = slots[0]
        self._endings: dict[Slot, Ended | Lost] = {}

    @property
    def working(self) -> list[Slot]:
        """The slots whose workers have not ended yet."""
        return [slot for slot in self.slots if slot not in self._endings]

    def note_ending(self, slot: Slot, ending: Ended | Lost) -> float | None:
        """Returns the seconds that the other workers now have, or None if their work goes on."""
        self._endings[slot] = ending
        if not _ended_well(ending):
            return _AFTER_FAILURE_SECONDS
        if slot is not self.chief:
            return None
        return _AFTER_COMPLETION_SECONDS if _is_complete(ending) else _AFTER_STOP_SECONDS

    def ending(self) -> tuple[Slot, Ended | Lost]:
        """The ending that speaks for all, once all have ended. Of two failures, it is the earlier."""

        def order(slot: Slot) -> tuple[_Precedence, float]:
            ending = self._endings[slot]
            return self._precedence(slot), ending.at if isinstance(ending, Ended) else 0

        slot = min(self.slots, key=order)
        ending = self._endings[slot]
        if slot is not self.chief and isinstance(ending, Ended) and isinstance(ending.outcome, Failed | Blocked):
            error = f"Worker {self.slots.index(slot)}: {ending.outcome.error}"
            ending = replace(ending, outcome=replace(ending.outcome, error=error))
        return slot, ending

    def _precedence(self, slot: Slot) -> _Precedence:
        ending, chiefs = self._endings[slot], self._endings[self.chief]
        if isinstance(ending, Lost):
            return _Precedence.IRRELEVANT if _ended_well(chiefs) else _Precedence.LOST
        if _ended_well(ending):
            return _Precedence.CHIEF_ENDED_WELL if slot is self.chief else _Precedence.IRRELEVANT
        if isinstance(ending.outcome, Dismissed):
            return _Precedence.IRRELEVANT
        if isinstance(ending.outcome, Failed) and ending.outcome.may_be_knock_on:
            return _Precedence.KNOCK_ON
        was_stopped_under_it = _ended_well(chiefs) and not _is_complete(chiefs)
        return _Precedence.IRRELEVANT if was_stopped_under_it else _Precedence.FAILED
