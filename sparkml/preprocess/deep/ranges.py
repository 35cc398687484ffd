"""Chooses the one range of values that a dataset's images of more than 8 bits are shown in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparkml.rendering import Range

# The tops of the usual scales, each with the share of it that the images have to span to be taken for that scale.
_WHOLE_TOPS = {255: 0, 1023: 0.2, 4095: 0.2, 16383: 0.2, 65535: 0.2}
_FLOAT_TOPS = {1: 0.1, 255: 0.33}
_HOT_PIXELS, _ODD_IMAGES = 1e-4, 0.02  # the shares that may lie far out without widening the range
_FAR_OUT = 3  # times the span of all the others


class Levels(NamedTuple):
    """The least and the greatest value of an image, and whether its type holds only whole numbers."""

    low: float
    high: float
    is_whole: bool


def _without_outliers(lows: np.ndarray, highs: np.ndarray, few: int) -> Range:
    """The least of the lows and the greatest of the highs, leaving out up to a `few` of each that lie far out."""
    lowest, highest = np.sort(np.partition(lows, few)[: few + 1]), np.sort(np.partition(highs, -few - 1)[-few - 1 :])
    low, high = float(lowest[-1]), float(highest[0])
    reach = _FAR_OUT * (high - low) if high > low else np.inf
    lowest, highest = lowest.astype(np.float64), highest.astype(np.float64)
    return float(lowest[lowest >= low - reach][0]), float(highest[highest <= high + reach][-1])


def levels_of(values: np.ndarray) -> Levels:
    """An image's levels, without its hot and dead pixels. Both are NaN if it has no data."""
    flat = values.ravel() if values.dtype.kind != "f" else values[np.isfinite(values)]
    if not flat.size:
        return Levels(np.nan, np.nan, is_whole=True)
    is_whole = flat.dtype.kind != "f" or (flat.size < values.size and bool((flat == np.rint(flat)).all()))
    return Levels(*_without_outliers(flat, flat, min(1 + int(flat.size * _HOT_PIXELS), flat.size // 100)), is_whole)


def choose_range(lows: Sequence[float], highs: Sequence[float], are_whole: bool) -> Range:
    """The range for images with these levels: a usual scale, such as 12 bits, if they fill it, and else their own."""
    least, most = (np.array(each, np.float64) for each in (lows, highs))
    least, most = least[np.isfinite(least)], most[np.isfinite(most)]
    if not least.size:
        return 0, 1
    low, high = _without_outliers(least, most, int(least.size * _ODD_IMAGES))
    top, share = next(
        ((top, share) for top, share in (_WHOLE_TOPS if are_whole else _FLOAT_TOPS).items() if high <= top), (0, 0)
    )
    if low >= 0 and top and (high - low >= share * top or high == low):
        return 0, top
    low, high = float(f"{low:.7g}"), float(f"{high:.7g}")
    return (low, high) if high > low else (low - max(1, abs(low)), low + max(1, abs(low)))
