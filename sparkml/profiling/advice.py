"""From the pace of each setting to its gain. A machine's speed drifts, so one good timing proves little."""

from __future__ import annotations

import math
from collections import defaultdict
from statistics import fmean
from typing import Any

from sparkml.profiling.probe import AGAIN, AS_GIVEN

WORTH_CHANGING = 1.1


class Paces:
    """Examples a second, for each time that a setting was measured."""

    def __init__(self) -> None:
        self._rates: dict[str, list[float]] = defaultdict(list)
        self.notes: dict[str, str] = {}
        self.references: dict[str, str] = {}  # for a setting that is not to be compared with the run as given

    def add(self, setting: str, rate: float) -> None:
        """Notes one measurement of a setting, in examples per second."""
        self._rates[AS_GIVEN if setting == AGAIN else setting].append(rate)

    def discard(self, setting: str) -> None:
        """For one that failed when it was tried again. A gain against a yardstick that failed is unconfirmed too."""
        for each in (setting, *(name for name, yardstick in self.references.items() if yardstick == setting)):
            self._rates.pop(each, None)

    def _rate(self, setting: str) -> float:
        is_yardstick = setting == AS_GIVEN or setting in self.references.values()
        return (fmean if is_yardstick else min)(self._rates.get(setting, [math.inf]))

    def _gain(self, setting: str) -> float:
        return self._rate(setting) / self._rate(self.references.get(setting, AS_GIVEN))

    @property
    def _tried(self) -> list[str]:
        return [setting for setting in self._rates if setting not in self.references.values()]

    def to_confirm(self) -> set[str]:
        """The settings that seem to gain, and what each is compared with."""
        winners = {setting for setting in self._tried if self._gain(setting) >= WORTH_CHANGING}
        return winners | {self.references.get(setting, AGAIN) for setting in winners}

    def noise(self) -> float:
        """The largest ratio between runs of the trainer as given."""
        usual = self._rates[AS_GIVEN]
        return max(usual) / min(usual)

    def rows(self) -> list[dict[str, Any]]:
        """A row of the advice table for each setting that was tried."""
        return [
            {
                "setting": each,
                "examples_per_second": self._rate(each),
                "gain": self._gain(each),
                "note": self.notes.get(each),
            }
            for each in self._tried
        ]
