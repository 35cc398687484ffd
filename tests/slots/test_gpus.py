import json
import os

import pytest

from sparkml import SparkMLError
from sparkml.slots import gpus
from tests.helpers import PROJECT, put, run, run_python, search

CARDS = [gpus.Card(str(index), f"GPU-{index}abc", 16000) for index in range(4)]

# Each trial waits for the others, so the search ends only if they all run at once.
WITNESS = """
import json, os, sys, time
from pathlib import Path
from pyspark.sql import SparkSession
import sparkml

def seen(name, count, **options):
    folder = Path(name + "-seen").absolute()
    folder.mkdir()

    def train(trial):
        view = [os.environ[key] for key in ("CUDA_VISIBLE_DEVICES", "TF_FORCE_GPU_ALLOW_GROWTH", "OMP_NUM_THREADS")]
        (folder / str(trial.number)).write_text(json.dumps(view))
        while len(list(folder.iterdir())) < count:
            time.sleep(0.05)
        return 0

    sparkml.tune(train, output=name, space={}, metric="loss", mode="min", trials=count, tracking_uri="none", **options)
    return sorted(json.loads(path.read_text()) for path in folder.iterdir())
"""


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, ["0", "1", "2", "3"]), ("3, 1", ["3", "1"]), ("GPU-2a", ["GPU-2a"]), ("0,-1,1", ["0"]), ("", [])],
)
def test_the_users_own_restriction_is_kept(monkeypatch, visible, expected):
    monkeypatch.setattr(gpus, "all_cards", lambda: CARDS)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES") if visible is None else monkeypatch.setenv(
        "CUDA_VISIBLE_DEVICES", visible
    )
    assert gpus.workstation_addresses() == expected


def test_cards_are_dealt_whole_in_pairs_or_packed():
    assert gpus.deal(["0", "1", "2"], 2) == [["0", "1"]]
    assert gpus.deal(["0", "1"], 1 / 3) == [["0"], ["1"]] * 3


def test_a_fraction_is_a_memory_limit(monkeypatch):
    monkeypatch.setattr(gpus, "all_cards", lambda: CARDS)
    assert gpus.environment(["1"], 0.25)[gpus.LIMIT_VARIABLE] == str(4000 - 512)
    assert gpus.LIMIT_VARIABLE not in gpus.environment(["1"], 1)


def test_a_gpu_that_is_not_there_is_refused_at_once(spark):
    with pytest.raises(SparkMLError, match="gpus=1 was asked for, but this machine has no GPU"):
        search(lambda trial: 0, gpus=1)
    assert not os.path.exists("run/journal")


@pytest.mark.slow
def test_a_workstation_with_four_cards_runs_four_trials_at_once():
    done = run_python(
        WITNESS
        + """
from sparkml.slots import gpus
del os.environ["CUDA_VISIBLE_DEVICES"]
gpus.all_cards = lambda: [gpus.Card(str(index), f"GPU-{index}", 16000) for index in range(4)]
SparkSession.builder.master("local[5]").config("spark.ui.enabled", "false").getOrCreate()
print(json.dumps([view[:2] for view in seen("whole", 4)]))
"""
    )
    assert json.loads(done.stdout) == [[card, "true"] for card in "0123"]
    assert "4 trials at once" in done.stderr


@pytest.mark.slow
def test_on_executors_a_trial_sees_only_the_gpus_that_spark_gave_its_slot(tmp_path):
    put("discover.sh", """#!/bin/sh\necho '{"name": "gpu", "addresses": ["4", "5"]}'\n""").chmod(0o755)
    done = run_python(
        WITNESS
        + f"""
del os.environ["CUDA_VISIBLE_DEVICES"]
settings = {{
    "spark.worker.resource.gpu.amount": 2,
    "spark.worker.resource.gpu.discoveryScript": "{tmp_path}/discover.sh",
    "spark.executor.resource.gpu.amount": 2,
    "spark.task.resource.gpu.amount": 1,
    "spark.ui.enabled": "false",
}}
SparkSession.builder.master("local-cluster[1,4,1024]").config(map=settings).getOrCreate()
print(json.dumps([seen("whole", 2), seen("halves", 4, gpus=0.5), seen("none", 1, gpus=0)]))
"""
    )
    views = [[[card, "true", "1"] for card in cards] for cards in ("45", "4455", [""])]
    assert json.loads(done.stdout) == views


def test_the_discovery_script_lists_the_cards_for_spark(tmp_path):
    put("nvidia-smi", "#!/bin/sh\necho GPU-a; echo GPU-b").chmod(0o755)
    done = run(PROJECT / "conf/spark/find-gpus.sh", env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert json.loads(done.stdout) == {"name": "gpu", "addresses": ["GPU-a", "GPU-b"]}
