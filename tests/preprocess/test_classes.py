"""The option `classes`."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import sparkml
from sparkml import SparkMLError
from sparkml.config.runner import Config
from sparkml.labels import KINDS
from sparkml.preprocess.classes import class_names, listed_classes
from tests.helpers import CLASSES, command_here, put, records, write_classes


def test_the_listed_order_is_stored_and_is_part_of_the_request(spark):
    command_here("prepare", str(write_classes("in", ["cat", "dog"])), "out", "--classes", "dog,fox, cat")
    data = sparkml.prepare("in", "out", classes=("dog", "fox", "cat"))
    assert data.classes == ["dog", "fox", "cat"]
    assert {(name[:3], *row["label"]) for name, row in records(data).items()} == {("dog", 0), ("cat", 2)}
    with pytest.raises(SparkMLError, match=r"classes was \['dog', 'fox', 'cat'\], and is now None"):
        sparkml.prepare("in", "out")


def test_a_request_from_before_the_option_is_up_to_date(spark):
    sparkml.prepare(write_classes("in", ["cat", "dog"]), "out")
    manifest = json.loads(Path("out/manifest.json").read_text())
    del manifest["request"]["options"]["classes"]
    manifest["request"]["stamp"] = None  # so that the digest of the content is compared too
    put("out/manifest.json", json.dumps(manifest))
    assert sparkml.prepare("in", "out").classes == ["cat", "dog"]


@pytest.mark.parametrize(
    ("kind", "labels", "listed", "classes"),
    [
        ("class", ["0", "2"], range(2, -1, -1), ["2", "1", "0"]),
        ("class", ["1", "0.5"], np.array([1.0, 0.5]), ["1", "0.5"]),
        ("class", ["01", "2.0"], [2, 1, 3], ["2.0", "01", "3"]),
        ("class", ["false"], [True, False], ["true", "false"]),
        ("multilabel", [["a"], []], ["b", "a"], ["b", "a"]),
        ("sequence", [["a", " "]], [" ", "b", "a"], [" ", "b", "a"]),
    ],
)
def test_names_are_read_as_the_labels_are(kind, labels, listed, classes):
    assert (
        listed_classes(KINDS[kind].flattened(pa.array(labels)).to_pylist(), KINDS[kind], class_names(listed)) == classes
    )


@pytest.mark.parametrize(
    ("kind", "message"),
    [("class", "not in classes: Dog.*classes has cat, dog"), ("number", "which has none"), (None, "has no labels")],
)
def test_labels_that_do_not_fit_are_refused(kind, message):
    with pytest.raises(SparkMLError, match=message):
        listed_classes(["cat", "Dog"], KINDS.get(kind), ["cat", "dog"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": [1, "1"]}, "more than once: 1"),
        ({"classes": {"a", "b"}}, "no order"),
        ({"classes": "ab"}, "should be a list"),
        ({"classes": []}, "is empty"),
        ({"classes": ["a", None]}, "text or a number"),
        ({"classes": ["a"], "label_kind": "number"}, "has no classes"),
        ({"classes": ["a"], "label_kind": "none"}, "has no classes"),
    ],
)
def test_a_bad_list_is_refused_before_anything_is_read(options, message):
    with pytest.raises(SparkMLError, match=message):
        sparkml.prepare("missing", "out", **options)


def test_a_like_dataset_must_have_the_same_order(shapes):
    with pytest.raises(SparkMLError, match="but `like` has"):
        sparkml.prepare("missing", "out", like=shapes, classes=CLASSES[::-1])


def test_a_config_keeps_the_names_as_they_are_typed():
    config = Config(put("a.yaml", "prepare: {source: in, output: out, classes: [no, yes, 01, null]}"))
    assert config.sections["prepare"]["classes"] == ["no", "yes", "01", "null"]
