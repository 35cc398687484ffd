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
from typing import assert_never

import psutil

from sparkml.errors import SparkMLError
from sparkml.slots import processes, template
from sparkml.slots.allotment import allot
from sparkml.slots.attempt import Attempt
from sparkml.slots.layout import Layout
from sparkml.slots.lease import LeaseWatch
from sparkml.slots.mailbox import Polling, slot_end
from sparkml.slots.messages import (
    Exited,
    Forked,
    Hello,
    Leave,
    Place,
    Ready,
    Relay,
    Reported,
    Start,
    TemplateEvent,
    Waiting,
    Warm,
    Warmed,
)
from sparkml.slots.watchdog import Watchdog
from sparkml.storage import Location

UNSHARED = "unshared"  # a slot's outcome where it cannot see the driver's lease
_LONGEST_LISTEN_SECONDS = 0.1


@dataclass(frozen=True)
class SlotSpec:
    """What every slot of a search is given.

    Attributes:
        search: The search's folder.
        mailbox: The folder for this call's orders and events.
        lease: The file by which the driver shows that it lives.
        layout: The cores, memory and GPUs of each slot.
        program: A pickled `template.Program`.
        trial_memory: The most bytes that a trial may use, if the user set a limit.
    """

    search: Location
    mailbox: Location
    lease: Location
    layout: Layout
    program: bytes
    trial_memory: int | None


def run_slot(spec: SlotSpec, job: int, index: int) -> str:
    """The body of a slot's Spark task. `job` numbers its Spark job, and `index` is its place in the layout."""
    if not spec.lease.exists():
        return UNSHARED
    allotment = allot(spec.layout, index, spec.trial_memory)
    hello = Hello(job, Place(socket.gethostname(), index, spec.layout.cores, tuple(allotment.gpus)))
    with _template(spec.program, allotment.environment) as (connection, scratch):
        _Slot(spec, hello, connection, scratch, Watchdog(allotment.memory, spec.trial_memory)).serve()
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
    def __init__(self, spec: SlotSpec, hello: Hello, connection: Connection, scratch: str, dog: Watchdog) -> None:
        self._spec = spec
        self._template = connection
        self._scratch = scratch
        self._dog = dog
        self._gpus = list(hello.place.gpus)
        # Each attempt of the Spark task has a name of its own, so a retry never reads another's orders.
        self._events, self._orders = slot_end(spec.mailbox, f"{hello.job}-{uuid.uuid4().hex[:8]}")
        self._events.pending.append(hello)
        self._polling = Polling(spec.mailbox)
        self._poll_at = 0.0
        self._attempt: Attempt | None = None
        self._port = socket.socket()

    def serve(self) -> None:
        """Returns when the slot is told to leave, or its driver is gone."""
        lease, heartbeat = LeaseWatch(self._spec.lease), self._polling.heartbeat
        beat_at = sent_at = 0.0
        try:
            while True:
                now = time.monotonic()
                is_beat_due = now >= beat_at
                if is_beat_due:
                    if not lease.holds():
                        return
                    beat_at = now + heartbeat
                if self._events.pending or (is_beat_due and now - sent_at > heartbeat / 2):
                    self._events.flush()
                    sent_at = now
                if now >= self._poll_at:
                    if not self._obey_orders():
                        return
                    self._poll_at = now + self._polling.pause()
                self._listen(min(_LONGEST_LISTEN_SECONDS, max(0.0, self._poll_at - time.monotonic())))
        finally:
            self._port.close()
            if self._attempt:
                self._attempt.close()

    def _expect_order(self) -> None:
        self._polling.speed_up()
        self._poll_at = min(self._poll_at, time.monotonic() + self._polling.pause())

    def _obey_orders(self) -> bool:
        """Returns False if the slot is to leave."""
        for _, orders in self._orders.take():
            self._polling.slow_down()
            for order in orders:
                match order:
                    case Leave():
                        return False
                    case Start():
                        self._port.close()
                        self._attempt = Attempt(order, self._template, self._scratch, self._spec.search, self._dog)
                    case Relay():
                        attempt = self._attempt
                        if attempt and (attempt.start.trial, attempt.start.attempt) == (order.trial, order.attempt):
                            attempt.relay(order.order)
                    case _:
                        assert_never(order)
        with suppress(OSError):
            self._orders.clear()
        return True

    def _listen(self, seconds: float) -> None:
        """Waits for the trial's process and for the template, and acts on what they say."""
        attempt = self._attempt
        readable = wait([self._template, *(attempt.streams if attempt else [])], seconds)
        if attempt:
            for stream in readable:
                event = None if stream is self._template else attempt.read(stream)
                if isinstance(event, Waiting) or (isinstance(event, Reported) and event.waits):
                    self._expect_order()
                if event is not None and not isinstance(event, Waiting):
                    self._events.pending.append(event)
            attempt.watch()
        if self._template in readable:
            self._hear_template(self._template.recv())

    def _hear_template(self, event: TemplateEvent) -> None:
        attempt = self._attempt
        match event:
            case Warmed():
                self._become_ready()
            case Forked():
                assert attempt
                attempt.on_forked(event.pid, self._gpus)
            case Exited():
                assert attempt
                self._attempt = None
                self._events.pending += attempt.finish(event.code)
                if attempt.hints:
                    self._template.send(Warm(attempt.hints))
                else:
                    self._become_ready()
            case _:
                assert_never(event)

    def _become_ready(self) -> None:
        self._events.pending.append(Ready(self._reserve_address()))
        self._expect_order()

    def _reserve_address(self) -> str | None:
        """Where the other workers of its next trial will find this one. The port is held until that starts."""
        if self._spec.layout.workers == 1:
            return None
        named = os.environ.get("SPARK_LOCAL_IP") or os.environ.get("SPARK_EXECUTOR_POD_IP") or socket.gethostname()
        host = socket.gethostbyname(named)
        self._port = socket.socket()
        self._port.bind((host, 0))
        return f"{host}:{self._port.getsockname()[1]}"
