"""`prepare` neither touches files that are not its own, nor reads its own outputs as images."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sparkml
from sparkml import SparkMLError
from sparkml.evaluation.ownership import predictions_ledger
from sparkml.options import verb
from sparkml.preprocess.options import PrepareOptions
from sparkml.storage import locate
from sparkml.storage.ledger import File, Ledger
from tests.helpers import PROJECT, encoded, labels_of, picture, put, write_classes
from tests.preprocess.helpers import column, listed

GOLDEN = PROJECT / "tests/golden"


def test_overwrite_replaces_an_older_dataset_and_nothing_beside_it(spark):
    shutil.copytree(GOLDEN / "dataset-1", "out")
    old = {name for name in os.listdir("out") if name.endswith((".tfrecords", ".idx"))}
    names = ["labels-20240131.parquet", "train-0123abcd-00000-of-00001.tfrecords", "transform.pkl", "report.html"]
    mine = [put(f"out/{name}", "mine") for name in names]
    with pytest.raises(SparkMLError, match=r"report.html has changed since sparkml wrote it"):
        sparkml.prepare(write_classes("in"), "out", overwrite=True)
    assert sparkml.open_dataset("out").numpy("train")[0].shape == (8, 4, 4, 3)
    mine[-1] = mine[-1].rename("out/my report.html")
    sparkml.prepare("in", "out", overwrite=True)
    assert [path.read_text() for path in mine] == ["mine"] * 4 and not old & set(os.listdir("out"))
    put("out/manifest.json", "{")
    assert sum(sparkml.prepare("in", "out", overwrite=True).counts.values()) == 30


@pytest.mark.parametrize("text", ['{"name": "my web app"}', "not even JSON"])
def test_another_programs_manifest_is_refused_beside_any_files(text):
    put("out/manifest.json", text)
    put("out/a.tfrecords", "")
    with pytest.raises(SparkMLError, match=r"manifest.json is damaged, or is not sparkml's"):
        sparkml.prepare("in", "out", overwrite=True)
    assert Path("out/manifest.json").read_text() == text


def test_a_new_option_at_its_default_does_not_make_an_older_dataset_differ(spark, said):
    class Later(PrepareOptions):
        sharpen: float = 0.5

    sparkml.prepare(write_classes("in"), "out")
    later_prepare = verb(Later)(sparkml.prepare.__wrapped__)
    later_prepare("in", "out")
    assert "is up to date" in said.text
    with pytest.raises(SparkMLError, match=r"sharpen was 0\.5, and is now 1"):
        later_prepare("in", "out", sharpen=1)


@pytest.mark.slow
def test_a_transform_that_captures_another_list_is_another_transform(spark):
    def prepared(box):
        return sparkml.prepare("in", "out", transform=lambda image: image.crop(box))

    write_classes("in")
    assert prepared([0, 0, 4, 4]).shape == prepared([0, 0, 4, 4]).shape == (4, 4, 3)
    with pytest.raises(SparkMLError, match="the transform uses other values of box"):
        prepared([4, 4, 8, 8])


@pytest.mark.parametrize("layout", ["folders", "archives"])
def test_outputs_inside_a_source_are_left_out_by_name(layout, said):
    for name in ("cat", "dog"):
        folder = write_classes("in" if layout == "folders" else "loose", [name], 3) / name
        if layout == "archives":
            shutil.make_archive(f"in/{name}", "zip", folder)
    shutil.copytree(GOLDEN / "dataset-1", "in/small")
    shutil.copytree(GOLDEN / "search-1", "in/runs/first")
    put("in/mlflow.db", "")
    for name in ("runs/first/trials/trial-000/plot.png", "mlruns/1/plot.png"):
        put(f"in/{name}", encoded(picture(0, 0)))
    predictions_ledger(locate("in/answers.parquet")).write({"answers.parquet": b"PAR1"})
    Ledger(locate("in/copy"), "tfrecords").commit([File("part-1.tfrecords")])
    put("in/copy/part-1.tfrecords", "")
    listing = listed("in")
    assert sorted(column(listing).values()) == ["cat"] * 3 + ["dog"] * 3
    ours = {row["id"] for row in listing.ignored.to_pylist() if "written by sparkml" in row["reason"]}
    assert ours == {"small/", "runs/first/", "mlruns/", "answers.parquet", "copy/"} and "runs/first/" in said.text
    with pytest.raises(SparkMLError, match="is a search, and not a source"):
        listed("in/runs/first")


def test_folders_that_only_look_like_outputs_are_read():
    write_classes("in", ["journal", "trials"], 3)
    put("in/trials/manifest.json", "{}")
    put("in/journal/0000000000.jsonl", "{}")
    assert sorted(set(column(listed("in")).values())) == ["journal", "trials"]


def test_pipes_devices_and_looping_links_are_rejected_with_their_reasons():
    write_classes("in", per_class=2)
    os.mkfifo("in/blue/.0.jpg")
    os.mkfifo("in/blue/-pipe.jpg")
    os.symlink("/dev/zero", "in/red/zero.png")
    os.symlink("loop.png", "in/red/loop.png")
    problems = {name: problem for name, problem in column(listed("in"), "problem").items() if problem}
    assert problems == {
        "blue/-pipe.jpg": "it is a pipe, a socket or a device, and not a file",
        "red/zero.png": "it is a pipe, a socket or a device, and not a file",
        "red/loop.png": "it is a symbolic link that leads round in a loop",
    }


def test_rows_that_differ_in_any_column_are_not_dropped_as_repeats(said):
    write_classes("in", ["a"], 2)
    rows = "image,label,left\n0.png,cat,1\n0.png,cat,{}\n1.png,dog,1\n"
    assert len(listed(put("in/labels.csv", rows.format(1))).items) == 2
    with pytest.raises(SparkMLError, match=r"Rows 2, 3 of labels.csv .* differ in their left: 1, 50"):
        listed(put("in/labels.csv", rows.format(50)))
    tagged = listed("in/labels.csv", label_kind="multilabel")
    assert column(tagged, "column:left") == {"a/0.png": None, "a/1.png": 1} and "column 'left'" in said.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "labels"), [("class", ["b", "a"]), ("sequence", ["ba", "a"]), ("multilabel", [["a", "b"], []])]
)
def test_a_datasets_own_dataframe_is_a_source(spark, kind, labels):
    frame = pd.DataFrame({"id": ["x", "y"], "image": [picture(0, 0), picture(1, 1)], "label": labels})
    data = sparkml.prepare(frame, "first", label_kind=kind, splits={"train": 1})
    again = sparkml.prepare(data.to_spark("train").where("id != 'z'"), "second", splits={"train": 1})
    assert (again.label_kind, labels_of(again)) == (kind, labels_of(data))
    assert np.array_equal(again.numpy("train")[0], data.numpy("train")[0])


def test_to_spark_names_a_damaged_shard(spark):
    data = sparkml.open_dataset(shutil.copytree(GOLDEN / "dataset-1", "data"))
    shard = Path(data.shards("train")[0])
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    with pytest.raises(SparkMLError, match=f"{shard.name} is damaged at offset"):
        data.to_spark("train")
