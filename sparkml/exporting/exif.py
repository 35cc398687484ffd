"""A photo's EXIF orientation, in TensorFlow's own ops. Its decoders ignore that, and phones rely on it."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from sparkml.preprocess.images import ORIENTATION_TAG

_LONGEST = 2**16  # bytes of EXIF
_ENTRY = 12  # bytes: a tag, a type, a count and a value
_MOST_ENTRIES = 256


def after(text: Any, marker: Any) -> Any:
    """What follows the first marker, or nothing if there is none."""
    parts = tf.raw_ops.StringSplitV2(input=[text], sep=marker, maxsplit=1).values
    return tf.concat([parts, [b"", b""]], 0)[1]


def _exif_of(file: Any) -> Any:
    """Its bytes from their TIFF header on, for a JPEG, a PNG or a WebP."""
    head = tf.strings.substr(file, 0, 4)
    marker = tf.where(head == b"\x89PNG", b"eXIf", tf.where(head == b"RIFF", b"EXIF", b"Exif\0\0"))
    exif = tf.strings.join([after(file, marker), b"\0" * 16])
    exif = tf.strings.substr(exif, tf.where(head == b"RIFF", 4, 0), _LONGEST)  # a WebP has the chunk's length first
    return tf.strings.substr(exif, tf.where(tf.strings.substr(exif, 0, 4) == b"Exif", 6, 0), _LONGEST)


def orientation_of(file: Any) -> Any:
    """From 1 to 8. It is 1 where the file has none, or damaged EXIF."""
    exif = _exif_of(file)
    magic, data = tf.strings.substr(exif, 0, 4), tf.cast(tf.io.decode_raw(exif, tf.uint8), tf.int64)
    is_little_endian = magic == b"II*\0"

    def number(place: Any, length: int) -> Any:
        steps = tf.range(length, dtype=tf.int64)
        places = tf.minimum(tf.cast(place, tf.int64)[..., None] + steps, tf.size(data, tf.int64) - 1)
        return tf.reduce_sum(tf.gather(data, places) * 256 ** tf.where(is_little_endian, steps, steps[::-1]), -1)

    directory = number(4, 4)
    entries = directory + 2 + _ENTRY * tf.range(tf.minimum(number(directory, 2), _MOST_ENTRIES))
    found = tf.reduce_max(tf.where(number(entries, 2) == ORIENTATION_TAG, number(entries + 8, 2), 0))
    is_valid = (is_little_endian | (magic == b"MM\0*")) & (found >= 1) & (found <= 8)
    return tf.where(is_valid, found, 1)


def upright(picture: Any, orientation: Any) -> Any:
    """The picture, turned as the orientation says."""
    picture = tf.transpose(picture, tf.where(orientation >= 5, [1, 0, 2], [0, 1, 2]))
    reversed_axes = tf.ragged.constant([[], [1], [0, 1], [0], [], [1], [0, 1], [0]], tf.int32)
    return tf.ensure_shape(tf.reverse(picture, reversed_axes[orientation - 1]), (None, None, 3))
