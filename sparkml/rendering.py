"""How the values in an image file become 8-bit pixels. A dataset stores this, and so does each model trained on it."""

from __future__ import annotations

from dataclasses import dataclass

Range = tuple[float, float]  # the values that become black and white


@dataclass(frozen=True)
class Rendering:
    """Datasets and models of the first release have None in place of this, and get the pixels that it gave.

    Attributes:
        pixel_range: For images of more than 8 bits. It is None if the dataset has none.
        is_range_given: Whether the user chose that. It then also takes the place of a DICOM file's own window.
        bands: The one or three bands that are shown, counted from 0, if the user chose them.
        deep_transform: Whether the transform is given such an image's own values. Otherwise it gets 8 bits.
    """

    pixel_range: Range | None = None
    is_range_given: bool = False
    bands: tuple[int, ...] | None = None
    deep_transform: bool = True

    @property
    def range_text(self) -> str:
        """The range in words, such as "0 to 4,095"."""
        return " to ".join(f"{end:,.7g}" for end in self.pixel_range or (0, 255))
