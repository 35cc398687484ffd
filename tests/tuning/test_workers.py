"""Groups of workers, with plain functions. tests/spark/test_standalone.py has TensorFlow's all-reduce."""

import json
import os
import socket
import time
from pathlib import Path

import pytest

import sparkml
from sparkml import SparkMLError
from tests.helpers import helpers_left, put, search, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spark")]


def test_a_group_starts_stops_fails_and_times_out_as_one(tmp_path):
    def train(trial):
        config = json.loads(os.environ["TF_CONFIG"])
        host, port = config["cluster"]["worker"][config["task"]["index"]].split(":")
        assert (config["task"]["index"], trial.workers) == (trial.rank, 2)
        with socket.create_server((host, int(port))):
            for epoch in trial.epochs():
                (tmp_path / f"epoch-{trial.number}-{trial.rank}").write_text(str(epoch))
                if trial.number == 2 and trial.rank == 1:
                    raise KeyError("the second worker's own")
                time.sleep(600 * (trial.number > 1))
                trial.report(loss=trial.number + 1 / epoch)

    table = search(train, workers=2, trials=4, epochs=4, scheduler="asha", trial_timeout=5).trials
    assert table["state"].tolist() == ["complete", "stopped", "failed", "timed_out"]
    assert [Path(f"epoch-{number}-{rank}").read_text() for number in (0, 1) for rank in (0, 1)] == list("4411")
    assert table["error"][2].startswith("Worker 1: KeyError") and helpers_left() == []
    with pytest.raises(SparkMLError, match="3 workers were asked for, but Spark runs 2 tasks"):
        search(train, output="more", workers=3)


def test_two_searches_that_each_hold_half_a_group_both_end(tmp_path, monkeypatch):
    from sparkml.slots.pool import Pool

    resize, halves = Pool.resize, set()

    def one_slot_each_at_first(pool, useful):
        halves.update([pool] * len(pool))
        resize(pool, useful if len(halves) == 2 else 1)

    monkeypatch.setattr(Pool, "resize", one_slot_each_at_first)
    monkeypatch.setattr("sparkml.slots.pool._FIRST_PATIENCE_SECONDS", 1)
    same = {"space": {}, "metric": "loss", "mode": "min", "trials": 1, "workers": 2, "tracking_uri": "none"}
    searches = [sparkml.tune_in_background(lambda trial: trial.workers, output=name, **same) for name in "ab"]
    assert [each.wait(120).best.score for each in searches] == [2, 2] and len(halves) == 2


def test_two_searches_share_a_session_and_one_can_be_stopped_and_resumed(spark, tmp_path):
    def train(trial):
        (tmp_path / trial.params["name"]).touch()
        wait_until(lambda: (tmp_path / "b").exists() and (trial.params["name"] == "b" or (tmp_path / "go").exists()))
        return 1

    same = {"metric": "loss", "mode": "min", "trials": 1, "tracking_uri": "none"}
    running = sparkml.tune_in_background(train, output="run-a", space={"name": "a"}, **same)
    wait_until(Path("a").exists)
    assert sparkml.tune(train, output="run-b", space={"name": "b"}, **same).best.score == 1
    with pytest.raises(TimeoutError):
        running.wait(0.1)
    assert (running.done, running.now().trials["state"].tolist()) == (False, ["running"])
    assert running.stop().trials["state"].tolist() == ["waiting"]
    assert spark.sparkContext.statusTracker().getActiveJobsIds() == []
    put("go", "")
    assert sparkml.tune_in_background(train, output="run-a", space={"name": "a"}, **same).watch().best.score == 1


def test_train_takes_a_searchs_best_params_and_trains_on_when_asked_for_more():
    def train(trial):
        total = int((trial.checkpoint / "total").read_text()) if trial.checkpoint else 0
        for _ in trial.epochs():
            total += trial.params["x"]
            trial.report(val_loss=-total, checkpoint=put(trial.folder / "total", str(total)))

    found = search(train, space={"x": [1, 2], "sizes": sparkml.constant([8, 8])}, metric="val_loss", epochs=1)
    same = {"output": "long", "params": found, "tracking_uri": "none", "timeout": "5m"}
    assert sparkml.train(train, epochs=2, **same).score == -4
    longer = sparkml.train(train, epochs=5, **same)
    assert (longer.score, longer.params, longer._inside.state.attempts) == (-10, {"x": 2, "sizes": [8, 8]}, 2)
    with pytest.raises(SparkMLError, match='Pass mode="max"'):
        sparkml.train(train, output="other", metric="val_accuracy")
    with pytest.raises(SparkMLError, match="train needs another folder"):
        sparkml.train(train, output="run", params=found, overwrite=True)
