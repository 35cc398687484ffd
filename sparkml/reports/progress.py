"""Progress, redrawn in place on a terminal and written as plain lines anywhere else."""

from __future__ import annotations

import html
import importlib
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from sparkml.logs import is_talking, log

_REDRAW_SECONDS = 0.25
_NOTEBOOK_SECONDS = 1.0
_LINE_SECONDS = 15.0


def duration(seconds: float) -> str:
    """A length of time for people to read, such as `3 min 20 s`."""
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def bar(title: str, done: float, total: float, detail: str) -> RenderableType:
    """A progress bar, with its title before it and `detail` after it."""
    row = Table.grid(padding=(0, 1))
    row.add_row(Text(title, "bold"), ProgressBar(max(total, 1), done, width=24), Text(detail))
    return row


def _notebook() -> Any:
    """IPython's display module, inside a kernel."""
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    return importlib.import_module("IPython.display") if hasattr(shell, "kernel") else None


class Display:
    """`show` may be called as often as is convenient. Only the form that is due is made."""

    def __init__(self) -> None:
        self._notebook = _notebook() if is_talking() else None
        self._handle: Any = None
        self._live = None
        if sys.stderr.isatty() and is_talking() and not self._notebook:
            self._live = Live(console=Console(stderr=True, force_jupyter=False), auto_refresh=False, transient=True)
        self._every = _NOTEBOOK_SECONDS if self._notebook else _LINE_SECONDS
        if self._live:
            self._every = _REDRAW_SECONDS
        self._due = time.monotonic() + (0 if self._live else self._every)

    def __enter__(self) -> Display:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._live.stop()

    @property
    def is_in_notebook(self) -> bool:
        """Whether it draws into a notebook's cell."""
        return self._notebook is not None

    @property
    def has_drawn_in_notebook(self) -> bool:
        """Whether there is a picture that will stay, and so should be brought up to date at the end."""
        return self._handle is not None

    def show(
        self,
        picture: Callable[[], RenderableType],
        line: Callable[[], str],
        page: Callable[[], str],
        last: bool = False,
    ) -> None:
        """What is shown `last` stays in a notebook."""
        now = time.monotonic()
        if now < self._due and not (last and self._notebook):
            return
        if self._live:
            self._live.update(picture(), refresh=True)
        elif self._notebook:
            drawn = {"text/html": page(), "text/plain": line()}
            if self._handle is None:
                self._handle = self._notebook.display(drawn, raw=True, display_id=True)
            else:
                self._handle.update(drawn, raw=True)
        else:
            log.info(line())
        self._due = time.monotonic() + max(self._every, 20 * (time.monotonic() - now))


@contextmanager
def counting(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the number of things done so far."""
    started = time.monotonic()

    def detail(done: int) -> str:
        rate = done / max(time.monotonic() - started, 1e-9)
        return f"{done:,} of {total:,}" + (f", {rate:,.0f}/s, {duration((total - done) / rate)} left" if done else "")

    def show(done: int, last: bool = False) -> None:
        line = f"{title}: {detail(done)}"
        page = f'<progress max="{total}" value="{done}"></progress> {html.escape(line)}'
        shown.show(lambda: bar(title, done, total, detail(done)), lambda: line, lambda: page, last)

    with Display() as shown:
        yield show
        if shown.has_drawn_in_notebook:
            show(total, last=True)
