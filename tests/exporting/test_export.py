"""The verb: what it writes, keeps and refuses."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

import sparkml
from sparkml import SparkMLError
from sparkml.card import Card
from sparkml.exporting.destination import Destination
from sparkml.storage import locate
from sparkml.storage.ledger import File
from tests.helpers import PROJECT, command_here, put, run_python, search, write_classes

GOLDEN = PROJECT / "tests/golden"
DATA = {"data": GOLDEN / "dataset-1"}


@pytest.mark.slow
def test_a_pretrained_model_runs_with_tensorflow_alone_and_on_a_phone(shapes, capsys):
    space = {"backbone": "hf://timm/resnet18.a1_in1k", "lr": 0.01, "batch_size": 4}
    trainer = sparkml.KerasTrainer(sparkml.models.keras_finetune)
    result = search(trainer, shapes, space=space, trials=1, epochs=3, parallel=1)
    shipped = sparkml.export(result, "shipped")
    assert (shipped.agreement, shipped.images) == (1, 120) and shipped.latency_ms > 0
    capsys.readouterr()
    command_here(
        "export", str(put("a.yaml", "export: {model: run, output: phone, format: litert, quantize: int8}")), "--json"
    )
    phone = json.loads(capsys.readouterr().out)
    assert phone["agreement"] >= 0.95 and phone["size"] == sum(
        Path("phone", name).stat().st_size for name in ("model.tflite", "labels.txt")
    )

    write_classes("new", per_class=1, size=(12, 8), first=99)
    shutil.rmtree("run")
    done = run_python(
        """
        import json, pathlib, sys
        sys.modules["sparkml"] = None
        import tensorflow as tf
        files = [path.read_bytes() for path in sorted(pathlib.Path("new").glob("*/*"))]
        model = tf.saved_model.load("shipped")
        names = model.signatures["serving_default"](image=tf.constant(files))["prediction"].numpy()
        phone = tf.lite.Interpreter("phone/model.tflite")
        image = tf.cast(tf.image.resize(tf.io.decode_png(files[2]), (8, 8)), tf.uint8)[None]
        chances = phone.get_signature_runner()(image=image)["probabilities"]
        types = {each["dtype"].__name__ for each in phone.get_tensor_details() if each["shape"].size == 4}
        print(json.dumps([[name.decode() for name in names], chances.tolist(), sorted(types)]))
        """
    )
    names, chances, types = json.loads(done.stdout.splitlines()[-1])
    assert names == shapes.classes == Path("phone/labels.txt").read_text().splitlines()
    assert np.argmax(chances) == 2 and "int8" in types


@pytest.mark.slow
def test_versions_are_added_and_the_same_export_is_not_made_twice():
    first = sparkml.export(GOLDEN / "model-1-estimator", "serving", versioned=True, **DATA)
    written = Path("serving/1/saved_model.pb").stat().st_mtime_ns
    assert sparkml.export(GOLDEN / "model-1-estimator", "serving", versioned=True, **DATA).path == first.path
    assert Path(sparkml.export(GOLDEN / "model-1-keras", "serving", versioned=True, **DATA).path).name == "2"
    assert Path("serving/1/saved_model.pb").stat().st_mtime_ns == written

    put("serving/2/notes.txt", "mine")
    with pytest.raises(SparkMLError, match="overwrite=True"):
        sparkml.export(GOLDEN / "model-1-keras", "serving/2", format="onnx", **DATA)
    sparkml.export(GOLDEN / "model-1-keras", "serving/2", format="onnx", overwrite=True, **DATA)
    left = {path.name for path in Path("serving/2").rglob("*") if path.is_file()}
    assert left == {"notes.txt", "model.onnx", "labels.txt", "export.json"}


@pytest.mark.slow
def test_an_export_that_disagrees_is_not_written(shapes):
    """Its answer hangs on one level of one pixel, which int8 cannot keep."""
    import tensorflow as tf

    def serve(image):
        values = tf.reshape(tf.cast(image, tf.float32), (-1, 192))
        return {"logits": tf.matmul(values, np.eye(192, 3, dtype=np.float32) / 255) + 1000.0}

    tf.saved_model.save(tf.Module(), "model", tf.function(serve, [tf.TensorSpec((None, 8, 8, 3), tf.uint8)]))
    card = replace(Card.read(locate(GOLDEN / "model-1-estimator")), shape=(8, 8, 3), classes=shapes.classes)
    card.write(Path("model"))
    with pytest.raises(
        SparkMLError, match=r"answer on \d\d\.\d% of 120 images, and has to on 90.0%. Nothing was written"
    ):
        sparkml.export("model", "phone", format="litert", quantize="int8", data=shapes)
    assert not Path("phone").exists()


def test_what_cannot_be_exported_is_refused_before_any_work():
    model = shutil.copytree(GOLDEN / "model-1-keras", Path("model"))
    put("taken/notes.txt", "mine")
    for options, message in [
        ({"output": "taken", "overwrite": True, **DATA}, "already holds other files"),
        ({"output": "taken", "versioned": True, **DATA}, "already holds other files"),
        ({"output": "new"}, "Pass data="),
        ({"output": "new", "quantize": "int8"}, 'for format="litert"'),
        ({"output": "new", "format": "tflite"}, "'litert'"),
    ]:
        with pytest.raises(SparkMLError, match=message):
            sparkml.export(model, **options)
    replace(Card.read(locate(model)), transform="digest").write(model)
    with pytest.raises(SparkMLError, match="transform"):
        sparkml.export(model, "new", **DATA)
    assert not Path("new").exists()


def test_a_version_is_free_only_if_it_is_new_or_was_left_half_written():
    def free():
        return Destination.latest_version(locate("serving")).free_version()

    assert free().folder.name == "1"
    put("serving/9/saved_model.pb", "somebody else's")
    put("made/saved_model.pb", "ours")
    assert free().folder.name == "10"
    free().ledger.announce([File.holding("saved_model.pb", b"ours")])
    assert free().folder.name == "10"
    free().fill(locate("made"))
    assert free().folder.name == "11"
