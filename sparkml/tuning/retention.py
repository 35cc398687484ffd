"""Deletes the checkpoints that neither a resume nor the best few trials need."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from sparkml.search.state import SearchState, TrialState, trial_folder
from sparkml.storage import Location

BEST_FEW = 3


class Retention:
    """Changes are noted as they are decided, and acted on by `sweep` once the journal has them."""

    def __init__(self, folder: Location, state: SearchState, lent: Callable[[], set[tuple[int, int]]]) -> None:
        """`lent` gives the trial and epoch of each checkpoint that other trials use, or may."""
        self._folder, self._state, self._find_lent = folder, state, lent
        self._lent: set[tuple[int, int]] = set()
        self._leaders = state.ranked()[:BEST_FEW]
        self._touched = {trial for trial in state.everything if trial.checkpoints}
        self._deleted: set[str] = set()
        self._worker = ThreadPoolExecutor(1, "sparkml-retention")  # deleting can be slow, and nothing waits for it

    def note(self, trial: TrialState) -> None:
        self._touched.add(trial)
        if trial.is_usable and trial.repeats is None and trial not in self._leaders:
            self._touched.update(self._leaders)
            self._leaders = sorted([*self._leaders, trial], key=lambda each: (each.loss, each.number))[:BEST_FEW]

    def _needed(self, trial: TrialState) -> set[str]:
        epochs: set[int | None] = {epoch for number, epoch in self._lent if number == trial.number}
        if not trial.is_final or trial in self._leaders:
            epochs |= {max(trial.checkpoints, default=None), trial.best_checkpoint_epoch()}
        return {path for epoch, path in trial.checkpoints.items() if epoch in epochs}

    def sweep(self) -> None:
        if not self._touched:
            return
        before, self._lent = self._lent, self._find_lent()
        self._touched.update(self._state.get(number) for number, _ in before - self._lent)
        for trial in self._touched:
            needed = self._needed(trial)
            if trial.is_final and (trial.checkpoints or not trial.is_usable):
                # By listing, since a killed attempt may have stored a checkpoint that it never reported.
                self._worker.submit(self._keep_only, self._folder / trial_folder(trial.number) / "checkpoints", needed)
            elif spare := set(trial.checkpoints.values()) - needed - self._deleted:
                self._deleted |= spare
                self._worker.submit(self._delete, [self._folder / path for path in spare])
        self._touched = set()

    def _keep_only(self, folder: Location, needed: set[str]) -> None:
        kept = {path.rpartition("/")[2] for path in needed}
        self._delete([folder / name for name in folder.names() if name not in kept] if kept else [folder])

    @staticmethod
    def _delete(paths: list[Location]) -> None:
        for path in paths:
            with suppress(OSError):
                path.delete()

    def close(self) -> None:
        self._worker.shutdown()
