"""Keeps hold of whole process trees, however their members detach."""

from __future__ import annotations

import ctypes
import gc
import os
import signal
import sys
import time
from collections.abc import Container
from contextlib import suppress

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def adopt_orphans(adopt: bool = True) -> None:
    """Descendants that lose their parent then stay this process's, where `kill_descendants` finds them."""
    _prctl(_PR_SET_CHILD_SUBREAPER, adopt)


def die_with_parent() -> None:
    """Has the kernel kill this process when its parent ends."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def offer_to_oom_killer() -> None:
    """If the kernel runs out of memory, it should take this process and not the executor."""
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")


def collect_garbage_rarely() -> None:
    """Importing TensorFlow or MLflow, and tracing a graph, make objects by the million, and few of them are garbage."""
    gc.set_threshold(50_000)


def kill_descendants(spare: Container[int] = ()) -> None:
    """Returns once they are gone, and with them their hold on any GPU."""
    me = psutil.Process()
    while victims := [each for each in me.children(recursive=True) if each.pid not in spare]:
        for victim in victims:
            with suppress(psutil.Error):
                victim.kill()
        time.sleep(0.002)
        for victim in victims:
            with suppress(ChildProcessError):
                os.waitpid(victim.pid, os.WNOHANG)


def python_command(module: str, *arguments: str) -> list[str]:
    """Calls a module's `main`. Without our path it would miss what Spark put there, such as `--py-files`."""
    start = f"import sys; sys.path[:] = {sys.path!r}; from {module} import main; main(*sys.argv[1:])"
    return [sys.executable, "-u", "-c", start, *arguments]


def describe_exit(code: int) -> str:
    """`code` is negative for a signal."""
    if code >= 0:
        return f"Its process exited with status {code} before the trainer returned."
    name = signal.Signals(-code).name if -code in signal.Signals.__members__.values() else f"signal {-code}"
    return f"Its process was killed by {name} ({signal.strsignal(-code)})."
