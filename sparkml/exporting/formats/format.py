"""The seam between a format of export and the code that makes and checks one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sparkml.card import Card
from sparkml.errors import SparkMLError
from sparkml.exporting.graph import Graph
from sparkml.labels import label_kind
from sparkml.labels.kind import Answers
from sparkml.labels.outputs import Scale

LABELS = "labels.txt"


class Format(ABC):
    """One export, in a local folder.

    Args:
        folder: The folder.
        card: That of the original.
    """

    def __init__(self, folder: Path, card: Card) -> None:
        self.folder, self.card = folder, card
        self.kind = label_kind(card.label_kind)

    @abstractmethod
    def write(self, graph: Graph, calibration: list[np.ndarray] | None) -> None:
        """Writes its files. With images for `calibration`, it is quantized."""

    @abstractmethod
    def load(self) -> Callable[[Any], Answers]:
        """Opens the files as their user would. The result answers for one of the things that `inputs_from` gives."""

    def inputs_from(self, pictures: list[np.ndarray]) -> Sequence[np.ndarray | bytes]:
        """What it is checked on: pixels of the model's shape, or image files."""
        return pictures

    def answers(self, output: np.ndarray) -> Answers:
        """Reads an output of the form that `LabelKind.exported` gives."""
        return self.kind.answers(output, self.card.classes, lambda: Scale.PROBABILITIES)

    def write_labels(self) -> None:
        """A class on each line, for a format whose outputs have no names."""
        for name in self.card.classes:
            if name.splitlines() != [name]:
                raise SparkMLError(
                    f"The class {name!r} has a line break, so it cannot be a line of {LABELS}. Rename it, or export "
                    "as savedmodel."
                )
        if self.card.classes:
            (self.folder / LABELS).write_bytes("".join(f"{name}\n" for name in self.card.classes).encode())
