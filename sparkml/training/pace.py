"""How fast a trial trains, and how much of its time it spends waiting for input."""

from __future__ import annotations

from sparkml.slots.messages import Metrics

_STARVED_SHARE = 0.4
_STARVED_SECONDS = 2.0  # in epochs of a tenth of a second, the share alone is noise


class Pace:
    """Adds up the timings of an attempt's epochs."""

    def __init__(self) -> None:
        self._latest: Metrics = {}
        self._is_warm = False  # the first epoch also traces the model and fills the caches, so it does not count
        self._trained_seconds = 0.0
        self._waited_seconds = 0.0

    def note(self, examples: float, seconds: float, waited: float) -> None:
        """Takes in an epoch that trained on `examples` in `seconds`, of which it `waited` some for its batches."""
        if not examples or seconds <= 0:
            return
        self._latest = {
            "examples_per_second": round(float(examples / seconds), 1),
            "input_wait_share": round(min(1.0, float(waited / seconds)), 3),
        }
        if self._is_warm:
            self._trained_seconds += seconds
            self._waited_seconds += waited
        self._is_warm = True

    @property
    def is_starved(self) -> bool:
        """Whether faster input would be worth the user's trouble."""
        return self._waited_seconds > max(_STARVED_SECONDS, _STARVED_SHARE * self._trained_seconds)

    def take(self) -> Metrics:
        """The latest epoch's figures, for its report. They are given once."""
        latest, self._latest = self._latest, {}
        return latest
