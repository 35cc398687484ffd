"""Notices a trial that is about to take its machine's memory, and with it the executor."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import psutil

from sparkml import resources


def _size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def kernel_kills() -> int:
    """How many processes the kernel has killed for memory on this machine."""
    with suppress(OSError, ValueError, IndexError):
        return int(Path("/proc/vmstat").read_text().partition("\noom_kill ")[2].split()[0])
    return 0


def _tree_memory(pid: int) -> int:
    total = 0
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        total = root.memory_info().rss
        for child in root.children(recursive=True):
            with suppress(psutil.Error):
                total += child.memory_full_info().uss  # a forked helper shares most of its pages with the trial
    return total


class Watchdog:
    """A trial may pass its slot's `share` while the machine has memory to spare. It may never pass `limit`."""

    def __init__(self, share: int, limit: int | None) -> None:
        self._share, self._limit = share, limit
        self._reserve = min(2**30, resources.memory() // 16)

    def complaint(self, pid: int) -> str | None:
        """Why this trial's process has to be killed for its memory, or None if it may go on."""
        free = resources.free_memory()
        is_machine_full = free < self._reserve
        used = _tree_memory(pid) if self._limit or is_machine_full else 0  # measuring is slow
        if self._limit and used > self._limit:
            return f"Out of memory: it used {_size(used)}, and trial_memory is {_size(self._limit)}."
        if is_machine_full and used > self._share:
            return (
                f"Out of memory: it used {_size(used)}, more than its share of {_size(self._share)}, and its machine "
                f"had {_size(free)} left. Lower batch_size or parallel, or give the executors more memory."
            )
        return None
