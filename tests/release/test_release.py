"""What the first release made, with its own code from git, opens, resumes and extends with today's."""

import io
import os
import runpy
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sparkml
from sparkml.serving import Predictor
from tests.helpers import PROJECT, command_here, mlflow_runs, run, write_classes

pytestmark = pytest.mark.slow
RELEASE = "d1513cf"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The folder in which the release ran the program."""
    if not (PROJECT / ".git").exists():
        pytest.skip("the release's code comes from git, and this is not a clone")
    code, folder = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("made")
    archive = subprocess.run(["git", "archive", RELEASE, "sparkml"], cwd=PROJECT, capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(code, filter="data")
    write_classes(folder / "photos", per_class=20)
    shutil.copy(Path(__file__).with_name("program.py"), folder)
    there = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(code)}}
    assert run(sys.executable, "-c", "import sparkml; print(sparkml.__file__)", **there).stdout.startswith(str(code))
    steps = ["dataset", "finished", "keras", "estimator", "outputs", "killed"]
    run(sys.executable, "program.py", *steps, status=-signal.SIGKILL, **there)
    return folder


@pytest.fixture
def today(made, spark, monkeypatch):
    """Runs a step of the program in this process, in the folder where the release ran it."""
    monkeypatch.chdir(made)

    def run_step(step, longer=False):
        monkeypatch.setenv("LONGER", str(int(longer)))
        monkeypatch.setattr(sys, "argv", ["program.py", step])
        runpy.run_path(str(made / "program.py"), run_name="__main__")

    return run_step


def epochs_begun(name):
    return [tuple(map(int, line.split())) for line in Path(f"{name}.epochs").read_text().splitlines()]


@pytest.mark.parametrize("is_touched", [False, True])
def test_the_same_prepare_finds_its_dataset_up_to_date(today, said, is_touched):
    """Touching a file makes `prepare` read the source again, and compare what it would write."""
    before = Path("data/manifest.json").read_bytes()
    if is_touched:
        Path("photos/red/0.png").touch()
    today("dataset")
    assert "is up to date" in said.text and Path("data/manifest.json").read_bytes() == before
    command_here("verify", "data")
    assert sparkml.open_dataset("data").counts == {"train": 48, "validation": 6, "test": 6}


def test_a_finished_search_is_not_run_again_and_extends_under_its_mlflow_run(today, said):
    before = sparkml.open_search("finished")
    assert (before.trials["score"].tolist(), Path(before.best.checkpoint, "total").read_text()) == ([6, 12], "12")
    today("finished", longer=True)
    after = sparkml.open_search("finished")
    assert after.trials[:2].equals(before.trials) and after.best.score == 18
    assert epochs_begun("finished") == [(trial, epoch) for trial in range(3) for epoch in (1, 2, 3)]
    assert after.run_id == before.run_id and sorted(mlflow_runs(after)[2]) == ["trial-000", "trial-001", "trial-002"]
    assert [record.message for record in said.records if record.levelname == "WARNING"] == []


def test_a_killed_search_goes_on_from_its_checkpoint(today):
    assert sparkml.open_search("unfinished").trials["epochs"].tolist() == [3, 2]
    begun = len(epochs_begun("unfinished"))
    today("unfinished")
    assert epochs_begun("unfinished")[begun:] == [(1, 3)]
    assert sparkml.open_search("unfinished").trials[["state", "score"]].values.tolist() == [
        ["complete", 6],
        ["complete", 12],
    ]


def test_its_outputs_are_written_again(today, spark):
    before = pd.read_csv("answers.csv")
    today("outputs", longer=True)
    after = pd.read_csv("answers.csv")
    assert after[["id", "prediction"]].equals(before[["id", "prediction"]])
    assert np.allclose(*(table["probabilities"].map(eval).tolist() for table in (before, after)), atol=1e-6)
    assert pd.read_csv("evaluation/metrics.csv")["count"][0] == 12
    assert sorted(row.id for row in sparkml.tfrecord.read(spark, "records").collect()) == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", ["keras", "estimator"])
def test_a_model_predicts_and_trains_on(today, kind):
    before = sparkml.open_search(kind).best
    predictor = Predictor(Path(kind, "trials/trial-000/model"))
    images, labels = sparkml.open_dataset("data").numpy("validation")
    chances = np.array(predictor.predict_all(images)["probabilities"])[range(len(labels)), labels]
    assert -np.log(chances).mean() == pytest.approx(before.score, abs=1e-4)  # the loss that the release recorded
    today(kind, longer=True)
    after = sparkml.open_search(kind)
    assert after.trials[["state", "epochs", "attempts"]].values.tolist() == [["complete", 3, 2]]
    assert "Epoch 1/3" not in after.best.log and after.best.score <= before.score
    assert Path(after.best._inside.model_folder().path) == Path(kind, "trials/trial-000/model").absolute()
