"""A slot's side of one attempt at a trial: its messages, its output, its limits, and how it ended."""

from __future__ import annotations

import math
import os
import shutil
import signal
import tempfile
import time
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import send_handle
from typing import Any

from sparkml.slots import processes, watchdog
from sparkml.slots.capped_log import CappedLog
from sparkml.slots.mailbox import Message
from sparkml.slots.template import DUMP_STACK, HALT
from sparkml.slots.usage import Meter
from sparkml.storage import Local, Location

_LOAD_SECONDS = 120.0  # for importing the user's code, which `timeout` does not count
_HALT_SECONDS = 20.0  # to save its model and end, once it has been halted
_EXIT_SECONDS = 10.0  # to exit, once it has given its result
_WATCH_SECONDS = 0.1


class Attempt:
    def __init__(
        self, order: Message, template: Connection, scratch: str, search: Location, dog: watchdog.Watchdog
    ) -> None:
        self.key = {"trial": order["trial"], "attempt": order["attempt"]}
        self.pid = 0
        self.meter: Meter | None = None
        self.hints: Any = None
        self._template, self._dog = template, dog
        self._log = CappedLog(search / order["log"])
        self._folder = tempfile.mkdtemp(dir=scratch)
        self._timeout = order["timeout"] or math.inf
        self._result: Message | None = None  # the trial's own word, or the slot's reason for killing it
        self._halted = False
        self._kernel_kills = watchdog.kernel_kills()
        now = time.monotonic()
        self._deadline, self._kill_at = now + max(self._timeout, _LOAD_SECONDS), math.inf
        self._watch_at, self._save_at, self._save_every = (
            now + _WATCH_SECONDS,
            now + 2,
            2.0 if isinstance(search, Local) else 20.0,
        )

        self._talk, theirs = Pipe()
        self._output, their_output = os.pipe()
        self.streams: list[Any] = [self._talk, self._output]
        template.send(("run", order, self._folder))
        send_handle(template, theirs.fileno(), 0)
        send_handle(template, their_output, 0)
        theirs.close()
        os.close(their_output)

    def read(self, stream: Any) -> list[Message]:
        """Takes what is waiting on one of `streams`, and returns the events that are for the driver."""
        try:
            if stream is not self._talk:
                if not (data := os.read(stream, 1 << 16)):
                    raise EOFError
                self._log.add(data)
                return []
            message = self._talk.recv()
        except (EOFError, OSError):
            self.streams.remove(stream)
            return []
        if message["type"] == "loaded":
            self._deadline = time.monotonic() + self._timeout
        elif message["type"] == "hints":
            self.hints = message["hints"]
        elif message["type"] == "ended":
            self._settle(self._with_usage(message), _EXIT_SECONDS)
        else:
            return [(self._with_usage(message) if "usage" in message else message) | self.key]
        return []

    def _with_usage(self, message: Message) -> Message:
        return message | {"usage": (self.meter.take() if self.meter else {}) | message.get("usage", {})}

    def relay(self, order: Message) -> None:
        with suppress(OSError):  # it has just ended
            self._talk.send(order)
        if order["type"] == "halt" and not self._halted:
            self._halted, self._kill_at = True, min(self._kill_at, time.monotonic() + _HALT_SECONDS)
            self._template.send(("signal", HALT))
        elif order["type"] == "disband":
            self._settle({"state": "disbanded"}, order["seconds"])

    def _settle(self, result: Message, kill_in: float) -> None:
        self._result = self._result or result | {"at": time.time()}
        self._kill_at = min(self._kill_at, time.monotonic() + kill_in)

    def watch(self) -> None:
        now = time.monotonic()
        if self._result is None and now > self._deadline:
            error = f"It ran past trial_timeout ({self._timeout:g} s). Its log shows where it was."
            self._log.add(f"\nsparkml: {error}\n".encode())
            self._template.send(("signal", DUMP_STACK))
            self._settle({"state": "timed_out", "error": error}, 0.2)
        if self._result is None and self.pid and now > self._watch_at:
            self._watch_at = now + _WATCH_SECONDS
            if complaint := self._dog.complaint(self.pid):
                self._log.add(f"\nsparkml: {complaint}\n".encode())
                self._settle({"state": "failed", "error": complaint, "cause": "memory"}, -1)
        if self.meter:
            self.meter.sample()
        if now > self._kill_at:
            self._kill_at = math.inf
            self._template.send(("signal", signal.SIGKILL))
        if now > self._save_at:
            self._save_every = min(30.0, self._save_every * 1.2)
            self._save_at = now + self._save_every
            self.save_log()

    def save_log(self) -> None:
        with suppress(OSError):  # a log is not worth a trial
            self._log.save()

    def finish(self, code: int) -> list[Message]:
        """The last events, once the trial's whole process tree is gone."""
        events = []
        while self.streams and (waiting := wait(self.streams, 0)):
            for stream in waiting:
                events += self.read(stream)
        if self._result is None:
            error = processes.describe_exit(code)
            if self._halted:
                self._result = {"state": "stopped"}
            elif code == -signal.SIGKILL and watchdog.kernel_kills() > self._kernel_kills:
                error = "Out of memory: the kernel killed it with SIGKILL. Lower batch_size or parallel."
            self._result = self._result or {"state": "failed", "error": error, "cause": error}
            self._log.add(f"\nsparkml: {error}\n".encode())
        self.close()
        return [*events, {"at": time.time(), **self._result, "type": "ended", **self.key}]

    def close(self) -> None:
        self.save_log()
        self._talk.close()
        os.close(self._output)
        shutil.rmtree(self._folder, ignore_errors=True)
