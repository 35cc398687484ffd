"""Deletes the working files behind a DataFrame of predictions, once nothing can read them any more."""

from __future__ import annotations

import atexit
import gc
from contextlib import suppress
from typing import Any

from sparkml.compat.spark import PlanWatch
from sparkml.storage import Location

_kept: dict[Location, PlanWatch | None] = {}  # a folder without a watch stays until Python exits


def keep_until_exit(folder: Location) -> None:
    """Keeps working files of this process alone for as long as it runs."""
    _kept[folder] = None


def keep_for(frame: Any, folder: Location) -> None:
    """Keeps `folder` for as long as a DataFrame may be read.

    Args:
        frame: The direct result of a `mapInArrow` that reads the folder.
        folder: Working files of this process alone.
    """
    keep_until_exit(folder)
    with suppress(Exception):  # Spark Connect has no JVM to ask
        _kept[folder] = PlanWatch(frame)


def delete_unused() -> None:
    """Deletes the folders whose DataFrames are gone."""
    watched = [(folder, watch) for folder, watch in _kept.items() if watch]
    if not watched:
        return
    gc.collect()
    with suppress(Exception):  # the JVM may be gone
        watched[-1][1].collect_garbage()
    for folder, watch in watched:
        with suppress(Exception):
            if watch.is_unused():
                folder.delete()
                del _kept[folder]


@atexit.register
def _delete_all() -> None:
    for folder in _kept:
        with suppress(OSError):
            folder.delete()
