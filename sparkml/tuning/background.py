"""A search on a thread of its own, so that a notebook stays free."""

from __future__ import annotations

import atexit
import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sparkml.dataset.dataset import Dataset
from sparkml.errors import SparkMLError, UsageError
from sparkml.logs import quietly
from sparkml.spark.session import Session
from sparkml.storage import PathLike
from sparkml.training.trial import Trial
from sparkml.tuning.call import SearchCall
from sparkml.tuning.result import SearchResult, open_search
from sparkml.tuning.tune import tune


class RunningSearch:
    """What `tune_in_background` returns."""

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
        return self._ended.is_set()

    def now(self) -> SearchResult:
        """The search as it stands. Raises what the search raised, if it has failed."""
        self._call.opened.wait()
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome if isinstance(self._outcome, SearchResult) else open_search(self._call.folder)

    def wait(self, timeout: float | None = None) -> SearchResult:
        """Returns once the search has ended. Interrupting this, or passing `timeout`, leaves it running."""
        if not self._ended.wait(timeout):
            raise TimeoutError(f"{self._call.folder} is still running after {timeout:g} s.")
        return self.now()

    def watch(self) -> SearchResult:
        """`wait`, with the live display."""
        self._call.opened.wait()
        with self._call.displayed() as show:
            while not self._ended.wait(0.5):
                with suppress(SparkMLError):
                    show(self.now()._state)
            show(self.now()._state, last=True)
        return self.now()

    def stop(self) -> SearchResult:
        """Stops as Ctrl-C would. The same call resumes the search."""
        self._stop_quietly()
        return self.now()

    def __repr__(self) -> str:
        return f"RunningSearch({str(self._call.folder)!r}, done={self.done})"

    def _repr_html_(self) -> str:
        return self.now()._repr_html_()


def tune_in_background(
    trainer: Callable[[Trial], Any], data: Dataset | PathLike | None = None, **options: Any
) -> RunningSearch:
    """Takes the arguments of `tune`, checks them, and returns while the search runs."""
    try:
        arguments = inspect.signature(tune).bind(trainer, data, **options)
    except TypeError as error:
        raise UsageError(f"tune_in_background takes the arguments of tune: {error}.") from None
    arguments.apply_defaults()
    call = SearchCall(arguments.arguments)
    call.spark = Session(call.spark).spark  # the active session belongs to this thread
    return RunningSearch(call)
