"""What a trial may do wrong, and what that costs."""

import ctypes
import math
import os
import signal
import subprocess
import sys
import time

import pytest

import sparkml
from sparkml import SparkMLError
from tests.helpers import helpers_left, is_alive, mlflow_runs, search

pytestmark = pytest.mark.usefixtures("spark")
FAULTS = ("none", "raise", "exit", "_exit", "segfault", "kill", "hang", "nan", "inf", "flood", "silent", "hog", "alloc")


@pytest.fixture(scope="module")
def mayhem(spark, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mayhem")

    def train(trial):
        fault = trial.params["fault"]
        # A daemon: in a session of its own, and orphaned at once.
        daemon = subprocess.check_output("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True, text=True)
        earlier = [int(pid) for path in folder.glob("*.pids") for pid in path.read_text().split()]
        (folder / f"{fault}.pids").write_text(f"{os.getpid()} {daemon}")
        assert not any(map(is_alive, earlier))
        if fault == "raise":
            raise ValueError("the trainer's own words")
        if fault in ("exit", "_exit"):
            (sys.exit if fault == "exit" else os._exit)(0)
        if fault == "segfault":
            ctypes.string_at(0)
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hang":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(600)  # hangs here
        if fault in ("nan", "inf"):
            for epoch in trial.epochs():
                trial.report(loss=-5 if epoch == 1 else math.nan if fault == "nan" else -math.inf)
        if fault == "flood":
            print("first words\n" + "noise\n" * 3_000_000 + "last words")
        if fault == "hog":
            hoard = b"x" * 2**30
            time.sleep(len(hoard))
        if fault == "alloc":
            bytearray(2**50)
        return None if fault in ("silent", "nan", "inf") else 1.0

    options = {"trial_timeout": 6, "trial_memory": "600m", "parallel": 1, "sampler": "grid", "trials": len(FAULTS)}
    result = search(train, output=folder / "run", space={"fault": list(FAULTS)}, tracking_uri=None, **options)
    return result, {fault: result.trial(number) for number, fault in enumerate(FAULTS)}, folder


@pytest.mark.parametrize(
    ("fault", "state", "error"),
    [
        ("raise", "failed", "ValueError: the trainer's own words"),
        ("exit", "failed", "sys.exit(0)"),
        ("_exit", "failed", "exited with status 0"),
        ("segfault", "failed", "SIGSEGV"),
        ("kill", "failed", "killed by SIGKILL"),
        ("hang", "timed_out", "trial_timeout (6 s)"),
        ("nan", "diverged", "loss is nan at epoch 2"),
        ("inf", "diverged", "loss is -inf at epoch 2"),
        ("silent", "failed", "never gave the metric 'loss'"),
        ("hog", "failed", "Out of memory: it used"),
        ("alloc", "failed", "Out of memory"),
    ],
)
def test_a_fault_costs_its_trial_alone_and_is_named(mayhem, fault, state, error):
    result, trials, _ = mayhem
    assert trials[fault].state == state
    assert error in trials[fault].error
    assert result.trials["attempts"].max() == 1
    assert result.best.params == {"fault": "none"}


def test_logs_show_where_it_went_wrong(mayhem):
    trials = mayhem[1]
    assert 'raise ValueError("the trainer\'s own words")' in trials["raise"].log
    assert "sparkml/training" not in trials["raise"].log
    for fault in ("segfault", "hang"):
        assert 'test_failures.py", line' in trials[fault].log


def test_a_flood_keeps_its_start_and_its_end(mayhem):
    flood = mayhem[1]["flood"]
    assert flood.state == "complete"
    assert flood.log.startswith("first words") and flood.log.endswith("last words\n")
    assert len(flood.log) < 1_100_000 and "left out" in flood.log


def test_no_process_is_left_behind(mayhem):
    pids = [int(pid) for path in mayhem[2].glob("*.pids") for pid in path.read_text().split()]
    assert len(pids) == 2 * len(FAULTS)
    assert not any(map(is_alive, pids))
    assert helpers_left() == []


def test_mlflow_has_each_true_status(mayhem):
    _, parent, children = mlflow_runs(mayhem[0])
    statuses = {run.data.params["fault"]: run.info.status for run in children.values()}
    assert statuses == dict.fromkeys(FAULTS, "FAILED") | {"none": "FINISHED", "flood": "FINISHED", "hang": "KILLED"}
    assert (parent.info.status, parent.data.metrics["best_loss"]) == ("FINISHED", 1)


@pytest.mark.slow
def test_a_broken_trainer_stops_the_search_with_one_traceback_and_the_mended_one_starts_again():
    def train(trial):
        return trial.params["learning_rate"]

    with pytest.raises(SparkMLError, match="first 4 trials all failed in the same way") as raised:
        search(train, trials=200, tracking_uri=None, parallel=1)
    assert str(raised.value).count("Traceback") == 1
    assert 'return trial.params["learning_rate"]' in str(raised.value)
    stopped = sparkml.open_search("run")
    _, parent, children = mlflow_runs(stopped)
    assert len(stopped.trials) < 100 and parent.info.status == "FAILED"
    assert "RUNNING" not in {run.info.status for run in children.values()}
    assert search(lambda trial: trial.params["x"]).trials["state"].tolist() == ["complete"] * 2


@pytest.mark.slow
def test_a_wrong_metric_name_stops_the_search_with_the_names_reported():
    with pytest.raises(
        SparkMLError, match=r"first 2 trials(.|\n)*It gave: loss, val_accuracy. Did you mean 'val_accuracy'"
    ):
        search(lambda trial: trial.report(loss=1, val_accuracy=0.5), metric="val_acc", trials=200, parallel=1)


@pytest.mark.slow
def test_a_bad_corner_at_the_start_of_a_grid_does_not_stop_it():
    result = search(
        lambda trial: 1 / trial.params["a"], space={"a": [0, 1], "b": list(range(5))}, sampler="grid", trials=10
    )
    assert result.trials["state"].tolist() == ["failed"] * 5 + ["complete"] * 5
