"""Scores checkpoints in a process beside the training, which never waits for it until the end.

TensorFlow cannot fork once it has run an op. So a trial first forks a supervisor, which runs no op itself. The
supervisor forks the evaluator, and forks it again if it crashes.
"""

from __future__ import annotations

import os
import shutil
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from sparkml.errors import SparkMLError
from sparkml.slots import processes

if TYPE_CHECKING:
    from sparkml.training.runtime import TrialRuntime

_MOST_CRASHES = 3
Scorer = Callable[[Path], dict[str, float]]


class _Idle:
    """What the evaluator sends when it can take a checkpoint. It answers one with its metrics."""


def _evaluate(pipe: Connection, make_scorer: Callable[[], Scorer], errors: Path) -> NoReturn:
    try:
        score = make_scorer()
        while True:
            pipe.send(_Idle())
            pipe.send(score(pipe.recv()))
    except BaseException as error:
        traceback.print_exc()
        errors.write_text(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
    finally:
        sys.stderr.flush()
        os._exit(1)


def _supervise(pipe: Connection, make_scorer: Callable[[], Scorer], errors: Path) -> NoReturn:
    try:
        processes.die_with_parent()
        while True:
            errors.write_text("")
            child = os.fork()
            if child == 0:
                processes.die_with_parent()
                _evaluate(pipe, make_scorer, errors)
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            pipe.send(SparkMLError(errors.read_text() or processes.describe_exit(code)))
            while pipe.recv() is not None:  # drops a checkpoint that the dead one never took
                pass
    finally:
        os._exit(0)


class Sidecar:
    """The trial's handle on its evaluator. Making one forks the supervisor.

    Args:
        folder: A new local folder, for copies of the checkpoints.
        make_scorer: Runs in the evaluator, and gives a function from a checkpoint to its metrics.
    """

    def __init__(self, folder: Path, make_scorer: Callable[[], Scorer]) -> None:
        self._folder = folder
        folder.mkdir()
        self._pipe, theirs = Pipe()
        if not os.fork():
            _supervise(theirs, make_scorer, folder / "error")
        theirs.close()
        self._changed = threading.Condition()
        self._waiting: int | None = None  # the epoch of the latest checkpoint that has not been taken
        self._is_last = False
        self._failure: BaseException | None = None
        self._thread: threading.Thread | None = None

    def submit(self, runtime: TrialRuntime, epoch: int, checkpoint: Path) -> None:
        """The evaluator hears of a checkpoint only once its own copy is whole."""
        if self._failure:
            raise self._failure
        shutil.copytree(checkpoint, self._folder / str(epoch))
        with self._changed:
            skipped, self._waiting = self._waiting, epoch
            self._changed.notify()
        if skipped is not None:
            shutil.rmtree(self._folder / str(skipped))
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, args=(runtime,), daemon=True)
            self._thread.start()

    def finish(self) -> None:
        """Waits for the last checkpoint's score."""
        with self._changed:
            self._is_last = True
            self._changed.notify()
        if self._thread:
            self._thread.join()
        if self._failure:
            raise self._failure

    def _take(self, unscored: int | None) -> int | None:
        with self._changed:
            self._changed.wait_for(lambda: (self._waiting, unscored) != (None, None) or self._is_last)
            epoch, self._waiting = self._waiting, None
        return unscored if epoch is None else epoch

    def _serve(self, runtime: TrialRuntime) -> None:
        epoch, crashes = None, 0
        try:
            while True:
                heard: _Idle | dict[str, float] | SparkMLError = self._pipe.recv()
                if isinstance(heard, SparkMLError):
                    crashes += 1
                    if crashes == _MOST_CRASHES:
                        raise SparkMLError(f"The evaluator crashed {crashes} times in a row. {heard}")
                    runtime.warn(f"The evaluator crashed, and is being restarted. {heard}")
                    self._pipe.send(None)
                elif isinstance(heard, _Idle):
                    epoch = self._take(epoch)
                    if epoch is None:
                        return
                    self._pipe.send(self._folder / str(epoch))
                elif epoch is not None:
                    runtime.report_score(epoch, heard, self._folder / str(epoch))
                    shutil.rmtree(self._folder / str(epoch))
                    epoch, crashes = None, 0
        except BaseException as error:
            self._failure = error
