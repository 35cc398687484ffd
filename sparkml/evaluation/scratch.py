"""Deletes the working files behind a DataFrame of predictions, once nothing can read them any more.

Python cannot tell when that is: `predict(...).select(...)` keeps no reference to the first DataFrame. In the JVM,
though, every plan that comes from it holds the same function object. So a weak reference to that object tells.
"""

from __future__ import annotations

import atexit
import gc
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sparkml.storage import Location


@dataclass
class _Held:
    folder: Location
    jvm: Any = None  # both are None under Spark Connect, where the files stay until Python exits
    weak_reference: Any = None


_held: list[_Held] = []


def keep_for(frame: Any, folder: Location) -> None:
    """Keeps `folder` for as long as a DataFrame may be read.

    Args:
        frame: The direct result of a `mapInArrow` that reads the folder.
        folder: Working files of this process alone.
    """
    _held.append(held := _Held(folder))
    with suppress(Exception):
        jvm, function = frame.sparkSession._jvm, frame._jdf.queryExecution().logical().functionExpr().func()
        held.jvm, held.weak_reference = jvm, jvm.java.util.WeakHashMap()
        # Asking a plain WeakReference would hand the object to Python, and so keep it alive.
        held.weak_reference.put(function, True)


def delete_unused() -> None:
    """Deletes the folders whose DataFrames are gone."""
    watched = [held for held in _held if held.weak_reference is not None]
    if not watched:
        return
    gc.collect()
    for held in watched:
        with suppress(Exception):  # the JVM may be gone. The folder then goes when Python exits.
            if held is watched[0]:
                held.jvm.java.lang.System.gc()
            if held.weak_reference.isEmpty():
                held.folder.delete()
                _held.remove(held)


@atexit.register
def _delete_all() -> None:
    for held in _held:
        with suppress(OSError):
            held.folder.delete()
