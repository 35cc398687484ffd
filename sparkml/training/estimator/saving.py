"""Loads the SavedModel that an Estimator has exported."""

from __future__ import annotations

from pathlib import Path
from typing import Any

SIGNATURE = "serving_default"
FEATURES = "backbone"  # the key under which a `model_fn` gets a backbone's features


def load(folder: Path) -> Any:
    """The SavedModel in a local folder, with a `predict` from arrays to a dict of arrays added."""
    import tensorflow as tf

    return _with_predict(tf.saved_model.load(str(folder)))


def load_on(backbone: Any, folder: Path) -> Any:
    """The same for a head that takes a Keras backbone's features. The result takes images, and has it as `head`."""
    import tensorflow as tf

    model = tf.Module()
    model.head = tf.saved_model.load(str(folder))

    def serve(*, image: Any) -> Any:
        return model.head.signatures[SIGNATURE](**{FEATURES: backbone(image, training=False)})

    images = tf.TensorSpec(backbone.input_shape, tf.uint8, name="image")
    whole = tf.function(serve, autograph=False).get_concrete_function(image=images)
    model.signatures, model.backbone_variables = {SIGNATURE: whole}, list(whole.variables)
    return _with_predict(model)


def _with_predict(model: Any) -> Any:
    import tensorflow as tf

    serve = model.signatures[SIGNATURE]
    wanted = serve.structured_input_signature[1]

    def predict(inputs: Any) -> dict[str, Any]:
        named = inputs if isinstance(inputs, dict) else {next(iter(wanted)): inputs}
        outputs = serve(**{name: tf.convert_to_tensor(value, wanted[name].dtype) for name, value in named.items()})
        return {name: output.numpy() for name, output in outputs.items()}

    model.predict = predict
    return model
