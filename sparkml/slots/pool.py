"""The driver's side of the slots: it starts them, passes messages, and notices when one is gone."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

from sparkml.errors import SparkMLError
from sparkml.logs import log
from sparkml.slots.layout import Layout
from sparkml.slots.lease import TAKEOVER_SECONDS
from sparkml.slots.mailbox import Inbox, Message, Outbox, Pace, events_folder, orders_folder
from sparkml.slots.slot import UNSHARED
from sparkml.spark.checks import WAITING, WAITING_NOTE_SECONDS, unshared
from sparkml.spark.session import Job
from sparkml.storage import Location
from sparkml.storage.causes import SPARK_IS_GONE

_MOST_FALSE_STARTS = 3
_FIRST_PATIENCE_SECONDS = 6.0


@dataclass(eq=False)
class Slot:
    job: int
    place: Message
    orders: Outbox
    heard: float
    ready: bool = False
    busy: bool = False
    address: str | None = None
    leaving: bool = False
    gone_at: float = math.inf  # when it may be taken that its trial's processes are gone
    why_gone: str = "its executor stopped answering"


@dataclass
class _Request:
    job: Job
    seat: int
    slots: list[Slot] = field(default_factory=list)  # one for each attempt of the task
    was_ready: bool = False
    unwanted: bool = False


class Pool:
    """`launch(job, seat)` submits a slot. Orders wait until `flush`, so that the journal can be written first."""

    def __init__(self, mailbox: Location, layout: Layout, launch: Callable[[int, int], Job]) -> None:
        self.pace = Pace(mailbox, driver=True)
        self._mailbox, self._layout, self._launch = mailbox, layout, launch
        self._inbox = Inbox(events_folder(mailbox))
        self._requests: dict[int, _Request] = {}
        self._slots: dict[str, Slot] = {}
        self._numbers = count()
        self._false_starts = 0
        self._yield_at, self._patience = math.inf, _FIRST_PATIENCE_SECONDS
        self._checked = self._waiting_since = time.monotonic()

    def idle(self) -> list[Slot]:
        return [slot for slot in self._slots.values() if slot.ready and not slot.leaving and slot.gone_at == math.inf]

    def send(self, slot: Slot, order: Message) -> None:
        if order["type"] == "start":
            slot.ready, slot.busy = False, True
        slot.orders.pending.append(order)

    def __len__(self) -> int:
        return len(self._slots)

    def dismiss(self, slot: Slot) -> None:
        """Releases an idle slot, but not while a speculative twin works: when one ends, Spark kills the other."""
        twins = self._requests[slot.job].slots if slot.job in self._requests else []
        if not any(twin.busy and not twin.leaving for twin in twins):
            self.release(slot)

    def yield_if_stuck(self) -> None:
        """For a search that holds part of a group and runs nothing. Another may be holding the rest.

        After a random wait it gives everything back, and so goes to the end of Spark's queue. The wait doubles each
        time, for clusters whose executors are merely slow to come.
        """
        queued = any(not request.slots and not request.unwanted for request in self._requests.values())
        if not queued or not self._slots or len(self._slots) >= self._layout.workers:
            self._yield_at = math.inf
        elif self._yield_at == math.inf:
            self._yield_at = time.monotonic() + self._patience * random.SystemRandom().uniform(1, 2)
        elif time.monotonic() > self._yield_at:
            log.info(f"Spark has given {len(self._slots)} of the {self._layout.workers} slots of a trial. {WAITING}")
            self._yield_at, self._patience = math.inf, min(2 * self._patience, 300)
            for request in self._requests.values():
                if not request.slots:
                    request.unwanted = True
                    request.job.cancel()
            for slot in self._slots.values():
                self.release(slot)

    def release(self, slot: Slot) -> None:
        """Ends the slot's task, which gives its executor back."""
        if not slot.leaving:
            slot.leaving = True
            self.send(slot, {"type": "leave"})

    def flush(self) -> None:
        for slot in self._slots.values():
            if slot.orders.pending:
                slot.orders.flush()
                self.pace.stir()
        self._inbox.clear()

    def resize(self, useful: int) -> None:
        """Asks Spark for slots, up to the `useful` number that have work."""
        active = [each for each in self._requests.values() if not each.unwanted and not _is_leaving(each)]
        wanted = self._layout.slots
        if self._layout.grows:
            # The cluster does not say how much room it has, so some requests are always kept waiting.
            up = sum(bool(request.slots) for request in active)
            wanted = max(wanted, up + max(self._layout.workers, up // 2))
        for _ in range(min(wanted, useful) - len(active)):
            taken = {request.seat for request in self._requests.values()}
            seat = next(seat for seat in count() if seat not in taken)
            if self._layout.dealt and seat >= self._layout.slots:
                break  # the slot that had those cards has not gone yet
            number = next(self._numbers)
            self._requests[number] = _Request(self._launch(number, seat), seat)

    def poll(self) -> list[tuple[Slot, Message]]:
        """The slots' events, and a `lost` event for each slot that has gone."""
        now, events = time.monotonic(), []
        for name, batch in self._inbox.take():
            if batch and batch[0]["type"] == "hello":
                self._greet(name, batch.pop(0), now)
            if slot := self._slots.get(name):
                slot.heard = now
                for event in batch:
                    self.pace.stir()
                    if event["type"] != "ready":
                        events.append((slot, event))
                    elif request := self._requests.get(slot.job):
                        slot.busy, slot.address = False, event.get("address")
                        slot.ready, request.was_ready, self._false_starts = True, True, 0
        if now - self._checked > 0.1:
            self._checked = now
            self._reap_jobs(now)
            events += self._reap_slots(now)
        return events

    def _greet(self, name: str, hello: Message, now: float) -> None:
        if request := self._requests.get(hello["job"]):
            orders = Outbox(orders_folder(self._mailbox, name), "driver")
            slot = self._slots[name] = Slot(hello["job"], hello["place"], orders, now)
            request.slots.append(slot)

    def _reap_jobs(self, now: float) -> None:
        for number, request in list(self._requests.items()):
            if not request.job.wait():
                continue
            del self._requests[number]
            error = request.job.error
            if error == SPARK_IS_GONE:  # no trial is at fault, so none is charged with the loss of its slot
                raise SparkMLError(f"{error} Then run the same command again to resume.")
            for slot in request.slots:
                # A slot whose worker was killed needs a moment for its template to notice and clear up.
                slot.gone_at = min(slot.gone_at, now + (self.pace.heartbeat if error else 0))
                slot.why_gone = _gist(error) if error else "its slot lost sight of the driver"
                self.release(slot)
            if request.job.result == [UNSHARED]:
                raise unshared(self._mailbox.parent.parent)
            if (
                not request.was_ready
                and not _is_leaving(request, error)
                and not (request.unwanted and not request.slots)
            ):
                if error and request.job.error_is_ours and not request.slots:
                    raise SparkMLError(error)
                self._false_starts += 1
                if self._false_starts >= _MOST_FALSE_STARTS:
                    raise SparkMLError(f"Spark could not start a slot for trials.\n{error}")
        if self._slots or not self._requests:
            self._waiting_since = now
        elif now - self._waiting_since > WAITING_NOTE_SECONDS:
            self._waiting_since = now
            log.info(WAITING)

    def _reap_slots(self, now: float) -> list[tuple[Slot, Message]]:
        events = []
        for name, slot in list(self._slots.items()):
            request = self._requests.get(slot.job)
            # Spark retries a lost task without telling us. Under speculation, though, the first still beats.
            retried = request is not None and slot is not request.slots[-1]
            patience = 3 * self.pace.heartbeat if retried else 2 * TAKEOVER_SECONDS
            if slot.gone_at == math.inf and now - slot.heard > patience:
                slot.gone_at = now + self.pace.heartbeat
                self.release(slot)
                if request and not retried:
                    request.unwanted = True
                    request.job.cancel_soon()
            elif now >= slot.gone_at and not slot.orders.pending:
                del self._slots[name]
                events.append((slot, {"type": "lost", "reason": slot.why_gone}))
        return events

    def close(self) -> None:
        """Leaves nothing running or queued, so that the user's next query is not held up."""
        for slot in self._slots.values():
            slot.orders.pending = []
            slot.leaving = False
            self.release(slot)
        with suppress(OSError):
            self.flush()
        for request in self._requests.values():
            if not request.slots:
                request.job.cancel_soon()
        deadline = time.monotonic() + 2 + self.pace.heartbeat
        for request in self._requests.values():
            if not request.job.wait(max(0.0, deadline - time.monotonic())):
                request.job.cancel()
        with suppress(OSError):
            self._mailbox.delete()
            self._mailbox.parent.delete_if_empty()


def _is_leaving(request: _Request, error: str | None = None) -> bool:
    return error is None and bool(request.slots) and request.slots[-1].leaving


def _gist(error: str) -> str:
    lines = [line.strip() for line in error.splitlines()]
    line = next((line for line in lines if "Lost task" in line or "crashed" in line), lines[-1])
    return line.rpartition("): ")[2][:300] or line[:300]
