"""From an image file to the pixels that a model is given. `prepare`, `predict` and the served model all come here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from sparkml.dataset.pixels import to_pillow
from sparkml.preprocess import images
from sparkml.preprocess.deep import files
from sparkml.preprocess.deep.ranges import Levels, choose_range, levels_of
from sparkml.preprocess.deep.samples import Samples, Trait, from_bands
from sparkml.preprocess.formats import image_format
from sparkml.preprocess.images import BadImage, Geometry, Picture
from sparkml.preprocess.profiles import in_srgb
from sparkml.rendering import Rendering

Transform = Callable[[Any], Any]
_NEWER_FORMATS = ("DICOM", "SAMPLES")  # the first release did not read these, so it has no way of its own with them


class Seen(NamedTuple):
    """An image after any transform, and before it is resized.

    Attributes:
        picture: Its 8-bit pixels.
        size: The original's height and width, upright.
        traits: What the user may have to be told about it.
    """

    picture: Picture
    size: tuple[int, int]
    traits: Trait = Trait.NONE


class NeedsRange(Exception):
    """An image has more than 8 bits, and the dataset's range has yet to be chosen. `levels` are the image's."""

    def __init__(self, levels: Levels) -> None:
        super().__init__()
        self.levels = levels


def seen(
    data: bytes,
    target: Geometry | None,
    transform: Transform | None,
    rendering: Rendering | None,
    *,
    may_wait: bool = False,
) -> Seen:
    """Decodes and transforms a file.

    Args:
        data: Its bytes.
        target: Lets it skip the detail that resizing to this would discard.
        transform: The user's.
        rendering: The dataset's.
        may_wait: Where that has no range for a deep image, this raises NeedsRange. Otherwise the image gets its own.

    Raises:
        BadImage: If it is no image, is damaged, or fails in the transform.
    """
    kind, samples = image_format(data), None
    if rendering is None and kind in _NEWER_FORMATS:
        rendering = Rendering()
    if kind and rendering and files.may_be_deep(data, kind, rendering):
        samples = files.read(data, kind, rendering)
    if samples is None or rendering is None:
        picture = images.decode(data, None if transform else target, heeds_tags=rendering is not None)
        return Seen(_transformed(picture, transform) if transform else picture, picture.size)

    size = Picture(samples.values, samples.orientation, samples.values.shape[:2]).size
    if transform and rendering.deep_transform and samples.values.dtype != np.uint8:
        samples, transform = _transformed_deep(samples, transform), None
    pixel_range = samples.own_range or rendering.pixel_range
    if pixel_range is None:
        levels = levels_of(samples.values)
        if may_wait:
            raise NeedsRange(levels)
        pixel_range = choose_range([levels.low], [levels.high], levels.is_whole)
    picture, traits = samples.shown(pixel_range)
    return Seen(_transformed(picture, transform) if transform else picture, size, traits)


def prepared(data: bytes, target: Geometry, transform: Transform | None, rendering: Rendering | None) -> np.ndarray:
    """The pixels that a model is given for a file. The arguments are those of `seen`."""
    return images.fit(seen(data, target, transform, rendering).picture, target)


def _result_of(transform: Transform, image: Any, *, may_be_deep: bool) -> Any:
    try:
        result = transform(image)
        if isinstance(result, np.ndarray) and result.dtype == np.uint8:
            result = to_pillow(np.atleast_3d(result))
    except Exception as error:
        raise BadImage(f"transform raised {type(error).__name__}: {error}") from None
    is_image = isinstance(result, Image.Image) and result.width and result.height
    if not (is_image or (may_be_deep and isinstance(result, np.ndarray) and result.ndim in (2, 3))):
        found = f"a {result.dtype} array" if isinstance(result, np.ndarray) else f"{result!r:.80}"
        raise BadImage(f"transform should return a PIL image or a uint8 array, but returned {found}")
    return result


def _transformed(picture: Picture, transform: Transform) -> Picture:
    result = _result_of(transform, to_pillow(in_srgb(images.upright(picture), picture.profile)), may_be_deep=False)
    return Picture(images.shown(result, b""), 1, (result.height, result.width))


def _transformed_deep(samples: Samples, transform: Transform) -> Samples:
    """Pillow has no mode for deep colour, so that is given as an array."""
    values = np.array(images.upright(Picture(samples.values, samples.orientation, samples.values.shape[:2])), order="C")
    given: Any = values
    if values.shape[2] == 1:
        is_small = values.dtype.kind in "iu" and values.dtype.itemsize <= 2
        kind = np.uint16 if values.dtype == np.uint16 else np.int32 if is_small else np.float32
        given = Image.fromarray(values[:, :, 0].astype(kind))
    result = _result_of(transform, given, may_be_deep=True)
    if isinstance(result, Image.Image):
        result = np.asarray(result) if result.mode.startswith(("I", "F")) else images.shown(result, b"")
    return samples._replace(values=from_bands(result, None, has_alpha=False).values, opacity=None, orientation=1)
