"""`prepare(update=True)`: what changes, and all that must not."""

import os
import shutil
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sparkml
from sparkml import SparkMLError
from sparkml.dataset.verify import faults_of_all_versions
from sparkml.preprocess import images, layout
from tests.helpers import PROJECT, encoded, labels_of, picture, put, records, write_classes
from tests.preprocess import mixtures

pytestmark = pytest.mark.usefixtures("here")


@pytest.fixture
def decoded(monkeypatch):
    """An entry for each image that is decoded for a record."""
    calls, fit = [], images.fit
    monkeypatch.setattr(images, "fit", lambda *given: calls.append(1) or fit(*given))
    return calls


def update(source="in", **options):
    data = sparkml.prepare(source, "out", update=True, **options)
    assert faults_of_all_versions(data._folder, data._manifest) == [] and not Path("out/.unfinished").exists()
    return data


def changes(data):
    return {name: value for name, value in asdict(data._manifest.changes).items() if value}


def splits_by_pixels(data):
    return {row["image"][0]: row["split"] for row in records(data).values()}


def one_in(data, split, folder="red"):
    return next(name for name, row in records(data).items() if row["split"] == split and name.startswith(folder))


def test_every_kind_of_change_is_made_and_counted_and_no_image_changes_split(any_size, decoded, said):
    write_classes("in", per_class=30)
    first = update()
    before, names = records(first), [name for name, row in records(first).items() if row["split"] != "train"]
    relabelled, renamed, changed, removed, touched = sorted(name for name in names if not name.startswith("red"))[:5]
    os.rename(f"in/{relabelled}", "in/red/moved.png")
    os.rename(f"in/{renamed}", f"in/{renamed}.new.png")
    put(f"in/{changed}", encoded(picture(1, 500)))
    os.remove(f"in/{removed}")
    os.utime(f"in/{touched}", (1, 1))
    for number in range(10):
        put(f"in/amber/{number}.png", encoded(picture(7, number)))
    decoded.clear()

    second = update()
    assert (first.version, second.version, len(decoded)) == (1, 2, 11)
    counts = {"added": 10, "removed": 1, "changed": 1, "relabelled": 1, "renamed": 1}
    assert changes(second) == counts | {"new_classes": ["amber"]}
    assert "10 added, 1 removed, 1 changed, 1 relabelled, 1 renamed; new classes: amber" in said.text
    assert "10 added" in second._repr_html_() and "10 added" not in first._repr_html_()
    assert second.classes == [*first.classes, "amber"] and second._manifest.class_counts["test"][3] == 1
    after = records(second)
    assert {name: (row["image"][0], second.classes[row["label"][0]]) for name, row in after.items()} == {
        str(path.relative_to("in")): (images.decode(path.read_bytes()).pixels.tobytes(), path.parent.name)
        for path in Path("in").glob("*/*")
    }
    was = {"red/moved.png": relabelled, f"{renamed}.new.png": renamed}
    assert all(
        row["split"] == before[was.get(name, name)]["split"] for name, row in after.items() if "amber" not in name
    )
    assert set(first.shards("train")) < set(second.shards("train"))
    assert records(sparkml.open_dataset("out", version=1)) == records(first) == before
    fresh = sparkml.prepare("in", "fresh")._manifest
    assert second._manifest.channel_means == fresh.channel_means


def test_an_update_with_nothing_new_makes_no_version_and_need_not_read_again(decoded, said, monkeypatch):
    first = sparkml.prepare(write_classes("in"), "out")
    assert update()._manifest == first._manifest
    shutil.copytree("in", "copy", copy_function=shutil.copy)
    decoded.clear()
    assert (update("copy").version, update("copy")._manifest.shards, decoded) == (1, first._manifest.shards, [])
    put("copy/red/new.png", encoded(picture(2, 99)))
    read, original = [], images.image_format
    monkeypatch.setattr("sparkml.preprocess.items.image_format", lambda data: read.append(1) or original(data))
    assert changes(update("copy")) == {"added": 1} and len(read) == 1
    assert sparkml.prepare("copy", "out").version == 2 and said.text.count("is up to date") == 4
    with pytest.raises(SparkMLError, match=r"images or labels differ. Pass update=True"):
        sparkml.prepare("in", "out")


def test_rejected_and_ignored_files_are_listed_anew_and_tried_again(monkeypatch):
    put(write_classes("in") / "red/bad.png", "")
    first = update()
    os.rename("in/red/bad.png", "in/red/worse.png")
    put("in/notes.txt", "")
    data = update()
    assert (data.version, data.rejected["id"][0], data.ignored["id"][0]) == (1, "red/worse.png", "notes.txt")
    assert first.rejected["id"][0] == "red/bad.png" and "worse" in data._repr_html_()
    with monkeypatch.context() as patch:
        patch.setattr(images, "MOST_PIXELS", 64)
        put("in/red/worse.png", encoded(picture(2, 0, (9, 9)), "BMP"))
        assert update().version == 1
    assert changes(update()) == {"added": 1}


def test_classes_that_are_all_spelled_anew_have_to_be_meant(said):
    sparkml.prepare(write_classes("in", ["01", "02"]), "out")
    with pytest.raises(SparkMLError, match=r"No image has any of the dataset's classes, 01, 02"):
        update(write_classes("other", ["1", "2"]))
    assert update("other", max_removed=1).classes == ["01", "02", "1", "2"] and "Most images have other" in said.text


def test_a_change_that_keeps_the_size_and_the_time_is_noticed():
    write_classes("in")
    path = put("in/red/a.bmp", encoded(picture(2, 50), "BMP"))
    update()
    times = path.stat().st_atime_ns, path.stat().st_mtime_ns
    os.utime(put(path, encoded(picture(2, 51), "BMP")), ns=times)
    assert changes(update()) == {"changed": 1}


def test_a_twin_a_group_and_an_image_that_returns_all_find_their_split(any_size):
    for number in range(80):
        put(f"in/{'ab'[number % 2]}/p{number // 4}/{number}.png", encoded(picture(0, number)))
    first = update(group_by="folder")
    tested = [name for name, row in records(first).items() if row["split"] == "test"]
    stays, leaves = sorted({name.split("/")[1] for name in tested})
    for label in "ab":
        shutil.move(f"in/{label}/{leaves}", f"away/{label}")
    shutil.copy(f"in/{next(name for name in tested if stays + '/' in name)}", put("in/a/other/twin.png", ""))
    put("in/a/other/beside the twin.png", encoded(picture(0, 100)))
    put(f"in/a/{stays}/new.png", encoded(picture(0, 101)))
    assert update().counts == first.counts | {"test": 8 - 4 + 3}
    shutil.move("away/a", "in/b/renamed")
    put(f"in/b/{leaves}/new.png", encoded(picture(0, 102)))
    assert update().counts == first.counts | {"test": 7 + 2 + 1}


def test_many_small_updates_keep_the_shares_and_leave_few_shards():
    data = sparkml.prepare(write_classes("in", "ab", per_class=5), "out")
    for number in range(5, 25):
        before = splits_by_pixels(data)
        data = sparkml.prepare(write_classes("in", "ab", per_class=1, first=number), "out", update=True)
        assert before.items() <= splits_by_pixels(data).items()
        assert len(data.shards("train")) <= 1 + layout.MOST_SMALL_SHARDS
    for split, share in {"train": 20, "validation": 2.5, "test": 2.5}.items():
        assert np.abs(np.array(data._manifest.class_counts[split]) - share).max() <= 1
    assert data.version == 21


@pytest.mark.parametrize("mixture", [mixtures.tags_in_groups, mixtures.numbers], ids=["tags", "numbers"])
def test_a_table_is_updated_by_its_cells_without_decoding(any_size, mixture, decoded):
    source, options = mixtures.written(mixture, count=40)
    before = records(update(source, **options))
    table = pd.read_csv(source)
    table.loc[0, "label"] = "f|a" if mixture is mixtures.tags_in_groups else 99.5
    table.loc[1, "note"] = "a new column"
    table.drop(index=2)[::-1].to_csv(source, index=False)
    decoded.clear()
    data = update(source, max_rejected=0.2)
    assert changes(data).items() >= {"removed": 1, "relabelled": 1, "edited": 1}.items()
    assert (decoded, len(data.rejected)) == ([], 1)
    after = records(data)
    assert (after["files/1.png"].pop("note"), data._manifest.columns["note"]) == ([b"a new column"], "text")
    assert after["files/0.png"].pop("label") != before["files/0.png"].pop("label")
    assert after == {name: row for name, row in before.items() if name != "files/2.png"}


def test_rows_without_ids_are_known_by_their_pixels(decoded):
    pixels = np.stack([picture(0, number) for number in range(50)])
    before = splits_by_pixels(update((pixels[10:], np.arange(40) % 2)))
    decoded.clear()
    data = update((pixels[:45], np.arange(45) % 2))
    assert (changes(data), len(decoded)) == ({"added": 10, "removed": 5, "renamed": 35}, 10)
    assert all(before.get(image, split) == split for image, split in splits_by_pixels(data).items())


def test_the_sources_splits_hold_for_new_images_and_move_no_old_one(said):
    write_classes("in/train")
    write_classes("in/test", per_class=2, first=20)
    update()
    os.rename("in/test/red/20.png", "in/train/red/20.png")
    put("in/test/red/new.png", encoded(picture(2, 77)))
    after = records(update())
    assert (after["train/red/20.png"]["split"], after["test/red/new.png"]["split"]) == ("test", "test")
    assert "1 image did not get the split that the source names. One is train/red/20.png" in said.text


def test_removing_much_has_to_be_asked_for_and_the_class_keeps_its_index():
    first = sparkml.prepare(write_classes("in"), "out")
    files = sorted(Path("out").rglob("*"))
    shutil.rmtree("in/blue")
    with pytest.raises(SparkMLError, match=r"remove 10 of the 30 images.*mounted.*max_removed=1"):
        update()
    assert sorted(Path("out").rglob("*")) == files
    data = update(max_removed=0.5)
    assert data.classes == first.classes and labels_of(data).items() < labels_of(first).items()
    shutil.rmtree("in")
    with pytest.raises(SparkMLError, match="does not exist"):
        update(max_removed=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 4}, r"size was None, and is now \[4, 4\]. An update keeps"),
        ({"seed": 1}, "seed was 3, and is now 1"),
        ({"transform": abs}, "transform was None"),
        ({"classes": ["red", "green", "blue"]}, "an update keeps their indices"),
        ({"label_kind": "multilabel"}, "label_kind was None"),
        ({"overwrite": True}, "Give one of them"),
    ],
)
def test_an_update_keeps_the_datasets_settings(options, message):
    sparkml.prepare(write_classes("in"), "out", seed=3, splits={"train": 0.5, "test": 0.5})
    with pytest.raises(SparkMLError, match=message):
        update(**options)
    write_classes("in", ["x", "y"], per_class=2, first=40, size=(5, 9))
    data = update(size=8, encoding="raw", classes=["blue", "green", "red", "y", "x"])
    assert (data.shape, data.counts, data.classes[3:]) == ((8, 8, 3), {"train": 17, "test": 17}, ["y", "x"])


@pytest.mark.parametrize("name", ["dataset-1", "dataset-1-classic"])
def test_a_dataset_of_the_first_release_is_updated_and_keeps_its_shards(name):
    first = sparkml.open_dataset(shutil.copytree(PROJECT / "tests/golden" / name, "out"))
    before, rows = records(first), []
    for image_id, row in before.items():
        put(f"in/{image_id}", encoded(np.frombuffer(row["image"][0], np.uint8).reshape(4, 4, 3)))
        rows.append((image_id, first.classes[row["label"][0]], row.get("site", [b""])[0].decode()))
    put("in/new.png", encoded(picture(0, 0)))
    pd.DataFrame([*rows, ("new.png", "ant", "c")], columns=["file", "label", "site"]).to_csv("in/rows.csv", index=False)
    data = update("in/rows.csv")
    assert (data.version, changes(data)) == (2, {"added": 1, "new_classes": ["ant"]})
    assert set(first._manifest.shards) < set(data._manifest.shards) and before.items() < records(data).items()
    assert records(sparkml.open_dataset("out", version=1)) == before and not Path("out/dataset_info.json").exists()


def test_a_missing_or_damaged_file_of_the_dataset_is_named():
    data = sparkml.prepare(write_classes("in"), "out")
    os.remove(f"in/{one_in(data, 'train')}")
    shard = Path(data.shards("train")[0])
    shard.write_bytes(bytes(shard.stat().st_size))
    with pytest.raises(SparkMLError, match=f"{shard.name} is damaged"):
        update()
    shutil.rmtree("out/catalog")
    with pytest.raises(SparkMLError, match=r"catalog/.* is missing.*overwrite=True"):
        update()
    assert Counter(sparkml.prepare("in", "out", overwrite=True).counts).total() == 29
