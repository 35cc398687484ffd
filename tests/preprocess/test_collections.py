"""Collections as people have them: logs, lists beside the images, tools' exports, containers, trees and names."""

import json
import os
import shutil
import unicodedata
import zipfile
from pathlib import Path

import deltalake
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

import sparkml
from sparkml import SparkMLError
from sparkml.preprocess import expansion
from sparkml.preprocess.items import EXTRA
from tests.helpers import command_here, encoded, labels_of, picture, put, write_classes, write_idx
from tests.preprocess.helpers import column, listed
from tests.preprocess.test_at_scale import write_tar, write_zip

IMAGES = [encoded(picture(0, number)) for number in range(6)]


def loose(*names, root="in"):
    for number, name in enumerate(names):
        put(f"{root}/{name}", encoded(picture(0, number)))
    return root


def facts(listing):
    return {
        name: (label, split)
        for (name, label), split in zip(column(listing).items(), listing.items["split"].to_pylist(), strict=True)
    }


def test_a_delta_table_is_read_through_its_log_and_its_checkpoint():
    rows = pa.table({"id": list("abcd"), "image": IMAGES[:4], "label": ["x y", "x y", "z", "z"]})
    deltalake.write_deltalake("pets", rows, partition_by=["label"])
    table = deltalake.DeltaTable("pets")
    table.delete("id = 'a'")
    table.create_checkpoint()
    deltalake.write_deltalake("pets", rows.slice(0, 1).set_column(0, "id", [["e"]]), mode="append")
    expected = {"b": "x y", "c": "z", "d": "z", "e": "x y"}
    assert column(listed("pets")) == expected
    assert sorted(listed(next(Path("pets").glob("label=x*")), label_kind="none").items["id"].to_pylist()) == ["b", "e"]
    shutil.copytree("pets", "outer/train")
    assert column(listed("outer")) == expected
    next(Path("pets/label=z").iterdir()).unlink()
    with pytest.raises(SparkMLError, match="its log names"):
        listed("pets")


@pytest.mark.parametrize("kind", ["delta", "iceberg", "hudi"])
def test_a_log_that_cannot_be_followed_is_refused_with_the_call_to_use(kind):
    rows = pa.table({"image": IMAGES[:2], "label": ["a", "b"]})
    if kind == "delta":
        deltalake.write_deltalake("table", rows, configuration={"delta.enableDeletionVectors": "true"})
    else:
        put("table/metadata/v1.metadata.json" if kind == "iceberg" else "table/.hoodie/hoodie.properties", "{}")
        put("table/data/rows.parquet", rows.to_pandas().to_parquet())
    for source in ("table", next(Path("table").rglob("*.parquet"))):
        with pytest.raises(SparkMLError, match=rf'spark.read.format\("{kind}"\).load\(".*table"\)'):
            listed(source)


@pytest.mark.parametrize(
    ("text", "options", "labels"),
    [
        ("my 1.png 0\nb.png 1\n", {}, ["0", "1"]),
        ("image label\nmy 1.png  red fox\n\nb.png owl\n", {}, ["red fox", "owl"]),
        ("my 1.png 3 5\nb.png 4\n", {"label_kind": "multilabel"}, [["3", "5"], ["4"]]),
        ("2\nHat Old \nmy 1.png  1  1\nb.png -1 -1\n", {}, [["Hat", "Old"], []]),
        ("x/my 1.png\ny/b.png\n", {}, ["x", "y"]),
    ],
)
def test_lists_without_separators(text, options, labels):
    loose("x/my 1.png", "y/b.png")
    assert list(column(listed(put("in/list.txt", text), **options)).values()) == labels


OFFICIAL = {"img/cat/1.png": ("cat", "train"), "img/dog/2.png": ("dog", "train"), "img/dog/3.png": ("dog", "test")}
NUMBERED = "1 cat/1.png\n2 dog/2.png\n3 dog/3.png\n"


@pytest.mark.parametrize(
    "lists",
    [
        {"meta/train.txt": "cat/1\ndog/2\n", "meta/test.txt": "dog/3\n"},
        {"train_list.txt": "cat/1.png 0\ndog/2.png 1\n", "test_list.txt": "dog/3.png 1\n"},
        {"train.csv": "file,label\n1.png,cat\n2.png,dog\n", "test.csv": "file,label\n3.png,dog\n"},
        {"trainval.txt": "cat/1\ndog/2\n", "test.txt": "dog/3\n", "classes.txt": "cat\ndog\n"},
        {"split.csv": "file,split\n1.png,train\n2.png,train\n3.png,test\n"},
        {"images.txt": NUMBERED, "train_test_split.txt": "1 1\n2 1\n3 0\n"},
        {
            "partition.txt": "1.png train\n2.png train\n3.png test\n",
            "labels.csv": "file,label\n3.png,dog\n2.png,dog\n1.png,cat\n",
        },
    ],
    ids=lambda lists: next(iter(lists)),
)
def test_official_splits_beside_the_images_are_kept(lists, said):
    loose(*OFFICIAL)
    for name, text in lists.items():
        put(f"in/{name}", text)
    assert facts(listed("in")) == OFFICIAL and "WARNING" not in said.text
    put("in/img/dog/4.png", IMAGES[4])
    assert len(listed("in").items) == 3 and "1 image that no list names, such as img/dog/4.png" in said.text


def test_labels_are_joined_by_their_numbers_and_lists_that_do_not_fit_are_named(said):
    loose("1.png", "2.png")
    lists = {"images": "1 2.png\n2 1.png\n", "image_labels": "1 7\n2 9\n", "classes": "7 red fox\n9 owl\n"}
    for name, text in lists.items():
        put(f"in/{name}.txt", text)
    assert column(listed("in")) == {"1.png": "owl", "2.png": "red fox"}
    put("in/split.txt", "1 5\n2 6\n")
    assert listed("in").label_kind is None and "which splits the numbers in split.txt are" in said.text
    assert "went unused: classes.txt, image_labels.txt, split.txt" in said.text


def studio(name, *answers):
    results = [[{"from_name": "kind", "value": {"choices": [answer]}}] for answer in answers]
    return {"data": {"image": f"/data/upload/3/0a1b2c3d-{name}"}, "annotations": [{"result": each} for each in results]}


def labelbox(name, answer):
    labels = [{"annotations": {"classifications": [{"name": "kind", "radio_answer": {"name": answer}}]}}]
    return {"data_row": {"external_id": name}, "projects": {"p": {"labels": labels}}}


PAIRS = {"a.png": "cat", "b.png": "dog"}
EXPORTS = {
    "Label Studio": [studio(name, label, label) for name, label in PAIRS.items()],
    "its short form": [
        {"image": f"/data/local-files/?d=in/{name}", "choice": label, "annotator": 1, "annotation_id": 2}
        for name, label in PAIRS.items()
    ],
    "Labelbox": [labelbox(*pair) for pair in PAIRS.items()],
    "Vertex": [
        {"imageGcsUri": f"gs://b/{name}", "classificationAnnotation": {"displayName": label}}
        for name, label in PAIRS.items()
    ],
    "Ground Truth": [
        {"source-ref": f"s3://b/{name}", "job": 0, "job-metadata": {"class-name": label}}
        for name, label in PAIRS.items()
    ],
    "Create ML": [{"image": name, "annotations": [label]} for name, label in PAIRS.items()],
    "VIA": {f"{name}9": {"filename": name, "file_attributes": {"kind": label}} for name, label in PAIRS.items()},
    "FiftyOne": {"classes": ["dog", "cat"], "labels": {"a": 1, "b": 0}},
    "COCO": {
        "images": [{"id": 5, "file_name": "a.png"}, {"id": 6, "file_name": "b.png"}],
        "annotations": [{"image_id": 6, "category_id": 1}, {"image_id": 5, "category_id": 2}],
        "categories": [{"id": 1, "name": "dog"}, {"id": 2, "name": "cat"}],
    },
    "a mapping": PAIRS,
}


@pytest.mark.parametrize("tool", EXPORTS)
def test_what_labelling_tools_export(tool):
    loose(*PAIRS)
    # Without `images`, the addresses in some of these would be looked up in their clouds.
    assert column(listed(put("in/export.json", json.dumps(EXPORTS[tool])), images="in")) == PAIRS


def test_answers_that_disagree_are_refused():
    loose(*PAIRS)
    with pytest.raises(SparkMLError, match=r"a\.png was labelled several times"):
        listed(put("in/export.json", json.dumps([studio("a.png", "cat", "dog")])))


def test_the_user_says_what_doubt_and_blanks_mean():
    loose("1.png", "2.png", "3.png")
    table = put("in/tags.csv", "path,Edema,Mass\n1.png,1.0,1.0\n2.png,\N{MINUS SIGN}1.0,\n3.png,1.0,0.0\n")
    with pytest.raises(SparkMLError, match=r"-1 beside 0 and 1: Edema.*tag_values"):
        listed(table)
    both = ["Edema", "Mass"]
    for meanings, second in (({-1: 0}, [[]]), ({"-1": 1, "blank": 1}, [both]), ({-1.0: "skip"}, [])):
        assert listed(table, tag_values=meanings).items["label"].to_pylist() == [both, *second, ["Edema"]]
    assert "tag_values skips its row" in listed(table, tag_values={None: "skip", -1: 0}).ignored["reason"].to_pylist()


def test_archives_inside_an_archive_are_read_and_share_its_limit(monkeypatch):
    inner = {
        "cat.tar": write_tar("a.tar", [("1.png", IMAGES[0])]),
        "dog.zip": write_zip("b.zip", [("1.png", IMAGES[1])]),
    }
    outer = write_zip(
        "all.zip", [("README", b"x"), *((f"train/{name}", Path(path).read_bytes()) for name, path in inner.items())]
    )
    listing = listed(outer)
    assert facts(listing) == {"train/cat/1.png": ("cat", "train"), "train/dog/1.png": ("dog", "train")}
    assert listing.ignored["id"].to_pylist() == ["README"]
    monkeypatch.setattr(expansion, "_ALWAYS_ALLOWED", 0)
    bomb = Path("zeros.zip")
    with zipfile.ZipFile(bomb, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.bin", bytes(2**22))
    with pytest.raises(SparkMLError, match="past the limit"):
        listed(write_zip("outer.zip", [("zeros.zip", bomb.read_bytes())]))


def test_npz_files_keep_their_splits_and_their_depth(here):
    images = np.linspace(0, 4000, 5 * 16).reshape(5, 4, 4).astype(np.uint16)
    np.savez(
        "set.npz", train_images=images[:3], train_labels=[[0], [1], [0]], val_images=images[3:], val_labels=[[1], [1]]
    )
    data = sparkml.prepare("set.npz", "out", splits={"train": 1})
    assert (data.counts, data._manifest.rendering.pixel_range) == ({"train": 3, "validation": 2}, (0, 4095))
    assert labels_of(data)["set.npz/train_images/1"] == ["1"] and data.numpy("validation")[0].max() == 249
    np.savez("two.npz", x=images, masks=images, y=np.arange(5))
    with pytest.raises(SparkMLError, match="not clear which arrays"):
        listed("two.npz")
    assert len(listed("two.npz", image_column="x").items) == 5
    np.savez("objects.npz", x=np.array([None]))
    with pytest.raises(SparkMLError, match="holds Python objects"):
        listed("objects.npz")


def test_hugging_faces_saved_folders_and_names_of_splits():
    features = {"tags": {"feature": {"names": ["p", "q"]}, "_type": "Sequence"}}
    for at, split in enumerate(("train", "dev", "extra")):
        rows = pa.table({"image": [{"bytes": IMAGES[at], "path": f"{at}.png"}], "tags": [[at % 2]]})
        rows = rows.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
        for name in ("data-00000-of-00001", "cache-0a1b"):
            with pa.ipc.new_stream(str(put(f"in/{split}/{name}.arrow", "")), rows.schema) as writer:
                writer.write_table(rows)
    assert facts(listed("in")) == {"0.png": (["p"], "train"), "1.png": (["q"], "validation"), "2.png": (["p"], "extra")}
    loose("train/a.png", root="folder")
    pd.DataFrame({"file_name": ["a.png"], "label": [3]}).to_parquet("folder/train/metadata.parquet")
    loose("train/b.png", root="folder")
    assert facts(listed("folder")) == {"train/a.png": ("3", "train")}


@pytest.mark.parametrize("kind", ["view", "large", "dictionary"])
def test_every_arrow_type_of_text_and_bytes(kind):
    def typed(values, plain):
        array = pa.array(values)
        return (
            array.dictionary_encode()
            if kind == "dictionary"
            else array.cast(getattr(pa, f"{plain}_view" if kind == "view" else f"large_{plain}")())
        )

    rows = pa.table(
        {
            "label": typed(["a", "b"], "string"),
            "path": typed(["1.png", "2.png"], "string"),
            "site": typed(["s", "t"], "string"),
        }
    )
    parquet.write_table(rows.append_column("image", typed(IMAGES[:2], "binary")), "images.parquet")
    parquet.write_table(rows, f"{loose('1.png', '2.png')}/paths.parquet")
    for source in ("images.parquet", "in/paths.parquet", rows.to_pandas(types_mapper=pd.ArrowDtype)):
        listing = listed(source, images="in") if isinstance(source, pd.DataFrame) else listed(source)
        assert (column(listing), listing.items[EXTRA + "site"].to_pylist()) == (
            {"1.png": "a", "2.png": "b"},
            ["s", "t"],
        )


def test_shards_with_their_descriptions_and_keys_with_dots():
    members = [
        (f"v1.{at}.{ending}", data)
        for at in range(2)
        for ending, data in (("png", IMAGES[at]), ("json", b'{"label": %d}' % at))
    ]
    write_tar(put("in/00000.tar", ""), members)
    pd.DataFrame({"key": ["v1.0", "v1.1"]}).to_parquet("in/00000.parquet")
    assert column(listed("in")) == {"v1.0.png": "0", "v1.1.png": "1"}


def test_several_idx_sets_in_one_folder_are_never_mixed():
    for name in ("digits-train", "letters-train"):
        write_idx(f"in/{name}-images-idx3-ubyte", np.zeros((2, 3, 3), np.uint8))
        write_idx(f"in/{name}-labels-idx1-ubyte", np.zeros(2, np.uint8))
    with pytest.raises(SparkMLError, match=r"several sets of IDX files.*digits-train.*letters-train"):
        listed("in")
    assert len(listed("in/digits-train-images-idx3-ubyte").items) == 2


@pytest.mark.parametrize(
    ("names", "place", "labels", "warning"),
    [
        ("a/abbey/1 a/attic/inside/2 b/barn/3", None, ["abbey", "attic/inside", "barn"], None),
        ("a/abbey/1 b/barn/2", "top_folder", ["a", "b"], None),
        ("pet/cat/1 pet/dog/2 wild/elk/3", None, ["pet", "pet", "wild"], 'label_from="last_folder"'),
        ("train/pet/cat/1 test/pet/dog/2", "last_folder", ["dog", "cat"], None),
        ("part1/1 part2/2", None, ["part1", "part2"], "look like an index"),
        ("great_dane_1 great_dane_2 pug.1 pug-2", "file_name", ["great_dane", "great_dane", "pug", "pug"], None),
        ("x/21_f_7 x/28_m_9", r"_([fm])_", ["f", "m"], None),
        ("cat.1 cat.2 dog.1 dog.2", None, None, 'label_from="file_name"'),
        ("IMG_1 IMG_2 DSC_1 DSC_2", None, None, None),
    ],
)
def test_labels_anywhere_in_a_path(names, place, labels, warning, said):
    listing = listed(loose(*(f"{name}.png" for name in names.split())), label_from=place)
    assert (listing.label_kind and listing.items["label"].to_pylist()) == labels
    assert warning in said.text if warning else not said.text


def test_composed_and_decomposed_names_are_one(here):
    apart = unicodedata.normalize("NFD", "café")
    loose("train/café/1.png", f"test/{apart}/{apart}.png")
    assert sparkml.prepare("in", "out", classes=[apart]).classes == ["café"]
    table = pd.DataFrame({"path": [os.path.abspath("in/test/café/café.png")], "tags": [f"{apart}|café"]})
    listing = listed(table)
    assert (listing.items["problem"].null_count, listing.items["label"].to_pylist()) == (1, [["café"]])


def test_names_in_another_encoding_are_right_or_flagged(said):
    names = ["ソファ", "ポニー"]  # in Shift-JIS, one has the byte of `\` and the other that of `|`
    raw = [f"{name}\\{at}.png".encode("cp932") for at, name in enumerate(names)]
    stand_ins = [(letter * len(name), IMAGES[0]) for letter, name in zip("XY", raw, strict=True)]
    content = Path(write_zip("all.zip", stand_ins)).read_bytes()
    for (stand_in, _), name in zip(stand_ins, raw, strict=True):
        content = content.replace(stand_in.encode(), name)
    write_tar("all.tar", [(os.fsdecode(name), IMAGES[0]) for name in raw])
    loose(*(os.fsdecode(f"{name}/{at}.png".encode("cp932")) for at, name in enumerate(names)))
    table = put("labels.csv", f"image,label\n0.png,{names[0]}\n1.png,{names[1]}\n".encode("cp932"))
    for source in (put("all.zip", content), "all.tar"):
        said.clear()
        assert [name.count("/") for name in column(listed(source))] == [1, 1] and "are not UTF-8" in said.text
    said.clear()
    for source, options in (("all.zip", {}), ("all.tar", {}), ("in", {}), (table, {"images": "in"})):
        assert sorted(column(listed(source, text_encoding="Shift-JIS", **options)).values()) == names
    assert not said.text
    listed(put("labels.csv", "image,label\n0.png,thé vert\n".encode("cp1252")), images="in")
    assert "Windows-1252, in which one value is 'thé vert'" in said.text


def test_inspect_shows_what_prepare_would_do_and_writes_nothing(capsys, said):
    write_classes("in/train", ["a", "b"], per_class=3)
    put("in/test/a/deep.png", encoded(np.arange(64, dtype=np.uint16).reshape(8, 8) * 60))
    put("in/test/a/empty.png", "")
    put("in/annotations.mat", "x")
    command_here("inspect", "in")
    text = capsys.readouterr().out
    for expected in (
        "loose files",
        "a (4), b (3)",
        "train 6, test 1; to be cut from train: validation 10%",
        "0 to 4,095",
    ):
        assert expected in text
    assert "1 like test/a/empty.png: the file is empty" in text and "1 like annotations.mat: not an image" in text
    assert "went unused: annotations.mat" in said.text and "mix depths" in said.text and os.listdir() == ["in"]
    command_here("inspect", "in", "--label-from", "(train|test)/", "--json")
    assert json.loads(capsys.readouterr().out)["class_sizes"] == {"test": 1, "train": 6}


def test_inspect_reads_only_some_of_a_large_container_and_says_so(capsys, monkeypatch):
    path = write_tar("all.tar", [(f"{number % 2}/{number}.png", IMAGES[0]) for number in range(200)])
    monkeypatch.setattr("sparkml.cli.sources._MOST_BYTES", os.path.getsize(path) // 4)
    command_here("inspect", path, "--json")
    found = json.loads(capsys.readouterr().out)
    assert found["is_partial"] and 30 < found["images"] < 70 and found["classes"] == ["0", "1"]
