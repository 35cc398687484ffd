"""What a profile holds. Whether it names planted faults depends on timing, so benchmarks/faults.py checks that."""

import json
from pathlib import Path

import numpy as np
import pytest

import sparkml
from sparkml import SparkMLError
from sparkml.profiling import traces
from sparkml.profiling.advice import Paces
from sparkml.profiling.measurements import Measurements
from sparkml.profiling.probe import AGAIN, AS_GIVEN
from sparkml.profiling.result import measurements_of


def stored(step, model, fetch, **more):
    ops = [
        {
            "op": "gradient_tape/functional/conv/Conv2DBackpropFilter",
            "type": "Conv",
            "device": "GPU",
            "seconds": model,
            "bytes": 8,
        }
    ]
    ops += [{"op": "functional/lookup/Unique", "type": "Unique", "device": "CPU", "seconds": model / 4, "bytes": None}]
    times = {"step_seconds": step, "model_seconds": model, "input_seconds": fetch, "first_step_seconds": 1}
    return {"name": "<b>", "batch_size": 10, "ops": ops, "advice": [], **times, **more}


def test_the_verdict_and_the_findings_follow_from_the_measurements():
    advice = [{"setting": name, "examples_per_second": 1, "gain": gain} for name, gain in (("real", 2), ("noise", 1.3))]
    starved = Measurements(stored(4, 1, 4, advice=advice, noise=1.2))
    assert (starved.verdict, starved.summary["speed_up_with_perfect_input"]) == ("input", 4)
    assert starved.layers[["layer", "direction"]].values.tolist() == [["conv", "backward"], ["lookup", "forward"]]
    said = " ".join(starved.findings)
    assert "on the CPU while the rest is on a GPU: functional/lookup/Unique" in said
    assert "real was 2.00 times" in said and "noise was" not in said and b"<b></" not in starved.report()
    assert "advised only from 1.44 times" in said
    assert Measurements(stored(2, 1, 0.01)).verdict == "compute"


def test_noisy_timings_are_called_that_and_so_is_a_noisy_baseline():
    quiet, noisy = Measurements(stored(1, 1, 0.01, noise=1.1)), Measurements(stored(2, 4, 0.01))
    assert "differed by 2.0 times" in noisy.findings[0] and "unreliable" not in " ".join(quiet.findings)
    assert "differed by 2.8 times" in Measurements(stored(1, 1, 0.01, noise=2.8)).findings[0]
    quiet.compare(noisy, 0.1)
    assert quiet.findings[0] == "It is 2.00 times as fast as the baseline, whose own timings were unreliable."


def paces_of(*timings):
    paces = Paces()
    paces.references["jpeg"] = "raw"
    for timing in timings:
        paces.add(*timing)
    return paces


def test_a_gain_must_show_twice():
    paces = paces_of((AS_GIVEN, 100), ("lucky", 150), ("real", 200), ("slow", 90), ("raw", 300), ("jpeg", 600))
    assert paces.to_confirm() == {"lucky", "real", AGAIN, "jpeg", "raw"}
    for timing in (("lucky", 100), ("real", 210), ("raw", 500), ("jpeg", 700), (AGAIN, 100)):
        paces.add(*timing)
    gains = {row["setting"]: row["gain"] for row in paces.rows()}
    assert gains == {AS_GIVEN: 1, "lucky": 1, "real": 2, "slow": 0.9, "jpeg": 1.5} and paces.noise() == 1
    assert not paces_of((AS_GIVEN, 100), ("slow", 90), ("jpeg", 600)).to_confirm()


@pytest.mark.parametrize(("failed", "left"), [("flaky", {"jpeg"}), ("raw", {"flaky"}), (AGAIN, {"flaky", "jpeg"})])
def test_a_setting_that_fails_when_it_is_tried_again_has_no_gain(failed, left):
    paces = paces_of((AS_GIVEN, 100), ("flaky", 150), ("raw", 300), ("jpeg", 600))
    paces.discard(failed)
    assert {row["setting"] for row in paces.rows()} == {AS_GIVEN, *left} and paces.noise() == 1


def test_noise_shows_in_any_repeat_but_two_trials_may_really_be_more_than_twice_as_fast_as_one():
    assert paces_of((AS_GIVEN, 100), (AGAIN, 100), (AGAIN, 150)).noise() == 1.5
    assert paces_of((AS_GIVEN, 100), (AGAIN, 100), ("parallel: 2", 270)).noise() == 1


def test_ops_that_overlap_share_the_time():
    events = [
        traces.Event(name, "CPU", name, start, seconds, seconds, {})
        for name, start, seconds in (
            ("while/body/_1/while/cond/then/_20/StatefulPartitionedCall/a:A", 0, 4),
            ("body/b:B", 2, 4),
        )
    ]
    assert [(row["op"], row["seconds"]) for row in traces.op_rows(events, 1)] == [("a", 3), ("body/b", 3)]


@pytest.mark.slow
def test_a_keras_trainer_is_profiled_on_a_slot_and_logged(shapes, tracking_uri, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setattr("sparkml.profiling.experiments._TIMING_SECONDS", 0.05)  # no figure is asserted

    def build(params, data):
        import keras

        layers = [
            keras.Input(data.shape),
            keras.layers.Conv2D(64, 3, name="wide"),
            keras.layers.Flatten(),
            keras.layers.Dense(3),
        ]
        model = keras.Sequential(layers)
        model.compile(keras.optimizers.SGD(0.0), keras.losses.SparseCategoricalCrossentropy(True))
        return model

    found = sparkml.profile(sparkml.KerasTrainer(build), shapes, steps=5, output="out")
    assert found.ops.query("layer == 'wide' and direction == 'forward'")["bytes"].max() == 32 * 6 * 6 * 64 * 4
    assert found.ops["share"].sum() == pytest.approx(1) and "backward" in set(found.layers["direction"])
    assert len(found.evaluation_ops) and found.input["buffer"].max() >= 1
    tried = set(found.advice.dropna(subset="gain")["setting"])
    assert tried >= {
        "batch_size: 64",
        "fit_xla: true",
        "fit_memory: false",
        "prepare with encoding: jpeg",
        "parallel: 2",
    }
    assert any(
        event["ph"] == "X" and "wide" in event["name"]
        for event in json.loads(Path("out/trace.json").read_text())["traceEvents"]
    )
    assert measurements_of("out").ops.equals(found.ops)
    client = MlflowClient(tracking_uri)
    [run] = client.search_runs([client.get_experiment_by_name("sparkml").experiment_id], "run_name = 'profile-build'")
    assert [file.path for file in client.list_artifacts(run.info.run_id)] == ["profile.html", "trace.json"]


@pytest.mark.slow
def test_an_estimator_is_profiled_with_its_own_input(spark):
    def input_fn():
        import tensorflow as tf

        return (
            tf.data.Dataset.range(64)
            .map(lambda at: tf.ensure_shape(tf.py_function(lambda: tf.ones(50), [], tf.float32), [50]))
            .batch(4)
        )

    def model_fn(features, mode):
        import tensorflow as tf

        loss = tf.reduce_mean(tf.compat.v1.layers.dense(features, 70, name="only"))
        step = tf.compat.v1.train.GradientDescentOptimizer(0.0).minimize(loss, tf.compat.v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)

    found = sparkml.profile(
        sparkml.EstimatorTrainer(model_fn, input_fn=input_fn), steps=5, advice=False, tracking_uri="none"
    )
    assert found.ops.query("layer == 'only' and direction == 'forward'")["bytes"].max() == 4 * 70 * 4
    assert "op EagerPyFunc" in set(found.input["stage"])


@pytest.mark.slow
def test_a_function_is_profiled_three_ways_and_guarded_against_a_baseline():
    import tensorflow as tf

    before = sparkml.Profile(Measurements(stored(1e-12, 1e-12, 0)))
    found = sparkml.profile_function(lambda x: tf.matmul(x, x), np.ones((64, 64), "float32"), steps=3, baseline=before)
    assert found.advice.dropna(subset="gain")["setting"].tolist() == ["graph", "eager", "XLA"]
    assert not found.passed and "slower than the baseline" in found.findings[0] and "MatMul" in found.findings[0]
    assert sparkml.profile_function(tf.nn.relu, np.ones(4, "float32"), steps=1).ops["type"].tolist() == ["Relu"]
    with pytest.raises(SparkMLError, match="is not a profile"):
        found.slowdown("nowhere")
