"""Progress, redrawn in place on a terminal and written as plain lines anywhere else."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from sparkml.messages import log

_REDRAW_SECONDS = 0.25
_LINE_SECONDS = 15.0


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def bar(title: str, done: float, total: float, detail: str) -> RenderableType:
    row = Table.grid(padding=(0, 1))
    row.add_row(Text(title, "bold"), ProgressBar(max(total, 1), done, width=24), Text(detail))
    return row


Show = Callable[[Callable[[], RenderableType], Callable[[], str]], None]


@contextmanager
def display() -> Iterator[Show]:
    """Gives `show(picture, line)`, which may be called as often as is convenient."""
    on_terminal = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
    live = Live(console=Console(stderr=True, force_jupyter=False), auto_refresh=False, transient=True)
    due = time.monotonic() + (0 if on_terminal else _LINE_SECONDS)

    def show(picture: Callable[[], RenderableType], line: Callable[[], str]) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + (_REDRAW_SECONDS if on_terminal else _LINE_SECONDS)
            if on_terminal:
                live.update(picture(), refresh=True)
            else:
                log.info(line())

    if on_terminal:
        with live:
            yield show
    else:
        yield show


@contextmanager
def counting(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the number of things done so far."""
    started = time.monotonic()

    def detail(done: int) -> str:
        rate = done / max(time.monotonic() - started, 1e-9)
        return f"{done:,} of {total:,}" + (f", {rate:,.0f}/s, {duration((total - done) / rate)} left" if done else "")

    with display() as show:
        yield lambda done: show(lambda: bar(title, done, total, detail(done)), lambda: f"{title}: {detail(done)}")
