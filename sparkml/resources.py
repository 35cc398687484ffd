"""The cores and memory that this process may use: the machine's, its container's, or its slot's."""

import math
import os
import re
import tempfile
from pathlib import Path

import psutil

from sparkml.errors import UsageError

# Set in every trial's process, so that code which was handed no budget still keeps to its slot's.
CORES_VARIABLE = "SPARKML_SLOT_CORES"
MEMORY_VARIABLE = "SPARKML_SLOT_MEMORY"

INPUT_CORES_VARIABLE, INPUT_MEMORY_VARIABLE = "SPARKML_INPUT_CORES", "SPARKML_INPUT_MEMORY"
CACHE_VARIABLE = "SPARKML_CACHE_DIR"

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_CGROUP = Path("/sys/fs/cgroup")


def read_size(size: object, what: str, least: int = 0) -> int:
    """The bytes in a size such as "8g", as Spark writes them. `what` names it in the error for one below `least`."""
    # pydantic's ByteSize takes "8g" as 8,000,000,000, and humanfriendly takes "5 minutes" as 5 MiB.
    found = re.fullmatch(r"(\d{1,30}(?:\.\d+)?)\s*([kmgt]?)(?:i?b)?", str(size).strip().lower())
    count = int(float(found[1]) * _UNITS[found[2]]) if found else -1
    if count < least:
        raise UsageError(f'{what} should be a size such as "512m" or "8g", but is {size!r}.')
    return count


def cache_folder() -> Path:
    """Where this machine keeps its copies of remote files."""
    return Path(os.environ.get(CACHE_VARIABLE) or Path(tempfile.gettempdir(), f"sparkml-cache-{os.getuid()}"))


def cache_limit() -> int:
    """The most bytes that are kept in `cache_folder`."""
    return read_size(os.environ.get("SPARKML_CACHE_SIZE", "50g"), "SPARKML_CACHE_SIZE")


def _cgroup_numbers(*names: str) -> list[int]:
    """The numbers in these control files. Empty where one is absent or sets no limit."""
    try:
        numbers = [int(word) for name in names for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []


def cores() -> int:
    """The cores that this process may use: its slot's, or else those that its machine or container allows."""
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


def input_cores() -> int:
    """The budget of a tf.data pipeline."""
    return int(os.environ.get(INPUT_CORES_VARIABLE) or cores())


def input_memory() -> int:
    """The bytes that a tf.data pipeline may plan on."""
    return int(os.environ.get(INPUT_MEMORY_VARIABLE) or memory() // 8)
