"""From a trained model to predictions, a registered model and a server, for both kinds of trainer."""

import base64
import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import ImageOps

import sparkml
from sparkml import SparkMLError
from tests import servers
from tests.helpers import encoded, mlflow_runs, picture, put, run, run_python, write_classes

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spark")]
NAMES = ("=1+1", "<b>", "猫")


def keras_trainer():
    import keras

    @keras.saving.register_keras_serializable("cell")
    class Centre(keras.layers.Layer):
        def build(self, shape):
            self.middle = self.add_weight(shape=(), initializer=keras.initializers.Constant(0.5), trainable=False)

        def call(self, images):
            return keras.ops.cast(images, "float32") / 255 - self.middle

    def build(params, data):
        model = keras.Sequential([keras.Input(data.shape), Centre(), keras.layers.Flatten(), keras.layers.Dense(3)])
        model.compile(keras.optimizers.SGD(0.05), keras.losses.SparseCategoricalCrossentropy(True))
        return model

    return sparkml.KerasTrainer(build), {"batch_size": 8}


def estimator_trainer():
    recipe = {"fit_flip": "both", "fit_class_weight": "balanced", "fit_schedule": "cosine"}
    return sparkml.EstimatorTrainer(sparkml.models.estimator_resnet), {
        "batch_size": 4,
        "width": 4,
        "lr": 0.01,
        **recipe,
    }


@pytest.mark.parametrize("kind", [keras_trainer, estimator_trainer])
def test_predict_pyfunc_and_the_server_agree_with_training(kind, tmp_path):
    photos = write_classes("photos", NAMES, 30, (20, 28))
    data = sparkml.prepare(photos, "data", size=8, encoding="jpeg", transform=lambda image: ImageOps.invert(image))
    trainer, params = kind()
    trial = sparkml.train(trainer, data, output="run", params=params, epochs=2, metric="val_f1_macro", mode="max")
    assert (
        trial.score == 1
        and trial._inside.state.usage[2]["examples_per_second"] > 0 <= trial._inside.state.usage[2]["input_wait_share"]
    )

    evaluation = sparkml.evaluate(trial, data, gates={"accuracy": {"min": 0.9}}, register_as=kind.__name__)
    assert (evaluation.passed, evaluation.model_uri) == (True, f"models:/{kind.__name__}/1")
    client, parent, children = mlflow_runs(sparkml.open_search("run"))
    for each in (parent, children["trial-000"]):
        assert each.data.metrics["test_accuracy"] == 1
        assert "evaluation-test.html" in [file.path for file in client.list_artifacts(each.info.run_id)]

    if kind is keras_trainer:  # a source without splits is not logged as the test split
        sparkml.evaluate(trial, photos)
        assert client.get_run(parent.info.run_id).data.metrics["all_accuracy"] == 1

    put("photos/broken.png", encoded(picture(0, 0))[:60])
    rows = {row.id: row for row in sparkml.predict(evaluation.model_uri, photos, output="answers.csv").collect()}
    assert len(rows) == 91 and "truncated" in rows["broken.png"].error and rows["broken.png"].prediction is None
    ids = [row.id for row in data.to_spark("test").collect()]
    assert [rows[name].prediction for name in ids] == [name.partition("/")[0] for name in ids]
    with open("answers.csv", encoding="utf-8") as file:
        assert {row["prediction"] for row in csv.DictReader(file)} == {"'=1+1", "<b>", "猫", ""}

    np.save("stored.npy", data.numpy("test")[0])
    loaded = run_python(
        f"""
        import json, pathlib, mlflow, numpy, pandas, scipy.special
        model = mlflow.pyfunc.load_model("runs:/{parent.info.run_id}/model")
        files = [pathlib.Path("photos", name).read_bytes() for name in {ids!r}]
        import sparkml
        shipped = model.predict(pandas.DataFrame({{"image": files}}))["probabilities"].tolist()
        from sparkml.training.saved import load
        direct = load(pathlib.Path("run/trials/trial-000/model")).predict(numpy.load("stored.npy"))
        direct = direct["probabilities"] if isinstance(direct, dict) else scipy.special.softmax(direct, 1)
        print(json.dumps([shipped, direct.tolist(), "/code/" in sparkml.__file__]))
        """
    )
    shipped, direct, is_own_copy = json.loads(loaded.stdout.splitlines()[-1])
    expected = np.array([rows[name].probabilities for name in ids])
    assert is_own_copy and np.allclose(shipped, expected, atol=1e-5) and np.allclose(direct, expected, atol=1e-5)

    [port] = servers.free_ports(1)
    command = ["mlflow", "models", "serve", "-m", evaluation.model_uri, "--env-manager", "local", "--port", port]
    with servers.serving(
        [*command, "--host", "127.0.0.1"], tmp_path / "server", lambda: servers.fetch(f"http://127.0.0.1:{port}/ping")
    ):
        files = [{"image": base64.b64encode((photos / name).read_bytes()).decode()} for name in (ids[0], "broken.png")]
        good, bad = json.loads(servers.fetch(f"http://127.0.0.1:{port}/invocations", {"dataframe_records": files}))[
            "predictions"
        ]
    assert good["prediction"] == rows[ids[0]].prediction and np.allclose(good["probabilities"], expected[0], atol=1e-5)
    assert bad["error"] == rows["broken.png"].error

    with pytest.raises(SparkMLError, match="Did you mean 'label'"):
        sparkml.evaluate("run", data, slices=["lable"])
    with pytest.raises(SparkMLError, match=r"exists. Pass overwrite"):
        sparkml.predict("run", photos, output="answers.csv")


def test_a_folder_goes_from_init_to_a_failed_gate_with_no_tensorflow_on_the_driver():
    write_classes("my photos", per_class=20)
    assert "60 images in 3 classes" in run("sparkml", "init", "my photos").stdout
    command = """
import atexit, pathlib, sys
from sparkml.cli import main
atexit.register(lambda: pathlib.Path("loaded").write_text(str("tensorflow" in sys.modules)))
main()
"""
    overrides = [
        "tune.trials=1",
        "tune.epochs=2",
        "tune.tracking_uri=none",
        "evaluate.gates.log_loss.max=0",
        "evaluate.register_as=never",
        "export.output=never",
    ]
    done = run("python", "-c", command, "run", "sparkml.yaml", *overrides, "--json", status=3)
    summary = json.loads(done.stdout)
    assert not re.search(r"WARN|INFO|log4j|tensorflow|Traceback", done.stderr)
    assert (summary["prepare"]["counts"]["train"], summary["tune"]["best"]["epochs"]) == (48, 2)
    assert (summary["evaluate"]["passed"], summary["evaluate"]["model_uri"]) == (False, None)
    assert "so it is not exported" in done.stderr and not Path("never").exists()
    assert Path("loaded").read_text() == "False" and Path("runs/my_photos-evaluation/evaluation.html").exists()
    assert "Epoch 2/2" in run("sparkml", "inspect", "runs/my_photos", "--trial", "0").stdout
