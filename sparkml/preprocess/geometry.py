"""Decides the shape and the encoding of a new dataset's images, from its options and a sample."""

from __future__ import annotations

from itertools import islice
from typing import Any

from sparkml.preprocess import images
from sparkml.preprocess.formats import image_format
from sparkml.preprocess.images import BadImage, Geometry
from sparkml.preprocess.items import Reader
from sparkml.preprocess.options import DatasetOptions
from sparkml.preprocess.rows import Rows

_SAMPLE, _MOST_TRIED = 200, 2000  # some files may turn out to be no images
_LARGEST_OWN_SIZE, _FALLBACK_SIZE = 256, 224
_LARGEST_RAW_BYTES = 64 * 64 * 3


def choose_geometry(shuffled: Rows, options: DatasetOptions, reader: Reader, transform: Any) -> Geometry:
    """What the options leave open is decided by the first of these items, as the transform leaves them."""
    sizes: set[tuple[int, int]] = set()
    grey = True
    thumbnail = Geometry(32, 32, 3, "crop")
    files = () if options.height_and_width and options.channels else reader.read(shuffled.head(_MOST_TRIED))
    for data in islice((data for data in files if isinstance(data, bytes) and image_format(data)), _SAMPLE):
        try:
            picture = (
                images.transformed(images.decode(data), transform) if transform else images.decode(data, thumbnail)
            )
        except BadImage:
            continue  # it is rejected, with its reason, when all images are decoded
        sizes.add(picture.size)
        grey = grey and picture.pixels.shape[2] == 1
        is_size_known = options.height_and_width or len(sizes) > 1 or max(picture.size) > _LARGEST_OWN_SIZE
        if is_size_known and (options.channels or not grey):
            break
    own = next(iter(sizes)) if len(sizes) == 1 else None
    size = options.height_and_width or (
        own if own and max(own) <= _LARGEST_OWN_SIZE else (_FALLBACK_SIZE, _FALLBACK_SIZE)
    )
    return Geometry(*size, options.channels or (1 if grey else 3), options.resize)


def choose_encoding(geometry: Geometry, options: DatasetOptions) -> str:
    """How the pixels are stored."""
    if options.encoding != "auto":
        return options.encoding
    return "raw" if geometry.height * geometry.width * geometry.channels <= _LARGEST_RAW_BYTES else "jpeg"
