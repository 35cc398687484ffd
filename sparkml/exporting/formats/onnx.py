"""An `.onnx` file, made by tf2onnx and checked in ONNX Runtime."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from typing_extensions import override

from sparkml import resources
from sparkml.errors import SparkMLError
from sparkml.exporting.formats.format import Format
from sparkml.exporting.graph import Graph
from sparkml.labels.kind import Answers

FILE = "model.onnx"
_OPSET = 17


class Onnx(Format):
    """It takes `image`, a batch of any number of uint8 images."""

    @override
    def write(self, graph: Graph, calibration: list[np.ndarray] | None) -> None:
        import tf2onnx

        self.write_labels()
        function, images = graph.function(None), [graph.images(None)]
        tf2onnx.convert.from_function(
            function,
            images,
            opset=_OPSET,
            custom_op_handlers={"Erfc": (_erfc_as_erf, [])},
            output_path=str(self.folder / FILE),
        )

    @override
    def load(self) -> Callable[[np.ndarray], Answers]:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = resources.cores()
        try:
            session = onnxruntime.InferenceSession(self.folder / FILE, options, ["CPUExecutionProvider"])
        except Exception as error:  # its errors have no base class of their own
            cause = str(error).rpartition("failed:")[2].strip()[:300]
            raise SparkMLError(f"ONNX cannot take this model: {cause}. Export it as savedmodel.") from None
        return lambda picture: self.answers(session.run(None, {"image": picture[None]})[0])


def _erfc_as_erf(graph: Any, node: Any, name: str, arguments: Any) -> None:
    """Every GELU has an Erfc, which ONNX lacks. This rewrites that node as 1 - Erf."""
    one = graph.make_const(f"{name}/one", np.float32(1))
    erf = graph.make_node("Erf", node.input[:1], name=f"{name}/erf")
    node.type, node.domain = "Sub", ""
    graph.replace_inputs(node, [one.output[0], erf.output[0]])
