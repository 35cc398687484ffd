"""From an image file to a model's pixels, in TensorFlow's own ops. Each step follows one of `preprocess/images.py`."""

from __future__ import annotations

from functools import partial
from typing import Any

import tensorflow as tf

from sparkml.card import Card
from sparkml.dataset.pixels import JPEG_QUALITY
from sparkml.exporting import exif
from sparkml.preprocess.images import HURRY_FROM

_GREY = (0.299, 0.587, 0.114)
_SHRINKS = (2, 4, 8)
_PNG_DEPTH_AT = 24


def pixels_of(file: Any, card: Card) -> Any:
    """The uint8 pixels that `prepare` would have stored of one file, and training then read."""
    height, width, channels = card.shape
    orientation = exif.orientation_of(file)
    target = tf.where(orientation >= 5, [width, height], [height, width])  # while the picture is on its side
    picture, size = tf.cond(tf.io.is_jpeg(file), partial(_jpeg, file, target, card.resize), partial(_other, file))
    picture = exif.upright(_resized(picture, size, target, card.resize), orientation)
    picture = tf.image.resize_with_crop_or_pad(picture, height, width)
    if channels == 1:
        picture = tf.reduce_sum(picture * _GREY, axis=2, keepdims=True)
    picture = tf.saturate_cast(tf.round(picture), tf.uint8)
    if card.encoding == "jpeg":
        stored = tf.io.encode_jpeg(picture, quality=JPEG_QUALITY)
        picture = tf.io.decode_jpeg(stored, channels, dct_method="INTEGER_ACCURATE")
    return tf.ensure_shape(picture, card.shape)


def _as_float(tensor: Any) -> Any:
    return tf.cast(tensor, tf.float32)


def _jpeg(file: Any, target: Any, resize: str) -> tuple[Any, Any]:
    """RGB pixels, without the detail that resizing would discard, and their exact height and width."""
    size = _as_float(tf.io.extract_jpeg_shape(file)[:2])
    reduction = (tf.reduce_max if resize == "pad" else tf.reduce_min)(size / _as_float(target))

    def decoded(shrink: int, hurry: bool) -> tuple[Any, Any]:
        method = "INTEGER_FAST" if hurry else "INTEGER_ACCURATE"
        return _as_float(tf.io.decode_jpeg(file, 3, shrink, not hurry, dct_method=method)), size / shrink

    ways = [partial(decoded, 1, False), *(partial(decoded, shrink, True) for shrink in (1, *_SHRINKS))]
    passed = [reduction > HURRY_FROM, *(reduction >= shrink for shrink in _SHRINKS)]
    return tf.switch_case(tf.reduce_sum(tf.cast(passed, tf.int32)), ways)


def _other(file: Any) -> tuple[Any, Any]:
    """The same for any other format that TensorFlow reads. Anything transparent is laid onto white."""
    is_png = tf.strings.substr(file, 0, 4) == b"\x89PNG"
    picture = _as_float(
        tf.cond(is_png, partial(_png, file), partial(tf.io.decode_image, file, expand_animations=False))
    )
    channels = tf.shape(picture)[2]
    colour = tf.gather(picture, tf.minimum([0, 1, 2], channels - 1), axis=2)
    opacity = tf.where(channels == 4, picture[:, :, -1:] / 255, 1.0)
    return colour * opacity + 255 * (1 - opacity), _as_float(tf.shape(picture)[:2])


def _png(file: Any) -> Any:
    """Asked for four channels, TensorFlow makes an opaque file of fewer than 8 bits all but transparent."""
    before_pixels = tf.raw_ops.StringSplitV2(input=[file], sep=b"IDAT", maxsplit=1).values[0]
    has_key = tf.size(tf.raw_ops.StringSplitV2(input=[before_pixels], sep=b"tRNS").values) > 1
    depth = tf.io.decode_raw(tf.strings.substr(file, _PNG_DEPTH_AT, 1), tf.uint8)[0]
    return tf.cond(has_key | (depth >= 8), partial(tf.io.decode_png, file, 4), partial(tf.io.decode_png, file, 3))


def _resized(picture: Any, size: Any, target: Any, resize: str) -> Any:
    """With "pad", the result may be smaller than the target along one side."""
    wanted, box = _as_float(target), size
    if resize == "crop":
        box = tf.minimum(size, wanted * tf.reduce_min(size / wanted))
    elif resize == "pad":
        wanted = tf.maximum(1.0, tf.round(size / tf.reduce_max(size / wanted)))
    scale = wanted / box
    resized = tf.raw_ops.ScaleAndTranslate(
        images=picture[None],
        size=tf.cast(wanted, tf.int32),
        scale=scale,
        translation=(box - size) / 2 * scale,
        kernel_type="keyscubic",
    )
    return tf.ensure_shape(tf.clip_by_value(resized[0], 0, 255), (None, None, 3))
