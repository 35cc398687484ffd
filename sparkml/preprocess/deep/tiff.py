"""Reads the TIFF files that are no plain 8-bit pictures, with tifffile."""

from __future__ import annotations

import io
import math
from contextlib import suppress
from typing import Any

import numpy as np
import tifffile

from sparkml.preprocess.deep.samples import Samples, Trait, from_bands, opaque_of
from sparkml.preprocess.images import ORIENTATION_TAG, BadImage, check_size
from sparkml.rendering import Rendering

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2  # the photometric interpretations that leave the values as they are
_PREMULTIPLIED, _ALPHA = 1, 2  # the kinds of extra sample that are transparency
_PROFILE_TAG, _NO_DATA_TAG = 34675, 42113
_MOST_BYTES = 2**31


def read(data: bytes, rendering: Rendering) -> Samples | None:
    """The first image in a file. None if it is an ordinary picture, or too damaged to tell."""
    try:
        file = tifffile.TiffFile(io.BytesIO(data))
        page = file.pages.first
        colours = {_WHITE_IS_ZERO: 1, _BLACK_IS_ZERO: 1, _RGB: 3}.get(page.photometric)
        has_more_pages = colours == 1 and page.samplesperpixel == 1 and _has_second_page(file)
    except Exception:  # Pillow then says what is wrong with it
        return None
    is_shallow = page.dtype in (np.dtype(bool), np.dtype(np.uint8))
    if colours is None or (is_shallow and page.samplesperpixel == colours and not (rendering.bands or has_more_pages)):
        return None
    array = _bands(file, page, rendering)
    is_marked = page.samplesperpixel == colours + 1 and tuple(page.extrasamples) in ((_PREMULTIPLIED,), (_ALPHA,), ())
    has_alpha = is_marked and _looks_like_alpha(array)
    if is_shallow and has_alpha and not rendering.bands:
        return None
    samples = from_bands(array, rendering.bands, has_alpha=has_alpha, no_data=_no_data(page))
    if is_marked and not has_alpha and not rendering.bands:
        samples = samples._replace(traits=Trait.FALSE_ALPHA)
    if has_more_pages and array.shape[2] == 1 and not rendering.bands:
        samples = samples._replace(traits=Trait.MORE_PAGES)
    samples = samples._replace(is_inverted=page.photometric == _WHITE_IS_ZERO)
    orientation = page.tags.valueof(ORIENTATION_TAG, 1)
    profile = None if rendering.bands else page.tags.valueof(_PROFILE_TAG)
    return samples._replace(orientation=int(orientation) if orientation in range(1, 9) else 1, profile=profile)


def _has_second_page(file: Any) -> bool:
    try:
        return file.pages[1].shape == file.pages.first.shape
    except IndexError:
        return False


def _looks_like_alpha(array: np.ndarray) -> bool:
    """Tools mark any last band as alpha. The true kind is mostly all or nothing, even off an empty border."""
    last = array[:, :, -1][array.any(axis=2)]
    return not last.size or bool(np.isin(last, (0, opaque_of(array))).mean() > 0.5)


def _bands(file: Any, page: Any, rendering: Rendering) -> np.ndarray:
    """Height by width by bands. Microscopes store each band as a page of its own."""
    check_size(page.imagelength, page.imagewidth)
    if len(page.dataoffsets) < math.prod(page.chunked):  # tifffile would fill the rest with zeros
        raise BadImage("a damaged or truncated TIFF file: it has fewer strips than its size needs")
    shape = file.shaped_metadata[0]["shape"] if file.is_shaped and page.samplesperpixel == 1 else []
    # Unless it is told otherwise, tifffile stores an array of height by width by bands as a page for each row.
    is_by_rows = len(shape) == 3 and shape[2] < min(shape[:2]) and shape[1:] == list(page.shape)
    if is_by_rows and math.prod(shape) * page.dtype.itemsize <= _MOST_BYTES:
        return file.asarray(maxworkers=1).reshape(shape)
    pages = [page]
    if rendering.bands and page.samplesperpixel == 1:
        pages = [each for each in file.pages[: max(rendering.bands) + 1] if each.shape == page.shape]
    if page.dtype is None or math.prod(page.shaped) * page.dtype.itemsize * len(pages) > _MOST_BYTES:
        raise BadImage(f"its values are of an unknown type, or past the limit of {_MOST_BYTES >> 30} GiB")
    # The axes are: bands that are stored apart, depth, height, width, and bands that are stored together.
    planes = [each.asarray(squeeze=False, maxworkers=1)[:, 0] for each in pages]
    return np.concatenate([plane for each in planes for plane in each], axis=2)


def _no_data(page: Any) -> float | None:
    with suppress(TypeError, ValueError):
        return float(page.tags.valueof(_NO_DATA_TAG))
    return None
