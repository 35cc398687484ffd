import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import sparkml
from sparkml import SparkMLError
from tests.helpers import write_classes


def whole(batches):
    images, labels = zip(*batches.as_numpy_iterator(), strict=True)
    return np.concatenate(images), np.concatenate(labels)


def test_a_wrong_split_is_named(shapes):
    with pytest.raises(SparkMLError, match=r"no split 'valid'. Did you mean 'validation'"):
        shapes.numpy("valid")


def test_a_newer_format_or_a_short_shard_is_refused(shapes):
    shutil.copytree(shapes.path, "copy")
    Path(sparkml.open_dataset("copy").shards("test")[0]).write_bytes(b"")
    with pytest.raises(SparkMLError, match=r"tfrecords has 0 bytes"):
        sparkml.open_dataset("copy").numpy("test")
    Path("copy/manifest.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(SparkMLError, match=r"format version 3.*Upgrade"):
        sparkml.open_dataset("copy")


@pytest.mark.slow
def test_plain_tensorflow_reads_the_shards(shapes):
    import tensorflow as tf

    examples = [tf.train.Example.FromString(each.numpy()) for each in tf.data.TFRecordDataset(shapes.shards("test"))]
    images, labels = shapes.numpy("test")
    assert [each.features.feature["label"].int64_list.value[0] for each in examples] == labels.tolist()
    assert b"".join(each.features.feature["image"].bytes_list.value[0] for each in examples) == images.tobytes()


@pytest.mark.slow
@pytest.mark.parametrize(("encoding", "channels"), [("raw", 3), ("png", 1), ("jpeg", 3), ("jpeg", 1)])
def test_every_reader_gives_the_same_pixels(spark, encoding, channels):
    data = sparkml.prepare(write_classes("in", size=(16, 24)), "out", encoding=encoding, channels=channels)
    for memory in (True, False):
        images, labels = whole(data.tf("train", batch_size=7, shuffle=False, memory=memory))
        assert images.dtype == np.uint8
        np.testing.assert_array_equal(images, data.numpy("train")[0])
        np.testing.assert_array_equal(labels, data.numpy("train")[1])


@pytest.mark.slow
@pytest.mark.parametrize("memory", [True, False])
def test_each_epoch_has_every_record_in_a_new_order(shapes, memory):
    def pairs(batches):
        return [(image.tobytes(), label) for image, label in zip(*whole(batches), strict=True)]

    batches = shapes.tf("train", batch_size=10, memory=memory, seed=1)
    first, second = pairs(batches), pairs(batches)
    assert len(batches) == 10
    assert first != second
    assert sorted(first) == sorted(second) == sorted(pairs(shapes.tf("train", shuffle=False)))
    assert first == pairs(shapes.tf("train", batch_size=10, memory=memory, seed=1))


@pytest.mark.slow
def test_the_slots_budget_decides_between_memory_and_streaming(shapes, monkeypatch):
    data = sparkml.open_dataset(shapes.path)
    monkeypatch.setenv("SPARKML_SLOT_CORES", "1")
    monkeypatch.setenv("SPARKML_SLOT_MEMORY", "40000")
    options = data.tf("train").options()
    data.tf("test")
    assert [split for split, _ in data._inside.loaded] == ["test"]
    assert (options.autotune.cpu_budget, options.threading.private_threadpool_size) == (1, 1)
    assert options.autotune.ram_budget == 5000
