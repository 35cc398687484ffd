"""An image's own values, at any depth."""

from __future__ import annotations

import io
from enum import IntFlag, auto
from typing import NamedTuple

import numpy as np

from sparkml.logs import plural
from sparkml.preprocess.formats import SAMPLES_MAGIC
from sparkml.preprocess.images import BadImage, Picture
from sparkml.rendering import Range

_NO_DATA = (-9999, -32768)  # what maps hold where nothing was measured, often without saying so
_LARGEST_VALUE = 1e30  # and so is the largest or the least float
_MOSTLY_CLIPPED = 0.5


class Trait(IntFlag):
    """What the user may have to be told about an image."""

    NONE = 0
    DEEP = auto()  # it has more than 8 bits
    CLIPPED = auto()  # most of its values are outside the range
    MORE_BANDS = auto()  # it has bands that are not shown
    FALSE_ALPHA = auto()  # one of those is marked as transparency
    MORE_PAGES = auto()  # it has further pages, which may be bands
    LOST_COLOUR = auto()


class Samples(NamedTuple):
    """The bands of an image that are to be shown.

    Attributes:
        values: Height by width by 1 or 3, of any type. NaN stands for no data.
        opacity: Height by width by 1, from 0 to 1, if parts of it are transparent.
        window: The range that the file itself asks for.
        is_inverted: Whether larger values are darker.
        orientation: As in EXIF.
        profile: Its ICC profile.
        traits: What was noticed while reading it.
    """

    values: np.ndarray
    opacity: np.ndarray | None = None
    window: Range | None = None
    is_inverted: bool = False
    orientation: int = 1
    profile: bytes | None = None
    traits: Trait = Trait.NONE

    @property
    def own_range(self) -> Range | None:
        """The range that it gets whatever the dataset's is."""
        return (0, 255) if self.values.dtype == np.uint8 else self.window

    def shown(self, pixel_range: Range) -> tuple[Picture, Trait]:
        """The image in 8 bits, with anything transparent laid onto white, and all its traits."""
        values, traits = self.values, self.traits
        if values.dtype != np.uint8:
            traits |= Trait.DEEP
            outside = (values < pixel_range[0]) | (values > pixel_range[1])
            if self.window is None and np.count_nonzero(outside) > _MOSTLY_CLIPPED * values.size:
                traits |= Trait.CLIPPED
            values = scaled(values, pixel_range)
        if self.is_inverted:
            values = np.where(np.isnan(self.values), values, 255 - values)
        if self.opacity is not None:
            values = np.rint(values * self.opacity + 255 * (1 - self.opacity)).astype(np.uint8)
        pixels = np.ascontiguousarray(values)
        return Picture(pixels, self.orientation, pixels.shape[:2], profile=self.profile), traits


def scaled(values: np.ndarray, pixel_range: Range) -> np.ndarray:
    """Values in 8 bits. Those outside the range are clipped, and NaN is black."""
    low, high = pixel_range
    exact: np.ndarray = values.astype(np.float32 if values.dtype.itemsize <= 2 or low == 0 else np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.rint(np.nan_to_num((exact - low) * (255 / (high - low))).clip(0, 255)).astype(np.uint8)


def from_bands(
    array: np.ndarray, bands: tuple[int, ...] | None, *, has_alpha: bool, no_data: float | None = None
) -> Samples:
    """Picks what is shown of an image.

    Args:
        array: Height by width, and perhaps by bands.
        bands: Those that the user chose. By default they are the first three, or the first of two.
        has_alpha: Whether the last band is transparency.
        no_data: The value that the file says stands for none.
    """
    array = np.atleast_3d(array)
    count, opacity, traits = array.shape[2], None, Trait.NONE
    if array.dtype.kind not in "buif" or array.ndim != 3 or not array.size:
        raise BadImage(f"its values are {array.dtype} {array.shape}, which is no picture")
    if array.dtype == bool:
        array = array * np.uint8(255)
    if bands and max(bands) >= count:
        raise BadImage(f"it has {plural(count, 'band')}, counted from 0, and bands asks for band {max(bands)}")
    if not bands:
        if has_alpha:
            opacity, count = (array[:, :, -1:] / opaque_of(array)).clip(0, 1).astype(np.float32), count - 1
        bands = (0, 1, 2) if count >= 3 else (0,)
        traits = Trait.MORE_BANDS if count > len(bands) else traits
    return Samples(_with_gaps(array[:, :, list(bands)], no_data), opacity, traits=traits)


def opaque_of(array: np.ndarray) -> float:
    """The value of an opaque pixel in a band of transparency."""
    return 1 if array.dtype.kind in "bf" else np.iinfo(array.dtype).max


def _with_gaps(values: np.ndarray, no_data: float | None) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    is_gap = values == no_data if no_data is not None else np.zeros(values.shape, bool)
    if values.dtype.kind != "u":
        is_gap |= np.isin(values, _NO_DATA) | (np.abs(values.astype(np.float64)) > _LARGEST_VALUE)
    return np.where(is_gap, np.float32(np.nan), values) if is_gap.any() else values


def wrap_samples(array: np.ndarray) -> bytes:
    """An array of any type and any number of bands, as a file that `deep.files` reads."""
    file = io.BytesIO(SAMPLES_MAGIC)
    file.seek(0, io.SEEK_END)
    np.save(file, array, allow_pickle=False)
    return file.getvalue()
