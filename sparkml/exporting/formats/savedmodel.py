"""A SavedModel from image files to named answers, which needs TensorFlow alone."""

from __future__ import annotations

import io
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image
from typing_extensions import override

from sparkml.dataset import pixels
from sparkml.exporting import decoding
from sparkml.exporting.formats.format import Format
from sparkml.exporting.graph import Graph
from sparkml.labels.kind import Answers
from sparkml.training.estimator.saving import SIGNATURE

_ENLARGED = 2.5


class SavedModel(Format):
    """Its signature takes `image`, and gives `prediction`, and `probabilities` where the kind of label has those."""

    @override
    def write(self, graph: Graph, calibration: list[np.ndarray] | None) -> None:
        def serve(image: Any) -> dict[str, Any]:
            one = tf.TensorSpec(self.card.shape, tf.uint8)
            output = graph.output(
                tf.map_fn(partial(decoding.pixels_of, card=self.card), image, fn_output_signature=one)
            )
            return {self.kind.exported_name: output, "prediction": self.kind.named_tensor(output, self.card.classes)}

        function = tf.function(serve, [tf.TensorSpec([None], tf.string, name="image")], autograph=False)
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(graph.holder, str(self.folder), {SIGNATURE: function}, options)

    @override
    def inputs_from(self, pictures: list[np.ndarray]) -> list[bytes]:
        """Every second one is a larger JPEG, so that decoding and resizing are checked too."""
        return [_larger_jpeg(each) if at % 2 else pixels.encode(each, "png") for at, each in enumerate(pictures)]

    @override
    def load(self) -> Callable[[bytes], Answers]:
        loaded = tf.saved_model.load(str(self.folder))

        def answer(file: bytes) -> Answers:
            outputs = loaded.signatures[SIGNATURE](image=tf.constant([file]))
            [prediction] = outputs["prediction"].numpy().tolist()
            probabilities = outputs["probabilities"].numpy() if "probabilities" in outputs else None
            return Answers([_as_named(prediction)], probabilities)

        return answer


def _larger_jpeg(picture: np.ndarray) -> bytes:
    image, file = pixels.to_pillow(picture), io.BytesIO()
    size = round(image.width * _ENLARGED), round(image.height * _ENLARGED)
    image.resize(size, Image.Resampling.BICUBIC).save(file, "JPEG", quality=95)
    return file.getvalue()


def _as_named(prediction: Any) -> Any:
    if isinstance(prediction, list):
        return [name.decode() for name in prediction if name]
    return prediction.decode() if isinstance(prediction, bytes) else prediction
