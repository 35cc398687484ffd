"""How downloaded datasets are really laid out, and labels that are easy to misread."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

import sparkml
from sparkml import SparkMLError
from sparkml.preprocess.classes import doubts
from tests.helpers import encoded, picture, put
from tests.preprocess.helpers import column, listed

BOTH = {("train", "a"), ("train", "b"), ("test", "a"), ("test", "b")}
TRAIN = {("train", "a"), ("train", "b")}
PIXELS = np.stack([picture(0, 0), picture(1, 1)])


def folders(*names, root="in"):
    for number, name in enumerate(names):
        put(f"{root}/{name}/{number}.png", encoded(picture(0, number)))
    return root


def pairs(listing):
    items = listing.items
    splits = items["split"].to_pylist() if "split" in items.column_names else [None] * len(items)
    return {(split and split.lower(), label) for split, label in zip(splits, items["label"].to_pylist(), strict=True)}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("training_set/a training_set/b test_set/a test_set/b", BOTH),
        ("seg_train/seg_train/a seg_train/seg_train/b seg_test/seg_test/a seg_test/seg_test/b", BOTH),
        ("train/images/a train/images/b test/images/a test/images/b", BOTH),
        ("a/train b/train a/test b/test", BOTH),
        ("train/a train/b test/test", TRAIN),
        ("train/a/x train/b/y test/a/z", TRAIN | {("test", "a")}),
        ("bullet_train/x test_tube/y", {(None, "bullet_train"), (None, "test_tube")}),
    ],
)
def test_splits_and_wrappers_never_become_classes(names, expected):
    assert pairs(listed(folders(*names.split()))) == expected


@pytest.mark.parametrize("inner", [".", "images"])
def test_an_archive_for_each_class_may_be_named_like_a_split(inner):
    for name in ("bullet_train", "test_tube"):
        shutil.make_archive(f"in/{name}", "zip", folders(inner, root=name))
    assert pairs(listed("in")) == {(None, "bullet_train"), (None, "test_tube")}


def test_a_table_inside_an_archive_is_pointed_out(said):
    put(f"{folders('.')}/metadata.csv", "file_name,label\n0.png,a\n")
    assert listed(shutil.make_archive("all", "zip", "in")).label_kind is None
    assert "metadata.csv" in said.text and "unpacked" in said.text


def test_hugging_face_classes_get_their_names():
    features = {"info": {"features": {"label": {"names": ["dog", "cat"], "_type": "ClassLabel"}}}}
    table = pa.table({"image": [encoded(picture(0, n)) for n in range(3)], "label": [0, 1, -1]})
    parquet.write_table(table.replace_schema_metadata({"huggingface": json.dumps(features)}), "rows.parquet")
    assert listed("rows.parquet").items["label"].to_pylist() == ["dog", "cat", None]


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        ([{"b", "a"}, {"c"}], {}, [["a", "b"], ["c"]]),
        (pd.cut(pd.Series([1, 7]), [0, 5, 10]), {}, ["(0, 5]", "(5, 10]"]),
        (np.array([[3, 3, -1], [1, -1, -1]]), {"label_kind": "sequence"}, [["3", "3"], ["1"]]),
    ],
)
def test_labels_from_a_program(labels, options, expected):
    assert list(column(listed((PIXELS, labels), **options)).values()) == expected


@pytest.mark.parametrize(("labels", "message"), [(np.eye(2) * 0.9, "soft labels"), ([{"x": 1}] * 2, "structs")])
def test_labels_that_no_kind_can_hold_are_refused(labels, message):
    with pytest.raises(SparkMLError, match=message):
        listed((PIXELS, labels))


def test_small_values_in_a_wide_type_keep_their_brightness(spark):
    data = sparkml.prepare(PIXELS[:1].astype(np.uint16), "out", splits={"train": 1})
    assert (data.numpy("train")[0] == PIXELS[:1]).all()


def test_doubtful_classes_are_named(shapes):
    assert not list(doubts(shapes._manifest))
    odd = replace(shapes._manifest, classes=["Dog", "dog", "NA"], class_counts={"train": [0, 4, 4]})
    assert [text.partition(": ")[2][:3] for text in doubts(odd)] == ["NA.", "Dog", "Dog"]
