import json
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import sparkml
from sparkml import SparkMLError
from tests.helpers import CLASSES, encoded, labels_of, picture, put, records, write_classes, write_idx

pytestmark = pytest.mark.usefixtures("spark")


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def test_class_folders_become_shuffled_stratified_shards(shapes):
    assert (shapes.classes, shapes.shape) == (list(CLASSES), (8, 8, 3))
    assert shapes.counts == {"train": 96, "validation": 12, "test": 12}
    assert Counter(shapes.numpy("test")[1].tolist()) == {0: 4, 1: 4, 2: 4}
    assert np.count_nonzero(np.diff(shapes.numpy("train")[1])) > 40
    for name, row in records(shapes).items():
        label, number = CLASSES.index(name.split("/")[0]), int(Path(name).stem)
        assert (row["label"], row["image"]) == ([label], [picture(label, number).tobytes()])
    manifest = json.loads(Path(shapes.path, "manifest.json").read_text())
    assert (manifest["format_version"], manifest["encoding"], manifest["label_kind"]) == (2, "raw", "class")


def test_the_sources_splits_are_kept_and_a_missing_one_is_cut_from_train():
    write_classes("in/Train", ["10", "9"], per_class=20)
    write_classes("in/val", ["10", "9"], per_class=3, first=20)
    data = sparkml.prepare("in", "out")
    assert data.classes == ["9", "10"]
    assert data.counts == {"train": 36, "validation": 6, "test": 4}
    assert all(name.startswith("val/") == (row["split"] == "validation") for name, row in records(data).items())


def test_train_can_be_a_class():
    assert sparkml.prepare(write_classes("in", ["bus", "train"]), "out").classes == ["bus", "train"]


def test_split_folders_beside_others_are_refused():
    write_classes("in/train")
    write_classes("in/extra")
    with pytest.raises(SparkMLError, match=r"split folders \(train\) beside others that are not \(extra\)"):
        sparkml.prepare("in", "out")


def test_every_file_is_written_rejected_or_ignored():
    write_classes("in", ["_background", "cat"], per_class=50)
    odd = ["_DSC1.JPG", "a%20b.jpg", "[1].jpg", "x#1.jpg", "cat.1.jpg", "no ending", "\u732b.png", "deep/er.png"]
    for number, name in enumerate(odd):
        put(f"in/cat/{name}", encoded(picture(5, number)))
    put(os.fsdecode(b"in/cat/caf\xe9.png"), encoded(picture(6, 0)))
    jpeg = encoded(picture(0, 0, (64, 64)), "JPEG")
    put("in/cat/cut.jpg", jpeg[: len(jpeg) * 3 // 4])
    put("in/cat/empty.png", b"")
    put("in/cat/page.jpg", b"<html>")
    put("in/loose.png", encoded(picture(7, 0)))
    os.symlink("gone.png", "in/cat/link.png")
    os.symlink("..", "in/cat/loop")
    litter = [".ipynb_checkpoints/a.png", "__MACOSX/cat/a.png", "cat/._1.png", "cat/Thumbs.db"]
    for name in litter:
        put(f"in/{name}", encoded(picture(8, 0)))
    put("in/docs/notes.txt", b"BMW")

    data = sparkml.prepare("in", "in/out", size=8)
    assert data.classes == ["_background", "cat"]
    assert {f"cat/{name}" for name in [*odd, "caf\\xe9.png"]} < set(labels_of(data))
    assert sum(data.counts.values()) == 109
    assert sorted(data.ignored["id"]) == sorted([*litter, "docs/notes.txt"])
    reasons = dict(data.rejected.itertuples(index=False))
    assert "truncated JPEG" in reasons.pop("cat/cut.jpg")
    assert reasons == {
        "cat/empty.png": "the file is empty",
        "cat/link.png": "the file cannot be read: No such file or directory",
        "cat/page.jpg": "not an image in a known format",
        "loose.png": "it is not in a class folder",
    }


def test_too_many_rejects_or_no_images_publish_nothing():
    put("in/notes.txt", b"hello")
    with pytest.raises(SparkMLError, match=r"no images in .*notes\.txt"):
        sparkml.prepare("in", "out")
    put("in/a/empty.png", b"")
    with pytest.raises(SparkMLError, match=r"1 of the 4 images(.|\n)*a/empty\.png: the file is empty"):
        sparkml.prepare(write_classes("in", per_class=1), "out")
    assert not Path("out").exists()


def test_the_same_call_does_nothing_and_a_different_one_is_refused():
    write_classes("in")
    sparkml.prepare("in", "out")
    put("out/notes.txt", b"mine")
    before, written = files_in("out"), Path("out/manifest.json").stat().st_mtime_ns
    sparkml.prepare("in", "out")
    os.utime("in/red/0.png", (1, 1))
    sparkml.prepare("in", "out")
    with pytest.raises(SparkMLError, match=r"size was None, and is now \[4, 4\].*overwrite"):
        sparkml.prepare("in", "out", size=4)
    put("in/red/0.png", encoded(picture(2, 99)))
    with pytest.raises(SparkMLError, match="images or labels differ"):
        sparkml.prepare("in", "out")
    assert (files_in("out"), Path("out/manifest.json").stat().st_mtime_ns) == (before, written)

    data = sparkml.prepare("in", "out", size=(4, 6), channels=1, overwrite=True)
    assert data.numpy("train")[0].shape == (24, 4, 6, 1)
    assert sorted(map(str, Path(data.path).glob("train*.tfrecords"))) == data.shards("train")
    assert Path("out/notes.txt").read_bytes() == b"mine"


def test_somebody_elses_folder_is_never_overwritten():
    put("out/thesis.tex", b"years of work")
    with pytest.raises(SparkMLError, match=r"already holds other files, such as thesis\.tex"):
        sparkml.prepare(write_classes("in"), "out", overwrite=True)
    assert os.listdir("out") == ["thesis.tex"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 0}, "size should be"),
        ({"channels": 2}, "channels should be 1 or 3"),
        ({"resize": "fit"}, "'crop', 'pad' or 'stretch'"),
        ({"splits": {"train": 80, "test": 20}}, "add up to 1"),
        ({"max_rejected": 5}, "max_rejected should be less than or equal to 1"),
    ],
)
def test_bad_options_are_refused_before_any_work(options, message):
    with pytest.raises(SparkMLError, match=message):
        sparkml.prepare("in", "out", **options)
    assert not Path("out").exists()


def test_idx_files_keep_their_pixels_and_splits():
    images = np.random.default_rng(0).integers(0, 256, (60, 5, 7), dtype=np.uint8)
    labels = (np.arange(60) % 2 * 8 + 2).astype(np.uint8)
    write_idx("in/train-images-idx3-ubyte.gz", images[:40])
    write_idx("in/train-labels-idx1-ubyte.gz", labels[:40])
    write_idx("in/t10k-images.idx3-ubyte", images[40:])
    write_idx("in/t10k-labels.idx1-ubyte", labels[40:])
    data = sparkml.prepare("in", "out")
    assert (data.classes, data.shape, len(data.ignored)) == (["2", "10"], (5, 7, 1), 0)
    assert data.counts == {"train": 36, "validation": 4, "test": 20}
    stored = {row["image"][0]: data.classes[row["label"][0]] for row in records(data).values()}
    assert stored == {image.tobytes(): str(label) for image, label in zip(images, labels, strict=True)}

    put("in/t10k-images.idx3-ubyte", Path("in/t10k-images.idx3-ubyte").read_bytes()[:-9])
    with pytest.raises(SparkMLError, match=r"t10k-images.idx3-ubyte is damaged \(it is cut short"):
        sparkml.prepare("in", "other")
