import json
import os
import re
import signal
import subprocess
import urllib.request
from pathlib import Path

import psutil
import pytest

import sparkml
from tests.helpers import PROJECT, is_alive, put, run, wait_until


def test_exit_status_tells_bad_usage_from_failure():
    assert "Did you mean 'prepare'" in run("sparkml", "run", put("a.yaml", "prepar: {}"), status=2).stderr
    assert "size should be" in run("sparkml", "prepare", "in", "out", "--size", "0", status=2).stderr
    assert re.fullmatch(r"Error: .*/in does not exist.*\n", run("sparkml", "prepare", "in", "out", status=1).stderr)
    assert os.listdir() == ["a.yaml"]


def test_inspect_describes_a_dataset(shapes):
    assert "train 96, validation 12, test 12" in run("sparkml", "inspect", shapes.path).stdout
    assert json.loads(run("sparkml", "inspect", shapes.path, "--json").stdout)["classes"] == shapes.classes


@pytest.mark.slow
def test_the_demo_runs_quietly_and_its_dashboard_opens(monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    done = run("sparkml", "demo")
    assert sparkml.open_search("sparkml-demo/digits").best.score > 0.9
    assert "val_accuracy" in done.stdout and "sparkml ui sparkml-demo/digits" in done.stdout
    assert not re.search(r"WARN|INFO|log4j|tensorflow|Traceback", done.stderr)

    with subprocess.Popen(
        ["sparkml", "ui", "sparkml-demo/digits", "--no-browser"], stdout=subprocess.PIPE, text=True
    ) as ui:
        try:
            address = re.search(r"http://127\.0\.0\.1:\d+", ui.stdout.readline())[0]
            run_id = sparkml.open_search("sparkml-demo/digits").run_id
            with urllib.request.urlopen(f"{address}/api/2.0/mlflow/runs/get?run_id={run_id}") as reply:
                assert json.load(reply)["run"]["info"]["status"] == "FINISHED"
            servers = psutil.Process(ui.pid).children(recursive=True)
        finally:
            ui.send_signal(signal.SIGINT)
    assert ui.returncode == 130
    wait_until(lambda: not any(is_alive(server.pid) for server in servers))


@pytest.mark.slow
def test_the_prepare_job_runs_under_spark_submit_and_gives_the_same_shards_on_one_core(shapes):
    images = Path(shapes.path).parent / "images"
    run("spark-submit", "--master", "local[1]", PROJECT / "jobs/prepare_job.py", images, "out")
    assert sparkml.open_dataset("out")._manifest.shards == shapes._manifest.shards
