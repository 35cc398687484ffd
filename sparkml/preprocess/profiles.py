"""Brings the colours of an image with an ICC profile to sRGB, as a viewer does."""

from __future__ import annotations

import io
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import Image, ImageCms

_PROBE = np.array(list(product((0, 64, 128, 192, 255), repeat=3)), np.uint8)[None]
_UNSEEN = 2  # levels. Cameras' many sRGB profiles differ by this much, and are not worth applying.


@lru_cache(maxsize=64)
def _conversion(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that changes nothing, is damaged, or is for other channels. Viewers pass over those too."""
    try:
        conversion = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (ImageCms.PyCMSError, OSError):
        return None
    if mode == "RGB" and np.abs(np.asarray(conversion.apply(Image.fromarray(_PROBE)), int) - _PROBE).max() <= _UNSEEN:
        return None
    return conversion


def in_srgb(pixels: np.ndarray, profile: bytes | None) -> np.ndarray:
    """8-bit pixels, converted from this profile if they are in colour."""
    conversion = _conversion(profile, "RGB") if profile and pixels.shape[2] == 3 else None
    return pixels if conversion is None else np.asarray(conversion.apply(Image.fromarray(pixels)))


def from_inks(image: Image.Image, profile: bytes) -> Image.Image:
    """A CMYK image in sRGB, if its profile says how. Otherwise it stays as it is."""
    conversion = _conversion(profile, "CMYK")
    return image if conversion is None else conversion.apply(image)
