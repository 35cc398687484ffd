"""`sparkml demo`: the whole job, on the handwritten digits that come with scikit-learn."""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

import sparkml
from sparkml.logs import log


def write_digits(folder: Path) -> None:
    """Saves the digits as PNG files, in a folder for each class. Files that are there already are kept."""
    digits = load_digits()
    for number, (image, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        path = folder / str(label) / f"{number:04}.png"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.rint(image * 255 / 16).astype(np.uint8)).save(path)


def run_demo(folder: Path) -> sparkml.SearchResult:
    """Prepares the digits and tunes an Estimator on them, all below `folder`."""
    log.info(f"Writing scikit-learn's digits to {folder / 'images'}, a folder for each class.")
    write_digits(folder / "images")
    data = sparkml.prepare(folder / "images", folder / "dataset")
    trainer = sparkml.EstimatorTrainer(sparkml.models.estimator_cnn)
    return sparkml.tune(trainer, data, output=folder / "digits", metric="val_accuracy", mode="max", trials=8, epochs=4)
