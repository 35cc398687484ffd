"""Tells which files are no plain 8-bit pictures, and reads those."""

from __future__ import annotations

import io

import numpy as np

from sparkml.preprocess import images
from sparkml.preprocess.deep.samples import Samples, from_bands
from sparkml.preprocess.formats import SAMPLES_MAGIC
from sparkml.rendering import Rendering

_PNG_DEPTH = slice(24, 25)
_DEEP_MODES = ("I", "F")  # how Pillow's start


def may_be_deep(data: bytes, kind: str | None, rendering: Rendering) -> bool:
    """A quick test, which ordinary JPEG and PNG files fail."""
    if kind == "PNG":
        return data[_PNG_DEPTH] == b"\x10" or bool(rendering.bands)
    return kind in ("TIFF", "DICOM", "SAMPLES", "PPM", "JPEG2000") or bool(kind and rendering.bands)


def read(data: bytes, kind: str, rendering: Rendering) -> Samples | None:
    """A file's samples, or None if it is an ordinary picture. It raises BadImage if the file is damaged."""
    with images.blaming_the_file(kind):
        if kind == "DICOM":
            from sparkml.preprocess.deep import dicom

            return dicom.read(data, rendering)
        if kind == "SAMPLES":
            array = np.load(io.BytesIO(data[len(SAMPLES_MAGIC) :]), allow_pickle=False)
            return from_bands(array, rendering.bands, has_alpha=False)
        if kind == "PIXELS":
            return from_bands(images.unwrap_pixels(data), rendering.bands, has_alpha=False)
        if kind == "TIFF":
            from sparkml.preprocess.deep import tiff

            if (samples := tiff.read(data, rendering)) is not None or not rendering.bands:
                return samples
        return _with_pillow(data, kind, rendering)


def _with_pillow(data: bytes, kind: str, rendering: Rendering) -> Samples | None:
    image = images.opened(data, kind)
    images.check_size(image.height, image.width)
    if kind == "PNG" and data[_PNG_DEPTH] == b"\x10":
        from imagecodecs import png_decode  # Pillow cuts colour to 8 bits

        array = np.atleast_3d(png_decode(data))
    elif image.mode.startswith(_DEEP_MODES) or rendering.bands:
        array = np.atleast_3d(np.asarray(image.convert("RGB") if image.mode in ("P", "CMYK", "YCbCr") else image))
    else:
        return None
    samples = from_bands(array, rendering.bands, has_alpha=array.shape[2] in (2, 4))
    profile = None if rendering.bands else image.info.get("icc_profile")
    has_tags = "exif" in image.info or "xmp" in image.info
    return samples._replace(orientation=images.orientation_of(image) if has_tags else 1, profile=profile)
