"""The images that the benchmarks of `prepare` read."""

from __future__ import annotations

import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import fashion
from sparkml.dataset import pixels

Originals = list[tuple[str, bytes]]  # the label and the file of each distinct image


def photo_files(folder: Path) -> Originals:
    """The photos of at least 500 x 330 pixels in a folder of class folders."""
    large = [path for path in sorted(folder.glob("*/*.jpg")) if np.prod(Image.open(path).size) >= 500 * 330]
    return [(path.parent.name, path.read_bytes()) for path in large]


def camera_files(folder: Path, count: int = 10) -> Originals:
    """12 megapixels each: mosaics of 64 of those photos, so that they have a real photo's detail at every scale."""
    photos, random, files = photo_files(folder), np.random.default_rng(0), []
    for number in range(count):
        mosaic, buffer = Image.new("RGB", (4000, 3000)), io.BytesIO()
        for place, pick in enumerate(random.choice(len(photos), 64)):
            tile = Image.open(io.BytesIO(photos[pick][1])).resize((500, 375))
            mosaic.paste(tile, (place % 8 * 500, place // 8 * 375))
        mosaic.save(buffer, "JPEG", quality=92)
        files.append((str(number % 2), buffer.getvalue()))
    return files


def fashion_files() -> Originals:
    return [(str(label), pixels.encode(image[:, :, None], "png")) for image, label in zip(*fashion(), strict=True)]


def copies(originals: Originals, numbers: range, ending: str) -> Iterator[tuple[str, bytes]]:
    """The path and the content of each. It has its number after the image's end, so that no two files are identical."""
    for number in numbers:
        label, data = originals[number % len(originals)]
        yield f"{label}/{number}.{ending}", data + str(number).encode()


def write_files(folder: Path, originals: Originals, numbers: range, ending: str) -> Path:
    for label in {label for label, _ in originals}:
        (folder / label).mkdir(parents=True, exist_ok=True)
    for path, data in copies(originals, numbers, ending):
        with open(f"{folder}/{path}", "wb") as file:
            file.write(data)
    return folder
