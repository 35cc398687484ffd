"""A dataset is whole or absent, whatever happens, and opens in other tools."""

import errno
import os
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import ImageOps

import sparkml
from sparkml import SparkMLError, storage
from sparkml.dataset.verify import faults
from sparkml.tfrecord.framing import read_records
from tests.helpers import command_here, encoded, labels_of, picture, put, run, wait_until, write_classes

pytestmark = pytest.mark.usefixtures("spark")


def assert_sound(path, shape):
    data = sparkml.open_dataset(path)
    assert (data.shape, faults(data._folder, data._manifest)) == (shape, [])


@pytest.mark.slow
def test_a_disk_that_fills_at_any_write_leaves_the_old_dataset(monkeypatch, said):
    sparkml.prepare(write_classes("in"), "out")
    create = storage.Local.create
    for failing in count(1, 3):
        writes = count()

        def create_until_full(self, writes=writes, failing=failing):
            if ".lease" not in self.path and next(writes) >= failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            return create(self)

        with monkeypatch.context() as patch:
            patch.setattr(storage.Local, "create", create_until_full)
            try:
                sparkml.prepare("in", "out", size=4, overwrite=True)
                break
            except SparkMLError as error:
                assert "disk is full" in str(error)
        assert_sound("out", (8, 8, 3))
    assert failing > 10 and "Reusing 30 of 30 images" in said.text
    assert_sound("out", (4, 4, 3))
    sparkml.prepare("in", "out", size=4)  # it clears up, where the disk filled just after the publishing
    assert {name for name in storage.locate("out").files_below() if not name.startswith(".sparkml/")} == {
        "manifest.json",
        *(manifest := sparkml.open_dataset("out")._manifest).files,
        *(shard.name for shard in manifest.shards),
    }


@pytest.mark.slow
def test_a_killed_job_publishes_nothing_and_its_decoded_images_are_reused(tmp_path, said):
    write_classes("in", per_class=20)
    put(
        "steps.py",
        f"""
        import os, time
        def slow(image):
            with open("{tmp_path}/calls", "a") as calls:
                calls.write(".")
            while os.path.getsize("{tmp_path}/calls") > 55 and "MASTER" in os.environ:
                time.sleep(0.05)
            return image
        """,
    )
    command = [
        sys.executable,
        "-m",
        "sparkml",
        "prepare",
        "in",
        "out",
        "--size=8",
        "--channels=3",
        "--transform=steps.py:slow",
    ]
    with subprocess.Popen(command, env={**os.environ, "MASTER": "local[1]"}, start_new_session=True) as job:
        try:
            wait_until(lambda: len(list(Path("out/.unfinished/shards").glob("*/*.receipt"))) == 3)
            assert "is in use" in run(*command, status=1).stderr
        finally:
            os.killpg(job.pid, signal.SIGKILL)
    assert not list(Path("out").glob("*.*[sn]"))
    command_here(*command[3:])
    assert "Reusing 45 of 60 images" in said.text
    assert Path("calls").stat().st_size == 56 + 15
    assert_sound("out", (8, 8, 3))


@pytest.mark.slow
def test_a_task_that_dies_and_is_retried_changes_nothing(tmp_path):
    expected = sparkml.prepare(write_classes("in"), "expected")._manifest.shards
    put(
        "steps.py",
        f"""
        import os
        def die_once(image):
            if not os.path.exists("{tmp_path}/died"):
                open("{tmp_path}/died", "w").close()
                os._exit(1)
            return image
        """,
    )
    options = ["--size=8", "--channels=3", "--transform=steps.py:die_once"]
    run("sparkml", "prepare", "in", "out", *options, env={**os.environ, "MASTER": "local[2,3]"})
    assert Path("died").exists() and sparkml.open_dataset("out")._manifest.shards == expected


def test_verify_names_the_bad_file_and_the_offset():
    data = sparkml.prepare(write_classes("in"), "out")
    assert "every checksum holds" in run("sparkml", "verify", "out").stdout
    shard = Path(data.shards("train")[0])
    content = bytearray(shard.read_bytes())
    index = [tuple(map(int, line.split())) for line in Path(f"{shard}.idx").read_text().splitlines()]
    with shard.open("rb") as file:
        assert [content[start + 12 : start + size - 4] for start, size in index] == list(read_records(file, ""))
    content[index[5][0] + 40] ^= 1
    shard.write_bytes(content)
    Path("out/report.html").unlink()
    error = run("sparkml", "verify", "out", status=1).stderr
    assert f"{shard} is damaged at offset {index[5][0]}" in error and "report.html is missing" in error


def test_the_report_is_self_contained_and_keeps_names_as_text():
    write_classes("in", ["<b>bold", "\u732b"])
    put("in/<b>bold/<img src=x>.png", b"")
    data = sparkml.prepare("in", "out")
    page = Path("out/report.html").read_text()
    assert "&lt;b&gt;bold/&lt;img src=x&gt;.png" in page and "<b>bold" not in page and "\u732b" in page
    assert page.count("<img") == page.count('src="data:image/') == 20 and "http" not in page
    pixels = np.concatenate([data.numpy(split)[0] for split in data.counts])
    assert data._manifest.channel_means == pytest.approx(pixels.mean(axis=(0, 1, 2)), abs=1e-3)


@pytest.mark.slow
def test_transform_runs_on_each_image_and_like_takes_classes_and_settings(shapes):
    def mirror(image):
        if image.size == (3, 3):
            raise ValueError("too small")
        return ImageOps.mirror(image)

    put("in/red/a.png", encoded(picture(2, 0)))
    put("in/red/b.png", encoded(picture(2, 0, (3, 3))))
    data = sparkml.prepare("in", "out", like=shapes, transform=mirror, splits={"test": 1}, max_rejected=0.5)
    assert (data.classes, labels_of(data)) == (shapes.classes, {"red/a.png": ["red"]})
    np.testing.assert_array_equal(data.numpy("test")[0][0], picture(2, 0)[:, ::-1])
    assert data.rejected["reason"].tolist() == ["transform raised ValueError: too small"]
    with pytest.raises(SparkMLError, match="transform was code"):
        sparkml.prepare("in", "out", like=shapes, transform=lambda image: image, splits={"test": 1})
    with pytest.raises(SparkMLError, match="classes that the `like` dataset lacks: pink"):
        sparkml.prepare(write_classes("other", ["pink"]), "out2", like=shapes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("encoding", "kind", "labels", "dense"),
    [
        ("raw", "class", ["b", "a"], [1, 0]),
        ("jpeg", "multilabel", [["b", "a"], []], [[1, 1], [0, 0]]),
        ("png", "sequence", ["a a", "a"], [[1, 0, 1], [1, -1, -1]]),
        ("raw", "number", [0.5, 2], [0.5, 2]),
        ("raw", "none", ["x", "y"], None),
    ],
)
def test_each_kind_of_label_reaches_numpy_tf_data_and_the_real_tfds(encoding, kind, labels, dense):
    import tensorflow_datasets as tfds

    frame = pd.DataFrame(
        {"id": ["0", "1"], "image": [picture(0, 0), picture(1, 1)], "label": labels, "site": ["s", None], "n": 1}
    )
    data = sparkml.prepare(frame, "My Data", encoding=encoding, label_kind=kind, splits={"train": 1})
    images, stored = data.numpy("train")
    builder = tfds.builder_from_directory(data.path)
    rows = list(builder.as_dataset(split="train").as_numpy_iterator())
    order = [int(row["id"]) for row in rows]
    assert builder.info.splits["train"].num_examples == 2
    assert [(row["site"].tolist(), row["n"]) for row in rows] == [([b"s"] * (at == 0), 1) for at in order]
    assert np.abs(np.stack([row["image"] for row in rows]).astype(int) - images).max() <= (
        8 if encoding == "jpeg" else 0
    )
    assert (stored is None) if dense is None else (stored.tolist() == [dense[at] for at in order])
    if kind == "class":
        assert [builder.info.features["label"].int2str(row["label"]) for row in rows] == [labels[at] for at in order]
    for memory in (True, False):
        batch = next(data.tf("train", shuffle=False, memory=memory).as_numpy_iterator())
        np.testing.assert_array_equal(*((batch, images) if dense is None else (batch[1], stored)))
