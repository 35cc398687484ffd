"""A search on a thread of its own, so that a notebook stays free."""

from __future__ import annotations

import atexit
import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sparkml import pages
from sparkml.dataset.dataset import Dataset
from sparkml.errors import SparkMLError, UsageError
from sparkml.handles import inside
from sparkml.logs import quietly
from sparkml.reports import search_page
from sparkml.spark.session import Session
from sparkml.storage import PathLike
from sparkml.training.trial import Trial
from sparkml.tuning.call import SearchCall
from sparkml.tuning.options import TuneOptions
from sparkml.tuning.result import SearchResult, open_search
from sparkml.tuning.tune import tune


class RunningSearch:
    """A search on another thread. `tune_in_background` returns one.

    Example:
        >>> if not running.done:
        ...     running.stop()
    """

    def __init__(self, call: SearchCall) -> None:
        self._call = call
        self._outcome: SearchResult | BaseException | None = None
        self._ended = threading.Event()
        threading.Thread(target=self._run, name="sparkml-search", daemon=True).start()
        atexit.register(self._stop_quietly)

    def _run(self) -> None:
        try:
            with quietly():
                self._outcome = self._call.run()
        except BaseException as error:
            self._outcome = error
        finally:
            self._ended.set()
            self._call.opened.set()

    def _stop_quietly(self) -> None:
        self._call.interrupt.set()
        self._ended.wait()

    @property
    def done(self) -> bool:
        """Whether the search has ended, in any way."""
        return self._ended.is_set()

    def now(self) -> SearchResult:
        """Looks at the search without waiting for it.

        Returns:
            The search as it stands.

        Raises:
            SparkMLError: If the search has failed.

        Example:
            >>> running.now().trials
        """
        self._call.opened.wait()
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome if isinstance(self._outcome, SearchResult) else open_search(self._call.folder)

    def wait(self, timeout: float | None = None) -> SearchResult:
        """Waits for the search to end. Interrupting this leaves it running.

        Args:
            timeout: The most seconds to wait.

        Returns:
            The search.

        Raises:
            TimeoutError: If it is still running after `timeout`. It goes on.
            SparkMLError: If the search has failed.

        Example:
            >>> best = running.wait().best
        """
        if not self._ended.wait(timeout):
            raise TimeoutError(f"{self._call.folder} is still running after {timeout:g} s.")
        return self.now()

    def watch(self) -> SearchResult:
        """Waits for the search to end, and shows its progress meanwhile. Interrupting this leaves it running.

        Returns:
            The search.

        Example:
            >>> result = running.watch()
        """
        self._call.opened.wait()
        with self._call.displayed() as show:
            while not self._ended.wait(0.5):
                with suppress(SparkMLError):
                    show(inside(self.now()).state)
            show(inside(self.now()).state, last=True)
        return self.now()

    def stop(self) -> SearchResult:
        """Stops the search as Ctrl-C would. The same call resumes it.

        Returns:
            The search as it stands.

        Example:
            >>> running.stop()
        """
        self._stop_quietly()
        return self.now()

    def __repr__(self) -> str:
        return f"RunningSearch({str(self._call.folder)!r}, done={self.done})"

    def _repr_html_(self) -> str:
        search = inside(self.now())
        return pages.framed(search_page.report(search.folder, search.state))


def tune_in_background(
    trainer: Callable[[Trial], Any], data: Dataset | PathLike | None = None, **options: Any
) -> RunningSearch:
    """Starts a search on another thread, so that a notebook stays free.

    Args:
        trainer: As for `tune`.
        data: As for `tune`.
        **options: The options of `tune`.

    Returns:
        A handle with which to watch, wait for or stop the search.

    Raises:
        SparkMLError: If an option is bad. Later errors are raised by the handle.

    Example:
        >>> running = sparkml.tune_in_background(trainer, data, output="runs/a", metric="val_loss", mode="min")
        >>> result = running.watch()
    """
    try:
        inspect.signature(tune).bind(trainer, data, **options)
    except TypeError as error:
        raise UsageError(f"tune_in_background takes the arguments of tune: {error}.") from None
    call = SearchCall(TuneOptions.check({"trainer": trainer, "data": data, **options}))
    call.spark = Session(call.spark).spark  # the active session belongs to this thread
    return RunningSearch(call)
