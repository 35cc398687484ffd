"""An evaluation says which records it covers, and replaces only its own files."""

import gc
import shutil
import tempfile
from pathlib import Path

import pandas as pd
import pytest

import sparkml
from sparkml import SparkMLError
from sparkml.evaluation import gates, ownership, predict, scratch
from sparkml.profiling.result import measurements_of, output_folder, save
from sparkml.storage import locate
from tests.helpers import PROJECT, put, wait_until, write_classes

pytestmark = pytest.mark.usefixtures("spark")


def answers(unanswered):
    """100 right answers, of which the first few are missing. The first four are from a site of their own."""
    labels = ["cat", "dog"] * 50
    rows = {"label": labels, "prediction": [None] * unanswered + labels[unanswered:]}
    return pd.DataFrame(rows | {"site": ["far"] * 4 + ["near"] * 96, "split": ["train", "test"] * 50})


@pytest.mark.slow
def test_gates_fail_where_too_many_records_went_unscored():
    overall, by_slice = {"accuracy": {"min": 0.9}}, {"accuracy": {"slice_min": 0.9}}
    assert sparkml.evaluate(answers(5), gates=overall, slices=["site"]).passed
    failed = sparkml.evaluate(answers(6), gates=overall)
    assert gates.failures(failed.gates) == ["6.0% of all records went unscored, and max_unscored is 0.05"]
    assert not failed.passed and "went unscored" in failed._repr_html_()
    assert sparkml.evaluate(answers(6), gates=overall, max_unscored=0.1).passed
    hidden = sparkml.evaluate(answers(4), gates=by_slice, slices=["site"]).gates
    assert hidden[~hidden["passed"]][["slice", "value"]].values.tolist() == [["site=far", 1]]


@pytest.mark.slow
def test_a_named_split_of_predictions_is_taken_or_refused(said):
    assert sparkml.evaluate(answers(0), split="test").metrics["count"][0] == 50
    assert (
        sparkml.evaluate(answers(0)).metrics["count"][0] == 100 and "50 of the predictions are of the tr" in said.text
    )
    for rows, split in ((answers(0), "validation"), (answers(0).drop(columns="split"), "test")):
        with pytest.raises(SparkMLError, match=f"no split '{split}'"):
            sparkml.evaluate(rows, split=split)


@pytest.fixture(scope="module")
def model(spark, tmp_path_factory):
    """The golden Estimator, made to name a dataset of photos as its own."""
    folder = tmp_path_factory.mktemp("model")
    data = sparkml.prepare(write_classes(folder / "photos", ["cat", "猫"]), folder / "data", size=4, encoding="jpeg")
    card = locate(shutil.copytree(PROJECT / "tests/golden/model-1-estimator", folder / "model")) / "sparkml-model.json"
    dataset = {"path": data.path, "fingerprint": data._manifest.fingerprint}
    card.write_json(card.read_json() | {"dataset": dataset, "encoding": "jpeg"})
    return folder


@pytest.mark.slow
def test_training_images_are_counted_wherever_they_turn_up(model, said):
    for verb in (sparkml.evaluate, sparkml.predict):
        with pytest.raises(SparkMLError, match="no splits, so it has no split 'test'"):
            verb(model / "model", model / "photos", split="test")
    shutil.copytree(model / "photos", "mixed")
    Path("mixed/cat/0.png").rename("mixed/cat/renamed.png")
    write_classes("mixed", ["cat", "猫"], 3, first=100)
    found = sparkml.evaluate(model / "model", "mixed")
    assert found.trained_on == 16 and "trained on 16 of the 26 images" in said.text
    assert "seen in training" in found._repr_html_() and "every image of the source" in repr(found)
    assert sparkml.evaluate(model / "model", model / "data", split=None).trained_on == 16


@pytest.mark.slow
@pytest.mark.parametrize("is_large", [False, True])
def test_working_files_go_once_nothing_can_read_them(model, monkeypatch, tmp_path, is_large):
    monkeypatch.setattr(tempfile, "tempdir", str(put("scratch/a", "").parent.absolute()))
    monkeypatch.setattr(predict, "_LARGEST_IN_MEMORY", 0 if is_large else 2**20)
    derived = sparkml.predict(model / "model", model / "photos", output="answers.parquet").select("id").distinct()
    scratch.delete_unused()
    assert derived.count() == 20 and len(list(Path("scratch").glob(".sparkml-*"))) == is_large
    del derived
    gc.collect()
    # Py4J tells the JVM of dropped objects from a thread of its own.
    wait_until(lambda: scratch.delete_unused() or not list(Path("scratch").glob(".sparkml-*")), 30)
    assert ownership.predictions_ledger(locate("answers.parquet")).files


@pytest.mark.parametrize("name", ["labels.csv", "labels.parquet"])
def test_predict_replaces_no_file_of_the_users_even_with_overwrite(name):
    table = pd.DataFrame({"id": ["a.png"], "prediction": ["mine"]})
    table.to_csv(name, index=False) if name.endswith("csv") else table.to_parquet(name)
    with pytest.raises(SparkMLError, match=f"{name} was not written by sparkml"):
        sparkml.predict("model", name, output=name, overwrite=True)


def test_evaluate_replaces_its_own_report_and_no_file_of_the_users():
    put("mine/metrics.csv", "month,revenue")
    with pytest.raises(SparkMLError, match="mine is not an evaluation"):
        sparkml.evaluate(answers(0), output="mine")
    for _ in range(2):
        ownership.evaluation_ledger(locate("ours")).write({"metrics.csv": b"1", "evaluation.html": b"2"})
    put("ours/metrics.csv", "month,revenue")
    with pytest.raises(SparkMLError, match=r"metrics.csv has changed since sparkml wrote it"):
        sparkml.evaluate(answers(0), output="ours")


@pytest.mark.parametrize("name", ["trace.json", "profile.json"])
def test_a_profile_replaces_an_earlier_one_and_no_file_of_the_users(name):
    put(f"mine/{name}", '{"format_version": 1}')
    with pytest.raises(SparkMLError, match="mine is not a profile"):
        output_folder("mine")
    old = shutil.copytree(PROJECT / "tests/golden/profile-1", "old")
    save(measurements_of(old), b"{}", output_folder(old))
    assert Path(old, "trace.json").read_text() == "{}"
