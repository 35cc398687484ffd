"""From image files to a saved model's predictions. `predict` and the MLflow model both go through here."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from sparkml.dataset import pixels
from sparkml.dataset.manifest import TRANSFORM
from sparkml.errors import SparkMLError
from sparkml.preprocess import images
from sparkml.preprocess.images import BadImage, Geometry, Picture
from sparkml.shipping.bundle import CodeBundle
from sparkml.storage import Local
from sparkml.training import outputs, saved
from sparkml.training.scale import scale_of_model

Pixels = np.ndarray | BadImage
_NOT_FINITE = "the model's output is not finite"


def require_servable(card: dict[str, Any], name: object) -> None:
    if not card.get("takes_images") or not card["label_kind"]:
        raise SparkMLError(
            f"{name} was not trained on a labelled dataset's own uint8 images, so sparkml cannot know what it takes "
            "and gives. Do any scaling inside the model, or use load_model() and evaluate its predictions."
        )


class Predictor:
    def __init__(self, folder: Path, batch_size: int | None = None) -> None:
        self._card = card = saved.read_card(Local(str(folder)))
        require_servable(card, folder)
        self._geometry = Geometry(*card["shape"], card["resize"])  # type: ignore[call-arg]
        self._kind, self._classes = card["label_kind"], np.array(card["classes"], object)
        self.batch_size = batch_size or max(16, min(256, 2**22 // math.prod(card["shape"])))
        self._stack, self._transform = ExitStack(), None
        if card["transform"]:
            bundle = CodeBundle.restored((folder / TRANSFORM).read_bytes(), "The model's transform")
            self._transform = self._stack.enter_context(bundle.opened())
        model = saved.load(folder)
        self._call = getattr(model, "predict_on_batch", None) or model.predict
        self._scale_of = cache(partial(scale_of_model, model, card["shape"]))

    def from_file(self, data: Any) -> Pixels:
        """As `prepare` would have stored it, and as training then read it."""
        try:
            if isinstance(data, BadImage) or not isinstance(data, bytes | bytearray):
                return data if isinstance(data, BadImage) else BadImage("it has no image")
            fitted = images.prepared(bytes(data), self._geometry, self._transform)[2]
        except BadImage as bad:
            return bad
        if self._card["encoding"] == "jpeg":
            return pixels.decode(pixels.encode(fitted, "jpeg"), "jpeg", fitted.shape)
        return fitted

    def from_stored(self, stored: np.ndarray) -> np.ndarray:
        is_alike = list(stored.shape) == self._card["shape"]
        return stored if is_alike else images.fit(Picture(stored, 1, stored.shape[:2]), self._geometry)

    def predict_all(self, pictures: Iterable[Pixels]) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {"prediction": [], "probabilities": [], "error": []}
        remaining = iter(pictures)
        while batch := list(islice(remaining, self.batch_size)):
            good = [each for each in batch if not isinstance(each, BadImage)]
            answers = iter(self._answers(np.stack(good)) if good else ())
            rows = [(None, None, str(each)) if isinstance(each, BadImage) else next(answers) for each in batch]
            for column, values in zip(columns.values(), zip(*rows, strict=True), strict=True):
                column += values
        return columns

    def _answers(self, batch: np.ndarray) -> list[tuple[Any, Any, str | None]]:
        given, kind, classes = self._call(batch), self._kind, self._classes
        scores = outputs.main_output(given, kind)
        are_indices = scores.dtype.kind in "iub"
        scores = scores if are_indices else scores.astype(np.float64)
        chances: Any = [None] * len(batch)
        if kind == "number":
            if scores.size != len(batch):
                raise SparkMLError(f"The model should give one number for each image, but gives {scores.shape[1:]}.")
            chosen = scores.ravel().astype(float).tolist()
        elif kind == "sequence":
            if scores.ndim != (2 if are_indices else 3) or not (are_indices or scores.shape[2] == len(classes)):
                raise SparkMLError(
                    "A model for sequences should give class indices padded with -1, or a score for each class at "
                    f"each place. This one gives {scores.shape[1:]}. Decode CTC inside the model."
                )
            chosen = [classes[row[row >= 0]].tolist() for row in (scores if are_indices else scores.argmax(2))]
        else:
            if not are_indices:
                chances = outputs.probabilities(
                    scores, kind, len(classes), self._scale_of(outputs.main_key(given, kind))
                )
            if kind == "class":
                chosen = classes[scores.ravel().astype(int) if are_indices else chances.argmax(1)].tolist()
            else:
                chosen = [classes[row].tolist() for row in (scores > 0 if are_indices else chances >= 0.5)]
        are_finite = np.isfinite(scores.reshape(len(batch), -1)).all(axis=1)
        return [
            (one, other, None) if is_finite else (None, None, _NOT_FINITE)
            for one, other, is_finite in zip(chosen, chances, are_finite, strict=True)
        ]

    def predict(self, model_input: Any, params: Any = None) -> Any:
        """MLflow's entry: a table with a column `image` of files' bytes."""
        import pandas as pd

        columns = self.predict_all(map(self.from_file, model_input["image"]))
        columns["probabilities"] = [None if each is None else each.tolist() for each in columns["probabilities"]]
        return pd.DataFrame(columns, index=model_input.index)


def _load_pyfunc(path: str) -> Predictor:
    """MLflow models name this module, and MLflow calls this."""
    return Predictor(Path(path))
