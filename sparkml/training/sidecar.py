"""Scores checkpoints in a process beside the training, which never waits for it until the end.

trial --fork--> keeper --fork--> evaluator. The keeper is forked before the trial has run any op, and runs none itself,
so it can always fork a new evaluator.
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
from typing import TYPE_CHECKING, Any, NoReturn

from sparkml.errors import SparkMLError
from sparkml.slots import processes

if TYPE_CHECKING:
    from sparkml.training.trial import Trial

_MOST_CRASHES = 3
Scorer = Callable[[Path], dict[str, float]]


def _evaluate(pipe: Connection, make_scorer: Callable[[], Scorer], errors: Path) -> NoReturn:
    try:
        score = make_scorer()
        while True:
            pipe.send("ready")
            pipe.send(score(pipe.recv()))
    except BaseException as error:
        traceback.print_exc()
        errors.write_text(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
    finally:
        sys.stderr.flush()
        os._exit(1)


def _keep(pipe: Connection, make_scorer: Callable[[], Scorer], errors: Path) -> NoReturn:
    try:
        processes.die_with_parent()
        while True:
            errors.write_text("")
            if not (child := os.fork()):
                processes.die_with_parent()
                _evaluate(pipe, make_scorer, errors)
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            pipe.send(SparkMLError(errors.read_text() or processes.describe_exit(code)))
            while pipe.recv() is not None:  # drops a checkpoint that the dead one never took
                pass
    finally:
        os._exit(0)


class Sidecar:
    def __init__(self, folder: Path, make_scorer: Callable[[], Scorer]) -> None:
        self._folder = folder
        folder.mkdir()
        self._pipe, theirs = Pipe()
        if not os.fork():
            _keep(theirs, make_scorer, folder / "error")
        theirs.close()
        self._changed = threading.Condition()
        self._waiting: int | None = None  # the epoch of the latest checkpoint that has not been taken
        self._is_last = False
        self._failure: BaseException | None = None
        self._thread: threading.Thread | None = None

    def submit(self, trial: Trial, epoch: int, checkpoint: Path) -> None:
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
            self._thread = threading.Thread(target=self._serve, args=(trial,), daemon=True)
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

    def _serve(self, trial: Trial) -> None:
        epoch, crashes = None, 0
        try:
            while True:
                heard: Any = self._pipe.recv()
                if isinstance(heard, SparkMLError):
                    if (crashes := crashes + 1) == _MOST_CRASHES:
                        raise SparkMLError(f"The evaluator crashed {crashes} times in a row. {heard}")
                    trial._warn(f"The evaluator crashed, and is being restarted. {heard}")
                    self._pipe.send(None)
                elif heard == "ready":
                    if (epoch := self._take(epoch)) is None:
                        return
                    self._pipe.send(self._folder / str(epoch))
                elif epoch is not None:
                    trial._report_score(epoch, heard, self._folder / str(epoch))
                    shutil.rmtree(self._folder / str(epoch))
                    epoch, crashes = None, 0
        except BaseException as error:
            self._failure = error
