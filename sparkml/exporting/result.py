"""`Export`, which is what `export` returns."""

from __future__ import annotations

from sparkml.exporting.record import ExportRecord
from sparkml.handles import Handle
from sparkml.storage import Location


class Export(Handle[ExportRecord]):
    """An exported model, and how it did when it was loaded again.

    Attributes:
        path: The folder of its files. With `versioned`, that is the folder of its version.
        format: As it was asked for.
        images: How many images it was compared with the original on.
        agreement: The share of those on which it gives the original's answer.
        largest_difference: The most by which any of its probabilities, or numbers, differs from the original's.
        size: Of its files, in bytes.
        latency_ms: The median time that one image takes, on this machine's CPU.

    Example:
        >>> shipped = sparkml.export("runs/flowers", "phone", format="litert", quantize="int8")
        >>> shipped.agreement, shipped.size
    """

    def __init__(self, folder: Location, record: ExportRecord) -> None:
        super().__init__(record)
        self.path: str = str(folder)
        self.format: str = record.recipe.format
        self.images: int = record.comparison.images
        self.agreement: float = record.comparison.agreement
        self.largest_difference: float = record.comparison.largest_difference
        self.size: int = record.size
        self.latency_ms: float = record.comparison.latency_ms

    def __repr__(self) -> str:
        return (
            f"Export({self.path!r}, {self.format}, agreement={self.agreement:.4g}, size={self.size:,}, "
            f"latency_ms={self.latency_ms:.3g})"
        )
