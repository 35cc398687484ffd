"""A version is whole or absent, stays until it is pruned, and holds the searches that began on it."""

import errno
import json
import os
import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import sparkml
from sparkml import SparkMLError, storage
from sparkml.dataset import tfdata
from sparkml.dataset.verify import faults_of_all_versions
from sparkml.dataset.watch import DatasetWatch
from sparkml.preprocess import making, prepare
from sparkml.slots.lease import Lease
from tests.helpers import command_here, encoded, picture, put, records, search, write_classes
from tests.preprocess.helpers import Here


@pytest.fixture(autouse=True)
def here(monkeypatch):
    monkeypatch.setattr(prepare, "Workspace", Here)


def grow(number):
    """The next version, in which one image is new and one is gone."""
    put(f"in/red/new{number}.png", encoded(picture(2, 100 + number)))
    Path(f"in/red/{number}.png").unlink(missing_ok=True)
    return sparkml.prepare("in", "out", update=True)


def stored_files(folder="out"):
    return {name for name in storage.locate(folder).files_below() if not name.startswith(".")}


def files_of(data):
    return {"manifest.json", *data._manifest.files, *(shard.name for shard in data._manifest.shards)}


def test_an_update_that_fails_at_any_write_or_move_leaves_one_whole_version(monkeypatch):
    first = records(sparkml.prepare(write_classes("in", per_class=4), "first"))
    outcomes = set()
    for failing in count(0, 3):
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree("first", "out")
        calls, move = count(), storage.Local.move_to

        def move_until_full(self, target, calls=calls, failing=failing, move=move):
            if ".lease" not in self.path and next(calls) >= failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            move(self, target)

        with monkeypatch.context() as patch:
            patch.setattr(storage.Local, "move_to", move_until_full)
            try:
                grow(0)
            except SparkMLError as error:
                assert "disk is full" in str(error)
        if next(calls) <= failing:
            break
        left = sparkml.open_dataset("out")
        outcomes.add(left.version)
        assert ("red/new0.png" in records(left)) == (left.version == 2)
        data, old = sparkml.prepare("in", "out", update=True), sparkml.open_dataset("out", version=1)
        assert (data.version, records(old), faults_of_all_versions(data._folder, data._manifest)) == (2, first, [])
        assert stored_files() == files_of(data) | files_of(old) | {"manifest-1.json"}
    assert outcomes == {1, 2}


def test_two_updates_at_once_cannot_both_win(monkeypatch):
    sparkml.prepare(write_classes("in"), "out")
    with Lease(storage.locate("out")), pytest.raises(SparkMLError, match="is in use"):
        grow(0)
    shutil.copytree("out", "rival")
    rival, write = sparkml.prepare("in", "rival", update=True), making.write_shards

    def overtaken(*given):  # as by a driver that took over while this one was suspended
        shutil.copytree("rival", "out", dirs_exist_ok=True)
        return write(*given)

    monkeypatch.setattr(making, "write_shards", overtaken)
    with pytest.raises(SparkMLError, match="Another call has changed"):
        grow(1)
    data = sparkml.open_dataset("out")
    assert data._manifest == rival._manifest and faults_of_all_versions(data._folder, data._manifest) == []
    assert sparkml.open_dataset("out", version=1).counts == {"train": 24, "validation": 3, "test": 3}


def test_pruning_says_what_it_frees_and_frees_just_that(capsys):
    sparkml.prepare(write_classes("in"), "out")
    second, third = grow(0), grow(1)
    mine = [put(f"out/{name}", "mine") for name in ("manifest-7.json", "catalog/notes.txt", "train-mine.tfrecords")]
    sizes = {name: os.path.getsize(f"out/{name}") for name in stored_files()}
    command_here("prune", "out", "--dry-run")
    assert "removes versions 1, 2, and frees" in capsys.readouterr().out and stored_files() == sizes.keys()

    shutil.rmtree("out/.sparkml")  # as in a copy that left hidden folders out
    command_here("prune", "out", "--keep", "2", "--json")
    told, gone = json.loads(capsys.readouterr().out), sizes.keys() - stored_files()
    assert (told["removed"], told["files"], told["bytes"]) == ([1], len(gone), sum(map(sizes.get, gone)))
    assert records(sparkml.open_dataset("out", version=2)) == records(second)
    with pytest.raises(SparkMLError, match=r"no version 1. It has been pruned. Its versions are: 3, 2"):
        sparkml.open_dataset("out", version=1)

    command_here("prune", "out")
    assert stored_files() == files_of(third) | {str(path.relative_to("out")) for path in mine}
    command_here("prune", "out")
    assert "nothing to prune" in capsys.readouterr().out and grow(2).version == 4


def test_overwrite_starts_again_from_version_1():
    sparkml.prepare(write_classes("in"), "out")
    grow(0)
    shutil.rmtree("out/.sparkml")  # as in a copy that left hidden folders out
    data = sparkml.prepare("in", "out", overwrite=True)
    assert data.version == 1 and stored_files() == files_of(data)
    for version, message in ((2, "has no version 2"), (0, "at least 1"), ("1", "whole number")):
        with pytest.raises(SparkMLError, match=message):
            sparkml.open_dataset("out", version=version)


def test_a_running_search_is_undisturbed_by_an_update_and_is_told_of_a_pruning():
    first = sparkml.prepare(write_classes("in"), "out")
    watch = DatasetWatch(first._folder, first._manifest)
    grow(0)
    watch.look()
    command_here("prune", "out")
    with pytest.raises(SparkMLError, match="its version 1 has been pruned"):
        watch.look()


@pytest.mark.slow
def test_a_search_resumes_on_its_own_version_and_mlflow_says_which(spark, said):
    import mlflow

    def trainer(trial):
        return trial.data.version

    sparkml.prepare(write_classes("in"), "out")
    grow(0)
    search(trainer, "out", trials=1, tracking_uri=None)
    result = search(trainer, grow(1), trials=2, tracking_uri=None)
    assert result.trials["score"].tolist() == [2, 2] and "stays on version 2" in said.text
    run = mlflow.MlflowClient(result.tracking_uri).get_run(result.run_id)
    assert run.data.tags["sparkml.dataset_version"] == "2"
    assert [
        (tag.key, tag.value) for each in run.inputs.dataset_inputs for tag in each.tags if tag.key == "version"
    ] == [("version", "2")]


@pytest.mark.slow
def test_streaming_spreads_a_new_class_over_the_whole_pass(monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (3600, 2, 2), np.uint8)
    labels = np.arange(3600) // 3200
    sparkml.prepare((pixels[:3200], labels[:3200]), "out", splits={"train": 1})
    data = sparkml.prepare((pixels, labels), "out", update=True)
    monkeypatch.setattr(tfdata, "_SHUFFLE_RECORDS", 20)  # as small beside the dataset as it is beside a large one
    batches = data.tf("train", batch_size=600, memory=False, seed=1)
    passes = [np.stack([batch[1] for batch in batches.as_numpy_iterator()]) for _ in range(2)]
    for each in passes:
        assert each.sum() == 400 and each.sum(axis=1).min() > 25 and each.sum(axis=1).max() < 110
    assert not np.array_equal(*passes)
