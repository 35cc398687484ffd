"""Each format, for each kind of label and each form of a model's output. The models are made by hand, here."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from sparkml import SparkMLError
from sparkml.card import Card
from sparkml.exporting.conversion import convert
from sparkml.exporting.record import ExportRecord, Recipe
from sparkml.labels import CLASS, MULTILABEL, NUMBER
from sparkml.labels.kind import Answers
from sparkml.labels.outputs import Scale
from sparkml.storage import locate
from tests.helpers import encoded, picture

NAMES = ["=1+1", "two words", "猫"]


def saved(function, kind="class", classes=NAMES):
    """An Estimator's model. `function` takes each image's strength in blue, green and red, from about -2 to 3."""
    import tensorflow as tf

    module = tf.Module()
    module.matrix = tf.Variable(np.eye(3, dtype=np.float32)[::-1] / 30)

    def serve(image):
        return function(tf, tf.matmul(tf.reduce_mean(tf.cast(image, tf.float32), (1, 2)) - 110, module.matrix))

    signature = tf.function(serve, [tf.TensorSpec((None, 8, 8, 3), tf.uint8)], autograph=False)
    tf.saved_model.save(module, "model", signature)
    about = {"classes": classes, "label_kind": kind, "shape": (8, 8, 3), "resize": "crop", "encoding": "raw"}
    Card(kind="estimator", libraries={}, takes_images=True, **about).write(Path("model"))


def converted(shapes, format, quantize=None):
    convert(Path("model"), shapes._inside, Recipe(format, quantize, "", ""), Path(format))
    return ExportRecord.read(locate(format))


MODELS = {
    "logits": (lambda tf, x: {"logits": x, "other": x * 2}, "class", NAMES, NAMES),
    "softmax": (lambda tf, x: {"out": tf.nn.softmax(tf.nn.gelu(x))}, "class", NAMES, NAMES),
    "unknown scale": (lambda tf, x: {"out": tf.tanh(x)}, "class", NAMES, NAMES),
    "indices": (lambda tf, x: {"classes": tf.argmax(x, 1)}, "class", NAMES, NAMES),
    "one unit": (lambda tf, x: {"logits": x[:, :1]}, "class", ["no", "yes"], ["yes", "no", "no"]),
    "tags": (
        lambda tf, x: {"logits": x * [-1, -1, 1]},
        "multilabel",
        list("abc"),
        [["b", "", ""], ["a", "", ""], list("abc")],
    ),
    "number": (lambda tf, x: {"value": x[:, :1] * 100}, "number", [], pytest.approx([300, -200, -200], abs=40)),
    "sequence": (
        lambda tf, x: {"decoded": tf.stack([tf.argmax(x, 1), tf.argmax(x, 1) - 1], 1)},
        "sequence",
        list("abc"),
        [["a", ""], ["b", "a"], ["c", "b"]],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_every_format_gives_the_originals_answers(shapes, name):
    import onnxruntime
    import tensorflow as tf

    function, kind, classes, expected = MODELS[name]
    saved(function, kind, classes)
    for format in ("savedmodel", "litert", "onnx"):
        record = converted(shapes, format)
        assert (record.comparison.images, record.comparison.agreement) == (120, 1)
        assert record.comparison.largest_difference < (1e-3 if format != "savedmodel" else 0.01 if classes else 3)
        assert bool(record.notes) == (name == "indices")
    files = [encoded(picture(label, 0, (30, 20)), "JPEG") for label in range(3)]
    model = tf.saved_model.load("savedmodel")
    prediction = model.signatures["serving_default"](image=tf.constant(files))["prediction"].numpy()
    assert (np.char.decode(prediction.astype(bytes), "utf-8") if classes else prediction).tolist() == expected
    batch = np.stack([picture(label, 0) for label in range(3)])
    assert len(onnxruntime.InferenceSession("onnx/model.onnx").run(None, {"image": batch})[0]) == 3
    assert not classes or Path("litert/labels.txt").read_text("utf-8").splitlines() == classes


@pytest.mark.slow
def test_what_a_format_cannot_carry_is_refused_by_name(shapes):
    saved(lambda tf, x: {"logits": tf.linalg.inv(tf.linalg.diag(x))[:, 0]})
    with pytest.raises(SparkMLError, match="no built-in op for MatrixInverse"):
        converted(shapes, "litert")
    saved(lambda tf, x: {"logits": tf.math.lgamma(x * x)})
    with pytest.raises(SparkMLError, match=r"ONNX cannot take.*Lgamma"):
        converted(shapes, "onnx")


@pytest.mark.slow
def test_a_model_that_calls_python_is_refused():
    import tensorflow as tf

    from sparkml.exporting.graph import Graph

    card = Card(kind="keras", libraries={}, label_kind="number", shape=(8, 8, 3))
    with pytest.raises(SparkMLError, match=r"py_function.*my_step"):
        Graph(lambda images, training: tf.numpy_function(np.mean, [images], tf.float64, name="my_step"), card)


@pytest.mark.slow
def test_a_class_that_would_shift_the_lines_of_the_labels_is_refused():
    from sparkml.exporting.formats import FORMATS

    with pytest.raises(SparkMLError, match="line break"):
        FORMATS["litert"](Path(), SimpleNamespace(label_kind="class", classes=["a", "b\nc"])).write_labels()


def answers(kind, *rows):
    return kind.answers(np.array(rows), list("abc"), lambda: Scale.PROBABILITIES)


def test_only_a_near_tie_excuses_another_answer():
    original = answers(CLASS, [0.5, 0.48, 0.02], [0.5, 0.48, 0.02], [0.6, 0.4, 0], [0.6, 0.4, 0])
    exported = answers(CLASS, [0.4, 0.6, 0], [0, 0, 1.0], [0.4, 0.6, 0], [1.0, 0, 0])
    assert CLASS.agreements(original, exported).tolist() == [True, False, False, True]
    misnamed = Answers(["b"] * 4, original.probabilities)
    assert not CLASS.agreements(original, misnamed).any()
    original = answers(MULTILABEL, [0.51, 0.9, 0], [0.51, 0.9, 0])
    assert MULTILABEL.agreements(original, answers(MULTILABEL, [0.4, 1, 0], [0.4, 0, 0])).tolist() == [True, False]
    assert NUMBER.agreements(Answers([0, 100]), Answers([4, 106])).tolist() == [True, False]
