"""`sparkml init`."""

import os
from pathlib import Path

import pytest

from sparkml.config.runner import Config
from sparkml.config.sizing import Machine
from sparkml.config.starter import write_starter
from tests import servers
from tests.helpers import TINY_BACKBONES, run, write_classes, write_table_of

DINO = str(TINY_BACKBONES / "dinov2")


def test_thumbnails_and_scratch_get_a_model_file_and_no_backbone(tmp_path, monkeypatch):
    for name, size, options in [("digits", (8, 8), {}), ("photos", (200, 300), {"scratch": True})]:
        source = str(write_classes(tmp_path / name / "images", per_class=4, size=size))
        monkeypatch.chdir(tmp_path / name)
        write_starter(source, **options)
        assert "backbone" not in Config("sparkml.yaml").sections["tune"]["space"] and Path("model.py").exists()


@pytest.mark.slow
def test_without_the_network_it_says_what_to_do():
    write_classes("photos", per_class=4, size=(64, 64))
    closed = {"HF_HOME": os.path.abspath("cache"), "HF_HUB_CACHE": os.path.abspath("cache/hub")}
    closed |= {"HF_ENDPOINT": f"http://127.0.0.1:{servers.free_ports(1)[0]}", "HF_HUB_OFFLINE": "1"}  # so no retries
    done = run("sparkml", "init", "photos", env=os.environ | closed)
    assert "hf download facebook/dinov2-small" in done.stderr and "from scratch" in done.stderr
    assert "backbone" not in Config("sparkml.yaml").sections["tune"]["space"]


def test_the_size_suits_the_data_and_the_machine():
    laptop, workstation = Machine(2, 0, 1e11), Machine(16, 2, 6e12)
    assert [laptop.side_for(images) for images in (500, 12_000, 10**6)] == [168, 140, 112]
    assert workstation.side_for(12_000) == 224
    assert workstation.seconds_for_run(12_000, 224, 64) < laptop.seconds_for_run(12_000, 140, 64)


@pytest.mark.parametrize("estimator", [False, True])
@pytest.mark.parametrize("kind", ["class", "multilabel", "number"])
def test_each_kind_of_label_gets_a_valid_config_on_a_backbone(kind, estimator):
    write_starter(str(write_table_of(kind, "photos")), backbone=DINO, estimator=estimator)
    assert Config("sparkml.yaml").sections["tune"]["space"]["backbone"] == DINO
    assert Path("model.py").exists() == estimator


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "estimator"), [("multilabel", False), ("number", True)])
def test_what_it_writes_runs_and_learns(spark, kind, estimator):
    write_starter(str(write_table_of(kind, "photos")), backbone=DINO, estimator=estimator)
    less = ["tune.trials=1", "tune.epochs=3", "tune.space.lr=0.1", "tune.space.batch_size=2", "tune.space.dropout=0"]
    results = Config("sparkml.yaml", [*less, "tune.tracking_uri=none", "tune.parallel=1"]).run()
    score = results["tune"].best.score
    assert (score < 30 if kind == "number" else score == 1) and results["evaluate"].skipped == 0
