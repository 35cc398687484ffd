"""How a record's `image` holds its pixels: raw bytes, JPEG or PNG."""

import io

import numpy as np
import simplejpeg
from PIL import Image

JPEG_QUALITY = 90


def encode(pixels: np.ndarray, encoding: str) -> bytes:
    """`pixels` is uint8, height by width by 1 or 3 channels."""
    if encoding == "raw":
        return pixels.tobytes()
    if encoding == "jpeg":
        space, sampling = ("GRAY", "Gray") if pixels.shape[2] == 1 else ("RGB", "420")
        return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), JPEG_QUALITY, space, sampling, fastdct=True)
    buffer = io.BytesIO()
    to_pillow(pixels).save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()


def decode(data: bytes, encoding: str, shape: tuple[int, int, int]) -> np.ndarray:
    """A record's `image` as uint8 pixels of this height, width and number of channels."""
    if encoding == "raw":
        return np.frombuffer(data, np.uint8).reshape(shape)
    if encoding == "jpeg":
        return simplejpeg.decode_jpeg(data, "GRAY" if shape[2] == 1 else "RGB")
    return np.asarray(Image.open(io.BytesIO(data))).reshape(shape)


def to_pillow(pixels: np.ndarray) -> Image.Image:
    """A PIL image of uint8 pixels that have one channel or three."""
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
