import os
import random
from pathlib import Path

import numpy as np
import pytest

import sparkml
from sparkml import SparkMLError
from sparkml.reports.leaderboard import progress_line
from tests.helpers import helpers_left, put, search

pytestmark = pytest.mark.usefixtures("spark")


def test_trials_run_in_processes_of_their_own_and_the_best_epoch_counts(said):
    def train(trial):
        assert list(trial.folder.iterdir()) == [] and trial.checkpoint is None
        assert (trial.rank, trial.workers, os.environ["CUDA_VISIBLE_DEVICES"]) == (0, 1, "")
        draws = random.random() + np.random.rand()
        assert draws == random.Random(trial.seed).random() + np.random.RandomState(trial.seed).rand()
        for epoch in trial.epochs():
            state = put(trial.folder / "state/epoch", str(epoch))
            trial.report(score=trial.params["x"] - abs(epoch - 2), checkpoint=state.parent)
            trial.report({"pid": os.getpid(), "draws": draws})

    result = search(
        train, space={"x": [1, 2, 5, 4, 3], "k": "v"}, sampler="grid", metric="score", mode="max", trials=9, epochs=4
    )
    assert (result.best.number, result.best.params, result.best.score) == (2, {"x": 5, "k": "v"}, 5)
    assert Path(result.best.checkpoint, "epoch").read_text() == "2"
    table = result.trials
    assert list(table) == ["number", "state", "score", "epochs", "attempts", "error", "params.x", "params.k"]
    assert table[["state", "epochs", "attempts"]].values.tolist() == [["complete", 4, 1]] * 5
    for name in ("pid", "draws"):
        assert len({result.trial(number).metrics[name] for number in range(5)}) == 5
    assert sparkml.open_search("run").trials.equals(table)
    kept = sorted(path.parent.parent.name for path in Path("run").glob("trials/*/checkpoints/*"))
    assert kept == sorted(["trial-002", "trial-003", "trial-004"] * 2)
    assert "No GPU was found, so this runs on CPUs." in said.messages
    assert helpers_left() == []
    with pytest.raises(SparkMLError, match="saved no model"):
        result.best.load_model()


def test_weak_trials_are_stopped_however_they_loop():
    def train(trial):
        for epoch in trial.epochs() if trial.number % 2 else range(1, 10):
            trial.report(loss=trial.params["x"] + 1 / epoch)

    table = search(
        train, space={"x": list(range(8))}, sampler="grid", scheduler="asha", trials=8, epochs=9, parallel=1
    ).trials
    assert (table["state"][0], table["epochs"][0]) == ("complete", 9)
    assert set(table["state"][4:]) == {"stopped"}
    assert table["epochs"][4:].max() <= 3


@pytest.mark.slow
def test_the_same_call_resumes_a_larger_one_extends_and_a_changed_one_is_refused():
    def train(trial):
        return {"loss": trial.params["x"], "other": 1}

    first = search(train, sampler="tpe", tracking_uri=None)
    assert search(train, sampler="tpe").trials.equals(first.trials)
    longer = search(train, sampler="tpe", trials=5, tracking_uri=None)
    assert longer.trials["params.x"].nunique() == 5
    assert longer.trials[:2].equals(first.trials) and longer.run_id == first.run_id

    for change, message in [
        ({"space": {"x": [1]}}, r"space\['x'\] was uniform\(0.0, 1.0\), and is now choice\(\[1\]\)"),
        ({"metric": "other"}, "metric was 'loss', and is now 'other'"),
        ({"trainer": lambda trial: 1}, r"code has changed(.|\n)*-def train"),
    ]:
        with pytest.raises(SparkMLError, match=message):
            search(**{"trainer": train, **change})
    assert search(train, sampler="tpe", space={"x": [-1, -2]}, trials=7, resume="force").best.score == -2
    fresh = search(train, metric="other", overwrite=True)
    assert len(fresh.trials) == 2 and first.run_id and fresh.run_id is None


@pytest.mark.slow
def test_trials_also_start_from_a_fresh_interpreter(spark, monkeypatch):
    monkeypatch.setitem(spark.sparkContext.environment, "SPARKML_FORK", "0")

    def train(trial):
        import sys

        return float(sys.argv[1] == "fresh")

    assert search(train).trials["score"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "maximize"}, "mode should be 'min' or 'max'"),
        ({"sampler": "tep"}, "Did you mean 'tpe'"),
        ({"sampler": "grid"}, "A grid needs a list of values for 'x'"),
        ({"trials": 0}, "trials should be greater than or equal to 1"),
        ({"gpus": 1.5}, "whole number"),
        ({"space": None}, "'space' is required"),
        ({"tracking_uri": "./mlruns"}, "sqlite:///mlflow.db"),
        ({"trainer": sparkml.KerasTrainer(print)}, "needs a dataset"),
        ({"trainer": lambda params, data: 0}, "Did you mean sparkml.KerasTrainer"),
        ({"space": {"lr": (1e-4, 1e-2)}}, "Write uniform"),
        ({"data": "nowhere"}, "is not a dataset"),
    ],
)
def test_bad_options_are_refused_before_any_work(options, message):
    with pytest.raises(SparkMLError, match=message):
        search(**{"trainer": print, **options})
    assert not Path("run").exists()


def test_a_small_grid_takes_only_the_slots_that_it_can_use_and_counts_its_own_points(said):
    def tuned(*values, **options):
        said.clear()
        return search(lambda trial: trial.params["a"], space={"a": list(values)}, sampler="grid", trials=20, **options)

    assert "Of 1 trial: 1 complete" in progress_line(tuned(1)._inside.state) and "1 trial at once" in said.text
    assert len(tuned(1).trials) == 1 and "at once" not in said.text
    assert "Of 3 trials: 3 complete" in progress_line(tuned(2, 3, resume="force")._inside.state)
