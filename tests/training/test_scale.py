"""Whether a model gives logits is read from how it is built. Every model here answers within 0 to 1."""

import numpy as np
import pytest

from sparkml import SparkMLError
from sparkml.labels import CLASS, MULTILABEL, outputs
from sparkml.labels.outputs import Scale
from sparkml.training import saved
from sparkml.training.scale import scale_of_model
from tests.helpers import PROJECT

SHAPE = (4, 4, 3)


def endings(keras):
    """How a model ends, its loss, and the scale that follows."""
    layers, ops, with_logits = keras.layers, keras.ops, keras.losses.BinaryCrossentropy(from_logits=True)

    def dense(activation=None):
        return layers.Dense(
            2, activation, kernel_initializer="zeros", bias_initializer=keras.initializers.Constant(0.5)
        )

    return [
        (dense(), "mse", Scale.LOGITS),
        (dense(), "binary_crossentropy", Scale.LOGITS),
        (dense("sigmoid"), with_logits, Scale.PROBABILITIES),
        (keras.Sequential([dense("softmax"), layers.Dropout(0.1), layers.Reshape([2])]), "mse", Scale.PROBABILITIES),
        (lambda x: layers.Average()([dense("softmax")(x), dense("softmax")(x)]), "mse", Scale.PROBABILITIES),
        (lambda x: layers.BatchNormalization()(dense()(x)), "mse", Scale.LOGITS),
        (lambda x: ops.tanh(dense()(x)), with_logits, Scale.LOGITS),
        (lambda x: ops.clip(dense()(x), 0, 1), "binary_crossentropy", Scale.PROBABILITIES),
        (lambda x: ops.tanh(dense()(x)), "mse", Scale.UNKNOWN),
    ]


@pytest.mark.slow
def test_a_keras_model_shows_its_scale_in_its_last_ops_or_its_loss():
    import keras

    found, expected = [], []
    for ending, loss, scale in endings(keras):
        images = keras.Input(SHAPE, dtype="uint8")
        model = keras.Model(images, ending(keras.layers.Flatten()(keras.layers.Rescaling(1 / 255)(images))))
        model.compile(loss=loss)
        found.append(scale_of_model(model, SHAPE, None))
        expected.append(scale)
    assert found == expected


@pytest.mark.slow
def test_a_saved_model_shows_its_scale_whatever_its_output_is_called(monkeypatch):
    monkeypatch.setattr("sparkml.training.scale.scale_of_name", lambda _: Scale.UNKNOWN)
    model = saved.load(PROJECT / "tests/golden/model-1-estimator")
    key, _ = outputs.main_output(model.predict(np.zeros((1, *SHAPE), np.uint8)), CLASS.output_names)
    assert (key, scale_of_model(model, SHAPE, key)) == ("logits", Scale.LOGITS)


def test_scores_are_read_on_their_scale_and_a_doubt_that_matters_is_refused():
    scores = np.array([[0.0, 1.0], [0.2, 0.2]])
    assert MULTILABEL.probabilities(scores, 2, Scale.LOGITS)[0] == pytest.approx([0.5, 0.7310586])
    assert MULTILABEL.probabilities(scores, 2, Scale.PROBABILITIES).tolist() == scores.tolist()
    assert CLASS.probabilities(scores, 2, Scale.UNKNOWN).tolist() == [[0, 1], [0.5, 0.5]]
    with pytest.raises(SparkMLError, match="Nothing in the model shows"):
        MULTILABEL.probabilities(scores, 2, Scale.UNKNOWN)
    with pytest.raises(SparkMLError, match="some are outside 0 to 1"):
        CLASS.probabilities(scores * 3, 2, Scale.PROBABILITIES)
