"""A SavedModel reads image files as `prepare` does."""

from pathlib import Path

import numpy as np
import pytest
from imagecodecs import png_encode
from PIL import Image

from sparkml.card import Card
from sparkml.dataset import pixels
from sparkml.preprocess import images, viewing
from sparkml.rendering import Rendering
from tests.helpers import encoded, picture, shared

pytestmark = pytest.mark.slow


def difference(files, shape=(48, 64, 3), resize="crop", encoding="raw", rendering=None):
    """For each file, by how many of 255 levels its pixels differ on average."""
    import tensorflow as tf

    from sparkml.exporting.decoding import pixels_of

    card = Card(kind="keras", libraries={}, shape=shape, resize=resize, encoding=encoding, rendering=rendering)
    decode = tf.function(lambda file: pixels_of(file, card), [tf.TensorSpec((), tf.string)], autograph=False)
    found = {}
    for name, file in files.items():
        fitted = viewing.prepared(file, images.Geometry(*shape, resize), None, rendering)
        expected = pixels.decode(pixels.encode(fitted, encoding), encoding, shape)
        found[name] = np.abs(decode(file).numpy().astype(int) - expected).mean()
    return found


def above(limit, differences):
    assert differences
    return {name: each for name, each in differences.items() if each > limit}


def turned_every_way(size):
    from sklearn.datasets import load_sample_image

    photo = np.asarray(Image.fromarray(load_sample_image("china.jpg")).resize(size))
    files = {}
    for kind in ("JPEG", "PNG", "WEBP"):
        for orientation in range(1, 9):
            exif = Image.Exif()
            exif[images.ORIENTATION_TAG], exif.endian = orientation, "<>"[orientation % 2]
            files[kind, orientation] = encoded(photo, kind, exif=exif.tobytes())
    return files


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((641, 427), {}),
        ((203, 301), {"resize": "pad"}),
        ((40, 30), {"resize": "stretch", "shape": (48, 64, 1)}),
        ((64, 48), {}),
        ((300, 200), {"encoding": "jpeg"}),
    ],
)
def test_a_photo_is_turned_and_resized_alike(size, options):
    assert not above(2 if "encoding" in options else 0.5, difference(turned_every_way(size), **options))


def test_a_deep_png_gets_the_models_pixel_range():
    grey = picture(0, 0, (48, 64))[:, :, 0].astype(np.uint16) * 45
    files = {"grey": encoded(grey), "colour": png_encode(np.dstack([grey] * 3)), "8 bits": encoded(picture(0, 0))}
    assert not above(0.5, difference(files, rendering=Rendering((100, 4095))))


def test_real_files_of_every_format_that_tensorflow_reads():
    names = ("hopper.jpg", "hopper_gray.jpg", "hopper_orientation_6.jpg", "pil_sample_cmyk.jpg", "sugarshack.mpo")
    paths = [shared("formats") / name for name in (*names, "hopper.bmp", "hopper.webp", "transparent.webp")]
    paths += [*shared("exif").glob("*.jpg"), *shared("png").rglob("[!x]*.png")]
    gif = encoded(picture(0, 0, (20, 30)), "GIF")
    assert not above(1.5, difference({"gif": gif} | {path.name: path.read_bytes() for path in paths}))


@pytest.mark.parametrize("name", ["pal4rle.bmp", "rgb16-565.bmp", "transparent.gif", "palette.bmp"])
def test_a_file_that_tensorflow_would_misread_fails(name):
    import tensorflow as tf

    Image.fromarray(picture(0, 0)).quantize().save("palette.bmp")
    file = (Path(name) if name == "palette.bmp" else shared("formats") / name).read_bytes()
    with pytest.raises(tf.errors.InvalidArgumentError, match="Save the image as PNG"):
        difference({name: file})


def test_damaged_exif_is_ignored():
    file = turned_every_way((64, 48))["JPEG", 6]
    start = file.index(b"Exif\0\0") + 6
    files = {at: file[: start + at] + b"\xff\xff" + file[start + at + 2 :] for at in (0, 4, 6, 10)}
    assert not above(0.5, difference(files))
