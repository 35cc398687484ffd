"""A `.tflite` file of built-in ops, in float or in int8."""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from typing_extensions import override

from sparkml import resources
from sparkml.errors import SparkMLError, some
from sparkml.exporting.formats.format import Format
from sparkml.exporting.graph import Graph
from sparkml.labels.kind import Answers

FILE = "model.tflite"
# A few of a transformer's activations are so large that one fixed scale of 8 bits loses all the others.
_WEIGHTS_ALONE = (
    "The model is a transformer, so only its weights are stored in int8, and its activations are scaled as it runs. "
    "For a device that has nothing but integers, use a ResNet."
)


class LiteRT(Format):
    """It takes a batch of one uint8 image. Its output is in float, even where all before that is in int8."""

    @override
    def write(self, graph: Graph, calibration: list[np.ndarray] | None) -> None:
        self.write_labels()
        converter = tf.lite.TFLiteConverter.from_concrete_functions(
            [graph.function(1).get_concrete_function()], graph.holder
        )
        if calibration:
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            if graph.has_attention:
                graph.notes.append(_WEIGHTS_ALONE)
            else:
                converter.representative_dataset = lambda: ([picture[None]] for picture in calibration)
        try:
            (self.folder / FILE).write_bytes(converter.convert())
        except Exception as error:  # the class of the converter's errors is private
            lacking = sorted(set(re.findall(r"'tf\.(\w+)' op is neither", str(error))))
            cause = f"it has no built-in op for {some(lacking)}" if lacking else str(error).strip()[:300]
            raise SparkMLError(f"LiteRT cannot take this model: {cause}. Export it as savedmodel.") from None

    @override
    def load(self) -> Callable[[np.ndarray], Answers]:
        interpreter = tf.lite.Interpreter(str(self.folder / FILE), num_threads=resources.cores())
        interpreter.allocate_tensors()
        [image], [output] = interpreter.get_input_details(), interpreter.get_output_details()

        def answer(picture: np.ndarray) -> Answers:
            interpreter.set_tensor(image["index"], picture[None])
            interpreter.invoke()
            return self.answers(interpreter.get_tensor(output["index"]))

        return answer
