"""Orders and events between the driver and its slots: numbered JSON files in a folder that both can reach."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from sparkml.storage import Local, Location

FOLDER = ".mailbox"
Message = dict[str, Any]


def events_folder(mailbox: Location) -> Location:
    """One folder for all slots, so that the driver needs one listing."""
    return mailbox / "events"


def orders_folder(mailbox: Location, slot: str) -> Location:
    return mailbox / "orders" / slot


class Outbox:
    def __init__(self, folder: Location, sender: str) -> None:
        self._folder, self._sender = folder, sender
        self._sent = 0
        self.pending: list[Message] = []

    def flush(self) -> None:
        (self._folder / f"{self._sender}.{self._sent:09}.json").write_json(self.pending)
        self._sent += 1
        self.pending = []


class Inbox:
    """Gives each sender's batches once, in order. It polls by listing, because NFS remembers missing names."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._expected: dict[str, int] = defaultdict(int)
        self._taken: list[str] = []

    def take(self) -> Iterator[tuple[str, list[Message]]]:
        for name in self._folder.names():
            sender, _, number = name.removesuffix(".json").rpartition(".")
            # A listing can show a file before the one that was written ahead of it.
            if name.endswith(".json") and int(number) == self._expected[sender]:
                batch = (self._folder / name).read_json()
                self._expected[sender] += 1
                self._taken.append(name)
                yield sender, batch

    def clear(self) -> None:
        """Deletes what has been taken."""
        while self._taken:
            (self._folder / self._taken.pop()).delete_file()


class Pace:
    """How long to sleep between polls: briefly when an answer is due, and longer the longer nothing happens.

    Each poll of a remote store is a request that is paid for, so those are kept far apart.
    """

    def __init__(self, mailbox: Location, *, driver: bool = False) -> None:
        self._near = near = isinstance(mailbox, Local)
        self._shortest = 0.001 if near else 0.7
        self._longest = (0.01 if driver else 0.1) if near else 5.0
        self.heartbeat = 1.0 if near else 10.0
        self.verdict_wait = 2.0 if near else 6.0
        self._stirred = time.monotonic()

    def stir(self) -> None:
        self._stirred = time.monotonic()

    def calm(self) -> None:
        self._stirred = -math.inf

    def pause(self) -> float:
        return min(self._longest, max(self._shortest, (time.monotonic() - self._stirred) / 8))

    def driver_pause(self, slots: int) -> float:
        """One listing serves all slots, so the more there are, the more often it pays."""
        return self.pause() if self._near else min(1.5, max(0.1, 3 / max(slots, 1)))
