"""The slots that run one attempt at a trial together, and what their several endings add up to."""

from __future__ import annotations

import re

from sparkml.search.state import TrialState
from sparkml.slots.mailbox import Message
from sparkml.slots.pool import Slot

# How a worker dies when another has gone from under it.
_KNOCK_ON = re.compile(r"SIGABRT|(Unavailable|Cancelled|Aborted|DeadlineExceeded)Error|[Cc]ollective|oordination")
_ENDED_WELL = ("complete", "stopped", "diverged")


class WorkerGroup:
    """The first slot is the chief: it alone reports, and hears the scheduler."""

    def __init__(self, trial: TrialState, slots: list[Slot]) -> None:
        self.trial, self.slots, self.chief = trial, slots, slots[0]
        self._endings: dict[Slot, Message] = {}

    @property
    def working(self) -> list[Slot]:
        return [slot for slot in self.slots if slot not in self._endings]

    def leave(self, slot: Slot, event: Message) -> float | None:
        """Notes an `ended` or a `lost` event. Returns how long the others now have, if this one ends their work."""
        self._endings[slot] = event
        if event.get("state") not in _ENDED_WELL:
            return 0.5
        return None if slot is not self.chief else 30.0 if event["state"] == "complete" else 3.0

    def ending(self) -> tuple[Slot, Message]:
        """The event that speaks for all, once all have left."""
        chiefs = self._endings[self.chief]

        def precedence(slot: Slot) -> tuple[int, float]:
            event = self._endings[slot]
            state, is_knock_on = event.get("state"), bool(_KNOCK_ON.search(event.get("error") or ""))
            if state in _ENDED_WELL or state == "disbanded":
                return 3 if slot is self.chief and state != "disbanded" else 6, 0
            if chiefs.get("state") in _ENDED_WELL and (is_knock_on or state is None or chiefs["state"] != "complete"):
                return 6, 0
            return 0 if state is None else 4 if is_knock_on else 1, event.get("at", 0)

        slot = min(self.slots, key=precedence)
        event = self._endings[slot]
        if slot is not self.chief and event.get("error"):
            event = event | {"error": f"Worker {self.slots.index(slot)}: {event['error']}"}
        return slot, event
