"""Tells images from other files, by their first bytes."""

import re
from collections.abc import Iterable
from typing import Any

PIXELS_MAGIC = b"\x93PIXELS\n"
SAMPLES_MAGIC = b"\x93SAMPLES"  # before an array in NumPy's own format
HEAD_BYTES = 160

# Names matter only for a file that is no image: these make it a reject, and others make it ignored.
IMAGE_ENDINGS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".avif", ".heic", ".heif", ".pbm", ".pgm", ".ppm", ".pnm", ".jp2", ".dcm", ".dicom"),
    # Pictures that cannot be decoded are reported too, not passed over.
    *(".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".psd", ".svg"),
)

# Each group is named for its Pillow plugin, if it has one. A DICOM file may also start like a TIFF.
_SIGNATURES = re.compile(
    rb"(?P<JPEG>\xff\xd8\xff)"
    rb"|(?P<PNG>\x89PNG\r\n\x1a\n)"
    rb"|(?P<PIXELS>" + PIXELS_MAGIC + rb")"
    rb"|(?P<SAMPLES>" + SAMPLES_MAGIC + rb")"
    rb"|(?P<DICOM>.{128}DICM)"
    rb"|(?P<WEBP>RIFF....WEBP)"
    rb"|(?P<GIF>GIF8[79]a)"
    rb"|(?P<BMP>BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0)"
    rb"|(?P<TIFF>II[*+]\0|MM\0[*+])"
    rb"|(?P<AVIF>....ftyp(?:avi[fs]|m[is]f1(?:....){1,6}?avi[fs]))"
    rb"|(?P<HEIF>....ftyp(?:he[iv][cxms]|m[is]f1))"
    rb"|(?P<PPM>P[1-6]\s+(?:#|\d+\s+\d))"
    rb"|(?P<JPEG2000>\0\0\0\x0cjP  )",
    re.DOTALL,
)


def image_format(head: bytes) -> str | None:
    """The format that a file's first bytes show, or None if they are not those of an image."""
    found = _SIGNATURES.match(head)
    return found.lastgroup if found else None


def named_like_an_image(name: str) -> bool:
    """Whether a file's name has the ending of an image."""
    return name.lower().endswith(IMAGE_ENDINGS)


def ends_with(names: Any, endings: Iterable[str]) -> Any:
    """For each name in an Arrow column, whether it has one of these endings, in any letter case."""
    import pyarrow.compute as pc  # an exported model's process decodes images, and needs no Arrow

    return pc.match_substring_regex(names, f"(?i)({'|'.join(map(re.escape, endings))})$")
