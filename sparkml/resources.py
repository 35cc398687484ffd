"""The cores and memory that this process may use: the machine's, its container's, or its slot's."""

import math
import os
from pathlib import Path

import psutil

# Set in every trial's process, so that code which was handed no budget still keeps to its slot's.
CORES_VARIABLE = "SPARKML_SLOT_CORES"
MEMORY_VARIABLE = "SPARKML_SLOT_MEMORY"

_CGROUP = Path("/sys/fs/cgroup")


def _cgroup_numbers(*names: str) -> list[int]:
    """The numbers in these control files. Empty where one is absent or sets no limit."""
    try:
        numbers = [int(word) for name in names for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []


def cores() -> int:
    if CORES_VARIABLE in os.environ:
        return int(os.environ[CORES_VARIABLE])
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _cgroup_numbers("cpu.max") or _cgroup_numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(count, math.ceil(quota[0] / quota[1])) if quota else count


def memory() -> int:
    """In bytes."""
    if MEMORY_VARIABLE in os.environ:
        return int(os.environ[MEMORY_VARIABLE])
    limit = _cgroup_numbers("memory.max") or _cgroup_numbers("memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *limit])


def free_memory() -> int:
    """In bytes: what can still be taken before the kernel starts to kill, on the machine or in its container."""
    free = psutil.virtual_memory().available
    for limit, usage, statistics in (
        ("memory.max", "memory.current", "memory.stat"),
        ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
    ):
        if numbers := _cgroup_numbers(limit, usage):
            counts = dict(line.split() for line in (_CGROUP / statistics).read_text().splitlines())
            cache = sum(int(counts.get(name, 0)) for name in ("inactive_file", "active_file"))
            free = min(free, numbers[0] - numbers[1] + cache)
    return free
