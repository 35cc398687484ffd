"""Starting points, targets, timeouts, population based training, the last round, retries and debugging."""

import json
import os
import random
import time
from pathlib import Path

import pytest

import sparkml
from sparkml import SparkMLError
from sparkml.search.confirmation import _is_lower
from sparkml.tuning.loop import SearchLoop
from tests.helpers import mlflow_runs, put, run, search

pytestmark = pytest.mark.usefixtures("spark")


@pytest.mark.slow
def test_start_points_run_first_and_a_target_ends_the_search():
    def train(trial):
        for epoch in trial.epochs():
            time.sleep(600 if trial.number == 0 else 0)
            trial.report(loss=trial.params["x"] / epoch)

    space = {"x": sparkml.uniform(0, 9), "depth": [1, 2], "wide": sparkml.choice([8], when={"depth": 2})}
    options = {"space": space, "start_points": [{"x": 9, "depth": 2}, {"x": 8, "depth": 1}, {"x": 1}], "target": 0.5}
    result = search(train, trials=50, **options)
    assert result.trials[["state", "epochs", "params.x"]].values.tolist() == [
        ["stopped", 0, 9],
        ["complete", 10, 8],
        ["stopped", 2, 1],
    ]
    assert [result.trial(number).params for number in (0, 1)] == [{"x": 9, "depth": 2, "wide": 8}, {"x": 8, "depth": 1}]
    assert result.best.score == 0.5
    assert len(search(train, trials=50, **options).trials) == 3


@pytest.mark.slow
def test_a_timeout_ends_trials_in_mid_epoch_and_keeps_what_they_had(monkeypatch):
    is_out_of_time = SearchLoop._is_out_of_time

    def once_both_have_begun(loop):  # however slowly the slots come up
        return loop._driver.busy_slots == 2 and loop._driver._state.trials[0].epochs and is_out_of_time(loop)

    def train(trial):
        if trial.number == 0:
            trial.report(loss=1, checkpoint=put(trial.folder / "weights", "w"))
        time.sleep(600)

    monkeypatch.setattr(SearchLoop, "_is_out_of_time", once_both_have_begun)
    result = search(train, trials=50, timeout=1)
    assert result.trials["state"].tolist() == ["stopped", "timed_out"]
    assert Path(result.best.checkpoint, "weights").read_text() == "w"


@pytest.mark.slow
def test_a_weak_trial_takes_a_strong_ones_checkpoint_and_perturbs_its_params():
    def train(trial):
        past = json.loads((trial.checkpoint / "past").read_text()) if trial.checkpoint else []
        for epoch in trial.epochs():
            past.append([trial.number, trial.params["rate"], trial.params["width"]])
            assert len(past) == epoch and len({width for _, _, width in past}) == 1
            trial.report(
                total=sum(rate for _, rate, _ in past), checkpoint=put(trial.folder / "past", json.dumps(past))
            )

    space = {"rate": sparkml.uniform(0, 1), "width": [1, 2]}
    points = [{"rate": rate / 100} for rate in (50, *range(1, 8))]
    result = search(
        train,
        space=space,
        start_points=points,
        scheduler="pbt",
        metric="total",
        mode="max",
        trials=8,
        parallel=1,
        tracking_uri=None,
    )
    assert result.trials[["state", "epochs"]].values.tolist() == [["complete", 10]] * 8
    first = result.trial(1).adoptions[0]
    assert (first["epoch"], first["donor"], abs(first["params"]["rate"] - 0.5)) == (2, 0, pytest.approx(0.1))
    assert result.best.score > result.trial(0).score == 5
    assert json.loads(Path(result.best.checkpoint, "past").read_text())[0][0] == 0
    assert len(list(Path("run").glob("trials/*/checkpoints/*"))) <= 4 * 2 + 3
    assert mlflow_runs(result)[2]["trial-001"].data.params["rate"] == str(result.trial(1).params["rate"])


@pytest.mark.slow
def test_under_pbt_a_keras_model_trains_at_its_new_learning_rate(shapes):
    def build(params, data):
        import keras

        model = keras.Sequential(
            [keras.Input(data.shape), keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), keras.layers.Dense(3)]
        )
        model.compile(keras.optimizers.SGD(params["lr"]), keras.losses.SparseCategoricalCrossentropy(True))
        return model

    options = {
        "space": {"lr": sparkml.loguniform(1e-6, 1e-1)},
        "start_points": [{"lr": 0.03}, {"lr": 1e-6}],
        "parallel": 1,
    }
    weak = search(sparkml.KerasTrainer(build), shapes, scheduler="pbt", metric="val_loss", epochs=2, **options).trial(1)
    assert [each["donor"] for each in weak.adoptions] == [0]
    optimizer = weak.load_model().optimizer
    assert (float(optimizer.learning_rate), int(optimizer.iterations)) == (pytest.approx(weak.params["lr"]), 6)


@pytest.mark.slow
def test_the_last_round_tells_a_real_lead_from_a_lucky_one(tmp_path):
    def train(trial):
        marker = tmp_path / f"{trial.params['x']} has run"
        luck = 5 * (trial.params["x"] == 3 and not marker.exists())
        marker.touch()
        return trial.params["x"] - luck + random.gauss(0, 0.01)

    options = {"space": {"x": [1, 2, 3]}, "sampler": "grid", "confirm": 2}
    real = search(train, trials=2, **options)
    assert real.confirmation.ahead and len(real.trials) == 2
    assert real.confirmation.table[["number", "mean", "seeds"]].round(1).values.tolist() == [[0, 1, 3], [1, 2, 3]]
    assert real.confirmation.table["std"].min() > 0
    lucky = search(train, trials=3, tracking_uri=os.environ["MLFLOW_TRACKING_URI"], **options)
    assert (lucky.best.number, lucky.confirmation.ahead) == (2, False)
    assert "trial-002 is behind trial-000" in lucky.confirmation.verdict
    assert len(mlflow_runs(lucky)[2]) == 3 + 9


def test_equal_trials_are_seldom_called_ahead():
    rng = random.Random(0)
    calls = [_is_lower([rng.gauss(0, 1) for _ in range(3)], [rng.gauss(0, 1) for _ in range(3)]) for _ in range(2000)]
    assert 0.02 < sum(calls) / 2000 <= 0.055


@pytest.mark.slow
def test_failed_trials_can_be_retried_but_not_unchanged_after_running_out_of_memory(tmp_path, said):
    def train(trial):
        if trial.number and not (tmp_path / "mended").exists():
            raise (OSError, MemoryError)[trial.number - 1]
        return 1

    assert search(train, trials=3).trials["state"].tolist() == ["complete", "failed", "failed"]
    put("mended", "")
    table = search(train, trials=3, retry_failed=True, tracking_uri=os.environ["MLFLOW_TRACKING_URI"]).trials
    assert table[["state", "attempts"]].values.tolist() == [["complete", 1], ["complete", 2], ["failed", 1]]
    assert "Not retrying trial-002" in said.text
    result = search(train, trials=3, retry_failed=True, parallel=1, tracking_uri=None)
    assert result.trials["error"].isna().all()
    assert {(child.info.status, "sparkml.error" in child.data.tags) for child in mlflow_runs(result)[2].values()} == {
        ("FINISHED", False)
    }


def test_one_trial_runs_in_the_calling_process():
    def train(trial):
        for epoch in trial.epochs():
            trial.report(loss=1 / (trial.params["x"] - epoch), pid=os.getpid())

    assert sparkml.debug_trial(train, params={"x": 3}, epochs=2) == [
        {"loss": loss, "pid": os.getpid()} for loss in (0.5, 1)
    ]
    with pytest.raises(ZeroDivisionError):
        sparkml.debug_trial(train, params={"x": 3})
    put("model.py", "def train(trial):\n    breakpoint()\n    return trial.params['x']")
    put("a.yaml", "tune: {trainer: {function: model.py:train}, output: run, space: {x: 7}, metric: m, mode: min}")
    stopped = run("sparkml", "tune", "a.yaml", "--debug", "4", input="p trial.number * 100\nc\n").stdout
    assert "400" in stopped and stopped.endswith("m=7\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start_points": [{"x": 2}]}, "x=2 is outside the space"),
        ({"start_points": [{"xx": 0.5}]}, "Did you mean 'x'"),
        ({"scheduler": "pbt", "space": {"x": [1, 2]}}, r"perturb=\['lr'\]"),
        ({"scheduler": "pbt", "confirm": 3}, "cannot rerun"),
        ({"confirm": 1}, "at least 2"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(SparkMLError, match=message):
        search(print, **options)
