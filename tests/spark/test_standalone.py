"""A standalone master with two workers, reached through spark-submit and through Spark Connect."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import sparkml
from tests import servers
from tests.helpers import PROJECT, is_alive, mlflow_runs, put, run, write_classes

pytestmark = pytest.mark.slow

LAYERS = """
import keras

def network(data, normalise):
    layers = [keras.Input(data.shape), keras.layers.Rescaling(1 / 255), keras.layers.Flatten()]
    middle = [keras.layers.BatchNormalization(momentum=0.5)] * normalise
    return keras.Sequential([*layers, *middle, keras.layers.Dense(3, kernel_initializer="zeros")])
"""
MODEL = """
import json, os, pathlib
import keras, numpy, psutil
from beside import network

def build(params, data):
    model = network(data, params["normalise"])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.02, momentum=0.5), loss, metrics=["accuracy"])
    return model

def callbacks(params):
    rank, notes = json.loads(os.environ["TF_CONFIG"])["task"]["index"], pathlib.Path(params["notes"])

    class Witness(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            is_due = params["normalise"] and rank == 1 and self.model.optimizer.iterations.numpy() == 8
            if is_due and not (notes / "killed").exists():
                (notes / "killed").touch()
                next(each for each in psutil.Process().parents() if each.name() == "java").kill()

        def on_epoch_end(self, epoch, logs=None):
            weights = numpy.concatenate([each.ravel() for each in self.model.get_weights()])
            numpy.save(notes / f"{params['normalise']}-{rank}-{epoch}", weights)
            (notes / f"steps-{rank}").write_text(str(int(self.model.optimizer.iterations)))
            assert float(self.model.optimizer.learning_rate) > 0
            (notes / f"folder-{rank}").write_text(os.getcwd())

    table = keras.callbacks.CSVLogger(notes / f"{params['normalise']}.csv", append=True)
    return [Witness(), keras.callbacks.ReduceLROnPlateau(), keras.callbacks.EarlyStopping(patience=9), table]
"""
JOB = """
import pathlib, sparkml
from sparkml.shipping.reference import refer_to

data = sparkml.prepare("photos", "data", splits={"train": 0.8, "validation": 0.125, "test": 0.075})
trainer = sparkml.KerasTrainer(refer_to("model.py:build"), callbacks=refer_to("model.py:callbacks"))
same = {"notes": str(pathlib.Path.cwd()), "fit_class_weight": {"red": 3}}
space = {"normalise": [0, 1], "batch_size": [96, 16], **same}
points = [{"normalise": 0, "batch_size": 96}, {"normalise": 1, "batch_size": 16}]
result = sparkml.tune(
    trainer, data, output="run", space=space, start_points=points, metric="val_f1_macro", mode="max", trials=2,
    epochs=3, workers=2, scheduler="none",
)
print("accuracy", sparkml.evaluate(result.trial(1), data).metrics["value"][0])
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with servers.standalone(tmp_path_factory.mktemp("cluster")) as found:
        yield found


def test_two_workers_train_one_model_under_spark_submit_and_survive_an_executors_death(cluster, monkeypatch):
    write_classes("photos", per_class=40)
    put("beside.py", LAYERS)
    put("model.py", MODEL)
    done = run("spark-submit", "--master", cluster[0], put("job.py", JOB))
    assert "accuracy 1.0" in done.stdout
    result, data = sparkml.open_search("run"), sparkml.open_dataset("data")
    assert result.trials[["state", "epochs", "attempts"]].values.tolist() == [["complete", 3, 1], ["complete", 3, 2]]
    assert "will go on after epoch 1" in done.stdout and len(mlflow_runs(result)[2]) == 2
    assert all("worker-" in Path(f"folder-{rank}").read_text() for rank in (0, 1))
    for name in ("0-{}-2.npy", "1-{}-2.npy"):
        assert np.array_equal(np.load(name.format(0)), np.load(name.format(1)))
    assert [Path(f"steps-{rank}").read_text() for rank in (0, 1)] == ["18", "18"]
    assert [line.partition(",")[0] for line in Path("0.csv").read_text().split()] == ["epoch", "0", "1", "2"]

    monkeypatch.syspath_prepend(".")
    from model import build

    weights, trial = [], result.trial(0)

    def callbacks(params):
        import keras

        callback = keras.callbacks.LambdaCallback(on_train_end=lambda _: weights.extend(callback.model.get_weights()))
        return [callback, keras.callbacks.ReduceLROnPlateau()]

    alone = sparkml.debug_trial(
        sparkml.KerasTrainer(build, callbacks=callbacks), data, params=trial.params, epochs=3, metric="val_f1_macro"
    )
    assert np.load("0-0-2.npy") == pytest.approx(np.concatenate([each.ravel() for each in weights]), abs=1e-6)
    assert data.counts["validation"] % 2 == 1
    assert [trial._inside.state.history[epoch] for epoch in (1, 2, 3)] == [
        pytest.approx(each, rel=1e-4) for each in alone
    ]


CONNECTED = """
import json, os, pathlib, sys, time, urllib.request
from pyspark.sql import SparkSession
import sparkml
from tests.helpers import PROJECT, search, wait_until

spark, here = SparkSession.builder.remote(sys.argv[1]).getOrCreate(), pathlib.Path.cwd()
cores = lambda: json.load(urllib.request.urlopen(sys.argv[2]))["coresused"]
assert cores() == 0
data = sparkml.prepare("photos", "data")

def train(trial):
    (here / f"began-{trial.number}").write_text(os.getcwd())
    wait_until(lambda: len(list(here.glob("began-*"))) >= 2)
    for epoch in trial.epochs():
        trial.report(loss=trial.number + 1 / epoch, images=len(trial.data.numpy("train")[0]))

result = search(train, data, trials=6, epochs=9, scheduler="asha")
print(json.dumps([result.trials["state"].tolist(), result.trials["attempts"].tolist(), result.best.metrics["images"]]))

def stall(trial):
    (here / f"stalled-{trial.number}").write_text(str(os.getpid()))
    time.sleep(600)

running = sparkml.tune_in_background(stall, output="stalled", space={}, metric="loss", mode="min", tracking_uri="none")
wait_until(lambda: list(here.glob("stalled-*")))
print(json.dumps([running.stop()._inside.state.outcome, len(spark.range(10).collect())]))
wait_until(lambda: cores() == 0)

answer = sparkml.predict_udf(PROJECT / "tests/golden/model-1-estimator", shared_folder=here)
files = spark.read.format("binaryFile").load(str(here / "photos/red")).coalesce(1)
assert {row[0].prediction for row in files.select(answer("content")).collect()} == {"cat"}
"""


def test_through_spark_connect_a_search_grows_from_no_executor_stops_early_and_is_cancelled(cluster, tmp_path):
    [port] = servers.free_ports(1)
    settings = {
        "connect.grpc.binding.address": "127.0.0.1",
        "connect.grpc.binding.port": port,
        "dynamicAllocation.enabled": "true",
        "dynamicAllocation.shuffleTracking.enabled": "true",
        "dynamicAllocation.executorIdleTimeout": "6s",
        "executor.cores": 1,
        "speculation": "true",
        "speculation.task.duration.threshold": "1s",
        "ui.enabled": "false",
    }
    command = [
        "spark-submit",
        "--master",
        cluster[0],
        *(f"--conf=spark.{key}={value}" for key, value in settings.items()),
    ]
    command += ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer", "spark-internal"]
    write_classes("photos")
    script = put("script.py", f"import sys; sys.path.append({str(PROJECT)!r})\n{CONNECTED}")
    with servers.serving(command, tmp_path / "connect", lambda: servers.listens(port), PYSPARK_PYTHON=sys.executable):
        done = run(sys.executable, script, f"sc://127.0.0.1:{port}", cluster[1].url)
    (states, attempts, images), stopped = map(json.loads, done.stdout.splitlines())
    assert (states[0], states[-1], attempts, images) == ("complete", "stopped", [1] * 6, 24)
    assert len({Path(f"began-{number}").read_text() for number in (0, 1)}) == 2
    assert stopped == ["interrupted", 10]
    assert not any(is_alive(int(path.read_text())) for path in Path().glob("stalled-*"))
