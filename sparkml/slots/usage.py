"""What a trial's process uses of its cores, its memory and its cards, as seen from its slot."""

from __future__ import annotations

import re
import statistics
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

from sparkml.slots import gpus

_SAMPLE_SECONDS = 1.0


def peak_memory(pid: int) -> dict[str, float]:
    """Empty where the process has ended, or outside Linux."""
    with suppress(OSError):
        if peak := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return {"peak_memory_megabytes": round(int(peak[1]) / 1024, 1)}
    return {}


class Meter:
    """Measures how much of the CPU, the memory and these cards a trial's process uses."""

    def __init__(self, pid: int, cards: list[str]) -> None:
        self._pid, self._cards = pid, cards
        self._since, self._spent = time.monotonic(), 0.0
        self._sample_at = self._since + _SAMPLE_SECONDS
        self._samples: dict[str, list[float]] = defaultdict(list)

    def sample(self) -> None:
        """A card only says how busy it is just now, so it is asked every second."""
        if self._cards and time.monotonic() > self._sample_at:
            self._sample_at = time.monotonic() + _SAMPLE_SECONDS
            for index, (busy, megabytes) in enumerate(gpus.readings(self._cards)):
                self._samples[f"gpu_{index}_utilization_percentage"].append(busy)
                self._samples[f"gpu_{index}_memory_usage_megabytes"].append(megabytes)

    def take(self) -> dict[str, float]:
        """The use since the last call. 100% of CPU is one core."""
        usage = {name: statistics.fmean(values) for name, values in self._samples.items()}
        self._samples.clear()
        with suppress(psutil.Error, OSError):  # it has just ended
            process, now = psutil.Process(self._pid), time.monotonic()
            spent, memory = sum(process.cpu_times()[:4]), process.memory_info().rss / 2**20
            if now - self._since > 0.2:  # the kernel counts in hundredths of a second
                usage["cpu_utilization_percentage"] = 100 * (spent - self._spent) / (now - self._since)
                self._since, self._spent = now, spent
            if memory:
                usage["memory_megabytes"] = memory
        return {name: round(value, 1) for name, value in usage.items()} | peak_memory(self._pid)
