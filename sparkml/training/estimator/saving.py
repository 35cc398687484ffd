"""Loads the SavedModel that an Estimator has exported."""

from __future__ import annotations

from pathlib import Path
from typing import Any


def load(folder: Path) -> Any:
    """The SavedModel in a local folder, with a `predict` from arrays to a dict of arrays added."""
    import tensorflow as tf

    model = tf.saved_model.load(str(folder))
    serve = model.signatures["serving_default"]
    wanted = serve.structured_input_signature[1]

    def predict(inputs: Any) -> dict[str, Any]:
        named = inputs if isinstance(inputs, dict) else {next(iter(wanted)): inputs}
        outputs = serve(**{name: tf.convert_to_tensor(value, wanted[name].dtype) for name, value in named.items()})
        return {name: output.numpy() for name, output in outputs.items()}

    model.predict = predict
    return model
