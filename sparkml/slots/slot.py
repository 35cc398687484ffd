"""A slot: one Spark task that holds its cores and GPUs, and runs trial after trial until it is told to leave."""

from __future__ import annotations

import os
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait

import psutil

from sparkml.errors import SparkMLError
from sparkml.slots import processes, template
from sparkml.slots.allotment import allot
from sparkml.slots.attempt import Attempt
from sparkml.slots.layout import Layout
from sparkml.slots.lease import LeaseWatch
from sparkml.slots.mailbox import Inbox, Message, Outbox, Pace, events_folder, orders_folder
from sparkml.slots.usage import Meter
from sparkml.slots.watchdog import Watchdog
from sparkml.storage import Location

UNSHARED = "unshared"  # a slot's outcome where it cannot see the driver's lease


@dataclass(frozen=True)
class SlotSpec:
    search: Location
    mailbox: Location
    lease: Location
    layout: Layout
    program: bytes  # a pickled `template.Program`
    trial_memory: int | None


def run_slot(spec: SlotSpec, job: int, seat: int) -> str:
    """`job` numbers the Spark job, and `seat` picks the slot's cards where sparkml deals them."""
    if not spec.lease.exists():
        return UNSHARED
    addresses, memory, environment = allot(spec.layout, seat, spec.trial_memory)
    place = {"host": socket.gethostname(), "slot": seat, "cores": spec.layout.cores, "gpus": addresses}
    with _template(spec.program, environment) as (connection, scratch):
        _Slot(spec, job, place, connection, scratch, Watchdog(memory, spec.trial_memory)).serve()
    return ""


@contextmanager
def _template(program: bytes, environment: dict[str, str]) -> Iterator[tuple[Connection, str]]:
    """Whichever of the worker and the template dies first, the other kills all that is left."""
    others = {child.pid for child in psutil.Process().children(recursive=True)}  # Spark reuses its workers
    processes.adopt_orphans()
    scratch = tempfile.mkdtemp(prefix="sparkml-slot-")
    ours, theirs = Pipe()
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            processes.python_command(template.__name__, "template", scratch, str(theirs.fileno())),
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**environment, "TMPDIR": scratch},
            start_new_session=True,
        )
        theirs.close()
        try:
            ours.send_bytes(program)
            yield ours, scratch
        except (EOFError, BrokenPipeError, ConnectionResetError):
            output.seek(0)
            said = " | ".join(output.read().decode(errors="replace").strip().splitlines()[-3:])
            code = process.wait()
            how = f"was killed by signal {-code}" if code < 0 else "ended"
            raise SparkMLError(f"The process that starts trials {how} on {socket.gethostname()}. {said}") from None
        finally:
            ours.close()
            processes.kill_descendants(others)
            process.poll()
            processes.adopt_orphans(False)
            shutil.rmtree(scratch, ignore_errors=True)


class _Slot:
    def __init__(
        self, spec: SlotSpec, job: int, place: Message, connection: Connection, scratch: str, dog: Watchdog
    ) -> None:
        # Each attempt of the Spark task has a name of its own, so a retry never reads another's orders.
        name = f"{job}-{uuid.uuid4().hex[:8]}"
        self._spec, self._template, self._scratch, self._dog = spec, connection, scratch, dog
        self._events = Outbox(events_folder(spec.mailbox), name)
        self._orders = Inbox(orders_folder(spec.mailbox, name))
        self._pace = Pace(spec.mailbox)
        self._attempt: Attempt | None = None
        self._cards, self._port = place["gpus"], socket.socket()
        self._events.pending.append({"type": "hello", "job": job, "place": place})

    def serve(self) -> None:
        lease = LeaseWatch(self._spec.lease)
        beat_at = poll_at = sent_at = 0.0
        try:
            while True:
                now = time.monotonic()
                if now >= beat_at and not lease.holds():
                    return
                if any(event["type"] in ("ready", "asking") or event.get("waits") for event in self._events.pending):
                    self._pace.stir()
                    poll_at = min(poll_at, now + self._pace.pause())
                self._events.pending = [event for event in self._events.pending if event["type"] != "asking"]
                if self._events.pending or (now >= beat_at and now - sent_at > self._pace.heartbeat / 2):
                    self._events.flush()
                    sent_at = now
                if now >= beat_at:
                    beat_at = now + self._pace.heartbeat
                if now >= poll_at:
                    if not self._obey():
                        return
                    poll_at = now + self._pace.pause()
                self._listen(min(0.1, max(0.0, poll_at - time.monotonic())))
        finally:
            self._port.close()
            if self._attempt:
                self._attempt.close()

    def _obey(self) -> bool:
        """False if the slot is to leave."""
        for _, orders in self._orders.take():
            self._pace.calm()
            for order in orders:
                if order["type"] == "leave":
                    return False
                if order["type"] == "start":
                    self._port.close()
                    self._attempt = Attempt(order, self._template, self._scratch, self._spec.search, self._dog)
                elif self._attempt and self._attempt.key.items() <= order.items():
                    self._attempt.relay(order)
        with suppress(OSError):
            self._orders.clear()
        return True

    def _listen(self, seconds: float) -> None:
        attempt = self._attempt
        readable = wait([self._template, *(attempt.streams if attempt else [])], seconds)
        if attempt:
            for stream in readable:
                if stream is not self._template:
                    self._events.pending += attempt.read(stream)
            attempt.watch()
        if self._template not in readable:
            return
        kind, *details = self._template.recv()
        if attempt and kind == "forked":
            attempt.pid, attempt.meter = details[0], Meter(details[0], self._cards)
        elif attempt and kind == "exited":
            self._attempt = None
            self._events.pending += attempt.finish(details[0])
            if attempt.hints:
                self._template.send(("warm", attempt.hints))
            else:
                kind = "ready"
        if kind == "ready":
            self._events.pending.append({"type": "ready", "address": self._reserve_address()})

    def _reserve_address(self) -> str | None:
        """Where the other workers of its next trial will find this one. The port is held until that starts."""
        if self._spec.layout.workers == 1:
            return None
        named = os.environ.get("SPARK_LOCAL_IP") or os.environ.get("SPARK_EXECUTOR_POD_IP") or socket.gethostname()
        host, self._port = socket.gethostbyname(named), socket.socket()
        self._port.bind((host, 0))
        return f"{host}:{self._port.getsockname()[1]}"
